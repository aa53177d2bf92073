"""Selection of the centers, the column scales and the bandwidths from the reference."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kf_keras.kernels import Kernel
from kf_keras.solvers.basis import make_bandwidth_grid
from kf_keras.two_sample.reference.encoding import RowEncoder
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.reference.serial_dependence import SerialDependence
from kf_keras.utils import validation

_MAX_DEFAULT_CENTERS = 3000


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedParameters:
    """The hyperparameters that `NPLM.fit` selects, which a calibration file stores.

    Attributes:
        kernels: The kernels, each with a bandwidth.
        center_indices: The reference rows that are centers, shape (m,).
        scale: The `scale` of the `RowEncoder`.
        max_center_distance: The distance at which the `ClippedEncoder` clips points.
        penalty: The ridge penalty λ.
        newton_steps: The number of Newton steps of each fit.
        pool_start: The index of the first reference row that may belong to the pool.
        serial_dependence: The dependence in the reference's row order. `None` treats all rows as
            independent, without any check.
    """

    kernels: tuple[Kernel, ...]
    center_indices: np.ndarray
    scale: np.ndarray | None
    max_center_distance: float
    penalty: float
    newton_steps: int
    pool_start: int
    serial_dependence: SerialDependence | None

    @property
    def autocorrelation_time(self) -> float:
        """The reference's autocorrelation time in rows, which is 1 for independent rows."""
        return self.serial_dependence.autocorrelation_time if self.serial_dependence else 1.0

    def matches(self, other: "FittedParameters") -> bool:
        """Return whether every attribute equals that of `other`."""
        return all(
            np.array_equal(value, getattr(other, name)) for name, value in vars(self).items()
        )


def _draw_center_indices(
    n_rows: int, n_centers: int | None, is_autocorrelated: bool, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Return the sorted indices of the centers, and the index at which the pool starts.

    An autocorrelated reference reserves its leading rows for the centers. Otherwise toys would be
    adjacent to centers, unlike the data, and would have gaps that reduce their autocorrelation.
    """
    if n_centers is None:
        n_centers = min(round(4 * math.sqrt(n_rows)), n_rows // 4, _MAX_DEFAULT_CENTERS)
    if validation.check_positive_int("n_centers", n_centers) > n_rows // 2:
        raise ValueError(
            f"`n_centers` must be at most half of the reference's {n_rows:,} rows, because the "
            f"centers are removed from the reference. Received: n_centers={n_centers}"
        )
    pool_start = max(n_centers, n_rows // 5) if is_autocorrelated else 0
    return np.sort(rng.choice(pool_start or n_rows, n_centers, replace=False)), pool_start


def _compute_column_scales(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each column's weighted standard deviation, or 1 for a constant column."""
    from sklearn.preprocessing import StandardScaler  # Slow to import, and only `fit` needs it.

    rows = np.where(np.isnan(rows).all(axis=0), 0, rows)
    return StandardScaler().fit(rows, sample_weight=weights).scale_


def select_parameters(
    inputs: ReferenceInputs,
    kernels: Sequence[Kernel],
    *,
    n_centers: int | None,
    penalty: float,
    newton_steps: int,
    standardize: bool | None,
    independent: bool,
    rng: np.random.Generator,
) -> tuple[FittedParameters, RowEncoder]:
    """Draw the centers, and estimate the scales and the missing bandwidths from them.

    Args:
        inputs: The reference.
        kernels: The validated kernels. Each one without `sigma` expands to a grid of bandwidths.
        n_centers: As in `NPLM`.
        penalty: The validated ridge penalty.
        newton_steps: The validated number of Newton steps.
        standardize: As in `NPLM`.
        independent: As in `NPLM`.
        rng: The generator that draws the centers.

    Returns:
        The parameters, and the encoder that they define.

    Raises:
        ValueError: `n_centers` is invalid, or a kernel has one `sigma` for each feature and the
            reference has categories or missing values.
    """
    serial_dependence = None if independent else SerialDependence.from_rows(inputs.rows)
    is_autocorrelated = serial_dependence is not None and serial_dependence.is_autocorrelated
    center_indices, pool_start = _draw_center_indices(
        len(inputs.rows), n_centers, is_autocorrelated, rng
    )
    rows, weights = inputs.rows[center_indices], inputs.absolute_weights[center_indices]

    has_bandwidth = any(kernel.sigma for kernel in kernels)
    scale: np.ndarray | None = np.ones(rows.shape[1])
    if standardize or (standardize is None and not has_bandwidth):
        scale = _compute_column_scales(rows, weights) if has_bandwidth else None
    encoder = RowEncoder(inputs, center_indices, scale)
    points = encoder(rows)
    is_numeric = points.shape == rows.shape and not any(inputs.columns.categories)
    if not is_numeric and any(isinstance(kernel.sigma, tuple) for kernel in kernels):
        raise ValueError(
            "A `kernel` with one `sigma` for each feature requires a numeric `reference` without "
            "missing values."
        )

    grids = [
        [kernel] if kernel.sigma else make_bandwidth_grid(kernel, points, weights)
        for kernel in kernels
    ]
    # Explicit bandwidths select the published statistic, which does not clip distant points.
    max_bandwidths = [
        grid[-1].sigma for kernel, grid in zip(kernels, grids, strict=True) if not kernel.sigma
    ]
    parameters = FittedParameters(
        kernels=tuple(itertools.chain(*grids)),
        center_indices=center_indices,
        scale=scale,
        max_center_distance=min(max_bandwidths, default=math.inf),
        penalty=penalty,
        newton_steps=newton_steps,
        pool_start=pool_start,
        serial_dependence=serial_dependence,
    )
    return parameters, encoder
