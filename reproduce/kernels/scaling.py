"""Estimation of the exponent with which a measurement scales."""

import numpy as np
from numpy.typing import ArrayLike


def fit_log_log_slope(sizes: ArrayLike, values: ArrayLike) -> float:
    """Fit the power law `values = constant * sizes**slope` by least squares on the logarithms.

    Args:
        sizes: Positive problem sizes of shape (n_sizes,).
        values: Positive measurements of shape (n_sizes,).

    Returns:
        The slope.
    """
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])
