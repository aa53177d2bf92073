"""The batched Cholesky solve against NumPy."""

import numpy as np
import pytest

from kf_keras import backend
from tests.support import to_numpy

pytestmark = pytest.mark.backends


def test_solve_matches_numpy_and_flags_only_singular_systems():
    rng = np.random.default_rng(0)
    factors, rhs = rng.normal(size=(3, 4, 8)), rng.normal(size=(3, 4, 2))
    matrices = factors @ factors.swapaxes(1, 2)
    expected = np.linalg.solve(matrices, rhs)
    matrices[1] = 1  # rank 1

    inputs = map(backend.convert_to_float32, (matrices, rhs))
    actual, is_solved = map(to_numpy, backend.solve_positive_definite(*inputs))
    assert list(is_solved) == [True, False, True]
    np.testing.assert_allclose(actual[is_solved], expected[is_solved], atol=1e-5)
    assert np.isfinite(actual).all()
