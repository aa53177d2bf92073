"""The preconditioned conjugate gradient method."""

from typing import NamedTuple

import numpy as np

from kf_keras.solvers.matrix import Operator
from kf_keras.utils.threads import limit_blas_to_one_thread


class SolverResult(NamedTuple):
    """The result of an iterative solver.

    Attributes:
        beta: The solution, of shape (m, k).
        n_iter: The number of iterations that were run.
        residual: The final relative residual, which the stopping rule compares with `tol`.
    """

    beta: np.ndarray
    n_iter: int
    residual: float


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, with a result of 0 where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


@limit_blas_to_one_thread()
def solve_conjugate_gradients(
    apply_matrix: Operator,
    rhs: np.ndarray,
    apply_preconditioner: Operator,
    tol: float,
    max_iter: int,
    mean_squares: np.ndarray | None = None,
) -> SolverResult:
    """Solve the positive definite system A β = rhs, starting from β = 0.

    The squared norm of the residual r is measured as rᵀP⁻¹r, where P is the preconditioner. This
    approximates the remaining decrease of the objective.

    Args:
        apply_matrix: Multiplies an array of shape (m, k) by A.
        rhs: The right-hand side, of shape (m, k).
        apply_preconditioner: Multiplies an array of shape (m, k) by P⁻¹.
        tol: The relative residual at which the iteration stops.
        max_iter: The maximum number of iterations.
        mean_squares: The least-squares objective of each column at β = 0, of shape (k,). If it is
            specified, the columns are independent problems, and each residual is relative to the
            current objective. Otherwise they are one problem, relative to its initial residual.

    Returns:
        The solution, the number of iterations, and the largest relative residual.
    """

    def compute_inner_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->j", a, b) if mean_squares is not None else np.vdot(a, b)[None]

    beta, residual = np.zeros_like(rhs), rhs.copy()
    direction = apply_preconditioner(residual)
    squared_norms = compute_inner_products(residual, direction)
    scale = squared_norms if mean_squares is None else mean_squares
    # The running objective is accurate only to float32 precision.
    min_scale = 1e-7 * scale
    n_iter, relative_residual = 0, 0.0
    while n_iter < max_iter and squared_norms.any():
        n_iter += 1
        product = apply_matrix(direction)
        step_size = _divide_or_zero(squared_norms, compute_inner_products(direction, product))
        beta += step_size * direction
        residual -= step_size * product
        if mean_squares is not None:
            scale = np.maximum(scale - step_size * squared_norms, min_scale)
        preconditioned_residual = apply_preconditioner(residual)
        previous_squared_norms = squared_norms
        squared_norms = compute_inner_products(residual, preconditioned_residual)
        relative_residual = float(np.sqrt(_divide_or_zero(np.abs(squared_norms), scale).max()))
        if relative_residual <= tol:
            break
        norm_ratios = _divide_or_zero(squared_norms, previous_squared_norms)
        direction = preconditioned_residual + norm_ratios * direction
    return SolverResult(beta, n_iter, relative_residual)
