"""Measure the fit time and peak memory of Falkon against the row count, up to two million rows."""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.processes import get_peak_memory_bytes
from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    record_result,
    time_call,
)
from reproduce.kernels.problems import make_waves_problem
from reproduce.kernels.scaling import fit_log_log_slope

from kf_keras.kernel_methods import Falkon
from kf_keras.kernels import Gaussian


def _measure_fit(n_rows: int, n_centers: int, **falkon_options: Any) -> dict[str, Any]:
    """Fit Falkon on `n_rows` of the waves problem; print and return its time, error and memory."""
    problem = make_waves_problem(n_rows)
    model = Falkon(
        Gaussian(5.0), n_centers=n_centers, penalty=1e-6, random_state=0, **falkon_options
    )
    _, seconds = time_call(model.fit, problem.x, problem.y)
    peak_bytes = get_peak_memory_bytes()
    run = {
        "rows": n_rows,
        "memory_gb": round(model.memory_gb, 3),
        "seconds": seconds,
        "iterations": model.n_iter_,
        "test_mse": problem.compute_test_mse(model.predict(problem.x_test)),
        "process_peak_gb": peak_bytes / 1e9,
    }
    print(run)
    return run


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "kernel_methods").parse_args(argv)
    row_divisor, n_centers = (100, 100) if arguments.preset == "smoke" else (1, 2000)
    row_counts = [n_rows // row_divisor for n_rows in (200_000, 500_000, 1_000_000, 2_000_000)]
    # This budget covers the working arrays of the solver, and almost none of K_nm.
    streamed_runs = [
        _measure_fit(n_rows, n_centers, memory_gb=0.135 + 6e-8 * n_rows) for n_rows in row_counts
    ]
    # The default budget runs last, because the peak memory of a process never decreases.
    default_run = _measure_fit(row_counts[-1], n_centers)
    result = {
        "streamed": streamed_runs,
        "time_exponent": fit_log_log_slope(row_counts, [run["seconds"] for run in streamed_runs]),
        "default_budget": default_run,
        "n_centers": n_centers,
    }
    record_result(arguments, "scale", result)


if __name__ == "__main__":
    main()
