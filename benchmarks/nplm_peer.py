"""Time one NPLM toy against a refit by the Falkon library, if installed, and compare their t.

Both use the same reference, centers, bandwidth and penalty, and take one Newton step in float64.
The time of NPLM is that of `fit` and `calibrate`, divided by the 300 toys. The library uses the
first value of --iterations for which its test statistic t is within 2% of that of NPLM.

The script also times 300 additional toys without nuisances and with ten, in interleaved rounds,
for both the generator null and the resampling null.
"""

import contextlib
import copy
import importlib.util
import io
import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    record_result,
    time_call,
)
from reproduce.nplm.nulls import make_normal_sampler
from reproduce.nplm.samples import EXPECTED_COUNT, REFERENCE_SIZE, RowSampler, sample_background

import numpy as np

from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM, Moved, Rate, Reweighted

_STATISTIC_RELATIVE_TOLERANCE = 0.02
_N_ROUNDS = 3


class _NPLMCase(NamedTuple):
    reference_size: int
    n_centers: int
    sigma: float
    penalty: float


# The key is the number of features. The first case is the published 1D benchmark. The others have
# standard normal features, and sigma is the 90% quantile of their pairwise distances.
_CASES = {
    1: _NPLMCase(REFERENCE_SIZE, 3000, 0.3, 1e-10),
    5: _NPLMCase(20_000, 1000, 4.3, 1e-6),
    28: _NPLMCase(20_000, 1000, 8.7, 1e-6),
}
_SMOKE_CASES = {5: _NPLMCase(6000, 50, 4.3, 1e-6)}


