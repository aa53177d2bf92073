"""The bins of one column, and the windows of adjacent bins in which rows are counted."""

from typing import NamedTuple

import numpy as np

# Bins per unit of asinh((x - median) / interquartile range), which suits a peak whose width is
# fixed in the column's units, and per unit of rank, which suits any distribution.
_BINS_PER_VALUE_UNIT, _BINS_PER_RANK_UNIT = 48, 8
_WINDOW_WIDTHS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])
_PRIOR_EXPONENT = 0.6  # A window's prior weight is proportional to (1 + expected)^-exponent.
_MAX_CATEGORY_BINS = 1000

# The total prior weight of each group of windows in a column.
_OUT_OF_RANGE_PRIOR_WEIGHT = 0.06
_TAILS_PRIOR_WEIGHT = 0.05
_INTERIOR_PRIOR_WEIGHT = 0.77
_CATEGORIES_PRIOR_WEIGHT = 0.1


class Windows(NamedTuple):
    """Ranges of bins. Each attribute has shape (n_windows,).

    Attributes:
        starts: The first bin of each window.
        stops: The bin after the last one.
        prior_weights: The prior weight of each window within its column.
    """

    starts: np.ndarray
    stops: np.ndarray
    prior_weights: np.ndarray


def _make_uniform_windows(starts: np.ndarray, stops: np.ndarray, total_weight: float) -> Windows:
    return Windows(starts, stops, np.full(len(starts), total_weight / max(len(starts), 1)))


def concatenate_windows(groups: list[Windows]) -> Windows:
    """Return the windows of all `groups`, in order."""
    return Windows(*map(np.concatenate, zip(*groups, strict=True)))


def _compute_mid_ranks(weights: np.ndarray) -> np.ndarray:
    return (np.cumsum(weights) - weights / 2) / weights.sum()


