"""In-place Cholesky factorization of regularized Gram matrices."""

from typing import Any

import numpy as np
from scipy.linalg import cho_solve, lapack

from kf_keras.solvers.matrix import Operator
from kf_keras.utils.threads import limit_blas_threads_by_size


def compute_cholesky_factor(
    gram: np.ndarray, penalty: Any, relative_jitter: float = 0.0
) -> np.ndarray:
    """Compute the upper triangular U with UᵀU = gram + diag(penalty).

    Args:
        gram: A float64 matrix of shape (m, m). Only its upper triangle is read, and overwritten.
        penalty: A scalar, or an array of shape (m,).
        relative_jitter: The fraction by which the diagonal of `gram` is increased, to compensate
            for its rounding error.

    Returns:
        An array of shape (m, m) whose upper triangle is U. The lower triangle is not cleared.

    Raises:
        numpy.linalg.LinAlgError: If the matrix is not numerically positive definite.
    """
    np.fill_diagonal(gram, np.diag(gram) * (1 + relative_jitter) + penalty)
    with limit_blas_threads_by_size(len(gram)):
        factor, status = lapack.dpotrf(gram, clean=False, overwrite_a=True)
    if status:
        raise np.linalg.LinAlgError(
            "The system is singular to working precision. Increase `penalty` or decrease `sigma`."
        )
    return factor


def make_inverse_operator(
    gram: np.ndarray, penalty: float, relative_jitter: float = 0.0
) -> Operator:
    """Factorize gram + λI, and return its inverse as an operator.

    Args:
        gram: A float64 matrix of shape (m, m). Only its upper triangle is read, and overwritten.
        penalty: The regularization parameter λ.
        relative_jitter: The fraction by which the diagonal of `gram` is increased.

    Returns:
        A function that maps right-hand sides of shape (m, k) to solutions of the same shape.

    Raises:
        numpy.linalg.LinAlgError: If the matrix is not numerically positive definite.
    """
    factor = compute_cholesky_factor(gram, penalty, relative_jitter)
    return lambda rhs: cho_solve((factor, False), rhs, check_finite=False)