def _compute_library_statistic(
    case: _NPLMCase,
    reference: np.ndarray,
    centers: np.ndarray,
    sample: np.ndarray,
    n_iterations: int,
) -> float:
    """Return t of `sample` from the Falkon library. `reference` must exclude the `centers`."""
    import falkon
    import torch

    # The default jitter, 1e-13, would act as a second penalty when λ = 1e-10.
    options = falkon.FalkonOptions(use_cpu=True, keops_active="no", pc_epsilon_64=1e-14)
    kernel = falkon.kernels.GaussianKernel(case.sigma, opt=options)
    reference_weight = EXPECTED_COUNT / len(reference)
    x = torch.from_numpy(np.vstack([sample, reference]))
    y = (torch.arange(len(x))[:, None] < len(sample)).double()
    center_labels = torch.zeros(len(centers), 1, dtype=torch.float64)
    model = falkon.LogisticFalkon(
        kernel,
        [case.penalty],
        [n_iterations],
        falkon.gsc_losses.WeightedCrossEntropyLoss(kernel, reference_weight, options),
        len(centers),
        falkon.center_selection.FixedSelector(torch.from_numpy(centers), center_labels),
        options=options,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        log_ratios = model.fit(x, y).predict(x).numpy()
    sample_term = log_ratios[: len(sample)].sum()
    reference_term = reference_weight * np.expm1(log_ratios[len(sample) :]).sum()
    return float(2 * (sample_term - reference_term))


def _make_nuisances(reference: np.ndarray) -> dict[str, Any]:
    """Create two `Rate`, four `Moved` and four `Reweighted` nuisances, each of about 2%."""
    nuisances: dict[str, Any] = {"rate 0": Rate(0.02), "rate 1": Rate(0.02)}
    n_features = reference.shape[1]
    for index in range(4):
        column_mask = np.arange(n_features) == index % n_features
        column = reference[:, column_mask]
        variation = 0.02 * np.sin((index + 1) * column / column.std())
        nuisances[f"moved {index}"] = Moved(
            reference * (1 - variation * column_mask), reference * (1 + variation * column_mask)
        )
        nuisances[f"reweighted {index}"] = Reweighted(1 - variation, 1 + variation)
    return nuisances


def _time_additional_toys(
    nplm: NPLM, reference: np.ndarray, sample_rows: RowSampler, n_toys: int
) -> dict[str, Any]:
    """Return the setup and per-toy seconds of each null type, without and with nuisances.

    The generator ignores the nuisance values, because the time to apply them is that of user code.
    """
    generators = {"generator": lambda size, rng, *_: sample_rows(size, rng), "resample": None}
    n_round_toys = n_toys // _N_ROUNDS
    seconds: dict[str, Any] = {}
    for null_type, generator in generators.items():
        tests = [
            copy.copy(nplm).fit(reference, None, nuisances)
            for nuisances in (None, _make_nuisances(reference))
        ]
        options = {"expected": EXPECTED_COUNT, "n_toys": 1, "null": generator or null_type}
        setup_seconds = [time_call(test.calibrate, **options)[1] for test in tests]
        round_seconds = [
            [time_call(test.add_toys, n_round_toys, null=generator)[1] for test in tests]
            for _ in range(_N_ROUNDS)
        ]
        toy_seconds = np.median(round_seconds, axis=0) / n_round_toys
        seconds[null_type] = {"setup": setup_seconds, "toy": toy_seconds.tolist()}
    return seconds


def _compare_with_library(
    n_features: int, case: _NPLMCase, n_toys: int, iteration_counts: list[int]
) -> dict[str, Any]:
    """Time NPLM and the Falkon library on `case`; print and return the result record."""
    sample_rows = sample_background if n_features == 1 else make_normal_sampler(n_features)
    rng = np.random.default_rng(0)
    reference = sample_rows(case.reference_size, rng)
    sample = sample_rows(rng.poisson(EXPECTED_COUNT), rng)
    nplm = NPLM(
        Gaussian(case.sigma), n_centers=case.n_centers, penalty=case.penalty, random_state=0
    )
    _, calibration_seconds = time_call(
        lambda: nplm.fit(reference).calibrate(
            expected=EXPECTED_COUNT, n_toys=n_toys, null=sample_rows
        )
    )
    statistic = nplm.test(sample).statistic
    result: dict[str, Any] = case._asdict() | {
        "seconds_per_toy": calibration_seconds / n_toys,
        "further_seconds": _time_additional_toys(nplm, reference, sample_rows, n_toys),
        "t": statistic,
        "library": [],
    }
    non_center_rows = reference[~np.isin(reference[:, 0], nplm.centers_[:, 0])]
    for n_iterations in iteration_counts if importlib.util.find_spec("falkon") else ():
        # Warm up the library on a small problem.
        _compute_library_statistic(case, non_center_rows[:2000], nplm.centers_[:50], sample, 1)
        library_statistic, library_seconds = time_call(
            _compute_library_statistic, case, non_center_rows, nplm.centers_, sample, n_iterations
        )
        statistic_ratio = library_statistic / statistic
        result["library"].append(
            {
                "iterations": n_iterations,
                "seconds": library_seconds,
                "t": library_statistic,
                "t_ratio": statistic_ratio,
                "speed_up": library_seconds / result["seconds_per_toy"],
            }
        )
        if abs(statistic_ratio - 1) <= _STATISTIC_RELATIVE_TOLERANCE:
            break
    print(n_features, result)
    return result


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "nplm")
    parser.add_argument(
        "--features",
        type=int,
        nargs="+",
        choices=_CASES,
        default=list(_CASES),
        help="feature counts of the problems to run (default: all)",
    )
    parser.add_argument(
        "--iterations",
        type=int,
        nargs="+",
        default=[5, 10, 15, 20, 30, 50, 100],
        help="conjugate gradient iteration counts to try in the Falkon library, in order",
    )
    arguments = parser.parse_args(argv)
    cases, n_toys = (_SMOKE_CASES, 10) if arguments.preset == "smoke" else (_CASES, 300)
    for n_features in sorted(set(cases) & set(arguments.features)):
        result = _compare_with_library(n_features, cases[n_features], n_toys, arguments.iterations)
        record_result(arguments, f"peer_{n_features}d", result)


if __name__ == "__main__":
    main()
