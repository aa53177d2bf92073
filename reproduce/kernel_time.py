"""Measure the fit time and test error of each ridge solver against the number of rows.

All solvers use their default settings.
"""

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
from reproduce.kernels.problems import make_waves_problem
from reproduce.kernels.scaling import fit_log_log_slope

from matplotlib.figure import Figure

from kf_keras.kernel_methods import Falkon, KernelRidge, NystromRidge, RandomFeaturesRidge

_SOLVERS_AND_MAX_ROWS = (
    (KernelRidge(), 8000),
    (RandomFeaturesRidge(random_state=0), 128_000),
    (NystromRidge(random_state=0), 128_000),
    (Falkon(random_state=0), 512_000),
)


def _measure_solver(model: Any, row_counts: list[int], n_test_rows: int) -> dict[str, Any]:
    """Return the fit time and test MSE of `model` at each row count, after one warm-up fit."""
    model.fit(*make_waves_problem(row_counts[0])[:2])
    fit_seconds, test_errors = [], []
    for n_rows in row_counts:
        problem = make_waves_problem(n_rows, n_test_rows)
        fit_seconds.append(time_call(model.fit, problem.x, problem.y)[1])
        test_errors.append(problem.compute_test_mse(model.predict(problem.x_test)))
    return {
        "rows": row_counts,
        "seconds": fit_seconds,
        "test_mse": test_errors,
        "last_slope": fit_log_log_slope(row_counts[-3:], fit_seconds[-3:]),
    }


def _make_figure(result: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 3.4))
    time_axes, error_axes = figure.subplots(1, 2)
    for name, run in result.items():
        label = f"{name}, slope {run['last_slope']:.1f}"
        time_axes.loglog(run["rows"], run["seconds"], "o-", label=label)
        error_axes.loglog(run["rows"], run["test_mse"], "o-")
    time_axes.set(xlabel="rows n", ylabel="seconds to fit")
    error_axes.set(xlabel="rows n", ylabel="test MSE (Falkon overlaps NystromRidge)")
    figure.legend(loc="outside upper center", ncols=4)
    return figure


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiment with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "kernel_methods").parse_args(argv)
    is_smoke = arguments.preset == "smoke"
    all_row_counts = [200, 400] if is_smoke else [1000 * 2**exponent for exponent in range(10)]
    n_test_rows = 2000 if is_smoke else 5000
    result: dict[str, Any] = {}
    for model, max_rows in _SOLVERS_AND_MAX_ROWS:
        row_counts = [n_rows for n_rows in all_row_counts if n_rows <= max_rows]
        result[type(model).__name__] = _measure_solver(model, row_counts, n_test_rows)
    record_result(arguments, "time", result)
    caption = "One run per point. Slopes are fitted to the last three sizes."
    figure_path = arguments.out / "kernel-time.png"
    style.save_figure(_make_figure(result), figure_path, arguments.preset, caption)


if __name__ == "__main__":
    main()
