"""Exact kernel ridge on mapped rows, with leave-one-out residuals for the held-out rows."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_solve, lapack

from kf_keras.kernel_methods.tabular.feature_map import KERNEL
from kf_keras.solvers.basis import CenterBasis
from kf_keras.solvers.iteration import compute_cholesky_factor
from kf_keras.utils.threads import limit_blas_threads_by_size

MAX_SEARCH_ROWS = 3000
_RIDGE_STEP_FACTOR = 3.0
_MAX_SEARCH_STEPS = 4
_MIN_RIDGE = 2e-5
_MIN_RELATIVE_IMPROVEMENT = 0.002


class HeldOutProblem(NamedTuple):
    """A ridge problem whose last `n_held_out` rows are used to estimate the error.

    Attributes:
        points: An array or a `MappedRows`, of shape (n, n_dimensions).
        targets: The centered targets, of shape (n, n_outputs).
        weights: The row weights, of shape (n,), with a mean of 1.
        n_held_out: The number of held-out rows.
    """

    points: Any
    targets: np.ndarray
    weights: np.ndarray
    n_held_out: int


class HeldOutFit(NamedTuple):
    """The solution of a `HeldOutProblem`, fitted on the held-out rows too.

    Attributes:
        basis: The m basis functions.
        coefficients: An array of shape (m, n_outputs).
        residuals: An array of shape (n_held_out, n_outputs). Each is from a fit without its row.
        ridge: nλ.
    """

    basis: CenterBasis
    coefficients: np.ndarray
    residuals: np.ndarray
    ridge: float


def _solve_ridge(
    problem: HeldOutProblem, basis: CenterBasis, gram: np.ndarray, ridge: float
) -> HeldOutFit:
    """Fit the last `len(gram)` rows of `problem`, overwriting `gram`.

    The leave-one-out residual of row i is (K⁻¹Y)_i / (K⁻¹)_ii, where K includes the ridge.
    """
    n_rows = len(gram)
    held_out = slice(n_rows - problem.n_held_out, None)
    factor = compute_cholesky_factor(gram, ridge / problem.weights[-n_rows:].clip(min=1e-100))
    with limit_blas_threads_by_size(n_rows):
        coefficients = cho_solve((factor, False), problem.targets[-n_rows:], check_finite=False)
        # The trailing block of K⁻¹ depends only on the trailing block of the Cholesky factor.
        inverse_factor = np.triu(lapack.dtrtri(factor[held_out, held_out])[0])
    inverse_diagonal = np.einsum("ij,ij->i", inverse_factor, inverse_factor)
    residuals = coefficients[held_out] / inverse_diagonal[:, None]
    return HeldOutFit(basis, coefficients, residuals, ridge)


def _make_basis(points: np.ndarray) -> CenterBasis:
    # The origin is 0, because the feature map centers the points.
    return CenterBasis(KERNEL, np.zeros(points.shape[1]), points)


def search_ridge(problem: HeldOutProblem, initial_ridge: float, n_rows: int) -> HeldOutFit:
    """Minimize the held-out error over the ridge, by a local search on a logarithmic grid.

    Args:
        problem: The rows and their targets.
        initial_ridge: The nλ at which the search starts.
        n_rows: The maximum number of rows to fit, which are the last ones of `problem`.

    Returns:
        The exact fit of those rows at the best ridge.
    """
    basis = _make_basis(problem.points[-n_rows:])
    gram = basis.compute_gram()
    problem = problem._replace(n_held_out=min(problem.n_held_out, len(basis)))

    def evaluate_ridge(ridge: float) -> tuple[float, HeldOutFit]:
        fit = _solve_ridge(problem, basis, gram.copy(order="F"), ridge)
        return np.mean(problem.weights[-problem.n_held_out :, None] * fit.residuals**2), fit

    best_error, best_fit = evaluate_ridge(initial_ridge)
    for step_factor in (1 / _RIDGE_STEP_FACTOR, _RIDGE_STEP_FACTOR):
        for _ in range(_MAX_SEARCH_STEPS):
            if best_fit.ridge * step_factor < _MIN_RIDGE:
                break
            error, fit = evaluate_ridge(best_fit.ridge * step_factor)
            if error >= best_error * (1 - _MIN_RELATIVE_IMPROVEMENT):
                break
            best_error, best_fit = error, fit
        if best_fit.ridge != initial_ridge:
            break
    return best_fit


def fit_exact_ridge(problem: HeldOutProblem, ridge: float) -> HeldOutFit:
    """Fit all rows of `problem` exactly, with nλ equal to `ridge`."""
    basis = _make_basis(problem.points[:])
    return _solve_ridge(problem, basis, basis.compute_gram(), ridge)
