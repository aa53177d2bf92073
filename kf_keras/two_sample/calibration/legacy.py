"""Calibration files of versions 1 and 2, which keep giving the results of their release."""

import os
import warnings
from typing import Any, ClassVar

import numpy as np
import scipy

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.calibration.state import Calibration
from kf_keras.two_sample.significance import MIN_P_VALUE, Null, Significance

LEGACY_VERSIONS = (1, 2)


class OutdatedCalibrationWarning(UserWarning):
    """A loaded calibration has an old format. Its results are unchanged, but it has less power."""


class KernelOnlyNull(Null):
    """Toys without per-column statistics, extrapolated with each χ² fit that passes its tests."""

    def significance(self, observed: np.ndarray, scans: np.ndarray | None = None) -> Significance:
        """Rank a sample among the toys by its best rank over the kernels.

        Args:
            observed: The sample's t, shape (n_kernels,). NaN counts as no evidence.
            scans: Ignored.

        Returns:
            The significance, as in `Null.significance`.
        """
        statistics = np.nan_to_num(np.vstack([observed, self.statistics]), nan=0.0)
        n_samples, n_kernels = statistics.shape
        cube_roots = np.cbrt(statistics)
        z_scores = (cube_roots - cube_roots.mean(axis=0)) / cube_roots.std(axis=0).clip(min=1e-12)
        ranks = scipy.stats.rankdata(-statistics, method="max", axis=0) - np.arctan(z_scores) / 4
        best_ranks = ranks.min(axis=1)
        rank = int(np.sum(best_ranks <= best_ranks[0])) if statistics[0].any() else n_samples
        p_value = empirical_p_value = rank / n_samples
        if rank == 1:
            for fit, statistic in zip(self.chi2, statistics[0], strict=True):
                if fit.passes:
                    p_value = min(p_value, n_kernels * fit.p_value(statistic))
        return Significance(
            p_value=p_value,
            z_score=float(scipy.stats.norm.isf(min(p_value, 1 - 1 / n_samples))),
            z_error=0.0,
            is_lower_bound=rank == 1 and p_value in (empirical_p_value, n_kernels * MIN_P_VALUE),
            empirical_p_value=empirical_p_value,
            best=int(ranks[0].argmin()),
            is_joint=True,
        )


class LegacyCalibration(Calibration):
    """A calibration of version 1 or 2, which has no per-column tests and no dependence checks."""

    format_version: ClassVar[int] = 2
    requires_refit: ClassVar[bool] = True

    @staticmethod
    def migrate_content(content: dict[str, Any]) -> dict[str, Any]:
        """Return a file's parsed JSON with the fitted parameters that later versions added."""
        content = content | {"first_pooled": 0, "order": None}
        if content["version"] == 1:
            # The toys of version 1 did not clip the distance to the centers, so data must not.
            content["reach"] = None
        return content

    def check_mergeable(self) -> None:
        """Raise `ValueError`, because new toys have per-column statistics that these lack."""
        raise ValueError(
            "A calibration of format version 1 or 2 cannot be combined with more toys. Recalibrate."
        )

    def check_data(self, data: Columns) -> None:
        """Raise `ValueError` if `data` has missing values, which the toys did not have."""
        if np.isnan(data.values).any():
            raise ValueError(
                "`data` has missing values (NaN), which a calibration of format version 1 or 2 "
                "does not support. Recalibrate."
            )

    def adapt_null(self, null: Null) -> Null:
        """Return the permutation toys `null` without their per-column statistics."""
        return KernelOnlyNull(null.statistics)

    def warn_if_outdated(self, path: str | os.PathLike[str]) -> None:
        """Emit `OutdatedCalibrationWarning` for `path`, attributed to the caller of `NPLM.load`."""
        warnings.warn(
            f"{path} is from an earlier release, and gives the same results as in that release. "
            "Recalibrate to enable the per-column tests, the correction for dependent rows, and "
            "the conservative extrapolation of large Z-scores.",
            OutdatedCalibrationWarning,
            stacklevel=3,
        )
