"""The KF hold-out error, in which each half of a group predicts the other, and its gradient.

The computations before and after each solve are single functions that XLA can fuse, with at most
one large matrix product and no large transpose. Shapes use l for the number of layers, g for the
number of groups, and m for the number of slots in a half. D is the matrix of squared distances,
and s is the bandwidth.
"""

from typing import Any, NamedTuple

from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.kernels import RadialKernel
from kf_keras.losses.scaling import scale_to_unit_range


class HoldoutErrors(NamedTuple):
    """The result of `compute_holdout_errors`. Each field has shape (l,).

    Attributes:
        values: The error of each layer.
        is_solved: 1.0, or 0.0 if a factorization failed, which invalidates the layer's error and
            its gradient.
        mean_squared_distances: mean(D), in the units of the features.
    """

    values: Tensor
    is_solved: Tensor
    mean_squared_distances: Tensor


class _Geometry(NamedTuple):
    """Intermediate results that the error and its gradient share.

    Attributes:
        points: The centered features multiplied by `scale`, of shape (l, g, 2m, d).
        scale: The factor that maps the centered features into [-1, 1], of shape (l, g, 1, 1).
        sum_of_squares: The sum of the squared points, which is mean(D) times half their number.
        distance_factor: 2 s / mean(D), of shape (l, g, 1, 1).
        scaled_distances: `distance_factor` times D, of shape (l, g, 2m, 2m). This is the argument
            of the kernel's profile.
    """

    points: Tensor
    scale: Tensor
    sum_of_squares: Tensor
    distance_factor: Tensor
    scaled_distances: Tensor


def reshape_to_halves(x: Tensor, axis: int = 1) -> Tensor:
    """Separate the two halves of each group.

    Args:
        x: A tensor whose axis `axis` has 2m slots.
        axis: A non-negative axis.

    Returns:
        `x`, with that axis reshaped to (2, m).
    """
    shape = ops.shape(x)
    return ops.reshape(x, (*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]))


def _extract_blocks(matrix: Tensor, is_off_diagonal: bool) -> Tensor:
    """Stack two blocks of `matrix` (l, g, 2m, 2m), one for each half's rows, as (l, g, 2, m, m)."""
    blocks = [ops.split(rows, 2, axis=3) for rows in ops.split(matrix, 2, axis=2)]
    return ops.stack([blocks[0][is_off_diagonal], blocks[1][not is_off_diagonal]], axis=2)


def _swap_halves(x: Tensor) -> Tensor:
    """Exchange the two halves of `x`, of shape (..., 2, m, k)."""
    return ops.flip(x, -3)


def _expand_to_rank(layer_values: Tensor, rank: int = 5) -> Tensor:
    """Reshape `layer_values` from (l,) to (l, 1, ..., 1), for broadcasting."""
    return ops.reshape(layer_values, (-1, *[1] * (rank - 1)))


@backend.jit_compile_in_tf_graph
def _build_linear_systems(
    features: Tensor,
    bandwidths: Tensor,
    nuggets: Tensor,
    targets: Tensor,
    active: Tensor,
    kernel: RadialKernel,
) -> tuple[_Geometry, Tensor, Tensor]:
    """Return the geometry, and K_cc + nugget I and Y_c for each half c."""
    points, scale = scale_to_unit_range(features, active)
    inner_products = backend.matmul(points, points, transpose_b=True)
    # Reading the squared norms from the product makes the diagonal of D exactly 0.
    squared_norms = backend.get_diagonal(inner_products)
    sum_of_squares = ops.sum(squared_norms, axis=2)[..., None, None]
    active_count = ops.sum(active, axis=1)[:, None, None]
    distance_factor = _expand_to_rank(bandwidths, 4) * ops.divide_no_nan(
        active_count, sum_of_squares
    )
    distances = squared_norms[..., None] + squared_norms[..., None, :] - 2 * inner_products
    scaled_distances = distance_factor * ops.maximum(distances, 0.0)

    # An inactive row becomes a row of the identity, which keeps the shapes static.
    half_masks = reshape_to_halves(active)
    row_mask, column_mask = half_masks[..., None], half_masks[..., None, :]
    diagonal = row_mask * _expand_to_rank(nuggets) + (1 - row_mask)
    grams = kernel.profile(_extract_blocks(scaled_distances, is_off_diagonal=False))
    identity = backend.make_identity(ops.shape(row_mask)[-2])
    matrices = grams * (row_mask * column_mask) + diagonal * identity
    rhs = reshape_to_halves(targets) * row_mask + ops.zeros_like(diagonal)
    geometry = _Geometry(points, scale, sum_of_squares, distance_factor, scaled_distances)
    return geometry, matrices, rhs


