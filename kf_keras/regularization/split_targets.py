"""Gathers a batch's targets and features by the indices of a random split.

A split has g groups. Each group has 2m entries, of which the first m are one half.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
from keras import ops

from kf_keras import backend, losses
from kf_keras.backend import Tensor
from kf_keras.losses import scaling
from kf_keras.losses.holdout_error import reshape_to_halves
from kf_keras.losses.split import Split, draw_noise, split_batch
from kf_keras.regularization.targets import Targets


class SplitTargets(NamedTuple):
    """The targets of a batch, in split order.

    Attributes:
        split: The row indices (g, 2m), and the mask of the active entries.
        raw: The target values or one-hot classes (g, 2m, k).
        centered: `raw` minus the mean of its group. Regression targets are also standardized.
        weights: The sample weights (g, 2m), with 0 for inactive entries.
        scored_weights: `weights`, with 0 for the rows that are not scored.
        counts: The number of scored rows, the number of active rows, and the sum of `weights` (3,).
    """

    split: Split
    raw: Tensor
    centered: Tensor
    weights: Tensor
    scored_weights: Tensor
    counts: Tensor


def draw_split_targets(
    targets: Targets, seed: int | keras.random.SeedGenerator, group_count: int | None = None
) -> SplitTargets:
    """Draw a split of the batch, and gather `targets` by its indices.

    Args:
        targets: The targets of the batch.
        seed: An integer, or a generator for a new split at each call.
        group_count: The number of groups, g. By default, it depends on the batch size.

    Returns:
        The targets in split order, without a gradient.
    """
    values, classes, weights = (
        None if tensor is None else ops.stop_gradient(tensor)
        for tensor in (targets.values, targets.classes, targets.weights)
    )
    noise = draw_noise(targets.row_count, seed)
    return _gather_targets(
        noise, values, classes, weights, targets.class_count, targets.is_standardized, group_count
    )


@backend.jit_compile_in_tf_graph
def _gather_targets(
    noise: Tensor,
    values: Tensor | None,
    classes: Tensor | None,
    weights: Tensor | None,
    class_count: int | None,
    is_standardized: bool,
    group_count: int | None,
) -> SplitTargets:
    """Compute the part of `draw_split_targets` that is deterministic given `noise`."""
    split = split_batch(noise, classes, None if weights is None else weights > 0, group_count)
    indices, active_mask, _ = split
    half_masks = reshape_to_halves(active_mask)
    if classes is None:
        has_other_half = ops.flip(ops.max(half_masks, axis=-1, keepdims=True), 1)
        scored_mask = half_masks * has_other_half
    else:
        classes = backend.take_rows(classes, indices)
        scored_mask = losses.compute_scored_mask(reshape_to_halves(classes), half_masks)
    scored_mask = ops.reshape(scored_mask, ops.shape(active_mask))
    if values is None:
        raw = losses.encode_one_hot(classes, class_count)
    else:
        raw = backend.take_rows(values, indices)
    normalize_rows = scaling.standardize_rows if is_standardized else scaling.center_rows
    centered = normalize_rows(raw, active_mask)
    weights = active_mask if weights is None else active_mask * backend.take_rows(weights, indices)
    counts = ops.stack([ops.sum(tensor) for tensor in (scored_mask, active_mask, weights)])
    return SplitTargets(split, raw, centered, weights, scored_mask * weights, counts)


def gather_split_features(
    layer_features: Sequence[Tensor], split: Split, row_count: Tensor
) -> Tensor:
    """Gather the features of several layers by the indices of `split`.

    Args:
        layer_features: The features (n, d) of each of l layers. The widths d may differ.
        split: A split of the n rows.
        row_count: The number of rows, n.

    Returns:
        The features (l, g, 2m, largest d), padded with zeros.
    """
    # With dynamic shapes, the reshape fails for any other row count.
    layer_features = [
        ops.reshape(features, (row_count, ops.shape(features)[1])) for features in layer_features
    ]
    if len(layer_features) == 1:
        return backend.take_permuted_rows(
            layer_features[0], ops.expand_dims(split.indices, 0), split.slots
        )
    max_width = max(features.shape[1] for features in layer_features)
    padded_features = [
        ops.pad(features, [(0, 0), (0, max_width - features.shape[1])])
        for features in layer_features
    ]
    return ops.stack(
        [
            backend.take_permuted_rows(features, split.indices, split.slots)
            for features in padded_features
        ]
    )
