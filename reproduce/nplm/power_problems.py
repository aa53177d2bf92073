"""The problems on which the power of the two-sample tests is measured."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from reproduce.common.feature_network import FEATURE_LAYER_NAME, train_feature_network
from reproduce.nplm.drifts import DriftSampler, SampleGenerator, append_unused_category
from reproduce.nplm.samples import (
    EXPECTED_COUNT,
    SIGNALS,
    RowSampler,
    load_raw_tables,
    make_population_sampler,
    sample_background,
)

import numpy as np

from kf_keras import data
from kf_keras.bridge import LayerFeatures
from kf_keras.tables.schema import Columns

_REAL_SAMPLE_SIZE = 300


class PowerProblem(NamedTuple):
    """A reference, and generators of null samples and signal samples that all have one size.

    Attributes:
        name: The name in the result file.
        reference: The reference table.
        generate_null: Generates a sample under the null hypothesis.
        signal_generators: The generator of each alternative, by name.
        needs_encoding: Whether the columns differ in type or unit.
    """

    name: str
    reference: Columns
    generate_null: SampleGenerator
    signal_generators: dict[str, SampleGenerator]
    needs_encoding: bool = False


def _make_mixture_problem(
    name: str,
    reference: np.ndarray,
    size: int,
    sample_null_rows: RowSampler,
    signals: dict[str, tuple[RowSampler, int]],
) -> PowerProblem:
    """Create a problem whose signals each replace a fixed number of the `size` null rows.

    `signals` maps the name of a signal to its sampler and that number of rows.
    """

    def sample_mixture(
        sample_signal_rows: RowSampler, n_signal_rows: int, rng: np.random.Generator
    ) -> np.ndarray:
        null_rows = sample_null_rows(size - n_signal_rows, rng)
        return np.vstack([null_rows, sample_signal_rows(n_signal_rows, rng)])

    signal_generators: dict[str, SampleGenerator] = {
        signal_name: functools.partial(sample_mixture, *signal)
        for signal_name, signal in signals.items()
    }
    generate_null = functools.partial(sample_null_rows, size)
    return PowerProblem(name, Columns.from_table(reference, name), generate_null, signal_generators)


def make_1d_problem(size: int, rng: np.random.Generator) -> PowerProblem:
    """Create the published 1D benchmark with fixed background and signal counts.

    Args:
        size: The number of rows in a sample. The reference has ten times as many.
        rng: The random generator of the reference.

    Returns:
        The problem, with the three published signals.
    """
    signals = {
        name: (signal.sample_rows, signal.expected_count) for name, signal in SIGNALS.items()
    }
    reference = sample_background(10 * size, rng)
    return _make_mixture_problem("1D", reference, size, sample_background, signals)


def _make_spectrum_problem(rng: np.random.Generator) -> PowerProblem:
    """Create a mass spectrum with a density proportional to m⁻⁵ above 1,000, and 1% wide peaks."""

    def sample_masses(size: int, rng: np.random.Generator) -> np.ndarray:
        return 1000 * (1 + rng.pareto(4, (size, 1)))

    def make_peak_sampler(mass: float) -> RowSampler:
        return lambda size, rng: rng.normal(mass, mass / 100, (size, 1))

    signals = {
        f"{n_rows} at {mass:,}": (make_peak_sampler(mass), n_rows)
        for mass, n_rows in ((1500, 30), (3000, 10))
    }
    reference = sample_masses(40_000, rng)
    return _make_mixture_problem("mass spectrum", reference, EXPECTED_COUNT, sample_masses, signals)


def _make_higgs_problem(values: np.ndarray, rng: np.random.Generator) -> PowerProblem:
    """Create a problem from the HIGGS table `values`, whose first column is the class label."""
    background_rows, signal_rows = (values[values[:, 0] == label, 1:] for label in (0, 1))
    reference, held_out = np.split(rng.permutation(background_rows), [2000])
    sample_signal_rows = make_population_sampler(signal_rows)
    signals = {
        f"{percent}% signal": (sample_signal_rows, _REAL_SAMPLE_SIZE * percent // 100)
        for percent in (25, 50)
    }
    problem = _make_mixture_problem(
        "HIGGS sample", reference, _REAL_SAMPLE_SIZE, make_population_sampler(held_out), signals
    )
    return problem._replace(needs_encoding=True)


def _make_drift_problem(name: str, table: Columns, rng: np.random.Generator) -> PowerProblem:
    """Create a problem whose signals are the drifts of `DriftSampler` on `table`."""
    table = append_unused_category(table)
    reference_rows, held_out = np.split(rng.permutation(table.values), [4000])
    reference = replace(table, values=reference_rows)
    sampler = DriftSampler(replace(table, values=held_out), _REAL_SAMPLE_SIZE)
    return PowerProblem(
        name, reference, sampler.sample_rows, sampler.generators, needs_encoding=True
    )


def _make_mnist_problem(
    representation: str, rows_by_corruption: dict[str, np.ndarray], rng: np.random.Generator
) -> PowerProblem:
    """Create a problem in which 10% of the images of a signal sample are corrupted."""
    clean_rows = rows_by_corruption["clean"]
    reference_indices, held_out_indices = np.split(rng.permutation(len(clean_rows)), [4000])
    samplers = {
        corruption: make_population_sampler(rows[held_out_indices])
        for corruption, rows in rows_by_corruption.items()
    }
    signals = {
        corruption: (samplers[corruption], _REAL_SAMPLE_SIZE // 10)
        for corruption in data.CORRUPTIONS
    }
    reference = clean_rows[reference_indices]
    return _make_mixture_problem(
        f"MNIST {representation}", reference, _REAL_SAMPLE_SIZE, samplers["clean"], signals
    )


def _iterate_mnist_representations(
    data_directory: str | None,
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield the name of each representation, and its rows for "clean" and for each corruption.

    The rows represent the test images, which are not used to train the networks.
    """
    train_set, test_set = (data.load("mnist", split, data_directory) for split in ("train", "test"))
    images = {"clean": test_set.images} | {
        corruption: data.corrupt(test_set.images, corruption) for corruption in data.CORRUPTIONS
    }
    yield "pixels", {corruption: x.reshape(len(x), -1) / 255 for corruption, x in images.items()}
    for representation in ("plain features", "KF features"):
        model = train_feature_network(representation == "KF features", 0, train_set)
        extractor = LayerFeatures(model, FEATURE_LAYER_NAME)
        features = {
            corruption: extractor.transform(x).astype(float) for corruption, x in images.items()
        }
        yield representation, features


def iterate_problem_factories(
    data_directory: str | None,
) -> Iterator[Callable[[np.random.Generator], PowerProblem]]:
    """Load the data of each problem in turn.

    Args:
        data_directory: The directory of the data files, or None for the default.

    Yields:
        Functions that take a random generator and return a problem with a new reference.
    """
    raw_tables = load_raw_tables(data_directory)
    higgs_values = data.load_table("higgs_sample", data_directory).values
    yield functools.partial(make_1d_problem, EXPECTED_COUNT)
    yield _make_spectrum_problem
    yield functools.partial(_make_higgs_problem, higgs_values)
    for name, table in raw_tables.items():
        yield functools.partial(_make_drift_problem, name, table)
    for representation, rows_by_corruption in _iterate_mnist_representations(data_directory):
        yield functools.partial(_make_mnist_problem, representation, rows_by_corruption)
