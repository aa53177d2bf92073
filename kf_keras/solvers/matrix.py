"""The matrix K_nm of m basis functions at n rows, as a blockwise operator.

Blocks are cached within a memory budget, and the others are recomputed for each product.
`KernelMatrix` is the solvers' interface. This module implements it in NumPy, and `keras_matrix`
implements it in Keras.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy.linalg import get_blas_funcs

from kf_keras.solvers.basis import Basis, fill_in_parallel
from kf_keras.utils.array_library import Tensor
from kf_keras.utils.progress import ProgressCallback
from kf_keras.utils.threads import limit_blas_threads_by_size, map_in_threads

Operator = Callable[[np.ndarray], np.ndarray]
"""A linear map, as a function of an array."""

_GRAM_BLOCK_ROWS = 1024
# A block of this size remains in a core's private cache between its two matrix products.
_TARGET_BLOCK_BYTES = 2**19
_BLOCKS_PER_TASK = 32


def estimate_solver_bytes(basis_size: int, n_features: int) -> float:
    """Estimate the peak memory of the m x m matrices, the centers and one block of rows.

    Args:
        basis_size: The number of basis functions, m.
        n_features: The number of features of a row.

    Returns:
        The number of bytes.
    """
    return 8.0 * basis_size * (3 * basis_size + 4 * n_features + 2 * _GRAM_BLOCK_ROWS)


def apply_row_hessians(
    values: Tensor, diagonal: Tensor, rank_one_factor: Tensor | None = None, *, xp: Any = np
) -> Tensor:
    """Multiply each row of `values` by that row's Hessian, diag(d) - u uᵀ.

    Args:
        values: An array of shape (n, k).
        diagonal: Each row's d, of shape (n, k) or (n, 1).
        rank_one_factor: Each row's u, of shape (n, k), or `None` for diagonal Hessians.
        xp: The array library, `numpy` or `keras.ops`.

    Returns:
        The products, of shape (n, k).
    """
    if rank_one_factor is None:
        return diagonal * values
    projections = xp.sum(rank_one_factor * values, axis=1, keepdims=True)
    return diagonal * values - rank_one_factor * projections


class KernelMatrix(Protocol):
    """A matrix K of shape (n, m), whose methods take and return float64 arrays on the host.

    Attributes:
        dtype: The floating-point type in which the entries are computed.
    """

    dtype: Any

    def matmul(self, coefficients: np.ndarray) -> np.ndarray:
        """Multiply by K.

        Args:
            coefficients: An array of shape (m, k).

        Returns:
            The product, of shape (n, k).
        """

    def rmatmul(self, values: np.ndarray) -> np.ndarray:
        """Multiply by Kᵀ.

        Args:
            values: An array of shape (n, k).

        Returns:
            The product, of shape (m, k).
        """

    def make_normal_operator(self, *row_hessians: np.ndarray) -> Operator:
        """Create the operator Kᵀ H K, which makes one pass over the rows for each product.

        Args:
            *row_hessians: The Hessians H of the rows, in the format of `apply_row_hessians`.

        Returns:
            A function of coefficients of shape (m, k).
        """

    def compute_weighted_gram(
        self, whitening: np.ndarray, row_indices: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Compute Φᵀ diag(weights) Φ, where Φ = K[row_indices] @ whitening.

        Args:
            whitening: An upper triangular matrix of shape (m, m).
            row_indices: The indices of s rows of K.
            weights: The weights of those rows, of shape (s,).

        Returns:
            An array of shape (m, m), of which only the upper triangle is defined.
        """