class RangeBins:
    """The bins of a numeric column.

    The first bin is below the pool's range, and the last two are above that range and missing.

    Args:
        values: The column's distinct values in the pool, in ascending order, shape (u,).
        weights: The total weight of each value, shape (u,).
        resolution: A factor on the number of bins.
    """

    def __init__(self, values: np.ndarray, weights: np.ndarray, resolution: float) -> None:
        self._edges, self._value_ranges = np.zeros(0), values
        if len(values):
            ranks = _compute_mid_ranks(weights)
            low, median, high = np.interp([0.25, 0.5, 0.75], ranks, values)
            positions = _BINS_PER_VALUE_UNIT * np.arcsinh((values - median) / (high - low or 1.0))
            positions += _BINS_PER_RANK_UNIT * ranks
            cuts = np.flatnonzero(np.diff(np.floor(resolution * positions)))
            min_edges = np.nextafter(values[np.r_[cuts, -1]], np.inf)
            inner_edges = np.maximum((values[cuts] + values[cuts + 1]) / 2, min_edges[:-1])
            self._edges = np.r_[values[0], inner_edges, min_edges[-1]]
            # `describe_window` needs only the first and the last value of each bin.
            self._value_ranges = values[np.c_[np.r_[0, cuts + 1], np.r_[cuts, -1]]]

    def __len__(self) -> int:
        return len(self._edges) + 2

    def find_bins(self, column: np.ndarray) -> np.ndarray:
        """Return the bin index of each value in `column`, shape (n,)."""
        return np.where(np.isnan(column), len(self) - 1, self._edges.searchsorted(column, "right"))

    def make_windows(self, expected_counts: np.ndarray) -> Windows:
        """Make the out-of-range, tail and interior windows.

        An interior window with a low expected count gets more prior weight, because a smaller
        signal is significant there.

        Args:
            expected_counts: The expected row count of each bin, shape (n_bins,).

        Returns:
            The windows. The first one holds the missing values.
        """
        missing_bin = len(self) - 1
        widths = _WINDOW_WIDTHS[missing_bin / 2 >= _WINDOW_WIDTHS]
        starts_by_width = [
            np.arange(1, missing_bin - width, max(1, width // 3)) for width in widths
        ]
        lengths = np.repeat(widths, list(map(len, starts_by_width)))
        starts = np.concatenate([lengths[:0], *starts_by_width])
        stops, cumulative = starts + lengths, np.r_[0, np.cumsum(expected_counts)]
        weights = (1 + cumulative[stops] - cumulative[starts]) ** -_PRIOR_EXPONENT
        weights = _INTERIOR_PRIOR_WEIGHT * weights / max(weights.sum(), 0.1)

        cuts = np.arange(1, missing_bin)
        is_lower_tail = cumulative[cuts] <= cumulative[missing_bin] / 2
        tail_starts = np.where(is_lower_tail, 0, cuts)
        tail_stops = np.where(is_lower_tail, cuts, missing_bin)
        outer_bins = np.array([missing_bin, 0, missing_bin - 1])
        return concatenate_windows(
            [
                _make_uniform_windows(outer_bins, outer_bins + 1, _OUT_OF_RANGE_PRIOR_WEIGHT),
                _make_uniform_windows(tail_starts, tail_stops, _TAILS_PRIOR_WEIGHT),
                Windows(starts, stops, weights),
            ]
        )

    def compute_trend_scores(self, bin_weights: np.ndarray) -> np.ndarray:
        """Compute two centered rank scores, whose means track the column's location and spread.

        Args:
            bin_weights: The pool's weight in each bin, shape (n_bins,).

        Returns:
            The scores of each bin, shape (2, n_bins). Missing values score 0.
        """
        weights = bin_weights[:-1]
        if weights.max() >= 0.8 * weights.sum():  # The means would be far from normal.
            return np.zeros((2, len(self)))
        ranks = _compute_mid_ranks(weights) - 0.5
        scores = np.stack([ranks, ranks**2])
        return np.c_[scores - np.average(scores, 1, weights)[:, None], [0, 0]]

    def describe_window(self, start: int, stop: int) -> tuple[str, tuple[float, float] | None]:
        """Return `Finding.where` and `Finding.interval` for the bins in `range(start, stop)`."""
        if start == len(self) - 1:
            return "missing", None
        edges = np.r_[-np.inf, self._edges, np.inf]
        low, high = float(edges[start]), float(edges[stop])
        digits = next((n for n in range(6, 17) if f"{low:.{n - 1}g}" != f"{high:.{n - 1}g}"), 17)
        if start == 0:
            return f"below {high:.{digits}g}", (low, high)
        if stop == len(self) - 1:
            return f"above {low:.{digits}g}", (low, high)
        if self._value_ranges[start - 1, 0] == self._value_ranges[stop - 2, 1]:
            return f"around {self._value_ranges[start - 1, 0]:.10g}", (low, high)
        return f"from {low:.{digits}g} to {high:.{digits}g}", (low, high)


class CategoryBins:
    """The bins of a categorical column: one for each category in the pool, then other and missing.

    Args:
        codes: The indices of the categories that occur in the pool, shape (u,).
        weights: The total weight of each, shape (u,).
        categories: The names of all the column's categories.
    """

    def __init__(self, codes: np.ndarray, weights: np.ndarray, categories: tuple[str, ...]) -> None:
        binned_codes = codes[np.argsort(-weights, kind="stable")[:_MAX_CATEGORY_BINS]].astype(int)
        other_bin = len(binned_codes)
        self._names = [categories[code] for code in binned_codes]
        self._bin_by_code = np.full(len(categories) + 2, other_bin)
        self._bin_by_code[binned_codes], self._bin_by_code[-1] = np.arange(other_bin), other_bin + 1

    def __len__(self) -> int:
        return len(self._names) + 2

    def find_bins(self, column: np.ndarray) -> np.ndarray:
        """Return the bin index of each category code in `column`, shape (n,)."""
        codes = np.nan_to_num(column.clip(max=len(self._bin_by_code) - 2), nan=-1)
        return self._bin_by_code[codes.astype(int)]

    def make_windows(self, expected_counts: np.ndarray) -> Windows:
        """Return one window for the missing values and one for each category, with equal priors.

        New categories get no window, because no toy can contain them. `TieScan` tests those.
        """
        starts = np.r_[len(self) - 1, : len(self._names)]
        return _make_uniform_windows(starts, starts + 1, _CATEGORIES_PRIOR_WEIGHT)

    def compute_trend_scores(self, bin_weights: np.ndarray) -> np.ndarray:
        """Return zeros of shape (2, n_bins), because categories have no order."""
        return np.zeros((2, len(self)))

    def describe_window(self, start: int, stop: int) -> tuple[str, None]:
        """Return `Finding.where` and `Finding.interval` for the single bin `start`."""
        return "missing" if start == len(self) - 1 else f"= {self._names[start]!r}", None
