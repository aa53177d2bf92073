"""Reproduce the published 1D benchmark of NPLM (Letizia et al., Eur. Phys. J. C 82:879).

The part "benchmark" times and plots one run with the published settings, and also times NPLM with
a neural network. The part "significance" repeats the benchmark on several references with more
toys, with both the published settings and the defaults of this package.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import style
from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    record_result,
    time_call,
)
from reproduce.nplm.network import time_kernel_and_network
from reproduce.nplm.samples import (
    EXPECTED_COUNT,
    REFERENCE_SIZE,
    SIGNALS,
    make_published_nplm,
    sample_background,
    sample_with_signal,
)

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from kf_keras.two_sample import NPLM, Result


def _run_signal_tests(
    nplm: NPLM, reference_size: int, n_toys: int, n_signal_samples: int, seed: int
) -> dict[str, list[Result]]:
    """Fit and calibrate `nplm`, and return the test results of each signal.

    The reference and the signal samples are determined by `seed`, independently of `nplm`.
    """
    rng = np.random.default_rng(seed)
    nplm.fit(sample_background(reference_size, rng)).calibrate(
        expected=EXPECTED_COUNT, n_toys=n_toys, null=sample_background
    )
    return {
        name: nplm.test_many(sample_with_signal(signal, rng) for _ in range(n_signal_samples))
        for name, signal in SIGNALS.items()
    }


def _compute_chi2_z_score(results: list[Result]) -> float:
    """Return the Z-score of the median t under the fitted χ² distribution, as published.

    The fit is used even if it fails its goodness-of-fit test.
    """
    median_statistic = np.median(np.nan_to_num([result.statistic for result in results]))
    return float(stats.norm.isf(results[0].chi2.p_value(median_statistic)))


def _compute_median_z_score(results: list[Result]) -> float:
    return float(np.median([result.z_score for result in results]))


def _make_figure(results_by_signal: dict[str, list[Result]]) -> Figure:
    """Plot the distributions of t, and the fitted density ratio of one sample of each signal."""
    figure = Figure(figsize=(9, 6))
    histogram_axes, *ratio_panels = figure.subplots(2, 2).ravel()
    first_result = results_by_signal["tail"][0]  # All results share one calibration.
    null_statistics, dof = first_result.null.statistics[:, 0], first_result.chi2.dof
    grid, bins = np.linspace(0, 60, 200), np.linspace(0, 60, 31)
    histogram_axes.hist(null_statistics, bins, density=True, color="0.75", label="null")
    histogram_axes.plot(grid, stats.chi2.pdf(grid, dof), color=style.BLACK, label=f"χ²({dof:.1f})")
    for (name, results), ratio_axes, color in zip(
        results_by_signal.items(), ratio_panels, style.COLORS, strict=False
    ):
        statistics = np.nan_to_num([result.statistic for result in results])
        label = f"{name}, median Z = {_compute_chi2_z_score(results):.2f}"
        histogram_axes.hist(
            statistics, bins, density=True, histtype="step", color=color, label=label
        )
        median_result = results[np.argsort(statistics)[len(results) // 2]]
        median_result.plot_ratio(0, np.linspace(0, 0.9, 19), ratio_axes)
        ratio_axes.legend(loc="upper left")
        ratio_axes.set(xlabel="x", title=f"{name}, sample with the median t")
    histogram_axes.set(xlabel="t", ylabel="density", ylim=(0, 0.13))
    histogram_axes.legend()
    return figure


def _run_benchmark(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "benchmark", save its figure, and return its result record."""
    reference_size, n_toys, n_signal_samples, n_network_steps = (
        (10_000, 20, 3, 5) if arguments.preset == "smoke" else (REFERENCE_SIZE, 300, 100, 10_000)
    )
    nplm = make_published_nplm(seed=0)
    results_by_signal, seconds = time_call(
        _run_signal_tests, nplm, reference_size, n_toys, n_signal_samples, seed=0
    )
    caption = f"Published settings; {n_toys} null toys and {n_signal_samples} samples per signal."
    figure = _make_figure(results_by_signal)
    style.save_figure(figure, arguments.out / "nplm-1d.png", arguments.preset, caption)
    record = {
        "seconds": seconds,
        "null": vars(nplm.null_.chi2[0]),
        "median_z": {
            name: _compute_chi2_z_score(results) for name, results in results_by_signal.items()
        },
    }
    rng = np.random.default_rng(0)
    reference = sample_background(reference_size, rng)
    sample = sample_with_signal(SIGNALS["non-resonant"], rng)
    timings = time_kernel_and_network(
        nplm,
        reference,
        sample,
        hidden_units=(4,),
        n_steps=n_network_steps,
        expected=EXPECTED_COUNT,
        n_toys=n_toys,
        null=sample_background,
    )
    return record | {"timing": timings}


def _measure_significance(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "significance" and return its result record."""
    reference_size, n_toys, n_signal_samples, n_references = (
        (10_000, 10, 2, 1) if arguments.preset == "smoke" else (REFERENCE_SIZE, 4000, 200, 5)
    )
    z_scores: dict[str, dict[str, list[float]]] = {name: {} for name in SIGNALS}
    chi2_fits = []
    for seed in range(1, n_references + 1):
        published_nplm = make_published_nplm(seed)
        published_results, default_results = (
            _run_signal_tests(nplm, reference_size, n_toys, n_signal_samples, seed)
            for nplm in (published_nplm, NPLM(random_state=seed))
        )
        chi2_fits.append(vars(published_nplm.null_.chi2[0]))
        for name in SIGNALS:
            z_score_by_method = {
                "published settings, χ² fit": _compute_chi2_z_score(published_results[name]),
                "published settings, z_score": _compute_median_z_score(published_results[name]),
                "defaults, z_score": _compute_median_z_score(default_results[name]),
            }
            for method, z_score in z_score_by_method.items():
                z_scores[name].setdefault(method, []).append(z_score)
    return {
        "toys": n_toys,
        "signal_samples": n_signal_samples,
        "published_null": chi2_fits,
        "published_z": {name: signal.published_z for name, signal in SIGNALS.items()},
        "median_z": z_scores,
    }


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiments with the command-line arguments `argv`."""
    parts = {"benchmark": _run_benchmark, "significance": _measure_significance}
    arguments = make_argument_parser(__doc__, "nplm", parts=parts).parse_args(argv)
    for part in arguments.parts:
        record = parts[part](arguments)
        print(record["median_z"])
        record_result(arguments, f"1d_{part}", record)


if __name__ == "__main__":
    main()
