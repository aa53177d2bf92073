"""The fit of k nuisances, each with a unit Gaussian constraint, to q means over a sample's rows."""

from typing import NamedTuple

import numpy as np

from kf_keras.two_sample.reference.segments import (
    MAX_NUISANCE_SIGMAS,
    compute_jacobian,
    compute_segment_lengths,
)

_N_ITERATIONS = 4


class NuisanceSlopes(NamedTuple):
    """The slopes of q means over the pool, each attribute of shape (k · n_segments, q).

    Attributes:
        data: With the signed weights, which applies to real data.
        toy: With the positive weights by which toys are drawn.
        excluded: Over the rows that a toy removes from the pool.
    """

    data: np.ndarray
    toy: np.ndarray
    excluded: np.ndarray


class NuisanceFit(NamedTuple):
    """Fitted nuisances.

    Attributes:
        values: ν, shape (..., k).
        covariance: The covariance of `values`, shape (..., k, k).
    """

    values: np.ndarray
    covariance: np.ndarray


class NuisanceFitter:
    """Runs a batch of independent penalized least-squares fits.

    Args:
        slopes: The slopes of the q means on each segment, shape (..., k · n_segments, q).
    """

    def __init__(self, slopes: np.ndarray) -> None:
        self._slopes, self._jacobian = slopes, compute_jacobian(slopes)
        self._prior_precision = np.eye(self._jacobian.shape[-2])

    def fit(self, residuals: np.ndarray, precisions: np.ndarray) -> NuisanceFit:
        """Minimize Σ precisions · (residuals - change of the means at ν)² + |ν|² over ν.

        Args:
            residuals: The sample's means minus the nominal ones, shape (..., q).
            precisions: The inverse variances of `residuals`, shape (..., q).

        Returns:
            The fit, with ν clipped to ±`MAX_NUISANCE_SIGMAS`.
        """
        projection = (self._jacobian * precisions[..., None, :]).mT
        covariance = np.linalg.inv(self._jacobian @ projection + self._prior_precision)
        target, response = residuals[..., None, :] @ projection, self._slopes @ projection
        values = target @ covariance
        for _ in range(_N_ITERATIONS):
            gradient = target - compute_segment_lengths(values) @ response - values
            values = values + gradient @ covariance
        values = values[..., 0, :].clip(-MAX_NUISANCE_SIGMAS, MAX_NUISANCE_SIGMAS)
        return NuisanceFit(values, covariance)


def compute_count_terms(count: float, expected: float, design_effect: float) -> tuple[float, float]:
    """Express a sample's row count as one more mean for `NuisanceFitter.fit`.

    Args:
        count: The observed row count, or sum of weights.
        expected: Its nominal expected value.
        design_effect: The factor by which its variance exceeds the Poisson variance.

    Returns:
        The residual and the precision of log(`count`).
    """
    return np.log((count + 0.5) / (expected + 0.5)), (count + expected) / 2 / design_effect
