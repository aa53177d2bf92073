"""Ten types of drift in a real table. Each affects one random column of each sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import stats

from kf_keras.tables.schema import Columns

SampleGenerator = Callable[[np.random.Generator], np.ndarray]
"""Takes a random generator, and returns one sample of shape (size, n_columns)."""

# A numeric column with at most this many distinct values is treated as categorical.
_MAX_CATEGORY_COUNT = 50
# A column is continuous only if its most frequent value covers less than this fraction of the rows.
_MAX_MODE_FRACTION = 0.6


class _ColumnIndices(NamedTuple):
    continuous: list[int]
    categorical: list[int]


@dataclass(frozen=True, eq=False)
class DriftSampler:
    """Samples rows of a table without replacement, and applies a drift to them.

    Attributes:
        population: The table. The last category of each text column must not occur in any row;
            see `append_unused_category`.
        size: The number of rows in a sample.
    """

    population: Columns
    size: int

    @property
    def generators(self) -> dict[str, SampleGenerator]:
        """The generator of each drift, under its key in the result file."""
        return {
            "shift": self._sample_location_shift,
            "wider spread": self._sample_wider_spread,
            "6% in a peak": self._sample_peak,
            "1.5% are -999": self._sample_sentinel_values,
            "2% go missing": self._sample_missing_values,
            "rounding": self._sample_rounded_values,
            "4% stick": self._sample_repeated_value,
            "1.5% in a new category": self._sample_new_category,
            "category shares": self._sample_category_shift,
            "20% of a column shuffled": self._sample_shuffled_column,
        }

    def sample_rows(
        self, rng: np.random.Generator, probabilities: np.ndarray | None = None
    ) -> np.ndarray:
        """Sample unmodified rows of the population.

        Args:
            rng: The random generator.
            probabilities: Selection probabilities of shape (n_rows,), or None for uniform ones.

        Returns:
            An array of shape (size, n_columns), coded like `population.values`.
        """
        rows = self.population.values
        return rows[rng.choice(len(rows), self.size, replace=False, p=probabilities)]

    @cached_property
    def _column_indices(self) -> _ColumnIndices:
        indices = _ColumnIndices(continuous=[], categorical=[])
        for index, column in enumerate(self.population.values.T):
            counts = np.unique(column, return_counts=True)[1]
            if self.population.categories[index] or len(counts) <= _MAX_CATEGORY_COUNT:
                indices.categorical.append(index)
            elif counts.max() < _MAX_MODE_FRACTION * len(column):
                indices.continuous.append(index)
        return indices

    def _sample_with_replaced_values(
        self,
        rng: np.random.Generator,
        fraction: float,
        make_values: Callable[[np.ndarray, np.ndarray], np.ndarray | float],
    ) -> np.ndarray:
        """Replace `fraction` of a continuous column by `make_values(values, population_column)`."""
        sample, column_index = self.sample_rows(rng), rng.choice(self._column_indices.continuous)
        row_indices = rng.choice(self.size, round(fraction * self.size), replace=False)
        sample[row_indices, column_index] = make_values(
            sample[row_indices, column_index], self.population.values[:, column_index]
        )
        return sample

    def _sample_weighted(self, rng: np.random.Generator, log_weights: np.ndarray) -> np.ndarray:
        return self.sample_rows(rng, np.exp(log_weights) / np.exp(log_weights).sum())

    def _rank_random_column(self, rng: np.random.Generator) -> np.ndarray:
        """Return the standardized ranks of a random continuous column of the population."""
        column = self.population.values[:, rng.choice(self._column_indices.continuous)]
        return stats.zscore(stats.rankdata(np.nan_to_num(column, nan=-1)))

    def _sample_location_shift(self, rng: np.random.Generator) -> np.ndarray:
        """Oversample large values, which shifts the mean rank by 0.2 standard deviations."""
        return self._sample_weighted(rng, 0.2 * self._rank_random_column(rng))

    def _sample_wider_spread(self, rng: np.random.Generator) -> np.ndarray:
        """Oversample values that are far from the median, on either side."""
        return self._sample_weighted(rng, 0.25 * self._rank_random_column(rng) ** 2)

    def _sample_peak(self, rng: np.random.Generator) -> np.ndarray:
        """Replace 6% of the values with values between the column's 90% and 93% quantiles."""

        def sample_peak_values(values: np.ndarray, column: np.ndarray) -> np.ndarray:
            return np.quantile(column, rng.uniform(0.9, 0.93, len(values)), method="lower")

        return self._sample_with_replaced_values(rng, 0.06, sample_peak_values)

    def _sample_sentinel_values(self, rng: np.random.Generator) -> np.ndarray:
        return self._sample_with_replaced_values(rng, 0.015, lambda values, column: -999.0)

    def _sample_missing_values(self, rng: np.random.Generator) -> np.ndarray:
        return self._sample_with_replaced_values(rng, 0.02, lambda values, column: np.nan)

    def _sample_rounded_values(self, rng: np.random.Generator) -> np.ndarray:
        """Round a column to the largest power of ten not exceeding half its interquartile range."""

        def round_values(values: np.ndarray, column: np.ndarray) -> np.ndarray:
            return np.round(values, -int(np.floor(np.log10(stats.iqr(column) / 2))))

        return self._sample_with_replaced_values(rng, 1.0, round_values)

    def _sample_repeated_value(self, rng: np.random.Generator) -> np.ndarray:
        """Set 4% of the values of a column to one of those values."""
        return self._sample_with_replaced_values(rng, 0.04, lambda values, column: values[0])

    def _sample_new_category(self, rng: np.random.Generator) -> np.ndarray:
        """Set 1.5% of a categorical column to the unused category, or to 0 if it is numeric."""
        sample, column_index = self.sample_rows(rng), rng.choice(self._column_indices.categorical)
        categories = self.population.categories[column_index]
        row_indices = rng.choice(self.size, round(0.015 * self.size), replace=False)
        sample[row_indices, column_index] = len(categories) - 1 if categories else 0.0
        return sample

    def _sample_category_shift(self, rng: np.random.Generator) -> np.ndarray:
        """Reduce the odds of the most frequent category of a column by a third."""
        column = self.population.values[:, rng.choice(self._column_indices.categorical)]
        mode = stats.mode(column, nan_policy="omit").mode
        return self._sample_weighted(rng, -0.4 * (column == mode))

    def _sample_shuffled_column(self, rng: np.random.Generator) -> np.ndarray:
        """Permute a column of any type among 20% of the rows, which preserves its marginal."""
        sample, column_index = self.sample_rows(rng), rng.integers(len(self.population.categories))
        row_indices = rng.choice(self.size, self.size // 5, replace=False)
        sample[row_indices, column_index] = sample[rng.permutation(row_indices), column_index]
        return sample


def append_unused_category(table: Columns) -> Columns:
    """Append the category "new" to each text column, as `DriftSampler` requires.

    Args:
        table: The original table.

    Returns:
        A table with the same values.
    """
    extended = tuple(categories and (*categories, "new") for categories in table.categories)
    return replace(table, categories=extended)
