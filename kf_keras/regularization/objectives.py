"""The KF objectives. Each computes the errors of several layers with one batched solve.

Shapes: l layers, g groups of 2m rows, and d features. D is the matrix of squared distances between
the rows of a group, and s is the bandwidth in K = exp(-s D / mean(D)).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from kf_keras import losses
from kf_keras.backend import Tensor
from kf_keras.kernels import RadialKernel
from kf_keras.losses.holdout_error import HoldoutErrors, compute_holdout_errors
from kf_keras.regularization.split_targets import SplitTargets


class TermInput(NamedTuple):
    """The features and settings of one KF term, that is, of one call of a KF layer.

    Attributes:
        features: This replica's pooled features (n, d).
        channel: The `Fork.channel` of the features, or `None` if they have no gradient.
        source_description: The origin of `features`, for error messages.
        objective: A key of `OBJECTIVES`.
        kernel: The kernel, without a width.
        bandwidth: The scalar s.
        first_spread: For the "literal" objective, the variable that stores mean(D) of the first
            batch. Otherwise `None`.
        nugget: Added to the diagonal of the Gram matrix.
        weight: The coefficient of the term in the loss, or its schedule.
        warmup_steps: The number of initial training steps in which the coefficient is 0.
    """

    features: Tensor
    channel: Tensor | None
    source_description: str
    objective: str
    kernel: RadialKernel
    bandwidth: Tensor
    first_spread: keras.Variable | None
    nugget: float
    weight: float | keras.optimizers.schedules.LearningRateSchedule
    warmup_steps: int


def compute_group_bandwidths(
    bandwidth: Tensor, first_spread: keras.Variable | None, spreads: Tensor
) -> Tensor:
    """Compute s for each group.

    Args:
        bandwidth: The layer's scalar s.
        first_spread: If not `None`, s is rescaled so that γ = s / mean(D) does not depend on the
            batch. While this variable is 0, it is assigned the mean of `spreads`.
        spreads: mean(D) of each group (g, 1, 1).

    Returns:
        The bandwidths (g, 1, 1), or (1, 1, 1) if `first_spread` is `None`.
    """
    if first_spread is None:
        return ops.reshape(bandwidth, (1, 1, 1))
    stored_spread = ops.convert_to_tensor(first_spread)
    spread = ops.stop_gradient(ops.where(stored_spread > 0, stored_spread, ops.mean(spreads)))
    first_spread.assign(spread)
    return bandwidth * ops.divide_no_nan(spreads, spread)


def _stack_nuggets(inputs: Sequence[TermInput]) -> Tensor:
    return ops.convert_to_tensor([term_input.nugget for term_input in inputs], "float32")


def _compute_l2_errors(
    inputs: Sequence[TermInput], features: Tensor, targets: SplitTargets
) -> HoldoutErrors:
    """Compute the mean squared error of the scored rows when each half predicts the other."""
    return compute_holdout_errors(
        features,
        ops.stack([term_input.bandwidth for term_input in inputs]),
        _stack_nuggets(inputs),
        targets.centered,
        targets.split.active,
        targets.scored_weights,
        inputs[0].kernel,
    )


def _compute_errors_from_gram(
    compute_errors: Callable[[Tensor, SplitTargets, Tensor], tuple[Tensor, Tensor]],
    inputs: Sequence[TermInput],
    features: Tensor,
    targets: SplitTargets,
) -> HoldoutErrors:
    """Evaluate an objective that is a function of the Gram matrices.

    Args:
        compute_errors: Takes Gram matrices (l, g, 2m, 2m), `targets` and nuggets (l, 1, 1, 1).
            Returns the errors (l,), and whether each system (l, g) was solved.
        inputs: The settings of the l terms.
        features: The features in split order (l, g, 2m, d).
        targets: The targets in split order.
    """
    distances, spreads = losses.compute_scaled_distances(features, targets.split.active)
    bandwidths = [
        compute_group_bandwidths(term_input.bandwidth, term_input.first_spread, layer_spreads)
        for term_input, layer_spreads in zip(inputs, ops.unstack(spreads), strict=True)
    ]
    gram = inputs[0].kernel.profile(ops.stack(bandwidths) * distances)
    errors, is_solved = compute_errors(gram, targets, _stack_nuggets(inputs)[:, None, None, None])
    mean_spreads = ops.mean(ops.stop_gradient(spreads), (1, 2, 3))
    return HoldoutErrors(errors, ops.cast(ops.all(is_solved, axis=1), "float32"), mean_spreads)


def _make_first_half_mask(active_mask: Tensor) -> Tensor:
    """Return `active_mask` (g, 2m) with the second half of each group set to 0."""
    group_size = ops.shape(active_mask)[1]
    is_first_half = ops.arange(group_size, dtype="int32") < group_size // 2
    return active_mask * ops.cast(is_first_half, "float32")


def _compute_rho(gram: Tensor, targets: SplitTargets, nuggets: Tensor) -> tuple[Tensor, Tensor]:
    """Compute equation 1.2, averaged over the two halves and the groups."""
    active_mask = targets.split.active
    first_half_mask = _make_first_half_mask(active_mask)
    subset_masks = ops.stack([first_half_mask, active_mask - first_half_mask, active_mask], axis=1)
    norms, is_solved = losses.compute_squared_rkhs_norm(
        gram[:, :, None], targets.centered[:, None], subset_masks, nuggets[..., None]
    )
    rho = ops.divide_no_nan(norms[..., 2] - (norms[..., 0] + norms[..., 1]) / 2, norms[..., 2])
    return ops.mean(rho, axis=1), ops.all(is_solved, axis=-1)


def _compute_literal_errors(
    gram: Tensor, targets: SplitTargets, nuggets: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute equation 2.4: the first half predicts the raw targets, and the errors are summed."""
    active_mask = targets.split.active
    row_errors, is_solved = losses.compute_interpolation_errors(
        gram, targets.raw, _make_first_half_mask(active_mask), nuggets
    )
    weights = ops.divide_no_nan(targets.weights * ops.sum(active_mask), ops.sum(targets.weights))
    return ops.sum(row_errors * weights, axis=(1, 2)), is_solved


OBJECTIVES: dict[str, Callable[[Sequence[TermInput], Tensor, SplitTargets], HoldoutErrors]] = {
    "l2": _compute_l2_errors,
    "rho": functools.partial(_compute_errors_from_gram, _compute_rho),
    "literal": functools.partial(_compute_errors_from_gram, _compute_literal_errors),
}
"""Each function takes l inputs with the same kernel, their features (l, g, 2m, d), and targets."""
