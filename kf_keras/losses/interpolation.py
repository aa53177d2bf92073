"""The paper's losses ρ and e₂, which compare the interpolant of a subset c with the batch b."""

from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.losses.checks import mask_invalid_with_nan, prepare_regression_inputs


def _solve_coefficients(
    gram: Tensor, targets: Tensor, subset: Tensor, nugget: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (K_cc + nugget I)⁻¹ Y_c, with 0 outside `subset`, and whether the solve succeeded."""
    # A row outside the subset becomes a row of the identity, which keeps the shapes static.
    row_mask, column_mask = subset[..., :, None], subset[..., None, :]
    diagonal = (nugget * row_mask + (1.0 - row_mask)) * backend.make_identity(ops.shape(gram)[-1])
    matrix = gram * (row_mask * column_mask) + diagonal
    rhs = targets * row_mask + ops.zeros_like(diagonal[..., :1])
    return backend.solve_positive_definite(matrix, rhs)


def compute_interpolation_errors(
    gram: Tensor, targets: Tensor, subset: Tensor, nugget: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute each row's term of e₂ (equation 1.3).

    Args:
        gram: Gram matrices K of shape (..., n, n).
        targets: Targets Y of shape (..., n, k).
        subset: A float mask of shape (..., n) that is 1.0 for the rows of the subset c.
        nugget: The value that is added to the diagonal of K_cc.

    Returns:
        The squared errors, of shape (..., n), and whether each solve succeeded, of shape (...).
    """
    coefficients, is_solved = _solve_coefficients(gram, targets, subset, nugget)
    residuals = backend.matmul(gram, coefficients) - targets
    return ops.sum(residuals * residuals, axis=-1), is_solved


def compute_squared_rkhs_norm(
    gram: Tensor, targets: Tensor, subset: Tensor, nugget: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute Y_cᵀ K_cc⁻¹ Y_c, the squared RKHS norm of the interpolant of a subset c.

    Args:
        gram: Gram matrices K of shape (..., n, n).
        targets: Targets Y of shape (..., n, k). The norms of the k columns are summed.
        subset: A float mask of shape (..., n) that is 1.0 for the rows of the subset c.
        nugget: The value that is added to the diagonal of K_cc.

    Returns:
        The squared norms, and whether each solve succeeded, both of shape (...).
    """
    coefficients, is_solved = _solve_coefficients(gram, targets, subset, nugget)
    return ops.sum(coefficients * targets, axis=(-2, -1)), is_solved


def rho(gram: Tensor, targets: Tensor, subset: Tensor, nugget: float = 0.0) -> Tensor:
    """Compute ρ = 1 - Y_cᵀ K_cc⁻¹ Y_c / Yᵀ K⁻¹ Y, the paper's equation 1.2.

    Args:
        gram: The Gram matrix K of the batch, of shape (n, n).
        targets: Y, of shape (n,) or (n, k). The quadratic forms are summed over the columns.
        subset: A mask of shape (n,) that is 1 for the rows of the half c and 0 for the others.
        nugget: The value that is added to the diagonal of K.

    Returns:
        A float32 scalar, which is NaN if K is singular in float32.

    Raises:
        ValueError: If the shapes do not match, `subset` is not binary, or `nugget` is negative.
    """
    gram, targets, subset = prepare_regression_inputs(gram, targets, subset, nugget)
    norms, is_solved = compute_squared_rkhs_norm(
        gram, targets, ops.stack([subset, ops.ones_like(subset)]), nugget
    )
    relative_difference = ops.divide_no_nan(norms[1] - norms[0], norms[1])
    return mask_invalid_with_nan(relative_difference, ops.all(is_solved))


def e2(gram: Tensor, targets: Tensor, subset: Tensor, nugget: float = 0.0) -> Tensor:
    """Compute e₂ = |Y - K_bc K_cc⁻¹ Y_c|², the paper's equation 1.3.

    Args:
        gram: The Gram matrix K of the batch b, of shape (n, n).
        targets: Y, of shape (n,) or (n, k).
        subset: A mask of shape (n,) that is 1 for the rows of the half c and 0 for the others.
        nugget: The value that is added to the diagonal of K_cc.

    Returns:
        A float32 scalar, which is NaN if K_cc is singular in float32.

    Raises:
        ValueError: If the shapes do not match, `subset` is not binary, or `nugget` is negative.
    """
    gram, targets, subset = prepare_regression_inputs(gram, targets, subset, nugget)
    errors, is_solved = compute_interpolation_errors(gram, targets, subset, nugget)
    return mask_invalid_with_nan(ops.sum(errors), is_solved)
