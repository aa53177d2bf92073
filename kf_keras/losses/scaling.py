"""Centering and scaling of the active rows of a batch, in float32."""

from keras import ops

from kf_keras.backend import Tensor


def center_rows(x: Tensor, active: Tensor) -> Tensor:
    """Subtract the mean of the active rows.

    Args:
        x: A tensor of shape (..., n, d).
        active: A mask of shape (..., n) that is 1.0 for active rows and 0.0 for the others.

    Returns:
        A tensor of shape (..., n, d), with 0 in the inactive rows.
    """
    active = active[..., None]
    # Subtracting one row first preserves small differences around a large offset exactly.
    x = (x - x[..., :1, :]) * active
    column_sums = ops.sum(x, axis=-2, keepdims=True)
    return (x - ops.divide_no_nan(column_sums, ops.sum(active, axis=-2, keepdims=True))) * active


def scale_to_unit_range(x: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """Center the active rows, and divide them by their largest magnitude.

    Without this scaling, the squares of extreme values would overflow or underflow in float32.

    Args:
        x: A tensor of shape (..., n, d).
        active: The mask of active rows, of shape (..., n).

    Returns:
        The scaled rows, of shape (..., n, d), and the factor that was applied, of shape
        (..., 1, 1). The factor is 0 if the active rows are all equal.
    """
    x = center_rows(x, active)
    max_magnitude = ops.max(ops.abs(x), axis=(-2, -1), keepdims=True)
    scale = ops.where(max_magnitude > 1e-30, 1 / max_magnitude, 0.0)
    return x * scale, scale


def standardize_rows(x: Tensor, active: Tensor) -> Tensor:
    """Center the active rows, and scale them to a total variance of 1.

    Args:
        x: A tensor of shape (..., n, d).
        active: The mask of active rows, of shape (..., n).

    Returns:
        A tensor of shape (..., n, d), which is 0 if the active rows are all equal.
    """
    x, _ = scale_to_unit_range(x, active)
    variance = ops.divide_no_nan(ops.sum(x * x, axis=(-2, -1)), ops.sum(active, axis=-1))
    return ops.divide_no_nan(x, ops.sqrt(variance)[..., None, None])
