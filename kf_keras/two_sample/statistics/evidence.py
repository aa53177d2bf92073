"""Deviances of counts, and their combination under a prior, for the per-column tests.

Each test gives a deviance G, whose likelihood ratio is exp(G/2). The *evidence* of a family of
tests is the prior-weighted mean of those ratios, on the scale of G. A test with prior weight w is
therefore penalized by -2 log(w), and weak deviations in many windows or columns accumulate.

The arguments of the elementwise functions are scalars or arrays that broadcast together.
"""

from typing import Any

import numpy as np
from scipy.special import kl_div


def compute_prior_penalty(prior_weight: Any) -> Any:
    """Return -2 log(`prior_weight`), which is subtracted from the deviance of a test."""
    return -2 * np.log(prior_weight)


def combine_deviances(deviances: np.ndarray, axis: int) -> np.ndarray:
    """Combine penalized deviances along `axis`, as `2 * logsumexp(deviances / 2)`."""
    return 2 * np.logaddexp.reduce(deviances / 2, axis=axis)


def _apply_continuity_correction(count: Any, expected: Any) -> Any:
    """Move `count` by up to 0.5 toward `expected` (Yates), as small counts overstate deviances."""
    return count - np.clip(count - expected, -0.5, 0.5)


def compute_poisson_deviance(count: Any, expected: Any) -> Any:
    """Return the continuity-corrected deviance of `count` from a Poisson mean of `expected`."""
    return 2 * kl_div(_apply_continuity_correction(count, expected), expected)


def compute_binomial_deviance(data_count: Any, reference_count: Any, data_probability: Any) -> Any:
    """Compute the continuity-corrected deviance of a split of rows between data and reference.

    Args:
        data_count: The number of rows in the data.
        reference_count: The number of rows in the reference.
        data_probability: The probability, under the null, that any of those rows is in the data.

    Returns:
        The deviance, in the broadcast shape of the arguments.
    """
    total = data_count + reference_count
    expected = data_probability * total
    count = _apply_continuity_correction(data_count, expected)
    return 2 * (kl_div(count, expected) + kl_div(total - count, total - expected))
