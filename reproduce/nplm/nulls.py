"""Data sources that satisfy the null hypothesis, for measuring false-positive rates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from reproduce.common.feature_network import FEATURE_LAYER_NAME, train_feature_network
from reproduce.nplm.samples import (
    RowSampler,
    decode_rows,
    load_dimuon_events,
    load_raw_tables,
    make_population_sampler,
    sample_background,
)

import numpy as np
from scipy import stats
from scipy.signal import lfilter

from kf_keras import data
from kf_keras.bridge import LayerFeatures
from kf_keras.tables.schema import Columns
from kf_keras.two_sample import NPLM

TableSampler = Callable[[int, np.random.Generator], Any]
"""Takes a size and a random generator, and returns an array or a dict of columns."""

REAL_DATA_NAMES = ("CMS dimuon", "network features", "Adult, raw")
SIGNIFICANCE_LEVELS = (0.05, 0.01)
_BURN_IN_ROWS = 200


class NullScenario(NamedTuple):
    """One measurement of the false-positive rate. The field names are keys of the result files.

    Attributes:
        data: The name of a synthetic source, or one of `REAL_DATA_NAMES`.
        null: The type of null: "generator", "resample" or "permutation".
        reference_size: The number of reference rows.
        size: The number of rows in a sample, or its mean if `is_poisson`.
        repeats: The number of independent references, each with its own calibration.
        samples: The number of samples that are tested against each reference.
        n_toys: The number of toys in a calibration.
        is_poisson: Whether the sample size is Poisson-distributed.
    """

    data: str
    null: str
    reference_size: int
    size: int
    repeats: int
    samples: int
    n_toys: int
    is_poisson: bool = False


def compute_allowed_rejection_counts(
    scenario: NullScenario, level: float, false_positive_rate: float
) -> tuple[int, int]:
    """Compute the acceptance interval for the number of rejections of an exactly calibrated test.

    Samples that share a calibration are correlated, so their rejection count is beta-binomial.
    The permutation null generates new toys for each sample.

    Args:
        scenario: Provides the type of null, and the numbers of references, samples and toys.
        level: The significance level of the test.
        false_positive_rate: The probability that the count falls outside the interval.

    Returns:
        The inclusive lower and upper bounds on the count over all repeats.
    """
    n_samples = scenario.repeats * scenario.samples
    group_size = 1 if scenario.null == "permutation" else scenario.samples
    rank = int(level * (scenario.n_toys + 1) + 1e-9)
    if rank == 0:  # `level` is below the smallest empirical p-value, 1 / (n_toys + 1).
        return 0, n_samples
    group_pmf = stats.betabinom.pmf(
        np.arange(group_size + 1), group_size, rank, scenario.n_toys + 1 - rank
    )
    total_pmf = functools.reduce(np.convolve, [group_pmf] * (n_samples // group_size))
    lower, upper = np.searchsorted(
        np.cumsum(total_pmf), [false_positive_rate / 2, 1 - false_positive_rate / 2]
    )
    return int(lower), int(upper)


def make_normal_sampler(n_features: int) -> RowSampler:
    """Create a sampler of independent standard normal values.

    Args:
        n_features: The number of columns.

    Returns:
        A sampler of arrays of shape (size, n_features).
    """
    return lambda size, rng: rng.normal(size=(size, n_features))


def make_autoregressive_sampler(correlation: float, n_features: int) -> RowSampler:
    """Create a sampler whose columns are independent AR(1) series of unit variance.

    Args:
        correlation: The autocorrelation at lag 1.
        n_features: The number of columns.

    Returns:
        A sampler of arrays of shape (size, n_features).
    """

    def sample_series(size: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.normal(size=(_BURN_IN_ROWS + size, n_features))
        series = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=0)
        return series[_BURN_IN_ROWS:]

    return sample_series


def sample_mixed_columns(size: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Sample a table with a numeric, a Boolean and a text column.

    Args:
        size: The number of rows.
        rng: The random generator.

    Returns:
        Columns of shape (size,): a rounded "price" with 5% missing values, a "flag" that is true
        in 1% of the rows, and a Zipf-distributed "name", whose categories are mostly rare.
    """
    return {
        "price": np.where(rng.random(size) < 0.05, np.nan, rng.lognormal(2, 1, size).round(1)),
        "flag": rng.random(size) < 0.01,
        "name": rng.zipf(2.0, size).astype(str),
    }


