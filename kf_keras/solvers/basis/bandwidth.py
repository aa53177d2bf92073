"""Heuristics that derive kernel bandwidths from the distances in the data."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import pdist

from kf_keras.kernels import Kernel
from kf_keras.solvers.basis.functions import compute_max_chunk_rows

_MAX_MEDIAN_SAMPLE_ROWS = 1000
_MAX_GRID_SAMPLE_ROWS = 500
_N_BANDWIDTHS = 4


def sample_row_indices(weights: np.ndarray, sample_size: int) -> np.ndarray:
    """Sample rows of nonzero weight uniformly, without replacement and with a fixed seed.

    Args:
        weights: Row weights of shape (n,).
        sample_size: The maximum number of rows.

    Returns:
        At most `sample_size` row indices, in random order.
    """
    indices = np.flatnonzero(weights)
    return np.random.default_rng(0).choice(indices, min(sample_size, len(indices)), replace=False)


def estimate_bandwidth_and_origin(
    kernel: Kernel, x: np.ndarray, weights: np.ndarray
) -> tuple[Kernel, np.ndarray]:
    """Estimate the coordinate-wise median of the data and, if it is unset, the kernel's `sigma`.

    `sigma` is the median distance to that point, which is robust to outliers. To prevent a dense
    cluster from collapsing it, it is at least a quarter of the 95th percentile of the distances.

    Args:
        kernel: A kernel, whose `sigma` is preserved unless it is `None`.
        x: The data, of shape (n, d).
        weights: Row weights of shape (n,).

    Returns:
        The kernel with `sigma` set, and the median, of shape (d,), for use as a basis's origin.
    """
    sample_size = min(_MAX_MEDIAN_SAMPLE_ROWS, compute_max_chunk_rows(x.shape[1]))
    if len(x) <= sample_size:
        indices = np.flatnonzero(weights)
    else:
        indices = sample_row_indices(weights, sample_size)
    sample, weights = np.asarray(x[indices], np.float64), weights[indices]
    if np.ptp(weights) == 0:
        median_index = (len(sample) - 1) // 2
        origin = np.partition(sample, median_index, axis=0)[median_index].copy()
    else:
        origin = np.quantile(sample, 0.5, axis=0, weights=weights, method="inverted_cdf")
    if kernel.sigma is not None:
        return kernel, origin
    quantiles = _compute_nonzero_quantiles(
        np.linalg.norm(sample - origin, axis=1), weights, [0.5, 0.95]
    )
    if quantiles is None:
        return replace(kernel, sigma=1.0), origin
    median, upper_quantile = quantiles
    return replace(kernel, sigma=max(median, upper_quantile / 4)), origin


def make_bandwidth_grid(kernel: Kernel, x: np.ndarray, weights: np.ndarray) -> list[Kernel]:
    """Create kernels with log-spaced bandwidths that cover the pairwise distances of the data.

    The grid runs from half the 25th percentile of the distances to twice the 90th. The published
    NPLM rule uses only the 90th percentile. Narrower kernels detect localized excesses, and a wider
    one detects shifts with few degrees of freedom.

    Args:
        kernel: The kernel whose `sigma` is varied.
        x: The data, of shape (n, d).
        weights: Row weights of shape (n,).

    Returns:
        The kernels in order of increasing `sigma`, or one with `sigma=1` if all distances are 0.
    """
    indices = np.random.default_rng(0).permutation(len(x))[:_MAX_GRID_SAMPLE_ROWS]
    weights = (weights / weights.max())[indices]
    pair_weights = np.outer(weights, weights)[np.triu_indices(len(indices), 1)]
    quantiles = _compute_nonzero_quantiles(pdist(x[indices]), pair_weights, [0.25, 0.9])
    if quantiles is None:
        return [replace(kernel, sigma=1.0)]
    lower_quantile, upper_quantile = quantiles
    sigmas = np.geomspace(lower_quantile / 2, 2 * upper_quantile, _N_BANDWIDTHS)
    return [replace(kernel, sigma=float(sigma)) for sigma in sigmas]


def _compute_nonzero_quantiles(
    distances: np.ndarray, weights: np.ndarray, levels: list[float]
) -> np.ndarray | None:
    """Return weighted quantiles of the nonzero `distances`, or `None` if there are none."""
    is_nonzero = distances > 0
    if not is_nonzero.any():
        return None
    return np.quantile(
        distances[is_nonzero], levels, weights=weights[is_nonzero], method="inverted_cdf"
    )
