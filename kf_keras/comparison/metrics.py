"""Keras metrics as scores: lookup by name, direction, and evaluation with sampling variances."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.special import expit, logit, softmax

from kf_keras.comparison.accumulators import MeanAccumulator, Scores
from kf_keras.comparison.predictions import PredictionBatch
from kf_keras.keras_utils import private_api

# A metric that is not a mean gets its sampling variance from a jackknife over groups of rows.
_JACKKNIFE_GROUP_COUNT = 20
# Each eager update of a metric is slow, so batches are buffered up to this number of outputs.
_MAX_BUFFERED_VALUES = 2**22


@dataclass(frozen=True)
class KerasMetric:
    """A Keras metric that `compare` computes in addition to the other scores.

    Attributes:
        name: The name of the score.
        metric: The metric.
        from_logits: Whether it expects logits. A model's outputs are converted if its loss differs
            in this. A metric that a string specifies has Keras's defaults, which never expect them.
    """

    name: str
    metric: keras.Metric
    from_logits: bool


def resolve_metric(
    identifier: Any,
    compiled_metrics: Sequence[Any],
    batch: PredictionBatch,
    score_names: Sequence[str],
) -> KerasMetric:
    """Convert the `metric` argument of `compare` to a Keras metric.

    Args:
        identifier: A `keras.Metric`, a function of (y_true, y_pred), the name of a compiled metric,
            or a name that `keras.metrics.get` accepts.
        compiled_metrics: The entries of `metrics` and `weighted_metrics` for the scored output.
        batch: A batch of the baseline, whose shapes determine the meaning of "accuracy".
        score_names: The other valid names, for the error message.

    Returns:
        The metric.

    Raises:
        ValueError: `identifier` specifies no metric.
    """
    if callable(identifier):
        metric = _convert_to_metric(identifier)
        return KerasMetric(_get_metric_name(metric), metric, batch.from_logits)
    compiled = [_convert_to_metric(entry) for entry in compiled_metrics if callable(entry)]
    matches = [metric for metric in compiled if metric.name == identifier] or [
        metric for metric in compiled if _get_metric_name(metric) == identifier
    ]
    if matches:
        return KerasMetric(identifier, matches[0], batch.from_logits)
    keras_name = identifier
    if str(identifier).lower() in ("accuracy", "acc"):
        label_format = "sparse_categorical" if batch.y.shape[-1] == 1 else "categorical"
        keras_name = f"{'binary' if batch.is_binary else label_format}_accuracy"
    try:
        metric = _convert_to_metric(keras_name)
    except (TypeError, ValueError) as error:
        names = [*score_names, *map(_get_metric_name, compiled)]
        names += [entry for entry in compiled_metrics if isinstance(entry, str)]
        raise ValueError(
            f"`metric` must be one of {names}, the name of a Keras metric that has no required "
            "arguments, a `keras.Metric`, or a function of (y_true, y_pred). "
            f"Received: metric={identifier!r}"
        ) from error
    return KerasMetric(str(identifier), metric, from_logits=False)


def _convert_to_metric(identifier: Any) -> keras.Metric:
    metric = keras.metrics.get(identifier)
    if isinstance(metric, keras.metrics.IoU) and _is_builtin(type(metric)):
        # The default dtype is an integer type, which would truncate the weights.
        return type(metric).from_config(metric.get_config() | {"dtype": keras.config.floatx()})
    if isinstance(metric, keras.Metric):
        return metric
    name = getattr(metric, "name", getattr(metric, "__name__", "metric"))
    return keras.metrics.MeanMetricWrapper(metric, name=name.strip("<>"))


def _get_metric_name(metric: keras.Metric) -> str:
    """Return the name of `metric`, without the counter of an automatic name such as "auc_3"."""
    stem = re.sub(r"_\d+$", "", metric.name)
    return stem if stem.replace("_", "") == type(metric).__name__.lower() else metric.name


def _is_builtin(function: Any) -> bool:
    """Return whether `function` belongs to Keras, whose metrics treat all positions alike."""
    return getattr(function, "__module__", "").startswith("keras.")


class MetricAccumulator:
    """Evaluates a Keras metric on a sequence of batches, without the excluded positions.

    Keras's own metrics receive each position as a row. Other metrics may depend on the shape of a
    row, as a Dice coefficient for each image does, so they receive the original shapes.

    Args:
        keras_metric: The metric, whose state is reset.
    """

    def __init__(self, keras_metric: KerasMetric) -> None:
        self._name, self._metric = keras_metric.name, keras_metric.metric
        self._from_logits = keras_metric.from_logits
        self._function = function = private_api.get_metric_function(self._metric)
        implementation: Any = function.func if function else type(self._metric).update_state
        is_loss_object = isinstance(implementation, keras.Loss)
        if is_loss_object:  # `call` omits the reduction over the rows.
            self._function = implementation.call
        self._flattens_positions = _is_builtin(implementation) and not is_loss_object
        self._means, self._has_row_terms = MeanAccumulator(), True
        self._row_count, self._buffered_value_count = 0, 0
        self._buffer: list[tuple[np.ndarray, ...]] = []
        self._group_states: dict[int, list[Any]] = {}
        self._shapes = ""
        self._metric.reset_state()

    def add_batch(self, batch: PredictionBatch) -> None:
        """Add a batch.

        Raises:
            ValueError: The metric does not accept the labels or the outputs.
        """
        self._shapes = (
            f"y.shape={batch.original_y.shape}, outputs.shape={batch.original_outputs.shape}"
        )
        y, outputs = self._get_arguments(batch)
        with self._explain_errors():
            if self._function is not None:
                self._add_function_values(self._function, y, outputs, batch)
            else:
                self._buffer_batch(y, outputs, batch)

    def compute_scores(self) -> Scores:
        """Return the metric's result.

        Raises:
            ValueError: The metric fails, or its result is not one number.
        """
        if self._function is not None:
            scores = self._means.compute_scores()
            return scores if self._has_row_terms else Scores(scores.values)
        with self._explain_errors():
            self._flush_buffer()
            result = self._metric.result()
        if isinstance(result, dict) or math.prod(ops.shape(result)) != 1:
            raise ValueError(
                "`metric` must have one number as its result, as `F1Score(average='macro')` has. "
                f"Received: metric={self._name!r}, with the result {result}"
            )
        value = ops.convert_to_numpy(result).item()
        pseudovalues = self._compute_jackknife_pseudovalues(value)
        return Scores(
            {self._name: value}, {} if pseudovalues is None else {self._name: pseudovalues}
        )

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each backend has its own exception types.
            raise ValueError(
                "`metric` must accept the labels, the weights and the model's outputs, but it "
                f"raised {error!r:.300}. Received: metric={self._name!r}, {self._shapes}"
            ) from error

    def _get_arguments(self, batch: PredictionBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return y_true and y_pred, with floats in the dtype that `evaluate` would use."""
        y, outputs = batch.original_y, batch.original_outputs
        if self._flattens_positions:
            y, outputs = (array.reshape(-1, array.shape[-1]) for array in (batch.y, batch.outputs))
            y = y[:, 0] if y.shape[1] == 1 < outputs.shape[1] else y
        elif y.size == outputs.size:  # (n,) and (n, 1) would broadcast to (n, n).
            y = y.reshape(outputs.shape)
        if batch.from_logits and not self._from_logits:
            axis = -1 if self._flattens_positions else batch.class_axis
            outputs = expit(outputs) if batch.is_binary else softmax(outputs, axis=axis)
        elif self._from_logits and not batch.from_logits:
            outputs = np.clip(outputs, keras.config.epsilon(), 1 - keras.config.epsilon())
            outputs = logit(outputs) if batch.is_binary else np.log(outputs)
        floatx = keras.config.floatx()
        return y.astype(floatx) if y.dtype.kind == "f" else y, outputs.astype(floatx)

    def _add_function_values(
        self,
        function: Callable[..., Any],
        y: np.ndarray,
        outputs: np.ndarray,
        batch: PredictionBatch,
    ) -> None:
        """Add the values of `function`, which has one for each position, each row, or the batch."""
        values = function(ops.convert_to_tensor(y), ops.convert_to_tensor(outputs))
        terms, weights = ops.convert_to_numpy(values).astype(np.float64), batch.weights
        leading_shape = (len(weights), *batch.position_shape)
        if not self._flattens_positions and terms.shape[: len(leading_shape)] != leading_shape:
            included_counts = np.maximum((weights > 0).sum(axis=1, keepdims=True), 1)
            weights = weights.sum(axis=1, keepdims=True) / included_counts
        if terms.ndim == 0:
            terms, self._has_row_terms = np.full(weights.shape, terms), False
        self._means.add_terms({self._name: terms.reshape(*weights.shape, -1)}, weights)

    def _buffer_batch(self, y: np.ndarray, outputs: np.ndarray, batch: PredictionBatch) -> None:
        row_count, position_count = batch.weights.shape
        groups = (self._row_count + np.arange(row_count)) % _JACKKNIFE_GROUP_COUNT
        self._row_count += row_count
        weights = batch.weights.astype(keras.config.floatx())
        if keras.backend.is_int_dtype(self._metric.dtype):
            if (weights % 1).any():
                raise ValueError("A metric with fractional weights must have a float `dtype`.")
            weights = weights.astype(self._metric.dtype)
        if self._flattens_positions:
            weights, groups = weights.ravel(), np.repeat(groups, position_count)
        else:
            weights = weights.reshape(row_count, *batch.position_shape)
        has_new_shape = self._buffer and self._buffer[-1][1].shape[1:] != outputs.shape[1:]
        if has_new_shape or self._buffered_value_count > _MAX_BUFFERED_VALUES:
            self._flush_buffer()
        self._buffer.append((y, outputs, weights, groups))
        self._buffered_value_count += outputs.size

    def _flush_buffer(self) -> None:
        """Update the metric, and a separate copy of its variables for each group of rows."""
        y, outputs, weights, groups = map(np.concatenate, zip(*self._buffer, strict=True))
        self._buffer, self._buffered_value_count = [], 0
        is_weighted = (weights != 1).any()

        def call_update(update: Callable[..., Any], selection: Any) -> Any:
            tensors = [ops.convert_to_tensor(array[selection]) for array in (y, outputs, weights)]
            return update(*tensors[:2], sample_weight=tensors[2] if is_weighted else None)

        call_update(self._metric.update_state, slice(None))
        zeros = [ops.zeros(variable.shape, variable.dtype) for variable in self._metric.variables]
        for group in np.unique(groups).tolist() if zeros else []:
            state = self._group_states.get(group, zeros)
            update = functools.partial(self._metric.stateless_update_state, state)
            self._group_states[group] = call_update(update, groups == group)

    def _compute_jackknife_pseudovalues(self, value: float) -> np.ndarray | None:
        """Return one pseudovalue for each group, or `None` unless the state is a sum over rows."""

        def compute_result(state: Sequence[np.ndarray]) -> float:
            # `result` may return a variable, so it must be read inside the scope.
            with keras.StatelessScope(list(zip(self._metric.variables, state, strict=True))):
                result = self._metric.result()
                result = result.value if isinstance(result, keras.Variable) else result
            return float(ops.convert_to_numpy(result).item())

        group_count = len(self._group_states)
        # One array (groups, ...) for each variable of the metric.
        states = [
            np.stack([ops.convert_to_numpy(tensor) for tensor in tensors])
            for tensors in zip(*self._group_states.values(), strict=True)
        ]
        totals = [state.sum(axis=0, dtype=state.dtype) for state in states]
        if not states or not math.isclose(
            compute_result(totals), value, rel_tol=1e-4, abs_tol=1e-6
        ):
            return None
        results_without_group = [
            compute_result(
                [total - state[group] for total, state in zip(totals, states, strict=True)]
            )
            for group in range(group_count)
        ]
        pseudovalues = group_count * value - (group_count - 1) * np.array(results_without_group)
        return pseudovalues if np.isfinite(pseudovalues).all() else None