def sample_sorted_counts(size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample Poisson counts, which have few distinct rows, and sort the rows.

    Args:
        size: The number of rows.
        rng: The random generator.

    Returns:
        An integer array of shape (size, 3).
    """
    rows = rng.poisson([0.5, 3, 20], (size, 3))
    return rows[np.lexsort(rows.T)]


_SYNTHETIC_SAMPLERS: dict[str, TableSampler] = {
    "1D": sample_background,
    "1D, weighted": sample_background,
    "5D": make_normal_sampler(5),
    "2D, heavy tails": lambda size, rng: rng.standard_cauchy((size, 2)),
    "mixed types": sample_mixed_columns,
    "counts, sorted": sample_sorted_counts,
    "2D, rows repeated twice": make_normal_sampler(2),
    "2D, rows repeated tenfold": make_normal_sampler(2),
    "2D, AR(1) of 0.9": make_autoregressive_sampler(0.9, 2),
    "5D, AR(1) of 0.5": make_autoregressive_sampler(0.5, 5),
}
_DUPLICATION_FACTORS = {"2D, rows repeated twice": 2, "2D, rows repeated tenfold": 10}


@functools.cache
def load_population(name: str, data_directory: str | None) -> Columns:
    """Load a real dataset. For "network features", this trains the network on MNIST.

    Args:
        name: One of `REAL_DATA_NAMES`.
        data_directory: The directory of the data files, or None for the default.

    Returns:
        All rows of the dataset.
    """
    if name == "Adult, raw":
        return load_raw_tables(data_directory)["Adult"]
    if name == "CMS dimuon":
        return Columns.from_table(load_dimuon_events(data_directory), name)
    train_set, test_set = (data.load("mnist", split, data_directory) for split in ("train", "test"))
    model = train_feature_network(with_kf=True, seed=0, examples=train_set)
    return Columns.from_table(
        LayerFeatures(model, FEATURE_LAYER_NAME).transform(test_set.images), name
    )


def _split_population(
    scenario: NullScenario, rng: np.random.Generator, data_directory: str | None
) -> tuple[Any, TableSampler]:
    """Split a real dataset into a reference and a sampler of the held-out rows.

    For the generator null, the sampler draws with replacement. Otherwise its samples are disjoint.
    """
    population = load_population(scenario.data, data_directory)
    reference, held_out = np.split(rng.permutation(population.values), [scenario.reference_size])
    disjoint_samples = iter(np.split(held_out, range(scenario.size, len(held_out), scenario.size)))
    resample_rows = make_population_sampler(held_out, with_replacement=True)

    def sample_table(size: int, rng: np.random.Generator) -> Any:
        rows = resample_rows(size, rng) if scenario.null == "generator" else next(disjoint_samples)
        return decode_rows(population, rows)

    return decode_rows(population, reference), sample_table


def simulate_p_values(
    scenario: NullScenario, rng: np.random.Generator, data_directory: str | None = None
) -> list[float]:
    """Run one repeat: sample a reference, calibrate NPLM, and test independent null samples.

    Args:
        scenario: The data source, the type of null and the sizes.
        rng: The random generator of the data and of NPLM.
        data_directory: The directory of the data files, or None for the default.

    Returns:
        `scenario.samples` p-values.
    """
    weights, reference_size = None, scenario.reference_size
    if scenario.data in REAL_DATA_NAMES:
        reference, sample_table = _split_population(scenario, rng, data_directory)
    else:
        sample_table = _SYNTHETIC_SAMPLERS[scenario.data]
        if scenario.data == "1D, weighted":
            # Importance weights convert the density 5 exp(-5x) to that of the background.
            reference = rng.exponential(1 / 5, (reference_size, 1))
            weights = np.exp(-3 * reference[:, 0])
        elif scenario.data in _DUPLICATION_FACTORS:
            distinct_rows = sample_table(reference_size // _DUPLICATION_FACTORS[scenario.data], rng)
            resample_rows = make_population_sampler(distinct_rows, with_replacement=True)
            reference = resample_rows(reference_size, rng)
        else:
            reference = sample_table(reference_size, rng)

    nplm = NPLM(random_state=rng).fit(reference, weights)
    nplm.calibrate(
        size=None if scenario.is_poisson else scenario.size,
        expected=scenario.size if scenario.is_poisson else None,
        n_toys=scenario.n_toys,
        null=sample_table if scenario.null == "generator" else scenario.null,
    )
    sizes = np.full(scenario.samples, scenario.size)
    sizes = rng.poisson(sizes) if scenario.is_poisson else sizes
    results = nplm.test_many(sample_table(size, rng) for size in sizes.tolist())
    return [result.p_value for result in results]
