"""Measure the false-positive rate and the power of NPLM at its defaults in realistic searches.

The parts "1d" and "dimuon" have 5% uncertainties on the rate and on the scale. The part "weights"
has a reference with 15% negative weights, and weighted data. The part "sizes" uses one calibration
for sample sizes from 50 to 500.
"""

import argparse
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.nplm import searches
from reproduce.nplm.nulls import (
    SIGNIFICANCE_LEVELS,
    TableSampler,
    make_normal_sampler,
    sample_mixed_columns,
)
from reproduce.nplm.samples import (
    EXPECTED_COUNT,
    REFERENCE_SIZE,
    SIGNALS,
    Signal,
    load_dimuon_events,
    sample_background,
    sample_with_signal,
)

import numpy as np

from kf_keras.two_sample import NPLM

# Fixed values of the (rate, scale) nuisances, in standard deviations.
_FIXED_PULLS = ((1, 1), (1, -1), (-1, 1), (-1, -1))


class _SearchExperiment:
    """The sizes and the random generator of one part, and the p-values that it has recorded.

    The smoke preset overrides `n_references`, `n_toys` and all sample counts.
    """

    def __init__(self, preset: str, n_references: int, n_toys: int) -> None:
        self.is_smoke = preset == "smoke"
        self.n_references, self.n_toys = (1, 19) if self.is_smoke else (n_references, n_toys)
        self.rng = np.random.default_rng(0)
        # Indexed by sample name, method, reference and sample.
        self._p_values: dict[str, dict[str, list[list[float]]]] = defaultdict(dict)

    def make_sample_range(self, n_samples: int) -> range:
        """Return `range(n_samples)`, or `range(2)` for the smoke preset."""
        return range(2 if self.is_smoke else n_samples)

    def sample_signals(self, signals: Mapping[str, Signal], n_samples: int) -> dict[str, Any]:
        """Return `n_samples` samples of each of the 1D `signals`, by sample name."""
        return {
            f"{name} signal": [
                sample_with_signal(signal, self.rng) for _ in self.make_sample_range(n_samples)
            ]
            for name, signal in signals.items()
        }

    def record_p_values(self, sample_name: str, method: str, p_values: list[float]) -> None:
        """Append the `p_values` that `method` gave against one reference."""
        self._p_values[sample_name].setdefault(method, []).append(p_values)

    def report_rejection_rates(self) -> dict[str, Any]:
        """Print the rejection rates by sample name and method, and return the result record."""
        rates = {
            sample_name: {
                method: _compute_rejection_rates(p_values) for method, p_values in methods.items()
            }
            for sample_name, methods in self._p_values.items()
        }
        print(*rates.items(), sep="\n")
        return {"references": self.n_references, "n_toys": self.n_toys, "rejected": rates}


def _compute_rejection_rates(p_values: list[list[float]]) -> dict[str, Any]:
    """Return the rate at each level, for `p_values` of shape (n_references, n_samples)."""
    rates = {
        str(level): float(np.mean(np.array(p_values) <= level)) for level in SIGNIFICANCE_LEVELS
    }
    return rates | {"samples": len(p_values[0])}


def _compute_p_values(nplm: NPLM, samples: Iterable[Any]) -> list[float]:
    return [result.p_value for result in nplm.test_many(samples)]


