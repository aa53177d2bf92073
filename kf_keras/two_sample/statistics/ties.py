"""Per-column tests of exact values, which detect rounding, stuck values and new values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.reference.dependence import DesignEffect
from kf_keras.two_sample.reference.weights import count_unique_values
from kf_keras.two_sample.statistics.evidence import compute_binomial_deviance, compute_prior_penalty
from kf_keras.two_sample.statistics.finding import Finding

# If a larger fraction of a column's pool values occur only once, new values are not tested.
_MAX_SINGLETON_FRACTION = 0.2
_MIN_RUN_ROWS = 3
_MAX_RUN_EXPECTED_ROWS = 3  # A more frequent value is tested by its own window.


class TieTests(NamedTuple):
    """The tie tests of one sample with d columns.

    There are d tests of the number of repeats, then d tests of the number of new values, then one
    test for each run, which is a group of equal values in a column.

    Attributes:
        column_indices: The column of each test, shape (n_tests,).
        observed: The observed row counts, shape (n_tests,).
        expected: The expected row counts, shape (n_tests,).
        evidence: The penalized deviances, shape (n_tests,), with -inf where there is no excess.
        run_values: The value of each run, shape (n_tests - 2d,).
    """

    column_indices: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    evidence: np.ndarray
    run_values: np.ndarray


class TieScan:
    """Compares how often values repeat in a sample and in the pool.

    The *frequency* of a row's value is the fraction of the pool, excluding that row, with the same
    value. By the Good-Turing estimate, a new row has frequency 0 as often as a pool row does.

    Args:
        pool_values: The pool in the user's units, shape (N, d).
        weights: The pool's weights, shape (N,).
        max_rows: An approximate upper bound on the size of a sample.

    Attributes:
        pool_frequencies: The frequency of each of `pool_values`, shape (N, d).
    """

    def __init__(self, pool_values: np.ndarray, weights: np.ndarray, max_rows: float) -> None:
        probabilities = weights / weights.sum()
        self._n_columns, self._max_rows = pool_values.shape[1], max_rows
        self._effective_size = 1 / (probabilities @ probabilities)
        self._pool_values, self._probabilities = pool_values, probabilities
        self._rounded_repeats: dict[tuple[int, int], tuple[float, float]] = {}
        self._values, self._frequencies, summaries = [], [], []
        for column in pool_values.T:
            values, counts, frequencies = count_unique_values(column, probabilities)
            is_repeated = counts > 1
            expected_repeats = self._estimate_repeats(column, is_repeated, frequencies)
            singleton_fraction = frequencies[~is_repeated].sum()
            keep_mask = is_repeated | (singleton_fraction <= _MAX_SINGLETON_FRACTION)
            self._values.append(np.r_[values[keep_mask], np.inf])
            self._frequencies.append(np.r_[frequencies[keep_mask], 0.0])
            pool_repeats, n_distinct = counts.sum() - len(counts), max(len(counts), 1)
            summaries.append((singleton_fraction, expected_repeats, pool_repeats, n_distinct))
        self._singleton_fractions, self._expected_repeats, self._pool_repeats, self._n_distinct = (
            np.transpose(summaries)
        )
        frequencies = self.get_value_frequencies(pool_values)
        self.pool_frequencies = (frequencies - probabilities[:, None].astype(np.float32)).clip(
            min=0
        )

    def _estimate_repeats(
        self, column: np.ndarray, is_repeated: np.ndarray, frequencies: np.ndarray
    ) -> float:
        """Return the expected number of repeats among `max_rows` rows of a pool column."""
        if not is_repeated.any():
            return 0.0
        log_absence_probabilities = np.log1p(
            -(self._max_rows * self._probabilities).clip(1e-12, 0.99)
        )
        _, _, log_absences = count_unique_values(column, log_absence_probabilities)
        expected_distinct = -np.expm1(log_absences[is_repeated]).sum()
        return max(0.0, self._max_rows * frequencies[is_repeated].sum() - expected_distinct)

    def _get_repeats(self, float_bits: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected and the pool's repeats (d,), at each column's precision."""
        expected_repeats, pool_repeats = self._expected_repeats.copy(), self._pool_repeats.copy()
        for index, bits in enumerate(float_bits):
            if bits == 64:
                continue
            if (index, bits) not in self._rounded_repeats:
                with np.errstate(over="ignore"):
                    column = self._pool_values[:, index].astype(f"float{bits}").astype(float)
                _, counts, frequencies = count_unique_values(column, self._probabilities)
                self._rounded_repeats[index, bits] = (
                    self._estimate_repeats(column, counts > 1, frequencies),
                    counts.sum() - len(counts),
                )
            expected_repeats[index], pool_repeats[index] = self._rounded_repeats[index, bits]
        return expected_repeats, pool_repeats

    def get_value_frequencies(self, values: np.ndarray) -> np.ndarray:
        """Look up the frequency in the pool of the values of rows that are not in the pool.

        Args:
            values: The rows in the user's units, shape (n, d).

        Returns:
            The frequencies, shape (n, d). A missing value gets 1, so it never counts as new.
        """
        frequencies = np.isnan(values).astype(np.float32)
        for index, pool_values in enumerate(self._values):
            if len(pool_values) > 1:
                column = np.ascontiguousarray(values[:, index])
                positions = pool_values[:-1].searchsorted(column)
                is_match = pool_values[positions] == column
                frequencies[:, index] += self._frequencies[index][positions] * is_match
        return frequencies

    def run_tests(
        self,
        values: np.ndarray,
        frequencies: np.ndarray,
        design_effect: DesignEffect,
        float_bits: Sequence[int] = (),
    ) -> TieTests:
        """Test a sample for repeats, new values and runs.

        Args:
            values: The sample without duplicate rows, shape (n, d).
            frequencies: The frequency of each value in the pool, shape (n, d).
            design_effect: The sample's design effect.
            float_bits: The precision in which each column of the sample was stored, if known.

        Returns:
            The counts and the evidence of every test.
        """
        n_rows, reference_size = len(values), self._effective_size / design_effect.reference
        data_probability = n_rows / (n_rows + reference_size)
        columns = np.ascontiguousarray(values.T)
        sorted_columns = np.sort(columns, axis=1)
        is_run_start = np.ones(sorted_columns.shape, bool)
        is_run_start[:, 1:] = sorted_columns[:, 1:] != sorted_columns[:, :-1]

        # Repeats grow with the square of the size. One pseudo-repeat is added to the pool, to
        # cover its sampling noise.
        n_repeats = n_rows - is_run_start.sum(axis=1)
        expected_repeats, pool_repeats = self._get_repeats(float_bits)
        expected_repeats *= max(1, n_rows / self._max_rows) ** 2
        smoothed_repeats = expected_repeats + (n_rows / reference_size) ** 2
        repeat_probability = smoothed_repeats / (smoothed_repeats + pool_repeats + 1)
        repeat_deviances = compute_binomial_deviance(n_repeats, pool_repeats, repeat_probability)

        singleton_fractions = self._singleton_fractions
        n_new = np.count_nonzero(frequencies == 0, axis=0)
        new_deviances = compute_binomial_deviance(
            n_new, singleton_fractions * reference_size, data_probability
        )
        is_discrete = singleton_fractions <= _MAX_SINGLETON_FRACTION
        new_deviances *= is_discrete & (design_effect.reference == 1)

        run_starts = np.flatnonzero(is_run_start)
        run_lengths = np.diff(run_starts, append=is_run_start.size)
        is_long = run_lengths >= _MIN_RUN_ROWS
        run_starts, run_lengths = run_starts[is_long], run_lengths[is_long]
        run_columns = run_starts // max(n_rows, 1)
        columns_with_runs, inverse = np.unique(run_columns, return_inverse=True)
        sort_indices = columns[columns_with_runs].argsort(axis=1)
        run_rows = sort_indices[inverse, run_starts - run_columns * n_rows]
        run_frequencies = frequencies[run_rows, run_columns].astype(float)
        run_deviances = compute_binomial_deviance(
            run_lengths / design_effect.data, run_frequencies * reference_size, data_probability
        )
        n_candidates = np.where(
            run_frequencies,
            self._n_distinct[run_columns],
            1 + n_rows * singleton_fractions[run_columns],
        )
        run_deviances -= compute_prior_penalty(1 / n_candidates)
        run_deviances[run_frequencies * n_rows > _MAX_RUN_EXPECTED_ROWS] = -np.inf

        observed = np.concatenate([n_repeats, n_new, run_lengths])
        expected = np.concatenate(
            [expected_repeats, singleton_fractions * n_rows, run_frequencies * n_rows]
        )
        evidence = np.concatenate([repeat_deviances, new_deviances, run_deviances])
        evidence -= compute_prior_penalty(1 / (3 * self._n_columns))
        evidence[observed <= expected] = -np.inf
        all_columns = np.arange(self._n_columns)
        column_indices = np.concatenate([all_columns, all_columns, run_columns])
        run_values = sorted_columns.ravel()[run_starts]
        return TieTests(column_indices, observed, expected, evidence, run_values)

    def compute_column_evidence(self, tests: TieTests) -> np.ndarray:
        """Return the largest evidence among the `tests` of each column, shape (d,)."""
        max_evidence = np.full(self._n_columns, -np.inf)
        np.maximum.at(max_evidence, tests.column_indices, tests.evidence)
        return max_evidence


