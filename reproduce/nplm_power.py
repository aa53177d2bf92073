"""Measure the power of NPLM at its defaults and of five baseline tests, at the 5% level.

All tests use the same reference, the same null samples to set their thresholds, and the same
signal samples. The sample size is fixed, so only the shape of the distribution is tested. MMD runs
with the median distance as its bandwidth, and with four bandwidths that are selected and combined
as in NPLM. The classifier is a random forest that separates the sample from an equal number of
reference rows, scored by its out-of-bag AUC. The Kolmogorov-Smirnov test and the window scan test
each column separately.
"""

import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.nplm.baselines import compute_baseline_statistics
from reproduce.nplm.power_problems import PowerProblem, iterate_problem_factories, make_1d_problem
from reproduce.nplm.samples import decode_rows

import numpy as np
from tqdm import tqdm

from kf_keras.tables.schema import Columns
from kf_keras.two_sample import NPLM, Null

_SIGNIFICANCE_LEVEL = 0.05


def _compute_nplm_p_values(
    reference: Columns, samples: list[np.ndarray], n_null_samples: int, rng: np.random.Generator
) -> list[float]:
    """Calibrate NPLM on the first `n_null_samples` samples, and return the p-values of the rest.

    NPLM receives the tables without preprocessing, including text and missing values.
    """
    tables = (decode_rows(reference, rows) for rows in (reference.values, *samples))
    nplm = NPLM(random_state=rng).fit(next(tables))
    nplm.calibrate(size=len(samples[0]), n_toys=n_null_samples, null=lambda *_: next(tables))
    return [result.empirical_p_value for result in nplm.test_many(tables)]


def _estimate_power(
    problem: PowerProblem, n_null_samples: int, n_signal_samples: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the rejection rate of each method on each signal, as arrays of shape (n_signals,)."""
    samples = [problem.generate_null(rng) for _ in range(n_null_samples)]
    for generate_signal in problem.signal_generators.values():
        samples += [generate_signal(rng) for _ in range(n_signal_samples)]
    p_values_by_method = {
        "NPLM": _compute_nplm_p_values(problem.reference, samples, n_null_samples, rng)
    }
    statistics_by_method = compute_baseline_statistics(
        problem.reference, samples, problem.needs_encoding, rng
    )
    for method, statistics in statistics_by_method.items():
        null = Null(statistics[:n_null_samples])
        p_values_by_method[method] = [
            null.significance(row).empirical_p_value for row in statistics[n_null_samples:]
        ]
    return {
        method: (np.reshape(p_values, (-1, n_signal_samples)) <= _SIGNIFICANCE_LEVEL).mean(axis=1)
        for method, p_values in p_values_by_method.items()
    }


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiment with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "nplm", reads_data=True).parse_args(argv)
    is_smoke = arguments.preset == "smoke"
    n_references, n_null_samples, n_signal_samples = (1, 19, 1) if is_smoke else (5, 199, 40)
    factories = (
        [functools.partial(make_1d_problem, 200)]
        if is_smoke
        else iterate_problem_factories(arguments.data_dir)
    )
    power: dict[str, dict[str, float]] = {}
    rng = np.random.default_rng(0)
    for problem in tqdm(factory(rng) for factory in factories for _ in range(n_references)):
        rates_by_method = _estimate_power(problem, n_null_samples, n_signal_samples, rng)
        for method, rates in rates_by_method.items():
            for signal_name, rate in zip(problem.signal_generators, rates, strict=True):
                mean_rates = power.setdefault(f"{problem.name}: {signal_name}", {})
                mean_rates[method] = mean_rates.get(method, 0.0) + rate / n_references
    for name, mean_rates in power.items():
        print(f"{name:40}", {method: round(float(rate), 2) for method, rate in mean_rates.items()})
    result = {
        "references": n_references,
        "null_samples": n_null_samples,
        "signal_samples": n_signal_samples,
        "level": _SIGNIFICANCE_LEVEL,
        "power": power,
    }
    record_result(arguments, "power", result)


if __name__ == "__main__":
    main()
