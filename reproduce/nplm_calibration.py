"""Measure the false-positive rate of NPLM at its defaults, for each type of null and of data.

Each repeat samples a new reference, calibrates NPLM, and tests null samples that are independent of
the calibration. The part "calibration" counts the rejections at the levels 5% and 1%. Samples that
share a calibration share the sampling noise of its toys, so their count is beta-binomial. The
acceptance intervals are for the sum over the repeats, with a family-wise error rate of 1% over all
scenarios and levels (Bonferroni correction).

The part "tails" counts the Z-scores above 3, 3.5 and 4 in many small samples. Its toys resolve
Z-scores only up to 2.7, so all of those come from the fitted tail.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.nplm.nulls import (
    REAL_DATA_NAMES,
    SIGNIFICANCE_LEVELS,
    NullScenario,
    compute_allowed_rejection_counts,
    load_population,
    simulate_p_values,
)
from reproduce.nplm.samples import EXPECTED_COUNT, REFERENCE_SIZE

import numpy as np
from scipy import stats

_FAMILY_WISE_ERROR_RATE = 0.01
_Z_THRESHOLDS = (3.0, 3.5, 4.0)

_CALIBRATION_SCENARIOS = (
    NullScenario("1D", "generator", REFERENCE_SIZE, EXPECTED_COUNT, 40, 50, 199, is_poisson=True),
    NullScenario("1D", "resample", REFERENCE_SIZE, EXPECTED_COUNT, 40, 50, 199, is_poisson=True),
    NullScenario("1D, weighted", "resample", 20_000, 1000, 80, 25, 199, is_poisson=True),
    NullScenario("1D", "permutation", 2000, 200, 100, 10, 99),
    *(
        scenario
        for name in REAL_DATA_NAMES
        for scenario in (
            NullScenario(name, "generator", 5000, 250, 40, 50, 199),
            NullScenario(name, "resample", 5000, 250, 100, 20, 99),
            NullScenario(name, "permutation", 1000, 100, 50, 10, 99),
        )
    ),
    NullScenario("counts, sorted", "resample", 2000, 200, 100, 20, 99),
    NullScenario("2D, rows repeated twice", "resample", 4000, 200, 200, 5, 99),
    NullScenario("2D, rows repeated tenfold", "resample", 4000, 200, 200, 5, 99),
    NullScenario("2D, AR(1) of 0.9", "resample", 4000, 200, 200, 5, 99),
    NullScenario("2D, AR(1) of 0.9", "permutation", 4000, 200, 300, 1, 99),
    NullScenario("5D, AR(1) of 0.5", "resample", 4000, 200, 200, 5, 99),
)
_TAIL_SCENARIOS = (
    NullScenario("1D", "generator", 1000, 50, 40, 1000, 300, is_poisson=True),
    NullScenario("1D", "resample", 1000, 50, 40, 1000, 300, is_poisson=True),
    NullScenario("2D, heavy tails", "resample", 1000, 50, 40, 1000, 300),
    NullScenario("5D", "resample", 1000, 50, 40, 1000, 300),
    NullScenario("mixed types", "resample", 1000, 50, 40, 1000, 300),
    NullScenario("2D, AR(1) of 0.9", "resample", 3000, 50, 40, 500, 300),
)
_SMOKE_SCENARIOS = tuple(
    NullScenario("1D", null_type, 400, 40, 2, 3, 19) for null_type in ("generator", "permutation")
)


def _simulate_repeats(scenario: NullScenario, seed: Any, data_directory: str | None) -> np.ndarray:
    """Return the p-values of all repeats of `scenario`, of shape (repeats * samples,)."""
    rng = np.random.default_rng(seed)
    return np.concatenate(
        [simulate_p_values(scenario, rng, data_directory) for _ in range(scenario.repeats)]
    )


def _measure_rejection_rates(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Run the part "calibration" and return one record per scenario."""
    scenarios = _SMOKE_SCENARIOS if arguments.preset == "smoke" else _CALIBRATION_SCENARIOS
    # Report an invalid data file before any simulation starts.
    for name in {scenario.data for scenario in scenarios} & set(REAL_DATA_NAMES):
        load_population(name, arguments.data_dir)
    interval_error_rate = _FAMILY_WISE_ERROR_RATE / (len(scenarios) * len(SIGNIFICANCE_LEVELS))
    records = []
    for index, scenario in enumerate(scenarios):
        p_values = _simulate_repeats(scenario, index, arguments.data_dir)
        record = scenario._asdict()
        for level in SIGNIFICANCE_LEVELS:
            lower, upper = compute_allowed_rejection_counts(scenario, level, interval_error_rate)
            n_rejections = int(np.sum(p_values <= level))
            record[str(level)] = {
                "rate": n_rejections / len(p_values),
                "interval": [lower / len(p_values), upper / len(p_values)],
                "agrees": lower <= n_rejections <= upper,
            }
        records.append(record)
        print(record, flush=True)
    return records


def _count_large_z_scores(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Run the part "tails" and return one record per scenario."""
    scenarios = _SMOKE_SCENARIOS if arguments.preset == "smoke" else _TAIL_SCENARIOS
    records = []
    for index, scenario in enumerate(scenarios):
        z_scores = stats.norm.isf(_simulate_repeats(scenario, [1, index], None))
        counts = {str(threshold): int(np.sum(z_scores > threshold)) for threshold in _Z_THRESHOLDS}
        records.append(scenario._asdict() | {"beyond": counts, "largest_z": float(z_scores.max())})
        print(records[-1], flush=True)
    return records


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiments with the command-line arguments `argv`."""
    parts = {"calibration": _measure_rejection_rates, "tails": _count_large_z_scores}
    arguments = make_argument_parser(__doc__, "nplm", reads_data=True, parts=parts).parse_args(argv)
    for part in arguments.parts:
        record_result(arguments, part, {"checks": parts[part](arguments)})


if __name__ == "__main__":
    main()
