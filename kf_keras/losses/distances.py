"""Scale-invariant pairwise squared distances D, with a custom gradient."""

from typing import Any

from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.kernels import squared_distances
from kf_keras.losses.scaling import scale_to_unit_range


def _make_diagonal_matrix(diagonal: Tensor) -> Tensor:
    return diagonal[..., None] * backend.make_identity(ops.shape(diagonal)[-1])


@backend.define_custom_gradient
def _compute_active_distances(
    features: Tensor, active: Tensor, points: Tensor, scale: Tensor
) -> Any:
    """Return D between the active `points`, and propagate its gradient to `features`.

    `points` are the centered `features` multiplied by `scale`.
    """
    pair_mask = active[..., :, None] * active[..., None, :] - _make_diagonal_matrix(active)
    distances = squared_distances(points, points) * pair_mask

    # D is symmetric and translation-invariant, so its gradient needs only one matrix product.
    def compute_gradients(upstream: Tensor) -> tuple[Tensor, ...]:
        pair_weights = (upstream + ops.swapaxes(upstream, -1, -2)) * (pair_mask * (2 * scale))
        laplacian = _make_diagonal_matrix(ops.sum(pair_weights, axis=-1)) - pair_weights
        return backend.matmul(laplacian, points), *map(ops.zeros_like, (active, points, scale))

    return distances, compute_gradients


def compute_scaled_distances(features: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the squared distances D between the active rows, relative to their mean.

    Args:
        features: A float32 tensor of shape (..., n, d).
        active: The mask of active rows, of shape (..., n).

    Returns:
        2 D / mean(D), of shape (..., n, n), and mean(D) in the units of `features`, of shape
        (..., 1, 1).
    """
    points, scale = scale_to_unit_range(ops.stop_gradient(features), active)
    distances = _compute_active_distances(features, active, points, scale)
    pair_count = ops.square(ops.sum(active, axis=-1))[..., None, None]
    mean = ops.sum(distances, axis=(-2, -1), keepdims=True) * ops.divide_no_nan(1.0, pair_count)
    return distances * ops.divide_no_nan(2.0, mean), ops.divide_no_nan(mean, scale * scale)
