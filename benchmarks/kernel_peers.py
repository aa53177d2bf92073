"""Time Falkon against scikit-learn's Nystroem + Ridge and, if installed, the Falkon library.

All solvers use the same centers, bandwidth and penalty. A solver is accurate if its test MSE is
within 2% of that of scikit-learn in float64. The Falkon library runs with the fastest accurate
configuration of a search over its iteration count and data type.
"""

import importlib.util
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    record_result,
    time_call,
)
from reproduce.kernels.problems import (
    RegressionProblem,
    load_mnist_problem,
    load_table_problem,
    make_waves_problem,
)

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from kf_keras.kernel_methods import Falkon
from kf_keras.kernels import Gaussian

Predictor = Callable[[np.ndarray], np.ndarray]
_MAX_MSE_RATIO = 1.02
_LIBRARY_ITERATION_COUNTS = (3, 5, 7, 10, 13, 16, 20, 30, 50)


@dataclass(frozen=True)
class _RidgeCase:
    """A regression problem, and the hyperparameters that all solvers use on it."""

    load_problem: Callable[[str | None], RegressionProblem]
    """Takes the data directory."""
    n_centers: int
    sigma: float
    penalty: float
    n_runs: int = 3


_CASES = {
    "waves": _RidgeCase(lambda _: make_waves_problem(200_000), 2000, 5.0, 1e-6),
    "kin40k": _RidgeCase(partial(load_table_problem, "kin40k", -1, 4000), 2000, 2.0, 1e-6),
    "higgs_sample": _RidgeCase(
        partial(load_table_problem, "higgs_sample", 0, 500), 1000, 5.0, 1e-4, n_runs=7
    ),
    "mnist": _RidgeCase(load_mnist_problem, 2000, 7.0, 1e-6),
    "small": _RidgeCase(lambda _: make_waves_problem(500), 100, 5.0, 1e-4, n_runs=51),
}


def _fit_falkon(
    case: _RidgeCase, x: np.ndarray, y: np.ndarray, centers: np.ndarray, engine: str
) -> Predictor:
    model = Falkon(
        Gaussian(case.sigma), centers=centers, penalty=case.penalty, engine=engine, random_state=0
    )
    return model.fit(x, y).predict


def _fit_scikit_learn(
    case: _RidgeCase, x: np.ndarray, y: np.ndarray, centers: np.ndarray
) -> Predictor:
    feature_map = Nystroem(gamma=0.5 / case.sigma**2, n_components=len(centers), random_state=0)
    ridge = Ridge(case.penalty * len(x), fit_intercept=False, copy_X=False)
    ridge.fit(feature_map.fit(centers).transform(x), y)
    return lambda rows: ridge.predict(feature_map.transform(rows))


def _fit_falkon_library(
    case: _RidgeCase, x: np.ndarray, y: np.ndarray, centers: np.ndarray, n_iterations: int
) -> Predictor:
    import falkon
    import torch

    # The library is fastest on a CPU when it caches K_nm. Its default float32 jitter is large
    # enough to change the solution.
    options = falkon.FalkonOptions(
        use_cpu=True, keops_active="no", store_kernel_d_threshold=1, pc_epsilon_32=1e-8
    )
    model = falkon.Falkon(
        falkon.kernels.GaussianKernel(case.sigma, opt=options),
        case.penalty,
        len(centers),
        center_selection=falkon.center_selection.FixedSelector(torch.from_numpy(centers)),
        maxiter=n_iterations,
        options=options,
    )
    model.fit(torch.from_numpy(x), torch.from_numpy(y.reshape(len(y), -1)))
    return lambda rows: model.predict(torch.from_numpy(rows)).numpy().reshape(-1, *y.shape[1:])


