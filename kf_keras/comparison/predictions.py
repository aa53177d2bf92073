"""A model's predictions for one batch, aligned with their labels, masks and weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kf_keras import backend
from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.model_copy import copy_model_as
from kf_keras.regularization.targets import find_builtin_target_type, get_loss_option, read_targets


@dataclass(frozen=True)
class PredictionBatch:
    """The predictions for n rows of p positions. A position is a token, a pixel or a time step.

    A model with one prediction for each row has p = 1.

    Attributes:
        original_y: The labels in the shape that the loss receives.
        original_outputs: The outputs in the shape that the model returns.
        class_axis: The axis of `original_outputs` that has size k.
        position_shape: The shape of the positions of one row, whose product is p.
        y: The labels (n, p, j), which are 0 at excluded positions.
        outputs: The outputs (n, p, k), which are 0 at excluded positions.
        weights: The weights (n, p), which are 0 at masked and ignored positions.
        classes: The class indices (n, p), or `None` if the labels are not class indices.
        values: The other targets (n, p, j). A binary target has a column for each class.
        task: "single_label", "multi_label" or "regression".
        from_logits: Whether the compiled loss expects logits.
    """

    original_y: np.ndarray
    original_outputs: np.ndarray
    class_axis: int
    position_shape: tuple[int, ...]
    y: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray
    classes: np.ndarray | None
    values: np.ndarray | None
    task: str
    from_logits: bool

    @property
    def is_binary(self) -> bool:
        """Whether each output column is a separate binary prediction."""
        has_one_column = self.outputs.shape[-1] == 1
        return self.task == "multi_label" or (self.task == "single_label" and has_one_column)


def align_predictions(
    outputs: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    mask: np.ndarray | None,
    loss: Any,
    target_type: str | None,
    class_weight: Mapping[int, float] | None,
) -> PredictionBatch:
    """Flatten the positions of a batch, and combine all that determines their weights.

    Args:
        outputs: One output of the model, (n,) or (n, ..., k).
        y: Its labels.
        weights: The sample weights of each row or of each position, or `None`.
        mask: The Keras mask of `outputs`, or `None`.
        loss: The output's compiled loss.
        target_type: The `targets` argument of `KFModel`, or `None` to infer it.
        class_weight: The weight of each class, which applies if `weights` is `None`.

    Returns:
        The aligned batch.

    Raises:
        ValueError: The target type is ambiguous, or `y` or `weights` does not match `outputs`.
    """
    original_y, original_outputs = y, outputs
    class_axis = -1
    if outputs.ndim > 2 and isinstance(get_loss_option(loss, "axis"), int):
        class_axis = get_loss_option(loss, "axis")
        y = np.moveaxis(y, class_axis, -1) if y.ndim == outputs.ndim else y
        outputs = np.moveaxis(outputs, class_axis, -1)
    leading_shape = outputs.shape[: max(outputs.ndim - 1, 1)]
    row_count, position_count = len(outputs), math.prod(leading_shape[1:])
    if position_count > 1 and y.shape[: len(leading_shape)] != leading_shape:
        raise ValueError(
            "`validation_data` must have a label for each position of the model's output; "
            f"otherwise pass a custom `score`. Received: y.shape={original_y.shape}, "
            f"outputs.shape={original_outputs.shape}"
        )
    y, outputs = (array.reshape(row_count * position_count, -1) for array in (y, outputs))

    if weights is not None:
        position_weights = _broadcast_weights(weights, leading_shape)
    else:
        position_weights = _look_up_class_weights(y, class_weight or {})
    if mask is not None:
        position_weights = position_weights * _broadcast_weights(mask, leading_shape)
    targets = read_targets(y, position_weights, target_type, loss, outputs.shape[1])
    position_weights = ops.convert_to_numpy(targets.weights).astype(np.float64)
    has_class_ids = targets.values is None and outputs.shape[1] > 1
    if has_class_ids and position_count > 1 and not find_builtin_target_type(loss):
        # As in the KF term, a custom loss is assumed to ignore a label such as 255.
        position_weights *= y[:, 0] < outputs.shape[1]

    def unflatten(tensor: Any) -> np.ndarray:
        array = np.array(ops.convert_to_numpy(tensor))
        array[position_weights == 0] = 0
        return array.reshape(row_count, position_count, *array.shape[1:])

    task = "multi_label" if targets.classes is None else "single_label"
    return PredictionBatch(
        original_y,
        original_outputs,
        class_axis,
        position_shape=leading_shape[1:],
        y=unflatten(y),
        outputs=unflatten(outputs.astype(np.float64)),
        weights=position_weights.reshape(row_count, position_count),
        classes=unflatten(targets.classes) if targets.values is None else None,
        values=None if targets.values is None else unflatten(targets.values),
        task="regression" if targets.is_standardized else task,
        from_logits=bool(
            getattr(loss, "from_logits", None) or get_loss_option(loss, "from_logits")
        ),
    )


def _broadcast_weights(weights: np.ndarray, leading_shape: tuple[int, ...]) -> np.ndarray:
    """Return a weight for each position (n * p,), given those of the rows or of the positions."""
    rank = len(leading_shape)
    shape: tuple[int, ...] = weights.shape[:rank] + (1,) * (rank - weights.ndim)
    aligned = weights.mean(axis=tuple(range(rank, weights.ndim)), dtype=np.float64).reshape(shape)
    if any(size not in (1, expected) for size, expected in zip(shape, leading_shape, strict=True)):
        raise ValueError(
            f"The weights of `validation_data` must have the shape {leading_shape[:1]} or "
            f"{leading_shape} in a batch. Received: weights.shape={weights.shape}"
        )
    return np.broadcast_to(aligned, leading_shape).ravel()


def read_class_indices(y: np.ndarray) -> np.ndarray:
    """Return the classes (n,) by which `fit` looks up `class_weight`, for the labels (n, j)."""
    return y.argmax(axis=1) if y.shape[1] > 1 else np.round(y[:, 0].astype(float)).astype(int)


def _look_up_class_weights(y: np.ndarray, class_weight: Mapping[int, float]) -> np.ndarray:
    """Return the weight (n,) of the class of each label (n, j). The default is 1."""
    if not class_weight:
        return np.ones(len(y))
    weight_by_class = {int(key): weight for key, weight in class_weight.items()}
    classes, indices = np.unique(read_class_indices(y), return_inverse=True)
    return np.array([weight_by_class.get(int(key), 1.0) for key in classes])[indices]


class _MaskOutputMixin(keras.Model):
    """Mixin that replaces each output by its Keras mask, which `predict_on_batch` would drop."""

    def predict_step(self, *args: Any) -> Any:
        outputs = super().predict_step(*args)
        if backend.NAME == "jax":  # The step also returns the variables.
            return tree.map_structure(_get_mask_or_ones, outputs[0]), outputs[1]
        return tree.map_structure(_get_mask_or_ones, outputs)


def _get_mask_or_ones(output: Any) -> Any:
    mask = private_api.get_keras_mask(output)
    return ops.ones(ops.shape(output)[:1]) if mask is None else mask


def make_mask_function(model: keras.Model) -> Callable[[Any], Any]:
    """Return a function from a batch of inputs to the Keras mask of each output of `model`.

    Args:
        model: A built model.

    Returns:
        The function. For an output without a mask, it returns ones (n,).
    """
    model_class = type(type(model).__name__, (_MaskOutputMixin, type(model)), {})
    mask_model = copy_model_as(model, model_class, keep_compiled=False)
    mask_model.jit_compile, mask_model.run_eagerly = model.jit_compile, model.run_eagerly
    return mask_model.predict_on_batch
