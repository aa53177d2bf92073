"""The nearest-neighbor index against a brute-force search."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kf_keras.solvers.nearest import NearestNeighborIndex


@pytest.mark.parametrize("n_features", [3, 20])
@pytest.mark.parametrize("rank", [1, 2])
def test_nearest_neighbor_index_matches_brute_force(n_features, rank):
    points, queries = np.split(np.random.default_rng(0).normal(size=(5300, n_features)), [300])
    expected = cdist(queries, points).argsort()[:, rank - 1]
    np.testing.assert_array_equal(NearestNeighborIndex(points)(queries, rank), expected)
