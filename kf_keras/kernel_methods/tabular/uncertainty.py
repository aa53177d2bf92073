"""Calibrated probabilities and prediction intervals, from the residuals of held-out rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from kf_keras.kernel_methods.serialization import register_record
from kf_keras.utils.array_library import Tensor

# The standard deviations of the Gaussian priors on log(score_scale), on log_scale and on each bias.
_PRIOR_DEVIATIONS = 1.5, 1.0, 0.5
# Below about this value, a score is no longer treated as a probability.
_SOFTPLUS_WIDTH = 0.02


def _compute_log_softplus(scores: Tensor, xp: Any) -> Tensor:
    """Approximate log(scores) up to a constant, with a result that is finite for scores ≤ 0."""
    return xp.log(xp.logaddexp(xp.zeros_like(scores), scores / _SOFTPLUS_WIDTH) + 1e-30)


@register_record("probability_calibration")
class ProbabilityCalibration(NamedTuple):
    """Converts scores, which are regression estimates of one-hot classes, to logits.

    Attributes:
        score_scale: The factor of the scores. This term suits separable classes.
        log_scale: The factor of the scores' logarithm. This term suits overlapping classes.
        class_biases: The offset of each logit, of shape (n_classes,).
    """

    score_scale: float
    log_scale: float
    class_biases: np.ndarray

    def __call__(self, scores: Tensor, xp: Any = np) -> Tensor:
        """Return the logits of `scores` (n, n_classes), with `numpy` or `keras.ops` as `xp`."""
        log_scores = _compute_log_softplus(scores, xp)
        return self.score_scale * scores + self.log_scale * log_scores + self.class_biases


def fit_probability_calibration(
    scores: np.ndarray, one_hot: np.ndarray, weights: np.ndarray, prior_score_scale: float
) -> ProbabilityCalibration:
    """Fit the calibration to held-out rows, by maximum a posteriori estimation.

    Args:
        scores: The held-out predictions, of shape (n, n_classes).
        one_hot: The true classes, of shape (n, n_classes).
        weights: The row weights, of shape (n,).
        prior_score_scale: The median of the prior on `score_scale`.

    Returns:
        The fitted calibration.
    """
    log_scores, weights = _compute_log_softplus(scores, np), weights[:, None] / weights.mean()
    deviations = np.repeat(_PRIOR_DEVIATIONS, [1, 1, scores.shape[1]])

    def make_calibration(offsets: np.ndarray) -> ProbabilityCalibration:
        """Return the calibration whose parameters differ from the prior means by `offsets`."""
        score_scale = prior_score_scale * math.exp(offsets[0])
        return ProbabilityCalibration(score_scale, 0.5 + float(offsets[1]), offsets[2:])

    def compute_loss_and_gradient(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        score_scale, log_scale, biases = make_calibration(offsets)
        logits = score_scale * scores + log_scale * log_scores + biases
        log_probabilities = log_softmax(logits, axis=1)
        grad_logits = weights * (np.exp(log_probabilities) - one_hot)
        gradient = np.r_[
            score_scale * np.sum(grad_logits * scores),
            np.sum(grad_logits * log_scores),
            grad_logits.sum(0),
        ]
        log_likelihood = np.sum(weights * one_hot * log_probabilities)
        loss = np.sum((offsets / deviations) ** 2) / 2 - log_likelihood
        return loss, gradient + offsets / deviations**2

    bounds = [(-10, 10), (-0.5, None), *[(None, None)] * scores.shape[1]]
    result = minimize(compute_loss_and_gradient, np.zeros(len(deviations)), jac=True, bounds=bounds)
    return make_calibration(result.x)


def compute_half_widths(residuals: np.ndarray, weights: np.ndarray, coverage: float) -> np.ndarray:
    """Compute the absolute error that a new row exceeds with probability 1 - `coverage`.

    This is a conformal quantile: the rank of a new row's error among the n held-out errors is
    uniformly distributed.

    Args:
        residuals: The held-out residuals, of shape (n, n_outputs).
        weights: The weights of the held-out rows, of shape (n,).
        coverage: The probability that an interval contains the target.

    Returns:
        The half-width of each output's interval, of shape (n_outputs,).

    Raises:
        ValueError: `coverage` is not positive, or exceeds n / (n + 1).
    """
    if not 0 < coverage < 1:
        raise ValueError(f"`coverage` must be between 0 and 1. Received: coverage={coverage}")
    n_rows = len(residuals)
    if (rank := math.ceil(coverage * (n_rows + 1) - 1e-9)) > n_rows:
        raise ValueError(
            f"The fit held out {n_rows:,} rows, so `coverage` must be at most "
            f"{math.floor(1e4 * n_rows / (n_rows + 1)) / 1e4}. Received: coverage={coverage}"
        )
    level = (rank - 0.5) / n_rows
    return np.quantile(np.abs(residuals), level, axis=0, weights=weights, method="inverted_cdf")
