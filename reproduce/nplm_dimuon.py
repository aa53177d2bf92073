"""Run NPLM on the five dimuon features of Rosasco's talk, or on a problem of its Table 1.

Without --reference, the data are real CMS Z to dimuon events with an INJECTED resonance: real
events whose two momenta are scaled to give the resonance mass. This is neither a search for new
physics nor the simulated DIMUON sample of the talk. The part "study" measures and plots Z-scores.
The part "timing" times one toy against NPLM with a neural network.

With --reference (any file that `kf-keras test` reads), the script calibrates on that file, times
both methods, and tests --data if it is specified. The test uses the shape of the distribution, and
with --expected also the event count. The samples of the talk are at
https://zenodo.org/records/4442665.
"""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import style
from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    parse_positive_int,
    record_result,
)
from reproduce.nplm.network import time_kernel_and_network
from reproduce.nplm.samples import (
    DIMUON_REFERENCE_SIZE,
    compute_dimuon_mass,
    load_dimuon_events,
    make_population_sampler,
)

import numpy as np
from matplotlib.figure import Figure

from kf_keras.kernels import Gaussian
from kf_keras.tables.file_columns import ReadOptions
from kf_keras.tables.readers import read_table
from kf_keras.tables.schema import Columns
from kf_keras.two_sample import NPLM, Result

# The number of features and the expected event count of each problem in the talk's Table 1.
_TALK_PROBLEMS = {"dimuon": (5, 20_000), "susy": (8, 100_000), "higgs": (21, 100_000)}
_HIDDEN_UNITS = (5, 5, 5)
_EXPECTED_BACKGROUND_COUNT, _EXPECTED_SIGNAL_COUNT = 1000, 30
_RESONANCE_MASSES_GEV = (110, 150, 200)


def sample_with_resonance(
    events: np.ndarray, mass: float | None, rng: np.random.Generator
) -> np.ndarray:
    """Sample distinct events, and rescale the momenta of the signal events to form a resonance.

    Args:
        events: Dimuon events of shape (n_events, 5).
        mass: The mass in GeV of a Gaussian resonance of 2% relative width, or None for no signal.
        rng: The random generator.

    Returns:
        An array of shape (size, 5), with Poisson-distributed background and signal counts.
    """
    n_background, n_signal = rng.poisson(
        [_EXPECTED_BACKGROUND_COUNT, _EXPECTED_SIGNAL_COUNT if mass else 0]
    )
    sample = make_population_sampler(events)(n_background + n_signal, rng)
    signal_masses = (mass or 0) * rng.normal(1, 0.02, n_signal)
    momentum_scales = signal_masses / compute_dimuon_mass(sample[n_background:])
    sample[n_background:, :2] *= momentum_scales[:, None]
    return sample


def _make_figure(result: Result, mass: int) -> Figure:
    """Plot the null distribution, and the fitted density ratio against mass and momentum."""
    figure = Figure(figsize=(11, 3.3))
    null_axes, mass_axes, momentum_axes = figure.subplots(1, 3)
    result.plot_null(null_axes)
    result.plot_ratio(compute_dimuon_mass, np.linspace(60, 120, 16), mass_axes)
    mass_axes.set(xlabel="dimuon mass, GeV (not an input)")
    mass_axes.legend(loc="upper left")
    result.plot_ratio(0, np.linspace(10, 80, 15), momentum_axes)
    momentum_axes.set(xlabel="pT of the first muon, GeV")
    momentum_axes.legend(loc="lower left")
    figure.suptitle(f"Real CMS events with an injected resonance at {mass} GeV")
    return figure