@backend.jit_compile_in_tf_graph
def _evaluate_predictions(
    geometry: _Geometry,
    factor: Tensor,
    coefficients: Tensor,
    targets: Tensor,
    active: Tensor,
    weights: Tensor,
    kernel: RadialKernel,
) -> tuple[HoldoutErrors, Tensor, Tensor, Tensor]:
    """Predict each half from the other, and compute the errors.

    Returns:
        The errors; `coefficients`, with 0 for the layers whose factorization failed; and the
        gradients of the errors with respect to the predictions and to the coefficients.
    """
    is_solved = ops.all(backend.is_valid_cholesky(factor), axis=(1, 2))
    coefficients = ops.where(_expand_to_rank(is_solved), coefficients, 0.0)
    cross_grams = kernel.profile(_extract_blocks(geometry.scaled_distances, is_off_diagonal=True))
    residuals = backend.matmul(cross_grams, _swap_halves(coefficients)) - reshape_to_halves(targets)
    normalized_weights = reshape_to_halves(ops.divide_no_nan(weights, ops.sum(weights)))
    grad_predictions = 2 * normalized_weights[..., None] * residuals
    row_mask = reshape_to_halves(active)[..., None]
    grad_coefficients = backend.matmul(cross_grams, _swap_halves(grad_predictions)) * row_mask

    active_count = ops.sum(active, axis=1)[:, None, None]
    mean_distance = ops.divide_no_nan(2 * geometry.sum_of_squares, active_count)
    errors = HoldoutErrors(
        ops.sum(grad_predictions * residuals, axis=(1, 2, 3, 4)) / 2,
        ops.cast(is_solved, "float32"),
        ops.mean(ops.divide_no_nan(mean_distance, geometry.scale * geometry.scale), axis=(1, 2, 3)),
    )
    return errors, coefficients, grad_predictions, grad_coefficients


@backend.jit_compile_in_tf_graph
def _backpropagate_through_kernel(
    upstream: Tensor,
    geometry: _Geometry,
    bandwidths: Tensor,
    is_solved: Tensor,
    coefficients: Tensor,
    grad_predictions: Tensor,
    grad_rhs: Tensor,
    kernel: RadialKernel,
) -> tuple[Tensor, Tensor]:
    """Return the gradients with respect to the features and the bandwidths."""
    points, scale, sum_of_squares, distance_factor, scaled_distances = geometry
    grad_rhs = ops.where(_expand_to_rank(is_solved) > 0, grad_rhs, 0.0)

    # The gradient with respect to the block K_ab is left_factors_ab coefficients_bᵀ. K is
    # symmetric, so the same product also adds the transposed gradient. Both factors are 0 in
    # inactive rows.
    same_half_mask = backend.make_identity(2)[:, :, None, None]
    off_diagonal_factors = (1 - same_half_mask) * grad_predictions[:, :, :, None]
    left_factors = off_diagonal_factors - same_half_mask * grad_rhs[:, :, :, None]
    right_factors = ops.stack([coefficients] * 2, axis=3)
    grad_gram = backend.matmul(
        ops.concatenate([left_factors, right_factors], -1),
        ops.swapaxes(ops.concatenate([right_factors, left_factors], -1), 2, 3),
        transpose_b=True,
    )
    grad_gram = ops.reshape(ops.swapaxes(grad_gram, 3, 4), ops.shape(scaled_distances))
    profile_derivatives = backend.compute_value_and_gradient(
        lambda distances: ops.sum(kernel.profile(distances)), scaled_distances
    )[1]
    grad_distances = ops.where(scaled_distances > 0, grad_gram * profile_derivatives, 0.0)

    # `distance_factor` is proportional to s and to 1 / `sum_of_squares`.
    grad_log_factor = ops.sum(grad_distances * scaled_distances, axis=(2, 3), keepdims=True) / 2
    diagonal = distance_factor * ops.sum(grad_distances, -1, keepdims=True)
    diagonal = diagonal - ops.divide_no_nan(grad_log_factor, sum_of_squares)
    grad_points = diagonal * points - distance_factor * backend.matmul(grad_distances, points)

    grad_bandwidths = upstream * ops.divide_no_nan(ops.sum(grad_log_factor, (1, 2, 3)), bandwidths)
    return 2 * _expand_to_rank(upstream, 4) * scale * grad_points, grad_bandwidths


