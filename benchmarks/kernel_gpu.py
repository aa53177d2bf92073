"""Time Falkon on a GPU, on 10 million rows and 10,000 centers, against an arithmetic lower bound.

The lower bound is the time of the float32 multiplications and additions in the passes over the
rows, at the throughput of one large matrix product on this device. It excludes the exponentials,
the memory traffic and the preconditioner. The fit time includes compilation and the transfer of
the data to the device.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import measure_peak_flops
from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    parse_positive_int,
    record_result,
    time_call,
)
from reproduce.kernels.problems import make_waves_problem

import numpy as np

from kf_keras import backend
from kf_keras.kernel_methods import Falkon
from kf_keras.kernels import Gaussian
from kf_keras.solvers.keras_matrix import KerasMatrix


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "kernel_methods")
    parser.add_argument(
        "--rows", type=parse_positive_int, default=10_000_000, help="number of training rows"
    )
    parser.add_argument(
        "--centers", type=parse_positive_int, default=10_000, help="number of Nyström centers"
    )
    parser.add_argument("--memory-gb", type=float, default=16.0, help="memory budget in GB")
    arguments = parser.parse_args(argv)
    is_smoke = arguments.preset == "smoke"
    if not (is_smoke or backend.has_gpu()):
        parser.error("Keras detects no GPU. Use --preset smoke to test the script on a CPU.")
    n_rows, n_centers = (4000, 100) if is_smoke else (arguments.rows, arguments.centers)

    problem = make_waves_problem(n_rows)
    model = Falkon(Gaussian(5.0), n_centers=n_centers, penalty=1e-6, random_state=0)
    model.set_params(engine="keras", memory_gb=arguments.memory_gb)
    _, fit_seconds = time_call(model.fit, problem.x, problem.y)

    matrix = KerasMatrix(problem.x, model.basis_, arguments.memory_gb * 1e9, is_cached=True)
    apply_normal_operator = matrix.make_normal_operator(np.full((n_rows, 1), 1 / n_rows))
    pass_seconds = min(time_call(apply_normal_operator, model.coef_)[1] for _ in range(3))
    peak_flops = measure_peak_flops(512 if is_smoke else 8192, "float32")
    min_pass_seconds = n_rows * len(model.centers_) * (2 * problem.x.shape[1] + 4) / peak_flops
    n_passes = model.n_iter_ + 1
    result = {
        "rows": n_rows,
        "n_centers": n_centers,
        "centers_kept": len(model.centers_),
        "memory_gb": arguments.memory_gb,
        "passes": n_passes,
        "test_mse": problem.compute_test_mse(model.predict(problem.x_test)),
        "seconds": fit_seconds,
        "floor_seconds": min_pass_seconds * n_passes,
        "pass_seconds": pass_seconds,
        "pass_floor_seconds": min_pass_seconds,
        "float32_tflops": peak_flops / 1e12,
    }
    print(result)
    record_result(arguments, "gpu", result)


if __name__ == "__main__":
    main()
