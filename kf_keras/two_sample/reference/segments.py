"""The piecewise-linear basis in which a quantity depends on each of k nuisance values ν.

The quantity is measured on the reference at `NUISANCE_KNOTS`, and is linear on the segments between
them. Its change from ν = 0 is `compute_segment_lengths(ν) @ slopes`.
"""

import numpy as np

NUISANCE_KNOTS = np.array([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3])
MAX_NUISANCE_SIGMAS = 4.0

# The two outer segments are extrapolated to ±MAX_NUISANCE_SIGMAS.
_LOWER_BOUNDS = np.r_[-MAX_NUISANCE_SIGMAS, NUISANCE_KNOTS[1:-1]]
_UPPER_BOUNDS = np.r_[NUISANCE_KNOTS[1:-1], MAX_NUISANCE_SIGMAS]
_BOUNDS_NEAREST_ZERO = np.clip(0, _LOWER_BOUNDS, _UPPER_BOUNDS)
_SEGMENTS_WITHIN_ONE_SIGMA = slice(2, 6)


def compute_segment_lengths(nuisance_values: np.ndarray) -> np.ndarray:
    """Compute the signed length of the overlap of each segment with the interval from 0 to ν.

    Args:
        nuisance_values: ν, shape (..., k).

    Returns:
        The lengths, shape (..., k · n_segments).
    """
    clipped = np.minimum(np.maximum(nuisance_values[..., None], _LOWER_BOUNDS), _UPPER_BOUNDS)
    return (clipped - _BOUNDS_NEAREST_ZERO).reshape(*nuisance_values.shape[:-1], -1)


def compute_segment_slopes(knot_values: np.ndarray) -> np.ndarray:
    """Compute the slope of q quantities on each segment.

    Args:
        knot_values: The quantities at the knots of each nuisance, shape (..., k, n_knots, q).

    Returns:
        The slopes, shape (..., k · n_segments, q).
    """
    slopes = np.diff(knot_values, axis=-2) / np.diff(NUISANCE_KNOTS)[:, None]
    return slopes.reshape(*knot_values.shape[:-3], -1, knot_values.shape[-1])


def compute_jacobian(slopes: np.ndarray) -> np.ndarray:
    """Average the slopes between -1σ and +1σ. The slope of a single segment would be too noisy.

    Args:
        slopes: The result of `compute_segment_slopes`, shape (..., k · n_segments, q).

    Returns:
        The mean slopes, shape (..., k, q).
    """
    nuisance_slopes = slopes.reshape(*slopes.shape[:-2], -1, len(_LOWER_BOUNDS), slopes.shape[-1])
    return nuisance_slopes[..., _SEGMENTS_WITHIN_ONE_SIGMA, :].mean(axis=-2)