def _measure_significance(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "study", save its figure, and return its result record."""
    n_references, n_toys, n_samples = (1, 10, 2) if arguments.preset == "smoke" else (5, 1000, 20)
    rng, events = np.random.default_rng(0), load_dimuon_events(arguments.data_dir)
    results_by_mass: dict[int | None, list[Result]] = {
        mass: [] for mass in (None, *_RESONANCE_MASSES_GEV)
    }
    for _ in range(n_references):
        reference, held_out = np.split(rng.permutation(events), [DIMUON_REFERENCE_SIZE])
        nplm = NPLM(random_state=rng).fit(reference)
        nplm.calibrate(expected=_EXPECTED_BACKGROUND_COUNT, n_toys=n_toys)
        for mass, results in results_by_mass.items():
            samples = (sample_with_resonance(held_out, mass, rng) for _ in range(n_samples))
            results += nplm.test_many(samples)
    plotted_mass = _RESONANCE_MASSES_GEV[0]
    sorted_results = sorted(results_by_mass[plotted_mass], key=lambda result: result.z_score)
    figure = _make_figure(sorted_results[len(sorted_results) // 2], plotted_mass)
    caption = "CMS Open Data. The sample with the median Z."
    style.save_figure(figure, arguments.out / "nplm-dimuon.png", arguments.preset, caption)
    summaries = {
        f"injected at {mass} GeV" if mass else "nothing injected": {
            "median_z": float(np.median([result.z_score for result in results])),
            "share_at_lower_bound": float(np.mean([result.is_lower_bound for result in results])),
            "rejected_at_5%": float(np.mean([result.p_value <= 0.05 for result in results])),
        }
        for mass, results in results_by_mass.items()
    }
    print(summaries)
    return {"references": n_references, "toys": n_toys, "samples": n_samples, "results": summaries}


def _time_toys(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "timing" and return its result record."""
    rng, events = np.random.default_rng(0), load_dimuon_events(arguments.data_dir)
    reference, held_out = np.split(rng.permutation(events), [DIMUON_REFERENCE_SIZE])
    sample = sample_with_resonance(held_out, _RESONANCE_MASSES_GEV[0], rng)
    return time_kernel_and_network(
        NPLM(random_state=0),
        reference,
        sample,
        _HIDDEN_UNITS,
        arguments.steps,
        expected=_EXPECTED_BACKGROUND_COUNT,
        n_toys=arguments.toys,
    )


def _read_numeric_table(path: Path, arguments: argparse.Namespace) -> Columns:
    """Read --features from `path`, and reject text and missing values."""
    options = ReadOptions(decimal=arguments.decimal, skip_lines=arguments.skip_lines)
    file_table = read_table(path, options, arguments.features)
    for note in file_table.notes:
        print(f"{path}: note: {note}")
    table = Columns.from_table(file_table.columns, str(path))
    for index, column in enumerate(table.values.T):
        if table.categories[index] or np.isnan(column).any():
            raise ValueError(
                f"{path} must have only numbers. Received: text or missing values in column "
                f"{table.get_key(index)!r}"
            )
    return table if file_table.has_names else dataclasses.replace(table, names=None)


def _read_user_files(arguments: argparse.Namespace) -> tuple[np.ndarray, np.ndarray, Any]:
    """Return the reference rows, the sample rows and the column names.

    Without --data, the sample consists of rows that are held out of the reference.
    """
    n_features, talk_expected_count = _TALK_PROBLEMS[arguments.table]
    reference_table = _read_numeric_table(arguments.reference, arguments)
    reference = reference_table.values
    if reference.shape[1] != n_features:
        raise ValueError(
            f"--table {arguments.table} requires {n_features} columns; select them with "
            f"--features. Received: {reference.shape[1]} columns in {arguments.reference}"
        )
    if arguments.data:
        data_table = _read_numeric_table(arguments.data, arguments)
        unaligned_data = data_table.to_dict() if data_table.names else data_table.values
        sample = reference_table.align_table(unaligned_data, "--data").values
    else:  # The network needs a sample to train on, so use a null toy.
        size = arguments.expected or talk_expected_count
        sample, reference = np.split(np.random.default_rng(0).permutation(reference), [size])
    return reference, sample, reference_table.names


def _run_on_user_files(arguments: argparse.Namespace) -> dict[str, Any]:
    """Time both methods on --reference, test the sample, and return the result record."""
    reference, sample, column_names = _read_user_files(arguments)
    size_options = {"expected": arguments.expected} if arguments.expected else {"size": len(sample)}
    nplm = NPLM(
        Gaussian(arguments.sigma),
        n_centers=arguments.centers,
        penalty=arguments.penalty,
        standardize=True,
        memory_gb=arguments.memory_gb,
        random_state=0,
    )
    calibration_options = size_options | {"n_toys": arguments.toys}
    timings = time_kernel_and_network(
        nplm, reference, sample, _HIDDEN_UNITS, arguments.steps, **calibration_options
    )
    result, figure = nplm.test(sample), Figure(figsize=(5, 3.5))
    print(f"{arguments.data or 'Held-out reference rows'}: {result}")
    if column_names and result.moved:
        print(f"Column names, from index 0: {column_names}.")
    result.plot_null(figure.subplots())
    style.save_figure(figure, arguments.out / f"nplm-own-{arguments.table}.png", arguments.preset)
    record = {name: getattr(result, name) for name in ("p_value", "z_score", "is_lower_bound")}
    return record | size_options | {"reference_rows": len(reference), "timing": timings}


def _add_user_file_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("user-supplied files").add_argument
    add_argument("--table", choices=_TALK_PROBLEMS, default="dimuon", help="problem of Table 1")
    add_argument("--reference", type=Path, help="file of reference events")
    add_argument("--data", type=Path, help="file of events to test")
    add_argument("--features", nargs="+", help="column names, or zero-based column indices")
    add_argument("--decimal", choices=".,", help="decimal separator")
    add_argument(
        "--expected",
        type=parse_positive_int,
        help="expected event count; includes the count in the test",
    )
    add_argument("--skip-lines", type=parse_positive_int, help="number of lines before the header")
    add_argument(
        "--sigma", type=float, help="bandwidth on standardized features (default: four bandwidths)"
    )
    add_argument("--centers", type=parse_positive_int, help="number of Nyström centers")
    add_argument("--penalty", type=float, help="ridge penalty λ")
    add_argument("--memory-gb", type=float, default=4.0, help="memory budget in GB")


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiments with the command-line arguments `argv`."""
    parts = {"study": _measure_significance, "timing": _time_toys}
    parser = make_argument_parser(__doc__, "nplm", reads_data=True, parts=parts)
    parser.add_argument(
        "--toys",
        type=parse_positive_int,
        default=300,
        help='number of toys, for the part "timing" and for --reference',
    )
    parser.add_argument(
        "--steps", type=parse_positive_int, default=10_000, help="training steps of the network"
    )
    _add_user_file_arguments(parser)
    arguments = parser.parse_args(argv)
    if arguments.data and not arguments.reference:
        parser.error("--data requires --reference.")
    if arguments.preset == "smoke":
        arguments.toys, arguments.steps = 10, 2
    try:
        if arguments.reference:
            record_result(arguments, f"own_{arguments.table}", _run_on_user_files(arguments))
        else:
            for part in arguments.parts:
                record_result(arguments, f"dimuon_{part}", parts[part](arguments))
    except (ValueError, MemoryError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
