"""Aligns labels for each token, pixel or time step with a feature map, and samples rows from both.

A grid is the shape of the position axes of a tensor: (steps,) or (height, width), for example.
"""

import functools
from typing import NamedTuple

import keras
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.features import flatten_rows
from kf_keras.keras_utils.private_api import get_keras_mask
from kf_keras.losses.sampling import draw_positions
from kf_keras.regularization.step_context import RecordedFeatures
from kf_keras.regularization.targets import (
    OutputLabels,
    Targets,
    compute_label_mask,
    find_builtin_target_type,
    get_loss_option,
    read_targets,
    resolve_target_type,
)

SAMPLED_POSITION_COUNT = 128
"""The number of positions of the global batch that are the rows of a KF term."""

_CLASS_TARGET_TYPES = ("classes", "probabilities")

type Grid = tuple[int | None, ...]


class PositionLabels(NamedTuple):
    """The labels of an output that has a target for each position.

    Attributes:
        y: The labels (n, *grid, k). For class ids, k is 1.
        target_type: One of `TARGET_TYPES`.
        output_width: The number of channels of the output, if it is known.
        source: The labels as the step received them.
    """

    y: Tensor
    target_type: str
    output_width: int | None
    source: OutputLabels


class PositionSample(NamedTuple):
    """This replica's part of the sampled positions.

    Attributes:
        features: The features (s, d) at the positions.
        targets: Their targets.
    """

    features: Tensor
    targets: Targets


def find_position_labels(labels: OutputLabels, features: RecordedFeatures) -> PositionLabels | None:
    """Move the channel axis of `labels` to the end, or return `None` if they have no positions."""
    if labels.y is None or labels.predictions is None:
        return None
    y, output_shape = ops.convert_to_tensor(labels.y), tuple(labels.predictions.shape)
    rank = len(y.shape)
    if rank <= 2 and len(output_shape) <= 2:
        return None
    has_class_axis = find_builtin_target_type(labels.loss) in _CLASS_TARGET_TYPES
    if not has_class_axis and 2 < rank == len(output_shape) == len(features.tensor.shape) - 1:
        y, output_width = y[..., None], 1  # The model squeezes the channel axis of its output.
    else:
        axis = 1 if features.has_channels_first else -1
        if has_class_axis:
            axis = get_loss_option(labels.loss, "axis") or -1
        output_grid = list(output_shape)
        output_width = output_grid.pop(axis)
        if _are_compatible(tuple(y.shape[1:]), tuple(output_grid[1:])):
            y = y[..., None]
        elif rank <= 2:
            return None
        else:
            y = ops.moveaxis(y, axis, -1)
    target_type = resolve_target_type(
        labels.target_type, labels.loss, _flatten_positions(y), output_width
    )
    return PositionLabels(y, target_type, output_width, labels)


def should_sample_positions(labels: PositionLabels, features: RecordedFeatures) -> bool:
    """Decide whether positions are the rows of the KF term, or else the examples of the batch.

    Raises:
        ValueError: Neither is possible.
    """
    label_grid, grid = tuple(labels.y.shape[1:-1]), _get_feature_grid(features)
    if set(label_grid) == {1}:
        return False
    has_classes = labels.target_type in _CLASS_TARGET_TYPES
    is_pooled = features.layer.pooling != "average" or set(grid) <= {1}
    # The horizon of a forecast is unrelated to the length of the history that the features cover.
    may_be_forecast = len(label_grid) == 1 and not has_classes
    is_aligned = len(grid) == len(label_grid) and all(
        (size == label_size or not may_be_forecast)
        if size is None or label_size is None
        else _is_downsampled(size, label_size)
        for size, label_size in zip(grid, label_grid, strict=True)
    )
    if is_aligned and not is_pooled:
        return True
    if may_be_forecast or (is_pooled and not has_classes):
        return False
    raise ValueError(_describe_misalignment(labels, features))


def read_flattened_targets(labels: PositionLabels) -> Targets:
    """Concatenate the labels of each example's positions into one target."""
    y, weights, source = labels.y, None, labels.source
    if source.sample_weight is not None:
        weights = _broadcast_to_grid(source.sample_weight, y)
        y = ops.where(weights[..., None] > 0, y, ops.zeros_like(y))  # These may be placeholders.
        weights = flatten_rows(weights)
    flat_y, output_width = flatten_rows(y), labels.output_width
    if output_width == y.shape[-1]:
        output_width = flat_y.shape[1]
    return read_targets(
        flat_y, weights, labels.target_type, source.loss, output_width, source.loss_weight
    )