def _compare_nuisance_treatments(
    experiment: _SearchExperiment, problem: searches.SearchProblem, signals: Mapping[str, Signal]
) -> None:
    """Record the p-values of three treatments of the nuisances, against one reference.

    "ignored" is NPLM without nuisances. "smeared" ranks that p-value among those of toys whose
    nuisances are sampled from their priors. "profiled" is NPLM with the nuisances.
    """
    rng = experiment.rng

    def calibrate_nplm(nuisances: dict[str, Any] | None) -> NPLM:
        nplm = NPLM(random_state=rng).fit(problem.reference, None, nuisances)
        return nplm.calibrate(expected=problem.expected_count, n_toys=experiment.n_toys)

    def sample_with_random_pulls() -> np.ndarray:
        return problem.sample_null(rng.normal(), rng.normal(), rng)

    nominal_nplm, profiled_nplm = calibrate_nplm(None), calibrate_nplm(problem.nuisances)
    smeared_toys = (sample_with_random_pulls() for _ in experiment.make_sample_range(199))
    toy_p_values = np.sort(_compute_p_values(nominal_nplm, smeared_toys))
    n_samples = 2000 // experiment.n_references
    samples_by_name = {
        "null, nuisances drawn": [
            sample_with_random_pulls() for _ in experiment.make_sample_range(n_samples)
        ]
    }
    for rate_pull, scale_pull in _FIXED_PULLS:
        samples_by_name[f"null, rate {rate_pull:+}σ, scale {scale_pull:+}σ"] = [
            problem.sample_null(rate_pull, scale_pull, rng)
            for _ in experiment.make_sample_range(n_samples // 2)
        ]
    samples_by_name |= experiment.sample_signals(signals, 40)
    for name, samples in samples_by_name.items():
        nominal_p_values = _compute_p_values(nominal_nplm, samples)
        ranks = np.searchsorted(toy_p_values, nominal_p_values, side="right")
        smeared_p_values = (1 + ranks) / (1 + len(toy_p_values))
        experiment.record_p_values(name, "ignored", nominal_p_values)
        experiment.record_p_values(name, "smeared", smeared_p_values.tolist())
        experiment.record_p_values(name, "profiled", _compute_p_values(profiled_nplm, samples))


def _run_1d_search(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "1d" and return its result record."""
    experiment = _SearchExperiment(arguments.preset, n_references=10, n_toys=499)
    reference_size = 6000 if experiment.is_smoke else REFERENCE_SIZE
    for _ in range(experiment.n_references):
        problem = searches.make_1d_search(reference_size, experiment.rng)
        _compare_nuisance_treatments(experiment, problem, SIGNALS)
    ideal_power = {
        f"{name} signal": searches.compute_ideal_power(signal, experiment.rng)
        for name, signal in SIGNALS.items()
    }
    return experiment.report_rejection_rates() | {"ideal": ideal_power}


def _run_dimuon_search(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "dimuon" and return its result record."""
    experiment = _SearchExperiment(arguments.preset, n_references=40, n_toys=199)
    events = load_dimuon_events(arguments.data_dir)
    for _ in range(experiment.n_references):
        problem = searches.make_dimuon_search(events, experiment.rng)
        _compare_nuisance_treatments(experiment, problem, signals={})
    return experiment.report_rejection_rates()


def _compare_signed_references(experiment: _SearchExperiment) -> None:
    """Record p-values against signed references, and unweighted ones of equal effective size."""
    rng = experiment.rng
    null_samples = [
        sample_background(rng.poisson(EXPECTED_COUNT), rng)
        for _ in experiment.make_sample_range(50)
    ]
    samples_by_name = {"null": null_samples} | experiment.sample_signals(SIGNALS, 10)
    for reference_size in (40_000, 10_000):
        signed_rows, signs = searches.sample_signed_weights(reference_size, rng)
        effective_size = round(signs.sum() ** 2 / reference_size)
        references = {
            f"{reference_size:,} signed": (signed_rows, signs),
            f"{effective_size:,} plain": (sample_background(effective_size, rng), None),
        }
        for method, (rows, weights) in references.items():
            nplm = NPLM(random_state=rng).fit(rows, weights)
            nplm.calibrate(expected=EXPECTED_COUNT, n_toys=experiment.n_toys)
            for name, samples in samples_by_name.items():
                experiment.record_p_values(name, method, _compute_p_values(nplm, samples))


def _evaluate_weighted_data(experiment: _SearchExperiment) -> None:
    """Record the p-values of prescaled null samples, against one unweighted reference."""
    rng = experiment.rng
    sample_prescaled = searches.make_prescaled_sampler(
        sample_background, lambda rows: rows[:, 0] < 0.15
    )
    nplm = NPLM(random_state=rng).fit(sample_background(2000, rng))
    nplm.calibrate(expected=300, n_toys=19)
    p_values = [
        nplm.test(*sample_prescaled(300, rng)).p_value for _ in experiment.make_sample_range(25)
    ]
    experiment.record_p_values("weighted null", "19 toys of its own", p_values)


def _run_weighted_search(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "weights" and return its result record."""
    experiment = _SearchExperiment(arguments.preset, n_references=40, n_toys=199)
    for _ in range(experiment.n_references):
        _compare_signed_references(experiment)
        _evaluate_weighted_data(experiment)
    return experiment.report_rejection_rates()


def _run_variable_size_search(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the part "sizes" and return its result record."""
    experiment = _SearchExperiment(arguments.preset, n_references=20, n_toys=199)
    rng, size_edges = experiment.rng, np.geomspace(50, 500, 4).round().astype(int)
    samplers: dict[str, TableSampler] = {
        "5D": make_normal_sampler(5),
        "mixed types": sample_mixed_columns,
    }
    for data_name, sample_table in samplers.items():
        for _ in range(experiment.n_references):
            nplm = NPLM(random_state=rng).fit(sample_table(3000, rng))
            nplm.calibrate(size=(50, 500), n_toys=experiment.n_toys)
            for min_size, max_size in itertools.pairwise(size_edges):
                samples = (
                    sample_table(int(rng.integers(min_size, max_size + 1)), rng)
                    for _ in experiment.make_sample_range(50)
                )
                p_values = _compute_p_values(nplm, samples)
                experiment.record_p_values(f"{min_size} to {max_size} rows", data_name, p_values)
    return experiment.report_rejection_rates()


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiments with the command-line arguments `argv`."""
    parts = {
        "1d": _run_1d_search,
        "dimuon": _run_dimuon_search,
        "weights": _run_weighted_search,
        "sizes": _run_variable_size_search,
    }
    arguments = make_argument_parser(__doc__, "nplm", reads_data=True, parts=parts).parse_args(argv)
    for part in arguments.parts:
        record_result(arguments, f"search_{part}", parts[part](arguments))


if __name__ == "__main__":
    main()
