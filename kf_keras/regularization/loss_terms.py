"""Computes the weighted KF terms of one forward pass from its features and targets."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor, convert_to_float32
from kf_keras.losses import scaling
from kf_keras.losses.holdout_error import HoldoutErrors
from kf_keras.regularization.gradient_bound import (
    GRADIENT_DAMPING_THRESHOLD,
    make_channel_gradients,
)
from kf_keras.regularization.metrics import TermStatistics
from kf_keras.regularization.objectives import OBJECTIVES, TermInput
from kf_keras.regularization.split_targets import (
    SplitTargets,
    draw_split_targets,
    gather_split_features,
)
from kf_keras.regularization.step_context import ForwardPassSeed
from kf_keras.regularization.targets import Targets

# Features are padded to a common width for a batched solve. Above this width, the padding would
# cost more than the batching saves.
_MAX_BATCHED_FEATURE_COUNT = 2048


class LossTerms(NamedTuple):
    """The t KF terms of one forward pass.

    Attributes:
        input_indices: For each term, the index of its `TermInput`. Batching reorders the terms.
        values: The scalar, weighted terms.
        statistics: The `TermStatistics`, with one row for each term.
    """

    input_indices: list[int]
    values: list[Tensor]
    statistics: Tensor


def compute_loss_terms(
    inputs: Sequence[TermInput], targets: Targets, seed: ForwardPassSeed
) -> LossTerms:
    """Draw one split of the global batch, and compute a term for each of `inputs`.

    Args:
        inputs: The features and settings of each call of a KF layer.
        targets: This replica's targets.
        seed: The seed of the split, which also counts the steps for warmups and schedules.

    Returns:
        The terms and their metrics, which are equal on all replicas.

    Raises:
        ValueError: The features and the targets have different static row counts.
    """
    _check_row_counts(inputs, targets)
    targets = targets.gather_global_batch()
    global_features = [backend.gather_global_batch(term_input.features) for term_input in inputs]

    split_targets = draw_split_targets(targets, seed)
    input_indices: list[int] = []
    batched_errors = []
    for indices in _group_compatible_inputs(inputs):
        input_indices += indices
        features = gather_split_features(
            [global_features[index] for index in indices], split_targets.split, targets.row_count
        )
        compute_errors = OBJECTIVES[inputs[indices[0]].objective]
        batched_errors.append(
            compute_errors([inputs[index] for index in indices], features, split_targets)
        )
    if len(batched_errors) == 1:
        errors = batched_errors[0]
    else:
        errors = HoldoutErrors(*map(ops.concatenate, zip(*batched_errors, strict=True)))

    loss_unit = 1.0 if targets.loss is None else _compute_loss_unit(targets.loss, split_targets)
    weights = [_compute_weight(inputs[index], seed, loss_unit) for index in input_indices]
    detached_errors = errors._replace(values=ops.stop_gradient(errors.values))
    values, weights, channel_gradients, statistics = _weight_errors(
        detached_errors, ops.stack(weights), split_targets.counts
    )
    channels = [inputs[index].channel for index in input_indices]
    terms = _attach_term_gradients(values, errors.values, weights, channels, channel_gradients)
    return LossTerms(input_indices, ops.unstack(terms, len(input_indices)), statistics)


def _attach_term_gradients(
    values: Tensor,
    errors: Tensor,
    weights: Tensor,
    channels: Sequence[Tensor | None],
    channel_gradients: Tensor,
) -> Tensor:
    """Return `values` (t,), with the gradient of `weights * errors`, and those of `channels`."""
    indices = [index for index, channel in enumerate(channels) if channel is not None]

    def compute_gradients(upstream: Tensor, saved_tensors: Sequence[Tensor]) -> list[Tensor]:
        saved_weights, *saved_gradients = saved_tensors
        return [upstream * saved_weights, *saved_gradients]

    gradient_rows = ops.unstack(channel_gradients, len(channels))
    return backend.attach_gradient(
        values,
        [errors, *(channels[index] for index in indices)],
        compute_gradients,
        [weights, *(gradient_rows[index] for index in indices)],
    )


def _check_row_counts(inputs: Sequence[TermInput], targets: Targets) -> None:
    for term_input in inputs:
        row_count, label_count = term_input.features.shape[0], targets.row_count
        if isinstance(row_count, int) and isinstance(label_count, int) and row_count != label_count:
            raise ValueError(
                f"KF needs one row of features for each label, but {term_input.source_description} "
                f"has {row_count} rows for {label_count} labels. Choose a layer whose first axis "
                "is the batch axis."
            )


def _group_compatible_inputs(inputs: Sequence[TermInput]) -> list[list[int]]:
    """Return the indices of `inputs`, with one list for each batched solve."""
    indices_by_key = defaultdict(list)
    for index, term_input in enumerate(inputs):
        width = term_input.features.shape[1]
        can_batch = bool(width) and width <= _MAX_BATCHED_FEATURE_COUNT
        key = term_input.objective, term_input.kernel, None if can_batch else index
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def _compute_weight(term_input: TermInput, seed: ForwardPassSeed, loss_unit: Tensor) -> Tensor:
    """Return the scalar coefficient of a term, given the `seed` of the forward pass."""
    weight, step_count = term_input.weight, seed.step_count
    if callable(weight):
        weight = convert_to_float32(weight(step_count))
    if term_input.warmup_steps:
        weight = weight * ops.cast(step_count >= term_input.warmup_steps, "float32")
    # The literal objective uses raw targets, so its error already has their unit.
    return convert_to_float32(weight * (1.0 if term_input.objective == "literal" else loss_unit))


@backend.jit_compile_in_tf_graph
def _weight_errors(
    errors: HoldoutErrors, weights: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Multiply `errors` by `weights` (t,), given the `counts` of `SplitTargets`.

    Returns:
        The terms (t,), their derivatives with respect to the errors (t,), the gradients of their
        channels (t, 1), and the `statistics` of `LossTerms`.
    """
    scored_count, row_count, total_sample_weight = ops.unstack(counts, 3)
    # Sample weights scale Keras's loss. Scaling the KF terms too keeps the ratio of the two.
    weights = weights * errors.is_solved * ops.divide_no_nan(total_sample_weight, row_count)
    mean_distances, ones = errors.mean_squared_distances, ops.ones_like(weights)
    statistics = TermStatistics(
        error_total=errors.values * (errors.is_solved * scored_count),
        error_count=errors.is_solved * scored_count,
        scored_count=scored_count * ones,
        row_count=row_count * ones,
        failure_count=1 - errors.is_solved,
        mean_distance_total=mean_distances,
        bounded_count=ops.cast(mean_distances < GRADIENT_DAMPING_THRESHOLD, "float32"),
        term_count=ones,
    )
    channel_gradients = make_channel_gradients(mean_distances)
    return weights * errors.values, weights, channel_gradients, ops.stack(list(statistics), axis=1)


def _compute_loss_unit(loss: Callable[[Tensor, Tensor], Tensor], targets: SplitTargets) -> Tensor:
    """Return the `loss` of predicting the batch mean, minus that of an exact prediction.

    Predicting the mean has a KF error of 1, so this factor converts the error to the loss's unit.
    """
    active_mask = ops.reshape(targets.split.active, (-1,))
    y = ops.reshape(targets.raw, (-1, ops.shape(targets.raw)[-1]))
    deviations = scaling.center_rows(y, active_mask)
    mean = (y - deviations)[:1] + 0 * y  # The first entry is active unless none is.
    y = mean + deviations
    excess_loss = ops.mean(convert_to_float32(loss(y, mean)) - convert_to_float32(loss(y, y)))
    excess_loss = ops.divide_no_nan(excess_loss, ops.mean(active_mask))
    # A custom loss may not treat its second argument as a prediction of y. The unit is then 1.
    is_valid = ops.isfinite(excess_loss) & (excess_loss > 0)
    return ops.stop_gradient(ops.where(is_valid, excess_loss, 1.0))