def sample_positions(
    labels: PositionLabels, features: RecordedFeatures, seed: keras.random.SeedGenerator
) -> PositionSample:
    """Draw `SAMPLED_POSITION_COUNT` positions of the feature map, over the global batch.

    Args:
        labels: Labels for which `should_sample_positions` is true.
        features: The feature map.
        seed: A generator that has the same state on all replicas.

    Returns:
        The sample. It has no masked, zero-weight or ignored position, except as a row of weight 0.
    """
    source, feature_map = labels.source, features.tensor
    if features.has_channels_first:
        feature_map = ops.moveaxis(feature_map, 1, -1)
    resize = functools.partial(
        _resize_to_grid, feature_map=feature_map, message=_describe_misalignment(labels, features)
    )
    y = _flatten_positions(resize(labels.y))

    def read_position_values(values: Tensor) -> Tensor:
        return ops.reshape(resize(_broadcast_to_grid(values, labels.y)[..., None]), (-1,))

    mask = ops.ones(ops.shape(y)[:1], "float32")
    if features.mask is not None:
        mask *= ops.reshape(_broadcast_to_grid(features.mask, feature_map), (-1,))
    if (output_mask := get_keras_mask(source.predictions)) is not None:
        mask *= read_position_values(output_mask)
    weights = mask
    label_mask = compute_label_mask(y, labels.target_type, source.loss)
    if labels.target_type == "classes":
        if (labels.output_width or 1) > 1:  # For example, 255 marks the void pixels of Pascal VOC.
            label_mask *= ops.cast(ops.cast(y[:, 0], "int32") < labels.output_width, "float32")
        weights = mask = mask * label_mask
    elif label_mask is not None:
        weights = mask * label_mask
    if source.sample_weight is not None:
        weights = weights * read_position_values(source.sample_weight)

    included_mask = backend.gather_global_batch(weights) > 0
    indices, is_drawn = draw_positions(included_mask, SAMPLED_POSITION_COUNT, seed)
    included_count = ops.sum(ops.cast(included_mask, "float32"))
    # Keras's mean loss counts the zero-weight positions, but not the masked ones. With the same
    # scale, the amount of padding does not change the ratio of the KF term to that loss.
    scale = ops.divide_no_nan(included_count, backend.sum_over_replicas(ops.sum(mask)))
    # The norm of a mean loss's gradient is proportional to 1 / sqrt(row count). Without this
    # factor, the noise of the small sample would dominate the task's gradient and slow training.
    scale *= ops.sqrt(SAMPLED_POSITION_COUNT / ops.maximum(included_count, SAMPLED_POSITION_COUNT))
    indices, row_scales = backend.select_local_rows(
        indices, scale * ops.cast(is_drawn, "float32"), ops.shape(weights)[0]
    )
    targets = read_targets(
        backend.take_rows(y, indices),
        backend.take_rows(weights, indices) * row_scales,
        labels.target_type,
        source.loss,
        labels.output_width,
        source.loss_weight,
    )
    rows = ops.cast(backend.take_rows(_flatten_positions(feature_map), indices), "float32")
    return PositionSample(rows, targets)


def _get_feature_grid(features: RecordedFeatures) -> Grid:
    shape = tuple(features.tensor.shape)
    return shape[2:] if features.has_channels_first else shape[1:-1]


def _are_compatible(grid: Grid, other_grid: Grid) -> bool:
    return len(grid) == len(other_grid) and all(
        size is None or other_size is None or size == other_size
        for size, other_size in zip(grid, other_grid, strict=True)
    )


def _is_downsampled(size: Tensor, label_size: Tensor) -> Tensor:
    """Return whether `size` is `label_size` divided by an integer stride, rounded up or down."""
    stride = label_size // size
    # These are the largest stride that rounds down to `size`, and the smallest that rounds up.
    is_floor = label_size < (size + 1) * stride
    is_ceiling = (size - 1) * (stride + 1) < label_size
    return (stride > 0) & (is_floor | is_ceiling)


def _resize_to_grid(tensor: Tensor, feature_map: Tensor, message: str) -> Tensor:
    """Take the entry of `tensor` (n, *grid, k) at the center of each cell of `feature_map`."""
    for axis in range(1, len(tensor.shape) - 1):
        size, label_size = ops.shape(feature_map)[axis], ops.shape(tensor)[axis]
        if not (isinstance(size, int) and isinstance(label_size, int)):
            backend.assert_at_run_time(_is_downsampled(size, label_size), message)
        elif size == label_size:
            continue
        centers = (2 * ops.arange(size, dtype="int32") + 1) * label_size // (2 * size)
        tensor = ops.take(tensor, centers, axis=axis)
    return tensor


def _broadcast_to_grid(values: Tensor, tensor: Tensor) -> Tensor:
    """Broadcast weights or a mask to the float32 shape (n, *grid) of `tensor` (n, *grid, k)."""
    values, rank = backend.convert_to_float32(values), len(tensor.shape) - 1
    if len(values.shape) > rank:
        values = ops.mean(values, axis=-1)
    while len(values.shape) < rank:
        values = values[..., None]
    return ops.broadcast_to(values, ops.shape(tensor)[:-1])


def _flatten_positions(tensor: Tensor) -> Tensor:
    """Reshape `tensor` from (n, *grid, k) to (position_count, k)."""
    return ops.reshape(tensor, (-1, ops.shape(tensor)[-1]))


def _describe_misalignment(labels: PositionLabels, features: RecordedFeatures) -> str:
    label_shape = tuple(ops.convert_to_tensor(labels.source.y).shape)
    return (
        f"KF cannot align the labels of each pixel or token with {features.layer.site}. Regularize "
        "a layer whose position axes equal those of the labels, or are smaller by an integer "
        "stride, with the default `pooling`. "
        f"Received: y.shape={label_shape}, "
        f"features.shape={tuple(features.tensor.shape)}, pooling={features.layer.pooling!r}"
    )
