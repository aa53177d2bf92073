"""Scores that depend only on a model's predictions.

The compiled loss is not comparable between methods, because label smoothing and L2 change it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kf_keras.comparison.accumulators import (
    ClassificationAccumulator,
    RegressionAccumulator,
    Scores,
)
from kf_keras.comparison.metrics import KerasMetric, MetricAccumulator
from kf_keras.comparison.predictions import PredictionBatch, align_predictions, make_mask_function
from kf_keras.data.batches import iterate_batches
from kf_keras.keras_utils import private_api
from kf_keras.regularization.targets import select_model_output

__all__ = ["Scores", "ValidationSet", "compute_classification_scores", "compute_regression_scores"]


def compute_classification_scores(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> Scores:
    """Compute the error rate, the log loss and the expected calibration error.

    Args:
        logits: An array (n, classes), or (n, k, classes) for k labels in each row.
        labels: The class indices, (n,) or (n, k).
        weights: The row weights (n,). By default, equal.

    Returns:
        The scores "error" (in percent), "log_loss" and "calibration" (in percent).
    """
    weights = np.ones(len(labels)) if weights is None else weights
    labels = labels.reshape(len(labels), 1, -1)
    accumulator = ClassificationAccumulator()
    accumulator.add_batch(logits.reshape(*labels.shape, -1), labels, weights[:, None])
    return accumulator.compute_scores()


def compute_regression_scores(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None
) -> Scores:
    """Compute the mean squared error and the mean absolute error.

    Args:
        predictions: An array (n,) or (n, k).
        targets: An array of the same shape.
        weights: The row weights (n,). By default, equal.

    Returns:
        The scores "mse" and "mae".
    """
    weights = np.ones(len(targets)) if weights is None else weights
    shape = len(targets), 1, -1
    accumulator = RegressionAccumulator()
    accumulator.add_batch(predictions.reshape(shape), targets.reshape(shape), weights[:, None])
    return accumulator.compute_scores()


def _can_be_probabilities(batch: PredictionBatch) -> bool:
    """Return whether the outputs of a classifier are consistent with being probabilities."""
    outputs = batch.outputs[batch.weights > 0]
    is_softmax = not batch.is_binary and np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    return bool(((outputs >= 0) & (outputs <= 1)).all()) and (is_softmax or not batch.from_logits)


def _convert_to_logits(batch: PredictionBatch, are_probabilities: bool) -> np.ndarray:
    """Return logits (n, p, k, 2) for k binary predictions, and else (n, p, 1, classes)."""
    outputs = batch.outputs
    if not batch.is_binary:
        outputs = outputs[:, :, None]
    else:
        outputs = np.stack([1 - outputs if are_probabilities else 0 * outputs, outputs], axis=-1)
    return np.log(np.maximum(outputs, keras.config.epsilon())) if are_probabilities else outputs


def _read_class_targets(batch: PredictionBatch) -> np.ndarray:
    """Return class indices or class probabilities, in the layout of `_convert_to_logits`."""
    if batch.values is None:
        classes, output_width = np.asarray(batch.classes), batch.outputs.shape[-1]
        included_classes = classes[batch.weights > 0]
        if ((included_classes < 0) | (included_classes >= max(output_width, 2))).any():
            raise ValueError(
                f"`validation_data` has classes from {included_classes.min()} to "
                f"{included_classes.max()}, but the model's output has width {output_width}."
            )
        return classes[..., None]
    values = batch.values.astype(np.float64)
    values = (
        np.stack([1 - values, values], -1) if batch.task == "multi_label" else values[:, :, None]
    )
    if values.min() < 0:
        raise ValueError(
            "The classification targets of `validation_data` must be from 0 to 1. "
            f"Received: values from {batch.y.min():g} to {batch.y.max():g}"
        )
    return values / np.maximum(values.sum(axis=-1, keepdims=True), np.finfo(float).tiny)


def _has_matching_widths(batch: PredictionBatch) -> bool:
    """Return whether there is one output for each target value, as the default scores require."""
    label_width = batch.y.shape[-1]
    if batch.task == "single_label" and label_width == 1:
        return batch.values is None or batch.outputs.shape[-1] <= 2
    return label_width == batch.outputs.shape[-1]


@dataclass(frozen=True)
class ValidationSet:
    """The data on which models are scored. Reuse an instance, because it caches traced functions.

    Attributes:
        data: The arrays (x, y) or (x, y, weights), or a dataset of batches.
        batch_size: The number of rows in a batch, if `data` consists of arrays.
        steps: The maximum number of batches, or `None` for all.
        target_type: The `targets` argument of `KFModel`, or `None` to infer it.
        output: The name or the index of the output to score, if the model has several.
        class_weight: The weight of each class, which applies if `data` has no weights.
    """

    data: Any
    batch_size: int = 32
    steps: int | None = None
    target_type: str | None = None
    output: str | int | None = None
    class_weight: Mapping[int, float] | None = None
    _mask_functions: dict[keras.Model, Callable[[Any], Any]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def iterate_batches(self) -> Iterator[tuple[Any, Any, Any]]:
        """Iterate over (x, y, weights), as `kf_keras.data.batches.iterate_batches` does."""
        return iterate_batches(self.data, self.batch_size, self.steps, "validation_data")

    def iterate_predictions(self, model: keras.Model) -> Iterator[PredictionBatch]:
        """Iterate over the predictions of `model`.

        Args:
            model: A compiled model.

        Yields:
            The selected output for each batch, with its labels and weights.

        Raises:
            ValueError: The data has no labels, or its labels or weights are invalid for `model`.
        """
        for x, y, weights in self.iterate_batches():
            if y is None:
                raise ValueError("`validation_data` must yield batches (x, y) that include labels.")
            outputs, masks = model.predict_on_batch(x), None
            if any(len(output.shape) > 2 for output in tree.flatten(outputs)):
                if model not in self._mask_functions:
                    self._mask_functions[model] = make_mask_function(model)
                masks = self._mask_functions[model](x)
            *tensors, loss, target_type = select_model_output(
                model,
                outputs,
                self.output,
                (outputs, y, weights, masks, model.loss, self.target_type),
            )
            output, y = map(_convert_to_numpy, tensors[:2])
            weights, mask = (
                tensor if tensor is None else _convert_to_numpy(tensor) for tensor in tensors[2:]
            )
            yield align_predictions(output, y, weights, mask, loss, target_type, self.class_weight)

    def list_compiled_metrics(self, model: keras.Model) -> list[Any]:
        """Return the `metrics` and `weighted_metrics` that `model` has for the scored output."""
        arguments = private_api.get_compile_arguments(model)
        metrics = [arguments.get("metrics") or None, arguments.get("weighted_metrics") or None]
        outputs = model.predict_on_batch(next(self.iterate_batches())[0])
        if len(tree.flatten(outputs)) > 1:
            metrics = select_model_output(model, outputs, self.output, metrics)
        return [metric for metric in tree.flatten(metrics) if metric is not None]

    def score(self, model: keras.Model, keras_metric: KerasMetric | None = None) -> Scores:
        """Compute the scores that apply to the target type, without masked or ignored positions.

        Args:
            model: A compiled model.
            keras_metric: A metric to compute too.

        Returns:
            The classification or regression scores, if there is one output for each target value,
            and `keras_metric`. They are NaN if any scored output is not finite.

        Raises:
            ValueError: The data has no labels, or its labels or weights are invalid for `model`.
        """
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            return self._accumulate_scores(model, keras_metric, are_probabilities=True)

    def _accumulate_scores(
        self, model: keras.Model, keras_metric: KerasMetric | None, are_probabilities: bool
    ) -> Scores:
        """Implement `score`. It restarts with logits if any batch cannot be probabilities."""
        classification, regression = ClassificationAccumulator(), RegressionAccumulator()
        metric_accumulator = MetricAccumulator(keras_metric) if keras_metric else None
        default_accumulator: ClassificationAccumulator | RegressionAccumulator | None = None
        total_weight, are_outputs_finite = 0.0, True
        for batch in self.iterate_predictions(model):
            total_weight += batch.weights.sum()
            are_outputs_finite &= bool(np.isfinite(batch.outputs).all())
            if not np.isfinite(batch.y).all():
                raise ValueError("The targets of `validation_data` contain NaN or infinite values.")
            if _has_matching_widths(batch) and batch.task == "regression":
                default_accumulator = regression
                regression.add_batch(batch.outputs, np.asarray(batch.values), batch.weights)
            elif _has_matching_widths(batch):
                if are_probabilities and not _can_be_probabilities(batch):
                    return self._accumulate_scores(model, keras_metric, are_probabilities=False)
                default_accumulator = classification
                logits = _convert_to_logits(batch, are_probabilities)
                classification.add_batch(logits, _read_class_targets(batch), batch.weights)
            if metric_accumulator and are_outputs_finite:
                metric_accumulator.add_batch(batch)
        if not total_weight > 0:
            raise ValueError("`validation_data` must have at least one row with a positive weight.")
        scores = default_accumulator.compute_scores() if default_accumulator else Scores({})
        if not are_outputs_finite:
            names = [*scores.values, *([keras_metric.name] if keras_metric else [])]
            return Scores(dict.fromkeys(names, np.nan), units=scores.units)
        return scores.merge(metric_accumulator.compute_scores()) if metric_accumulator else scores


def _convert_to_numpy(value: Any) -> np.ndarray:
    return ops.convert_to_numpy(value) if ops.is_tensor(value) else np.asarray(value)