class NumpyMatrix:
    """A `KernelMatrix` that processes blocks of the size of a CPU cache on a thread pool.

    Args:
        x: The unscaled rows, of shape (n, d).
        basis: The m basis functions.
        dtype: The floating-point type in which the entries are computed.
        cache_bytes: The memory budget for storing blocks between products.
        update_progress: Receives the number of processed rows. The default ignores it.
    """

    def __init__(
        self,
        x: np.ndarray,
        basis: Basis,
        dtype: Any,
        cache_bytes: float = 0,
        update_progress: ProgressCallback = int,
    ) -> None:
        self.x, self.dtype, self._update_progress = x, np.dtype(dtype), update_progress
        self._basis, self._column_count = basis, len(basis)
        self._fill_values = basis.make_fill_function(dtype)
        row_bytes = self._column_count * self.dtype.itemsize
        # With many features, larger blocks amortize the cost of reading the centers.
        min_block_size = np.clip(x.shape[1], 16, 256)
        # A long float32 sum accumulates rounding error.
        max_block_size = 512 if self.dtype == np.float32 else 4096
        self._block_size = int(
            np.clip(_TARGET_BLOCK_BYTES // row_bytes, min_block_size, max_block_size)
        )
        max_cached_rows = int(cache_bytes // (row_bytes * self._block_size)) * self._block_size
        self._cache = self._allocate_rows(min(max_cached_rows, len(x)))
        self._is_cache_filled = False

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes with the cache replaced by its row count. It is refilled on use."""
        transient = {"_fill_values": None, "_cache": len(self._cache), "_is_cache_filled": False}
        return vars(self) | transient

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._fill_values = self._basis.make_fill_function(self.dtype)
        self._cache = self._allocate_rows(state["_cache"])

    def _allocate_rows(self, row_count: int) -> np.ndarray:
        return np.empty((row_count, self._column_count), self.dtype)

    def reduce_blocks(self, process_block: Callable[[np.ndarray, slice], Any]) -> Any:
        """Sum a function over the blocks, in an order that does not depend on the thread count.

        Args:
            process_block: Maps a block of shape (b, m), and the slice of its rows, to a number or
                an array. It is called from several threads.

        Returns:
            The float64 sum of the results.
        """
        block_size, n_rows = self._block_size, len(self.x)
        rows_per_task = block_size * _BLOCKS_PER_TASK

        def run_task(task_start: int) -> Any:
            task_sum, buffer = np.zeros(()), self._allocate_rows(min(block_size, n_rows))
            for start in range(task_start, min(task_start + rows_per_task, n_rows), block_size):
                rows = slice(start, min(start + block_size, n_rows))
                is_cached = start < len(self._cache)
                block = self._cache[rows] if is_cached else buffer[: rows.stop - start]
                if not (is_cached and self._is_cache_filled):
                    self._fill_values(self.x[rows], block)
                task_sum = np.add(task_sum, process_block(block, rows), dtype=np.float64)
            return task_sum

        task_starts, total = range(0, n_rows, rows_per_task), 0.0
        with map_in_threads(run_task, task_starts) as task_sums:
            for task_start, task_sum in zip(task_starts, task_sums, strict=True):
                total += task_sum
                self._update_progress(min(rows_per_task, n_rows - task_start))
        self._is_cache_filled = True
        return total

    def matmul(self, coefficients: np.ndarray) -> np.ndarray:
        """Implement `KernelMatrix.matmul`."""
        coefficients = coefficients.astype(self.dtype)
        values = np.empty((len(self.x), coefficients.shape[1]))

        def store_product(block: np.ndarray, rows: slice) -> float:
            values[rows] = block @ coefficients
            return 0.0

        self.reduce_blocks(store_product)
        return values

    def rmatmul(self, values: np.ndarray) -> np.ndarray:
        """Implement `KernelMatrix.rmatmul`."""
        values = values.astype(self.dtype, copy=False)
        return self.reduce_blocks(lambda block, rows: values[rows].T @ block).T

    def make_normal_operator(self, *row_hessians: np.ndarray) -> Operator:
        """Implement `KernelMatrix.make_normal_operator`."""
        hessian_terms = [term.astype(self.dtype, copy=False) for term in row_hessians]

        def apply_operator(coefficients: np.ndarray) -> np.ndarray:
            coefficients = coefficients.astype(self.dtype)

            def multiply_block(block: np.ndarray, rows: slice) -> np.ndarray:
                block_hessians = (term[rows] for term in hessian_terms)
                return apply_row_hessians(block @ coefficients, *block_hessians).T @ block

            return self.reduce_blocks(multiply_block).T

        return apply_operator

    def compute_weighted_gram(
        self, whitening: np.ndarray | None, row_indices: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Implement `KernelMatrix.compute_weighted_gram`. `whitening=None` is the identity."""
        trmm, syrk = get_blas_funcs(("trmm", "syrk"), dtype=self.dtype)
        if whitening is not None:
            whitening = np.asfortranarray(whitening, self.dtype)
        gram = np.zeros((self._column_count, self._column_count), self.dtype, order="F")
        buffer = self._allocate_rows(min(_GRAM_BLOCK_ROWS, len(row_indices)))
        sqrt_weights = np.sqrt(weights).astype(self.dtype)
        for start in range(0, len(row_indices), _GRAM_BLOCK_ROWS):
            block_indices = row_indices[start : start + _GRAM_BLOCK_ROWS]
            block = buffer[: len(block_indices)]
            if self._is_cache_filled and len(self._cache) == len(self.x):
                np.take(self._cache, block_indices, axis=0, out=block, mode="clip")
            else:
                fill_in_parallel(self._fill_values, self.x[block_indices], block)
            block *= sqrt_weights[start : start + _GRAM_BLOCK_ROWS, None]
            features = block.T
            with limit_blas_threads_by_size(self._column_count):
                if whitening is not None:
                    features = trmm(1.0, whitening, features, trans_a=True, overwrite_b=True)
                gram = syrk(1.0, features, beta=1.0, c=gram, overwrite_c=True)
            self._update_progress(len(block_indices))
        return gram.astype(np.float64, copy=False)
