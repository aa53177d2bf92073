"""The data of the NPLM experiments: the published 1D benchmark, dimuon events and real tables."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kf_keras import data
from kf_keras.kernels import Gaussian
from kf_keras.tables.schema import Columns
from kf_keras.two_sample import NPLM

RowSampler = Callable[[int, np.random.Generator], np.ndarray]
"""Takes a size and a random generator, and returns an array of shape (size, n_features)."""

# The expected background count and the reference size of the published 1D benchmark.
EXPECTED_COUNT, REFERENCE_SIZE = 2000, 200_000
DIMUON_REFERENCE_SIZE = 7500
_DIMUON_FEATURES = ("pt1", "pt2", "eta1", "eta2", "delta_phi")


class Signal(NamedTuple):
    """A signal of the published 1D benchmark.

    Attributes:
        sample_rows: Samples signal events.
        expected_count: The mean number of signal events in a sample.
        published_z: The median Z-score that the publication reports.
    """

    sample_rows: RowSampler
    expected_count: int
    published_z: float


SIGNALS = {  # Letizia et al., Eur. Phys. J. C 82:879
    "tail": Signal(lambda size, rng: rng.normal(0.8, 0.02, (size, 1)), 10, 2.43),
    "bulk": Signal(lambda size, rng: rng.normal(0.2, 0.02, (size, 1)), 90, 2.82),
    "non-resonant": Signal(lambda size, rng: rng.gamma(3, 1 / 8, (size, 1)), 90, 3.04),
}


def sample_background(size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample the background of the 1D benchmark, whose density is 8 exp(-8x).

    Args:
        size: The number of events.
        rng: The random generator.

    Returns:
        An array of shape (size, 1).
    """
    return rng.exponential(1 / 8, (size, 1))


def sample_with_signal(signal: Signal, rng: np.random.Generator) -> np.ndarray:
    """Sample the 1D background and a signal, each with a Poisson-distributed count.

    Args:
        signal: The signal to add.
        rng: The random generator.

    Returns:
        An array of shape (n_events, 1), with the signal events last.
    """
    n_background, n_signal = rng.poisson([EXPECTED_COUNT, signal.expected_count])
    return np.vstack([sample_background(n_background, rng), signal.sample_rows(n_signal, rng)])


def make_published_nplm(seed: int) -> NPLM:
    """Create a test with the published hyperparameters of the 1D benchmark.

    Args:
        seed: Its `random_state`.

    Returns:
        An unfitted test.
    """
    return NPLM(Gaussian(0.3), n_centers=3000, penalty=1e-10, random_state=seed)


def load_dimuon_events(data_directory: str | None) -> np.ndarray:
    """Load the Z to dimuon events of CMS Open Data.

    Args:
        data_directory: The directory of the data files, or None for the default.

    Returns:
        An array of shape (10583, 5), with the columns pt1, pt2, eta1, eta2 and delta_phi.
    """
    names, values = data.load_table("cms_zmumu", data_directory)
    columns = dict(zip(names, values.T, strict=True))
    columns["delta_phi"] = (columns["phi1"] - columns["phi2"]) % (2 * np.pi)
    return np.column_stack([columns[name] for name in _DIMUON_FEATURES])


def compute_dimuon_mass(events: np.ndarray) -> np.ndarray:
    """Compute the invariant mass of each muon pair, neglecting the muon mass.

    Args:
        events: An array of shape (n_events, 5), with the columns of `load_dimuon_events`.

    Returns:
        Masses in GeV, of shape (n_events,).
    """
    pt1, pt2, eta1, eta2, delta_phi = events.T
    return np.sqrt(2 * pt1 * pt2 * (np.cosh(eta1 - eta2) - np.cos(delta_phi)))


def make_population_sampler(population: np.ndarray, with_replacement: bool = False) -> RowSampler:
    """Create a sampler of the rows of a finite population.

    Args:
        population: An array of shape (n_rows, n_features).
        with_replacement: Whether a row can occur more than once in a sample.

    Returns:
        The sampler.
    """
    return lambda size, rng: population[rng.choice(len(population), size, replace=with_replacement)]


def load_raw_tables(data_directory: str | None) -> dict[str, Columns]:
    """Load two real tables without preprocessing, except that the CMS identifiers are dropped.

    Args:
        data_directory: The directory of the data files, or None for the default.

    Returns:
        The tables "CMS muons" and "Adult".
    """
    muons = data.load_columns("cms_zmumu", data_directory)
    del muons["Run"], muons["Event"]
    tables = {"CMS muons": muons, "Adult": data.load_columns("adult", data_directory)}
    return {name: Columns.from_table(table, name) for name, table in tables.items()}


def decode_rows(schema: Columns, rows: np.ndarray) -> Any:
    """Convert numerically coded rows to the input that a user would pass to `NPLM`.

    Args:
        schema: Provides the column names and the categories.
        rows: An array of shape (n_rows, n_columns), coded like `schema.values`.

    Returns:
        A dict of columns, with text and missing values, or `rows` if `schema` has no column names.
    """
    return dataclasses.replace(schema, values=rows).to_dict() if schema.names else rows
