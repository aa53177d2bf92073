"""Data for searches with systematic uncertainties, signed reference weights and weighted data."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reproduce.nplm.samples import (
    DIMUON_REFERENCE_SIZE,
    EXPECTED_COUNT,
    RowSampler,
    Signal,
    make_population_sampler,
    sample_background,
)

import numpy as np
from scipy import optimize, special, stats

from kf_keras.two_sample import Moved, Rate

_RELATIVE_UNCERTAINTY = 0.05
_NEGATIVE_WEIGHT_FRACTION = 0.15
_PRESCALE_FACTOR = 5.0


class SearchProblem(NamedTuple):
    """A reference with 5% uncertainties on its rate and on the scale of its first columns.

    Attributes:
        reference: An array of shape (n_reference, n_features).
        sample_rows: Samples nominal rows that are independent of `reference`.
        expected_count: The nominal mean size of a sample.
        n_scaled_columns: The number of leading columns that the scale nuisance multiplies.
    """

    reference: np.ndarray
    sample_rows: RowSampler
    expected_count: int
    n_scaled_columns: int

    def _apply_scale(self, rows: np.ndarray, scale_pull: float) -> np.ndarray:
        column_mask = np.arange(rows.shape[1]) < self.n_scaled_columns
        return rows * (1 + _RELATIVE_UNCERTAINTY * scale_pull * column_mask)

    @property
    def nuisances(self) -> dict[str, Any]:
        """The rate and scale nuisances, for `NPLM.fit`."""
        variations = (self._apply_scale(self.reference, scale_pull) for scale_pull in (-1, 1))
        return {"rate": Rate(_RELATIVE_UNCERTAINTY), "scale": Moved(*variations)}

    def sample_null(
        self, rate_pull: float, scale_pull: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample background events at given values of the nuisances.

        Args:
            rate_pull: The value of the rate nuisance, in standard deviations.
            scale_pull: The value of the scale nuisance, in standard deviations.
            rng: The random generator.

        Returns:
            An array of shape (size, n_features), where the size is Poisson-distributed.
        """
        size = rng.poisson(self.expected_count * (1 + _RELATIVE_UNCERTAINTY) ** rate_pull)
        return self._apply_scale(self.sample_rows(size, rng), scale_pull)


def make_1d_search(reference_size: int, rng: np.random.Generator) -> SearchProblem:
    """Create a search on the background of the 1D benchmark.

    Args:
        reference_size: The number of reference rows.
        rng: The random generator of the reference.

    Returns:
        The search problem.
    """
    reference = sample_background(reference_size, rng)
    return SearchProblem(reference, sample_background, EXPECTED_COUNT, n_scaled_columns=1)


def make_dimuon_search(events: np.ndarray, rng: np.random.Generator) -> SearchProblem:
    """Create a search on dimuon events, whose scale nuisance multiplies both momenta.

    Args:
        events: The result of `load_dimuon_events`, of shape (n_events, 5).
        rng: Splits the events into the reference and the population of the samples.

    Returns:
        The search problem.
    """
    reference, held_out = np.split(rng.permutation(events), [DIMUON_REFERENCE_SIZE])
    return SearchProblem(reference, make_population_sampler(held_out), 300, n_scaled_columns=2)


def compute_ideal_power(signal: Signal, rng: np.random.Generator) -> float:
    """Compute the asymptotic power of a binned profile likelihood ratio test for a known signal.

    Args:
        signal: A signal of the 1D benchmark.
        rng: The random generator of the signal template.

    Returns:
        The power at the significance level 5%, with the rate and scale nuisances profiled.
    """
    edges = np.linspace(0, 1.5, 76)

    def compute_background_counts(pulls: np.ndarray) -> np.ndarray:
        rate_pull, scale_pull = pulls
        cdf = stats.expon.cdf(edges, scale=(1 + _RELATIVE_UNCERTAINTY * scale_pull) / 8)
        return EXPECTED_COUNT * (1 + _RELATIVE_UNCERTAINTY) ** rate_pull * np.diff(cdf)

    signal_histogram, _ = np.histogram(signal.sample_rows(100_000, rng), edges)
    signal_counts = signal_histogram * signal.expected_count / 100_000
    asimov_counts = compute_background_counts(np.zeros(2)) + signal_counts

    def compute_penalized_deviance(pulls: np.ndarray) -> float:
        deviance = 2 * special.kl_div(asimov_counts, compute_background_counts(pulls)).sum()
        return deviance + pulls @ pulls

    min_deviance = optimize.minimize(compute_penalized_deviance, [0, 0]).fun
    return float(stats.norm.cdf(np.sqrt(min_deviance) - stats.norm.isf(0.05)))


def sample_signed_weights(size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample a reference for the 1D background in which 15% of the rows have weight -1.

    The negative rows follow a harder spectrum, and cancel an equal number of positive rows of that
    spectrum in expectation.

    Args:
        size: The total number of rows.
        rng: The random generator.

    Returns:
        The rows, of shape (size, 1), and their weights ±1, of shape (size,).
    """
    n_negative = round(_NEGATIVE_WEIGHT_FRACTION * size)
    rows = np.r_[
        sample_background(size - 2 * n_negative, rng), rng.gamma(2, 0.1, (2 * n_negative, 1))
    ]
    permutation = rng.permutation(size)
    return rows[permutation], np.where(permutation >= size - n_negative, -1.0, 1.0)


def make_prescaled_sampler(
    sample_rows: RowSampler, is_prescaled: Callable[[np.ndarray], np.ndarray]
) -> Callable[[float, np.random.Generator], tuple[np.ndarray, np.ndarray]]:
    """Create a sampler that keeps one in five of the selected rows, each with weight 5.

    Args:
        sample_rows: Samples the rows before prescaling.
        is_prescaled: Maps rows of shape (n_rows, n_features) to a Boolean mask of shape (n_rows,).

    Returns:
        A function that takes the expected count before prescaling and a random generator, and
        returns the remaining rows and their weights.
    """

    def sample_weighted_rows(
        expected_count: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = sample_rows(rng.poisson(expected_count), rng)
        weights = np.where(is_prescaled(rows), _PRESCALE_FACTOR, 1.0)
        keep_mask = rng.random(len(rows)) < 1 / weights
        return rows[keep_mask], weights[keep_mask]

    return sample_weighted_rows