def _tune_falkon_library(
    measure_solver: Callable[..., dict[str, Any]], max_mse: float
) -> tuple[str, int, dict[str, dict[str, Any]]]:
    """Find the lowest iteration count that attains `max_mse`, then the faster accurate data type.

    Returns:
        The data type, the iteration count, and the measurement of each evaluated configuration.
    """
    measurements: dict[str, dict[str, Any]] = {}

    def evaluate_configuration(dtype: str, n_iterations: int) -> tuple[bool, float]:
        """Return (is_inaccurate, seconds), which sorts the preferred configuration first."""
        fit_solver = partial(_fit_falkon_library, n_iterations=n_iterations)
        measurement = measure_solver(fit_solver, dtype, n_runs=1)
        measurements[f"{dtype}, {n_iterations}"] = measurement
        # A NaN error counts as inaccurate.
        return not measurement["test_mse"] <= max_mse, measurement["seconds"]

    for n_iterations in _LIBRARY_ITERATION_COUNTS:
        is_inaccurate, seconds = evaluate_configuration("float64", n_iterations)
        if not is_inaccurate:
            break
    prefers_float32 = evaluate_configuration("float32", n_iterations) < (is_inaccurate, seconds)
    return "float32" if prefers_float32 else "float64", n_iterations, measurements


def _compare_solvers(
    case: _RidgeCase, problem: RegressionProblem, includes_keras_engine: bool
) -> dict[str, Any]:
    """Time all solvers on `problem`, print a line for each, and return the result record."""
    # The baselines fit no intercept, so all solvers receive centered targets.
    target_mean = problem.y.mean(axis=0)
    centers = np.random.default_rng(0).choice(problem.x, case.n_centers, replace=False)

    def measure_solver(
        fit_solver: Callable[..., Predictor], dtype: str, n_runs: int = case.n_runs
    ) -> dict[str, Any]:
        inputs = [array.astype(dtype) for array in (problem.x, problem.y - target_mean, centers)]
        runs = [time_call(fit_solver, case, *inputs) for _ in range(n_runs)]
        predict_targets, _ = runs[-1]
        predictions = predict_targets(problem.x_test.astype(dtype)) + target_mean
        return {
            "seconds": statistics.median(seconds for _, seconds in runs),
            "all_seconds": [round(seconds, 5) for _, seconds in runs],
            "test_mse": problem.compute_test_mse(predictions),
        }

    measurements = {
        "Falkon": measure_solver(partial(_fit_falkon, engine="auto"), "float64"),
        "scikit-learn, float64": measure_solver(_fit_scikit_learn, "float64"),
        "scikit-learn, float32": measure_solver(_fit_scikit_learn, "float32"),
    }
    if includes_keras_engine:
        measurements["Falkon, Keras engine"] = measure_solver(
            partial(_fit_falkon, engine="keras"), "float64"
        )
    max_mse = _MAX_MSE_RATIO * measurements["scikit-learn, float64"]["test_mse"]
    library_search: dict[str, dict[str, Any]] = {}
    if importlib.util.find_spec("falkon"):
        dtype, n_iterations, library_search = _tune_falkon_library(measure_solver, max_mse)
        measurements[f"Falkon library, {dtype}, {n_iterations} steps"] = measure_solver(
            partial(_fit_falkon_library, n_iterations=n_iterations), dtype
        )
    for name, measurement in measurements.items():
        seconds, test_mse = measurement["seconds"], measurement["test_mse"]
        time_ratio = seconds / measurements["Falkon"]["seconds"]
        measurement.update(accurate=bool(test_mse <= max_mse), times_ours=time_ratio)
        print(f"{name:36}{seconds:9.4f} s{time_ratio:7.2f} x  {test_mse:.5f}")
    return {
        "n_centers": case.n_centers,
        "sigma": case.sigma,
        "penalty": case.penalty,
        "shape": problem.x.shape,
        "solvers": measurements,
        "library_search": library_search,
    }


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "kernel_methods", reads_data=True)
    parser.add_argument(
        "--cases", nargs="+", choices=_CASES, default=list(_CASES), help="default: all"
    )
    arguments = parser.parse_args(argv)
    for name in ["small"] if arguments.preset == "smoke" else arguments.cases:
        print(name)
        case = _CASES[name]
        problem = case.load_problem(arguments.data_dir)
        result = _compare_solvers(case, problem, includes_keras_engine=name == "waves")
        record_result(arguments, f"peers_{name}", result)


if __name__ == "__main__":
    main()
