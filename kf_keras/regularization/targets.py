"""Converts a model's labels and sample weights to the targets of the KF loss."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.keras_utils import private_api

TARGET_TYPES = ("classes", "probabilities", "binary", "multilabel", "regression")

# Matched in order against the name of a Keras loss, in lower case and without underscores.
_TARGET_TYPE_BY_LOSS_PATTERN = {
    "sparsecategorical|circle": "classes",
    "categorical|kldivergence": "probabilities",
    "binary|hinge|dice|tversky": "binary",
    "mean(squared|absolute)|huber|logcosh|poisson|cosine": "regression",
}
# Keras resolves these from the shapes of the labels and the output.
_GENERIC_CROSSENTROPY_NAMES = ("crossentropy", "ce")


@dataclass(frozen=True)
class Targets:
    """The targets of one batch of n rows.

    Attributes:
        values: Target values (n, k). `None` for class ids, which are one-hot encoded after the
            batch is split.
        classes: Class ids (n,). `None` for regression and multi-label targets.
        weights: Sample weights (n,), with 0 for an excluded row. `None` if all are 1.
        class_count: The number of classes, if `values` is `None` and the number is known.
        is_standardized: Whether the KF loss standardizes `values`, as it does for regression.
        loss: For regression, the compiled loss without reduction. It sets the unit of the KF term.
    """

    values: Tensor | None = None
    classes: Tensor | None = None
    weights: Tensor | None = None
    class_count: int | None = None
    is_standardized: bool = False
    loss: Callable[[Tensor, Tensor], Tensor] | None = None

    @property
    def row_count(self) -> Tensor:
        """The number of rows, n. It is an `int` if the shape is static."""
        return ops.shape(self.classes if self.values is None else self.values)[0]

    def gather_global_batch(self) -> "Targets":
        """Return the targets of all replicas, concatenated."""
        gathered_tensors = {
            name: backend.gather_global_batch(getattr(self, name))
            for name in ("values", "classes", "weights")
            if getattr(self, name) is not None
        }
        return replace(self, **gathered_tensors)


class OutputLabels(NamedTuple):
    """The entries of one model output in a batch and in the model's compile arguments.

    Attributes:
        y: The labels, or `None`.
        sample_weight: The sample weights, or `None`.
        predictions: The model's output, or `None` if the step did not call the model.
        loss: The compiled loss, in any form that `compile` accepts.
        loss_weight: The entry in `loss_weights`.
        target_type: One of `TARGET_TYPES`, or `None` to infer it.
    """

    y: Tensor | None
    sample_weight: Tensor | None
    predictions: Tensor | None
    loss: Any
    loss_weight: float | None
    target_type: str | None


def check_target_type(target_type: str | Mapping[str, str] | None) -> None:
    """Raise `ValueError` unless `target_type` is `None`, in `TARGET_TYPES`, or a dict of those."""
    values = target_type.values() if isinstance(target_type, Mapping) else [target_type]
    if any(value is not None and value not in TARGET_TYPES for value in values):
        raise ValueError(
            f"`targets` must be one of {TARGET_TYPES}. Received: targets={target_type!r}"
        )


def select_output(structure: Any, output: str | int | None, output_names: Sequence[str]) -> Any:
    """Select the entry of one model output from labels, predictions, losses or weights.

    Args:
        structure: A list, tuple or dict with an entry for each output, or a single entry.
        output: The name or index of the output. It may be `None` if there is only one.
        output_names: The names of the model's outputs, or an empty sequence if they are unknown.

    Returns:
        The entry, or `None` if `structure` is a dict without one.

    Raises:
        ValueError: There are several outputs, and `output` identifies none of them.
    """
    if not tree.is_nested(structure):
        return structure
    if len(output_names) <= 1 and len(tree.flatten(structure)) == 1:
        return tree.flatten(structure)[0]
    keys: list[Any] = list(output_names)
    keys = keys or list(structure if isinstance(structure, dict) else range(len(structure)))
    if output not in keys and output not in range(len(keys)):
        raise ValueError(
            f"KF uses the targets of one model output. Pass one of {keys} as `output` to `KFModel` "
            f"or `regularize`. Received: output={output!r}"
        )
    index = keys.index(output) if output in keys else int(str(output))
    return structure.get(keys[index]) if isinstance(structure, dict) else structure[index]


def select_model_output(
    model: keras.Model, outputs: Any, output: str | int | None, structures: Sequence[Any]
) -> list[Any]:
    """Apply `select_output` to several structures, with the output names of `model`.

    Args:
        model: The model that computed `outputs`.
        outputs: Its outputs for a batch. If they are a dict, its keys are the output names.
        output: The name or the index of the output to select.
        structures: Labels, predictions, losses or weights, nested like `outputs`.

    Returns:
        The entry of each structure for `output`.

    Raises:
        ValueError: The model has several outputs, and `output` is not one of them.
    """
    names = list(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", [])
    return [select_output(structure, output, names) for structure in structures]


def select_output_labels(
    model: keras.Model, y: Any, sample_weight: Any, outputs: Any, output: str | int | None = None
) -> OutputLabels:
    """Select the labels and settings of one output of a `KFModel`.

    Args:
        model: The `KFModel`.
        y: The labels of all outputs, as `fit` accepts them.
        sample_weight: The sample weights, or `None`.
        outputs: The model's outputs for the batch.
        output: The name or index of the output. `None` selects the `output` of `model`.

    Raises:
        ValueError: The model has several outputs, and none of them is selected.
    """
    state = model.kf_state
    loss_weights = private_api.get_compile_arguments(model).get("loss_weights")
    structures = y, sample_weight, outputs, model.loss, loss_weights, state.target_type
    output = state.target_output if output is None else output
    return OutputLabels(*select_model_output(model, outputs, output, structures))


def find_builtin_target_type(loss: Any) -> str | None:
    """Return the target type of a Keras loss or of its subclass, or `None` for any other `loss`."""
    if loss in _GENERIC_CROSSENTROPY_NAMES:
        return None
    loss = loss and keras.losses.get(loss)
    for candidate in (loss, getattr(loss, "fn", None), *type(loss).__mro__):
        if getattr(candidate, "__module__", "").startswith("keras."):
            loss_name = getattr(candidate, "__name__", "").lower().replace("_", "")
            for pattern, target_type in _TARGET_TYPE_BY_LOSS_PATTERN.items():
                if re.search(pattern, loss_name):
                    return target_type
    return None


def infer_target_type(loss: Any, y: Tensor, output_width: int | None) -> str:
    """Infer the target type from the compiled loss, or else from the shape and dtype of `y`.

    Args:
        loss: The compiled loss, in any form that `compile` accepts.
        y: Labels (n,) or (n, k).
        output_width: The last dimension of the model's output, if it is known.

    Returns:
        One of `TARGET_TYPES`.

    Raises:
        ValueError: The target type is ambiguous.
    """
    if loss in _GENERIC_CROSSENTROPY_NAMES:
        if output_width == 1:
            return "binary"
        return "classes" if _is_single_column(y) else "probabilities"
    if target_type := find_builtin_target_type(loss):
        return target_type
    if (
        _is_single_column(y)
        and output_width != 1
        and "int" in keras.backend.standardize_dtype(y.dtype)
    ):
        return "classes"
    raise ValueError(
        f"KF cannot infer the target type from the loss. Pass one of {TARGET_TYPES} as `targets` "
        f"to `KFModel` or `regularize`. Received: loss={loss!r}, y.shape={tuple(y.shape)}"
    )


def resolve_target_type(
    target_type: str | None, loss: Any, y: Tensor, output_width: int | None
) -> str:
    """Return `target_type`, or else the result of `infer_target_type` for the other arguments."""
    target_type = target_type or infer_target_type(loss, y, output_width)
    if target_type == "probabilities" and _is_single_column(y) and (output_width or 1) > 2:
        return "classes"  # A custom `compute_loss` one-hot encodes these ids.
    return target_type


def get_loss_option(loss: Any, name: str) -> Any:
    """Return an argument of a `keras.Loss` or of a `functools.partial`, or else `None`."""
    options = loss.get_config() if isinstance(loss, keras.Loss) else getattr(loss, "keywords", {})
    return options.get(name)


def compute_label_mask(y: Tensor, target_type: str, loss: Any) -> Tensor | None:
    """Mark the rows of `y` (n, k) that have a label.

    A negative class id, the `ignore_class` of `loss`, and a one-hot row of zeros are no labels.

    Returns:
        A float32 mask (n,), or `None` if `target_type` has no way to omit a label.
    """
    if target_type == "probabilities" and not _is_single_column(y):
        return ops.cast(ops.max(ops.cast(y, "float32"), axis=1) != 0, "float32")
    if target_type != "classes":
        return None
    classes = ops.cast(ops.squeeze(y, 1), "int32")
    has_label = classes >= 0
    if (ignored_class := get_loss_option(loss, "ignore_class")) is not None:
        has_label = has_label & (classes != ignored_class)
    return ops.cast(has_label, "float32")


def read_row_targets(labels: OutputLabels) -> Targets:
    """Apply `read_targets` to `labels` that have one target for each row of the batch."""
    y, sample_weight, predictions, loss, loss_weight, target_type = labels
    output_width = None
    if predictions is not None:
        output_width = predictions.shape[-1] if len(predictions.shape) > 1 else 1
    return read_targets(y, sample_weight, target_type, loss, output_width, loss_weight)


def read_targets(
    y: Tensor,
    sample_weight: Tensor | None = None,
    target_type: str | None = None,
    loss: Any = None,
    output_width: int | None = None,
    loss_weight: float | None = None,
) -> Targets:
    """Convert the labels of one model output to `Targets`.

    Args:
        y: Labels (n,) or (n, k).
        sample_weight: Sample weights (n,) or (n, k), or `None`.
        target_type: One of `TARGET_TYPES`, or `None` to infer it.
        loss: The output's compiled loss, in any form that `compile` accepts.
        output_width: The last dimension of the output.
        loss_weight: The output's entry in `loss_weights`.

    Returns:
        The targets of the n rows.

    Raises:
        ValueError: `y` is `None` or has a label for each pixel or token, or its type is ambiguous.
    """
    if y is None:
        raise ValueError("KF needs labels. Pass `y` to `fit`, or a dataset of (x, y) batches.")
    y = ops.convert_to_tensor(y)
    target_type = resolve_target_type(target_type, loss, y, output_width)
    if len(y.shape) > 2 or (target_type == "classes" and not _is_single_column(y)):
        raise ValueError(
            "`y` must have one target for each row here, not one for each pixel or token. "
            f"Received: targets={target_type!r}, y.shape={tuple(y.shape)}"
        )
    y = ops.expand_dims(y, 1) if len(y.shape) == 1 else y
    weights = None
    if sample_weight is not None:
        weights = ops.cast(ops.convert_to_tensor(sample_weight), "float32")
        weights = ops.maximum(weights if len(weights.shape) == 1 else ops.mean(weights, 1), 0.0)
    if (label_mask := compute_label_mask(y, target_type, loss)) is not None:
        weights = label_mask if weights is None else weights * label_mask

    if target_type == "classes":
        classes = ops.cast(ops.squeeze(y, 1), "int32")
        # The output of a metric learning loss is an embedding, whose width bounds no class id.
        is_class_score = output_width != 1 and _has_class_scores(loss)
        class_count = output_width if is_class_score else None
        return Targets(classes=classes, weights=weights, class_count=class_count)

    values = ops.cast(y, "float32")
    if target_type == "regression":
        # The output may be wider than the target, for example a mean and a variance.
        has_matching_width = output_width == y.shape[1] or None in (output_width, y.shape[1])
        row_loss = None
        if loss is not None and has_matching_width:
            row_loss = _make_unreduced_loss(loss, loss_weight)
        return Targets(values, weights=weights, is_standardized=True, loss=row_loss)
    if target_type != "probabilities":
        values = ops.maximum(values, 0.0)  # Hinge losses encode the negative class as -1.
        if target_type == "multilabel" or not _is_single_column(y):
            return Targets(values, weights=weights)
    if _is_single_column(y):
        values = ops.concatenate([1.0 - values, values], axis=1)
    return Targets(values, ops.cast(ops.argmax(values, axis=1), "int32"), weights)


def _make_unreduced_loss(
    loss: Any, loss_weight: float | None
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function of labels and predictions that gives each row's weighted loss."""
    loss = keras.losses.get(loss)
    compute_row_losses = loss.call if isinstance(loss, keras.Loss) else loss
    scale = 1.0 if loss_weight is None else loss_weight
    return lambda y, predictions: scale * compute_row_losses(y, predictions)


def _has_class_scores(loss: Any) -> bool:
    """Return whether `loss` is absent, or is a Keras loss of one score for each class."""
    if loss is None or loss in _GENERIC_CROSSENTROPY_NAMES:
        return True
    is_circle = "circle" in str(getattr(loss, "name", loss)).lower()
    return find_builtin_target_type(loss) is not None and not is_circle


def _is_single_column(y: Tensor) -> bool:
    return len(y.shape) == 1 or tuple(y.shape[1:]) == (1,)