def describe_ties(tests: TieTests, column_index: int, data: Columns) -> Finding:
    """Describe the most significant tie test of one column.

    Args:
        tests: The sample's tie tests.
        column_index: The column to describe.
        data: The sample, which provides the column names and the categories.

    Returns:
        The finding, without its p-value.
    """
    n_columns = len(data.categories)
    test_indices = np.flatnonzero(tests.column_indices == column_index)
    best_index = test_indices[tests.evidence[test_indices].argmax()]
    # Prefer a single value that explains most of the excess of repeats or of new values.
    run_indices = test_indices[2:][tests.evidence[test_indices[2:]] > 0]
    if len(run_indices):
        run_index = run_indices[tests.evidence[run_indices].argmax()]
        if 2 * tests.observed[run_index] > tests.observed[best_index] - tests.expected[best_index]:
            best_index = run_index
    if best_index >= 2 * n_columns:
        value = tests.run_values[best_index - 2 * n_columns]
        categories = data.categories[column_index]
        where = f"= {value:.10g}" if categories is None else f"= {categories[int(value)]!r}"
    else:
        where = "repeats a value" if best_index < n_columns else "has values new to the reference"
    observed, expected = int(tests.observed[best_index]), float(tests.expected[best_index])
    return Finding(data.get_key(column_index), where, observed, expected)