def compute_holdout_errors(
    features: Tensor,
    bandwidths: Tensor,
    nuggets: Tensor,
    targets: Tensor,
    active: Tensor,
    weights: Tensor,
    kernel: RadialKernel,
) -> HoldoutErrors:
    """Compute the weighted mean of |P_i - Y_i|², where P_o = K_oc (K_cc + nugget I)⁻¹ Y_c.

    Each half c predicts the other half o of its group. The errors can be differentiated once, with
    respect to `features`, `bandwidths` and `targets`.

    Args:
        features: A tensor of shape (l, g, 2m, d).
        bandwidths: Each layer's s in K = profile(2 s D / mean(D)), of shape (l,).
        nuggets: Each layer's nugget, of shape (l,).
        targets: The centered targets Y, of shape (g, 2m, k).
        active: A mask of shape (g, 2m) that is 1.0 for active rows and 0.0 for the others.
        weights: Row weights of shape (g, 2m), with 0.0 for the rows that are not scored.
        kernel: The kernel that provides the profile.

    Returns:
        The error of each layer, with its solve status and mean(D).
    """
    differentiable_inputs = [features, bandwidths, targets]
    features, bandwidths, nuggets, weights, targets = map(
        ops.stop_gradient, (features, bandwidths, nuggets, weights, targets)
    )
    geometry, matrices, rhs = _build_linear_systems(
        features, bandwidths, nuggets, targets, active, kernel
    )
    factor = backend.compute_cholesky(matrices)
    errors, coefficients, grad_predictions, grad_coefficients = _evaluate_predictions(
        geometry, factor, backend.solve_cholesky(factor, rhs), targets, active, weights, kernel
    )

    def compute_gradients(upstream: Tensor, saved_tensors: Any) -> tuple[Tensor, ...]:
        factor, grad_coefficients, *forward_results, grad_predictions = saved_tensors
        grad_rhs = backend.solve_cholesky(factor, grad_coefficients)
        grad_targets = ops.sum(_expand_to_rank(upstream) * (grad_rhs - grad_predictions), axis=0)
        group_count, _, half_size, column_count = ops.shape(grad_targets)
        grad_features, grad_bandwidths = _backpropagate_through_kernel(
            upstream, *forward_results, grad_predictions, grad_rhs, kernel
        )
        grad_targets = ops.reshape(grad_targets, (group_count, 2 * half_size, column_count))
        return grad_features, grad_bandwidths, grad_targets

    forward_results = geometry, bandwidths, errors.is_solved, coefficients
    saved_tensors = factor, grad_coefficients, *forward_results, grad_predictions
    values = backend.attach_gradient(
        errors.values, differentiable_inputs, compute_gradients, saved_tensors
    )
    return errors._replace(values=values)
