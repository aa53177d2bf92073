"""Scores that are accumulated over batches, so that memory does not grow with the positions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

_CALIBRATION_BIN_COUNT = 15
_UNITS = {"error": "%", "log_loss": "nats", "calibration": "%"}


class Scores(NamedTuple):
    """The scores of one model.

    Attributes:
        values: Each score by name.
        row_values: For each score whose sampling variance can be estimated, the contributions (m,)
            of the m rows or groups of rows. The variance of their mean is that of the score.
        units: The unit of each score that has one.
        maximized_names: The scores for which higher is better. For the others, lower is better.
    """

    values: Mapping[str, float]
    row_values: Mapping[str, np.ndarray] = {}
    units: Mapping[str, str] = {}
    maximized_names: frozenset[str] = frozenset()

    def merge(self, other: "Scores") -> "Scores":
        """Return the scores of both, with those of `other` replacing any of the same name."""
        kept_names = [name for name in self.values if name not in other.values]
        row_values = {name: self.row_values[name] for name in kept_names if name in self.row_values}
        units = {name: self.units[name] for name in kept_names if name in self.units}
        return Scores(
            {**self.values, **other.values},
            {**row_values, **other.row_values},
            {**units, **other.units},
            self.maximized_names.difference(other.values) | other.maximized_names,
        )


class MeanAccumulator:
    """Accumulates weighted means over the positions of all rows."""

    def __init__(self) -> None:
        self._row_sums: dict[str, list[np.ndarray]] = defaultdict(list)
        self._row_weights: list[np.ndarray] = []

    def add_terms(self, terms_by_name: Mapping[str, np.ndarray], weights: np.ndarray) -> None:
        """Add each score's terms (n, p, k) for a batch, with the position weights (n, p)."""
        self._row_weights.append(weights.sum(axis=1))
        for name, terms in terms_by_name.items():
            weighted_terms = np.where(weights > 0, weights * terms.mean(axis=2), 0.0)
            self._row_sums[name].append(weighted_terms.sum(axis=1))

    def compute_scores(self) -> Scores:
        """Return the means. Rows, and not positions, are the independent samples."""
        values, row_values = {}, {}
        for name, batch_sums in self._row_sums.items():
            sums, weights = np.concatenate(batch_sums), np.concatenate(self._row_weights)
            values[name] = mean = float(sums.sum() / weights.sum())
            # The first-order expansion of the ratio of the two sums.
            row_values[name] = mean + (sums - mean * weights) / weights.mean()
        return Scores(values, row_values)


class RegressionAccumulator(MeanAccumulator):
    """Accumulates "mse" and "mae"."""

    def add_batch(self, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add `predictions` and `targets` (n, p, k), with the weights (n, p)."""
        residuals = predictions.astype(np.float64) - targets
        self.add_terms({"mse": residuals**2, "mae": np.abs(residuals)}, weights)


class ClassificationAccumulator(MeanAccumulator):
    """Accumulates "error", "log_loss" and "calibration".

    With soft targets, each is its expectation for a label that is drawn from the target.
    """

    def __init__(self) -> None:
        super().__init__()
        self._bin_residuals = np.zeros(_CALIBRATION_BIN_COUNT + 1)
        self._total_weight = 0.0
        self._has_soft_targets = False

    def add_batch(self, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add a batch with k labels at each position.

        Args:
            logits: An array (n, p, k, classes).
            targets: Class indices (n, p, k), or class probabilities (n, p, k, classes).
            weights: The weights (n, p).
        """
        log_probabilities = log_softmax(logits.astype(np.float64), axis=-1)
        predicted_classes = log_probabilities.argmax(axis=-1)
        if targets.ndim < logits.ndim:
            accuracies = (predicted_classes == targets).astype(np.float64)
            log_likelihoods = _take_classes(log_probabilities, targets.astype(int))
        else:
            self._has_soft_targets |= bool(((targets > 0) & (targets < 1)).any())
            accuracies = _take_classes(targets, predicted_classes)
            log_likelihoods = (targets * log_probabilities).sum(axis=-1)
        self.add_terms({"error": 100 * (1 - accuracies), "log_loss": -log_likelihoods}, weights)

        # The mean absolute difference between confidence and accuracy, in bins of equal width.
        confidence = np.exp(log_probabilities.max(axis=-1))
        bin_indices = np.ceil(np.nan_to_num(confidence) * _CALIBRATION_BIN_COUNT).astype(int)
        residuals = weights[..., None] * (confidence - accuracies)
        self._bin_residuals += np.bincount(
            bin_indices.ravel(), residuals.ravel(), len(self._bin_residuals)
        )
        self._total_weight += weights.sum() * logits.shape[2]

    def compute_scores(self) -> Scores:
        """Return the scores. "error" is first, or "log_loss" if the targets are soft."""
        means = super().compute_scores()
        # The error rate cannot distinguish predictions on the same side of the decision boundary.
        names = ["log_loss", "error"] if self._has_soft_targets else ["error", "log_loss"]
        values = {name: means.values[name] for name in names}
        values["calibration"] = float(100 * np.abs(self._bin_residuals).sum() / self._total_weight)
        return Scores(values, means.row_values, _UNITS)


def _take_classes(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Select one entry of the last axis of `values` (..., classes) for each of `classes` (...)."""
    return np.take_along_axis(values, classes[..., None], axis=-1)[..., 0]
