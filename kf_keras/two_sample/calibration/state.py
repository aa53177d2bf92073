"""The state that `NPLM.calibrate` produces: its settings, its jobs and their toy statistics."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.significance import Null

NULL_TYPES = ("resample", "generator", "permutation")
_MAX_SIZE_RATIO = 2.2  # Between adjacent sizes at which toys are drawn.


class ToyJob(NamedTuple):
    """A group of toys that share one random stream.

    Attributes:
        seed: The seed of that stream.
        n_toys: The number of toys at each size.
    """

    seed: int
    n_toys: int


def make_size_grid(min_size: float, max_size: float, is_integer: bool) -> tuple[float, ...]:
    """Make a log-spaced grid of sample sizes that is dense enough for interpolation.

    Args:
        min_size: The first size.
        max_size: The last size.
        is_integer: Whether to round the sizes.

    Returns:
        The distinct sizes, in ascending order.
    """
    n_sizes = 1 + math.ceil(math.log(max_size / min_size) / math.log(_MAX_SIZE_RATIO))
    sizes = np.geomspace(min_size, max_size, n_sizes)
    return tuple(np.unique(sizes.round() if is_integer else sizes).tolist())


def _interpolate_quantiles(source: np.ndarray, target: np.ndarray, fraction: float) -> np.ndarray:
    """Move each entry of `source` by `fraction` toward that of equal rank in `target`'s column."""
    ranks = np.nan_to_num(source).argsort(axis=0).argsort(axis=0)
    target_quantiles = np.take_along_axis(np.sort(np.nan_to_num(target), axis=0), ranks, 0)
    return source + fraction * (target_quantiles - source)


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibration:
    """The calibration of a fitted test.

    Attributes:
        null_type: One of `NULL_TYPES`.
        sizes: The row counts, or with `is_poisson` the expected counts, in ascending order.
        is_poisson: Whether a sample's size is a Poisson variable, and therefore evidence.
        seed: The seed that `NPLM.fit` drew, from which the seeds of the jobs are derived.
        jobs: The jobs whose toys are in `nulls`, in order.
        excluded_indices: The pool rows that tests of real data exclude, so that their reference is
            as large as that of a toy.
        nulls: The toys at each size. They are empty for permutations, which need the data.
        format_version: The version of the file format in which this class is saved.
        requires_refit: Whether the fitted parameters must be selected again before recalibrating.
    """

    format_version: ClassVar[int] = 5
    requires_refit: ClassVar[bool] = False

    null_type: str
    sizes: tuple[float, ...]
    is_poisson: bool
    seed: int
    jobs: tuple[ToyJob, ...]
    excluded_indices: np.ndarray
    nulls: tuple[Null, ...]

    @property
    def n_toys(self) -> int:
        """The total number of toys at each size."""
        return sum(job.n_toys for job in self.jobs)

    @property
    def _size_label(self) -> str:
        bounds = dict.fromkeys((self.sizes[0], self.sizes[-1]))
        return " to ".join(f"{size:,.10g}" for size in bounds)

    def resolve_expected_count(self, n_rows: int, expected: float | None) -> float:
        """Check that the calibration covers a sample, and determine the sample's expected count.

        Args:
            n_rows: The number of rows in the sample.
            expected: The `expected` argument of `NPLM.test`.

        Returns:
            The expected count. For a shape-only test, it is `n_rows`.

        Raises:
            ValueError: `expected` or `n_rows` is outside the calibrated range, or `expected` is
                passed to a shape-only test.
        """
        min_size, max_size = self.sizes[0], self.sizes[-1]
        if self.is_poisson:
            if expected is None and min_size == max_size:
                return min_size
            if expected is None or not min_size <= expected <= max_size:
                raise ValueError(
                    f"This test is calibrated for {self._size_label} expected events. Pass "
                    f"`expected` in that range, or recalibrate. Received: expected={expected}"
                )
            return expected
        if expected is not None:
            raise ValueError(
                "`expected` must be None after `calibrate(size=...)`. To test the count, call "
                f"`calibrate(expected=...)`. Received: expected={expected}"
            )
        if not n_rows:
            raise ValueError("`data` is empty. To test the count, call `calibrate(expected=...)`.")
        if not min_size <= n_rows <= max_size:
            raise ValueError(
                f"This test is calibrated for samples of {self._size_label} rows, and `data` has "
                f"{n_rows:,}. Call `calibrate(size={n_rows})`, pass a range as `size`, or "
                "calibrate with `expected` to test the count."
            )
        return n_rows

    def interpolate_null(self, size: float) -> Null:
        """Return the toys of the nearest size, with their quantiles interpolated in log(`size`)."""
        position = float(np.interp(math.log(size), np.log(self.sizes), range(len(self.sizes))))
        nearest_index = round(position)
        nearest_null, fraction = self.nulls[nearest_index], abs(position - nearest_index)
        if fraction < 1e-9:
            return nearest_null
        other_null = self.nulls[math.floor(position) + math.ceil(position) - nearest_index]
        return replace(
            nearest_null,
            statistics=_interpolate_quantiles(
                nearest_null.statistics, other_null.statistics, fraction
            ),
            scans=_interpolate_quantiles(
                np.asarray(nearest_null.scans), np.asarray(other_null.scans), fraction
            ),
        )

    def merge(self, other: "Calibration") -> Self:
        """Add the toys of another calibration.

        Args:
            other: A calibration with the same settings. Jobs that both have are not repeated.

        Returns:
            A new calibration with the jobs of both.

        Raises:
            ValueError: The settings differ, either calibration is outdated, or `other` has no new
                job.
        """
        for setting, value, other_value in (
            ("`null`", self.null_type, other.null_type),
            ("sizes", self._size_label, other._size_label),
            ("`expects_count`", self.is_poisson, other.is_poisson),
        ):
            if value != other_value:
                raise ValueError(
                    f"The calibrations differ in their {setting}: {value} and {other_value}."
                )
        self.check_mergeable()
        other.check_mergeable()
        existing_seeds = {job.seed for job in self.jobs}
        is_new_job = [job.seed not in existing_seeds for job in other.jobs]
        if not any(is_new_job):
            raise ValueError(
                "The calibrations have the same toys. Give each job a distinct `seed`."
            )
        is_new_toy = np.repeat(is_new_job, [job.n_toys for job in other.jobs])

        def append_new_toys(null: Any, other_null: Any) -> Null:
            toy_mask = is_new_toy[: len(other_null.statistics)]  # Empty for permutations.
            return replace(
                null,
                statistics=np.vstack([null.statistics, other_null.statistics[toy_mask]]),
                scans=np.vstack([null.scans, other_null.scans[toy_mask]]),
            )

        jobs = self.jobs + tuple(job for job in other.jobs if job.seed not in existing_seeds)
        return replace(self, jobs=jobs, nulls=tuple(map(append_new_toys, self.nulls, other.nulls)))

    # `LegacyCalibration` overrides the following methods.

    def check_mergeable(self) -> None:
        """Raise `ValueError` if this calibration cannot be combined with further toys."""

    def check_data(self, data: Columns) -> None:
        """Raise `ValueError` if the toys of this calibration are invalid for unweighted `data`."""

    def adapt_null(self, null: Null) -> Null:
        """Return the permutation toys `null` in the form in which this calibration ranks them."""
        return null

    def warn_if_outdated(self, path: str | os.PathLike[str]) -> None:
        """Emit a warning if the file at `path`, from which this was loaded, should be replaced."""
