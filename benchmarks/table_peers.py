"""Compare KFRegressor and KFClassifier with each installed baseline on real tables.

All methods use their default settings. The part "small" trains on up to 3,000 rows. The part "all"
trains on all rows and omits the two slowest baselines. Each worker process has one core, on which
it runs the methods sequentially. Tables that already have a result in --out are skipped. The part
"scale" fits up to a million synthetic rows.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.processes import get_peak_memory_bytes
from reproduce.common import workers
from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    record_result,
    time_call,
)
from reproduce.common.tables import load_table_split
from reproduce.kernels.problems import KF_METHOD_NAME, TABLES, make_waves_problem
from reproduce.kernels.table_methods import METHODS, preprocess_table

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from kf_keras.kernel_methods import KFRegressor

_MAX_ROWS_BY_PART = {"small": 3000, "all": None}
# RealMLP takes ten seconds on any table, and minutes on a large one.
_SLOW_METHODS = ("RealMLP", "xRFM")


def _score_model(model: Any, x: Any, y: np.ndarray) -> dict[str, float]:
    """Return the error in percent, with the log loss or the interval coverage where they apply.

    The error is the misclassification rate, or the RMSE divided by the standard deviation of `y`.
    """
    if y.dtype.kind != "f":
        probabilities = model.predict_proba(x).astype(float)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        error = 100 * np.mean(model.classes_[probabilities.argmax(axis=1)] != y)
        return {"error": error, "log_loss": log_loss(y, probabilities, labels=model.classes_)}
    scores = {"error": 100 * np.sqrt(np.mean((model.predict(x).ravel() - y) ** 2)) / y.std()}
    if isinstance(model, KFRegressor):
        lower, upper = model.predict_interval(x)
        scores["coverage"] = np.mean((lower <= y) & (y <= upper))
    return scores


@functools.cache
def _warm_up_method(method_name: str) -> None:
    """Fit the method on a tiny table once per process, so that timings exclude its imports."""
    x = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=["a", "b"])
    METHODS[method_name].fit_model(x, x.a.to_numpy())


def _benchmark_table(arguments: argparse.Namespace, part: str, table_name: str) -> None:
    """Fit and score each installed method on random splits of a table, and write the result."""
    max_rows, n_seeds = (100, 1) if arguments.preset == "smoke" else (_MAX_ROWS_BY_PART[part], 3)
    excluded_methods = () if max_rows == _MAX_ROWS_BY_PART["small"] else _SLOW_METHODS
    runs_by_method: dict[str, list[dict[str, float]]] = {
        method_name: []
        for method_name, method in METHODS.items()
        if method_name not in excluded_methods and importlib.util.find_spec(method.module_name)
    }
    result: dict[str, Any] = {"methods": runs_by_method}
    for seed in range(n_seeds):
        x, x_test, y, y_test = load_table_split(table_name, max_rows, seed, arguments.data_dir)
        result["shape"] = x.shape
        if max_rows and seed == 0:  # The first fit includes compilation, so it is timed separately.
            result["first_seconds"] = time_call(METHODS[KF_METHOD_NAME].fit_model, x, y)[1]
        for method_name, runs in runs_by_method.items():
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                _warm_up_method(method_name)
                model, seconds = time_call(
                    METHODS[method_name].fit_model, preprocess_table(method_name, x, x), y
                )
                scores = _score_model(model, preprocess_table(method_name, x_test, x), y_test)
            scores["seconds"] = seconds
            runs.append({name: round(float(value), 4) for name, value in scores.items()})
    record_result(arguments, f"{part}/{table_name}", result)


def _benchmark_missing_tables(arguments: argparse.Namespace, part: str) -> None:
    """Benchmark the requested tables that have no result file, in parallel worker processes."""
    table_names = [
        name for name in arguments.tables if not (arguments.out / part / f"{name}.json").exists()
    ]
    for table_name in table_names:  # Report an invalid data file before any training starts.
        load_table_split(table_name, 1, 0, arguments.data_dir)
    worker_count, pending_names = workers.get_default_worker_count(), iter(table_names)

    def run_worker(worker_index: int) -> None:
        with workers.start_worker(worker_index, worker_count) as worker:
            for table_name in pending_names:
                worker.submit(_benchmark_table, arguments, part, table_name).result()

    with ThreadPoolExecutor(worker_count) as thread_pool:
        list(thread_pool.map(run_worker, range(worker_count)))


def _benchmark_scaling(arguments: argparse.Namespace) -> None:
    """Measure the time, error and added peak memory of `KFRegressor` against the row count."""
    row_counts = [400] if arguments.preset == "smoke" else [125_000, 250_000, 1_000_000]
    problem, model = make_waves_problem(row_counts[-1], 5000), KFRegressor(random_state=0)
    model.fit(problem.x[:100], problem.y[:100])
    initial_peak_bytes = get_peak_memory_bytes()
    runs = []
    for n_rows in row_counts:
        _, seconds = time_call(model.fit, problem.x[:n_rows], problem.y[:n_rows])
        test_mse = problem.compute_test_mse(model.predict(problem.x_test))
        added_gb = (get_peak_memory_bytes() - initial_peak_bytes) / 1e9
        runs.append({"rows": n_rows, "seconds": seconds, "test_mse": test_mse, "gb": added_gb})
        print(runs[-1], flush=True)
    record_result(arguments, "scale", {"memory_gb": model.memory_gb, "runs": runs})


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    # "scale" runs first, because the peak memory of a process never decreases.
    parts = ("scale", *_MAX_ROWS_BY_PART)
    parser = make_argument_parser(__doc__, "learned_kernels", reads_data=True, parts=parts)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="default: all")
    arguments = parser.parse_args(argv)
    for part in arguments.parts:
        if part == "scale":
            _benchmark_scaling(arguments)
        elif arguments.preset == "smoke":
            _benchmark_table(arguments, part, "concrete")
        else:
            _benchmark_missing_tables(arguments, part)


if __name__ == "__main__":
    main()
