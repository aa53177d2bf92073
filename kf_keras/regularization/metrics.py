"""The KF entries in the logs of `fit`."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kf_keras.backend import Tensor

# An epoch that scores a smaller fraction of its rows causes a warning.
_MIN_SCORED_FRACTION = 0.1


class TermStatistics(NamedTuple):
    """Additive statistics of KF terms. Each field has one entry for each term, or for each layer.

    Attributes:
        error_total: The KF error times `error_count`.
        error_count: The number of scored rows, or 0 if the factorization failed.
        scored_count: The number of scored rows.
        row_count: The number of rows that are not excluded.
        failure_count: The number of terms whose factorization failed.
        mean_distance_total: The sum of the terms' mean(D).
        bounded_count: The number of terms whose mean(D) is small enough to bound their gradient.
        term_count: The number of terms.
    """

    error_total: Tensor
    error_count: Tensor
    scored_count: Tensor
    row_count: Tensor
    failure_count: Tensor
    mean_distance_total: Tensor
    bounded_count: Tensor
    term_count: Tensor


class KFMetrics:
    """Accumulates the KF metrics in two variables, because each update slows a small model's step.

    It is not a `keras.Metric`: on JAX, a metric's updates persist only if Keras's built-in
    `compute_loss` runs.

    Attributes:
        layers: All l KF layers of the model.
        sums: The `TermStatistics` of the forward passes, with one row for each layer.
        gradient_norms: The summed norms (l, 2) of KF's gradient and of the task's at each layer.
    """

    def __init__(self, layers: Sequence[keras.Layer]) -> None:
        self.layers = list(layers)
        self.sums = _make_sum_variable((len(layers), len(TermStatistics._fields)), "kf_logs")
        self.gradient_norms = _make_sum_variable((len(layers), 2), "kf_gradient_norms")
        self._has_warned = False

    @property
    def variables(self) -> list[keras.Variable]:
        """`sums` and `gradient_norms`."""
        return [self.sums, self.gradient_norms]

    def sum_by_layer(self, term_layers: Sequence[keras.Layer], term_values: Tensor) -> Tensor:
        """Add up the values of each layer's terms.

        Args:
            term_layers: The layer of each of t terms. A shared layer occurs several times.
            term_values: A tensor (t, k).

        Returns:
            A tensor (l, k).
        """
        layer_indices = [self.layers.index(layer) for layer in term_layers]
        if layer_indices == list(range(len(self.layers))):
            return term_values
        one_hot_rows = ops.convert_to_tensor(np.eye(len(self.layers))[layer_indices], "float32")
        return ops.sum(one_hot_rows[..., None] * term_values[:, None], axis=0)

    def reset_state(self) -> None:
        """Set all sums to 0."""
        for variable in self.variables:
            variable.assign(np.zeros(variable.shape, "float32"))

    def read_statistics(self) -> TermStatistics:
        """Return each layer's statistics since `reset_state`, as NumPy arrays (l,)."""
        return TermStatistics(*ops.convert_to_numpy(self.sums).T)

    def compute_epoch_logs(self, logged_layers: Sequence[keras.Layer]) -> dict[str, float]:
        """Compute the logs of an epoch, and warn once if it scored few rows.

        The logs of a step contain only `kf_error`, because each entry costs a transfer to the host.

        Args:
            logged_layers: The layers that get a `kf_error_<name>` entry, and if there are several,
                a `kf_gradient_ratio_<name>` entry.

        Returns:
            Those entries, `kf_error`, `kf_gradient_ratio`, `kf_scored` and `kf_failures`.
        """
        statistics, norms = self.read_statistics(), ops.convert_to_numpy(self.gradient_norms)
        errors = statistics.error_total / np.maximum(statistics.error_count, 1)
        logs = {"kf_error": float(compute_mean_error(ops.convert_to_tensor(self.sums)))}
        logs |= self._name_layer_values("kf_error", errors, logged_layers)
        logs["kf_gradient_ratio"] = _compute_norm_ratio(*norms.sum(axis=0))
        if len(logged_layers) > 1:
            ratios = np.array([_compute_norm_ratio(*layer_norms) for layer_norms in norms])
            logs |= self._name_layer_values("kf_gradient_ratio", ratios, logged_layers)
        scored_fractions = statistics.scored_count / np.maximum(statistics.row_count, 1)
        scored_fraction = float(min(scored_fractions[statistics.row_count > 0], default=0.0))
        is_rarely_scored = statistics.row_count.any() and scored_fraction < _MIN_SCORED_FRACTION
        if is_rarely_scored and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"KF scored only {scored_fraction:.1%} of this epoch's rows: a row is scored only "
                "if its class occurs at least twice in the batch. Train on "
                "`kf_keras.data.BalancedBatches` or `kf_keras.data.balanced_dataset`, or use "
                "larger batches.",
                stacklevel=2,
            )
        failure_count = float(statistics.failure_count.sum())
        return logs | {"kf_scored": scored_fraction, "kf_failures": failure_count}

    def _name_layer_values(
        self, prefix: str, values: np.ndarray, logged_layers: Sequence[keras.Layer]
    ) -> dict[str, float]:
        """Return the entries of `values` (l,) for `logged_layers`, under unique log keys."""
        logs: dict[str, float] = {}
        for index, layer in enumerate(logged_layers):
            suffix = "" if layer.target_output is None else f"_{layer.target_output}"
            key = f"{prefix}_{layer.site.name}{suffix}"
            logs[f"{key}_{index}" if key in logs else key] = float(values[self.layers.index(layer)])
        return logs


def compute_mean_error(sums: Tensor) -> Tensor:
    """Return the mean error of the layers that scored rows, given a value of `KFMetrics.sums`."""
    has_one_layer = sums.shape[0] == 1  # Scalars save operations in each step.
    columns = ops.squeeze(sums, 0) if has_one_layer else ops.transpose(sums)
    statistics = TermStatistics(*ops.unstack(columns, len(TermStatistics._fields)))
    # `divide_no_nan` would hide a NaN total.
    errors = statistics.error_total / ops.maximum(statistics.error_count, 1.0)
    if has_one_layer:
        return errors
    return ops.sum(errors) / ops.maximum(ops.sum(ops.sign(statistics.error_count)), 1.0)


def _compute_norm_ratio(kf_norm: float, task_norm: float) -> float:
    if task_norm == 0:
        return math.inf if kf_norm else 0.0
    return float(kf_norm / task_norm)


def _make_sum_variable(shape: tuple[int, int], name: str) -> keras.Variable:
    return keras.Variable(
        keras.initializers.Zeros(),
        shape,
        "float32",
        trainable=False,
        autocast=False,
        aggregation="only_first_replica",  # Each replica computes the global batch's sums.
        name=name,
    )
