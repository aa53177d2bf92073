"""Multithreaded nearest-neighbor search."""

import functools

import numpy as np
from scipy.spatial import KDTree

from kf_keras.utils.threads import map_in_threads

_MAX_TREE_DIMENSIONS = 8
_TREE_BLOCK_ROWS = 4096
_DISTANCES_PER_BLOCK = 2**17


class NearestNeighborIndex:
    """Exact Euclidean search, with a k-d tree in low dimensions and by brute force otherwise.

    Args:
        points: The points to search, of shape (m, d). They should be centered near the origin, to
            limit cancellation in the distances.
    """

    def __init__(self, points: np.ndarray) -> None:
        self._tree = KDTree(points) if points.shape[1] <= _MAX_TREE_DIMENSIONS else None
        # The product of (x, 1) with this matrix is |x - z|² - |x|², for each point z.
        self._augmented_points = np.r_[-2 * points.T, np.einsum("ij,ij->i", points, points)[None]]

    def __call__(self, queries: np.ndarray, rank: int = 1) -> np.ndarray:
        """Find one neighbor of each query.

        Args:
            queries: An array of shape (n, d).
            rank: 1 for the nearest point, 2 for the second nearest, and so on. It is clipped to m.

        Returns:
            Indices into the points, of shape (n,).
        """
        point_count = self._augmented_points.shape[1]
        block_size = (
            _TREE_BLOCK_ROWS if self._tree else max(64, _DISTANCES_PER_BLOCK // point_count)
        )
        search_block = functools.partial(self._search_block, rank=min(rank, point_count))
        blocks = np.array_split(queries, len(queries) // block_size + 1)
        with map_in_threads(search_block, blocks) as block_indices:
            return np.concatenate(list(block_indices))

    def _search_block(self, queries: np.ndarray, rank: int) -> np.ndarray:
        if self._tree:
            return self._tree.query(queries, k=[rank])[1][:, 0]
        distances = np.hstack([queries, np.ones((len(queries), 1))]) @ self._augmented_points
        for _ in range(rank - 1):
            distances[np.arange(len(queries)), distances.argmin(axis=1)] = np.inf
        return distances.argmin(axis=1)
