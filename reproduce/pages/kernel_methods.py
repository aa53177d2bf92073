"""The generated blocks of docs/results/kernel-methods.md."""

from typing import Any

from reproduce.common.provenance import read_result
from reproduce.common.report import (
    NOT_RUN,
    ReportTable,
    describe_result_hardware,
    format_mean_and_std,
)
from reproduce.kernels.flows import SUMMARY_FORMATS, summarize_runs

_PROBLEM_TITLES = {
    "waves": "Waves",
    "kin40k": "kin40k",
    "higgs_sample": "HIGGS sample",
    "mnist": "MNIST pixels",
    "small": "Waves",
}
_BASELINE_TITLES = {
    "scikit-learn, float64": "Nystroem + Ridge, float64",
    "scikit-learn, float32": "Nystroem + Ridge, float32",
    "Falkon library": "Falkon library",
}
_INPUT_TITLES = {
    "pixels": "pixels",
    "plain features": "features without KF",
    "KF features": "features with KF",
}


def find_solver_measurement(result: dict[str, Any], name_prefix: str) -> dict[str, Any]:
    """Find the measurement of one solver in a result of `benchmarks/kernel_peers.py`.

    Args:
        result: The content of the result file.
        name_prefix: The start of the solver's name. The name of the Falkon library ends with the
            configuration that its search selected.

    Returns:
        The measurement of the first matching solver, or an empty dict if none matches.
    """
    solvers = result["solvers"]
    return next((solvers[name] for name in solvers if name.startswith(name_prefix)), {})


def _make_bridge_table() -> ReportTable:
    result = read_result("kernel_methods/bridge")
    header = ["Inputs", "Softmax head", "Falkon, one-hot targets", "LogisticFalkon"]
    table = ReportTable("", header, notes=[f"{describe_result_hardware(result)}."])
    for input_type, title in _INPUT_TITLES.items():
        errors = result["test_error_percent"][input_type]
        entries = (
            format_mean_and_std(errors[method], 2) if method in errors else ""
            for method in ("softmax head", "Falkon", "LogisticFalkon")
        )
        table.rows.append([title, *entries])
    return table


def _format_baseline_time(measurement: dict[str, Any]) -> str:
    """Format the seconds and their ratio to those of Falkon. A † marks an inaccurate solver."""
    if not measurement:
        return NOT_RUN
    marker = "" if measurement["accurate"] else " †"
    return f"{measurement['seconds']:.3g} ({measurement['times_ours']:.1f}×){marker}"


def _make_baseline_table() -> ReportTable:
    results = {name: read_result(f"kernel_methods/peers_{name}") for name in _PROBLEM_TITLES}
    table = ReportTable("", ["Problem", "m", "Runs", "Falkon", *_BASELINE_TITLES.values()])
    for name, result in results.items():
        falkon_measurement = result["solvers"]["Falkon"]
        table.rows.append(
            [
                "{}, {:,} x {}".format(_PROBLEM_TITLES[name], *result["shape"]),
                f"{result['n_centers']:,}",
                str(len(falkon_measurement["all_seconds"])),
                f"{falkon_measurement['seconds']:.3g}",
                *(
                    _format_baseline_time(find_solver_measurement(result, solver))
                    for solver in _BASELINE_TITLES
                ),
            ]
        )
    are_all_accurate = all(
        measurement["accurate"]
        for result in results.values()
        for measurement in result["solvers"].values()
    )
    qualifier = "" if are_all_accurate else " without a †"
    keras_seconds = find_solver_measurement(results["waves"], "Falkon, Keras engine")["seconds"]
    table.notes = [
        f"{describe_result_hardware(*results.values())}. Every test MSE{qualifier} is within 2% of "
        "that of scikit-learn in float64. With the Keras engine on the CPU, Falkon fits the first "
        f"problem in {keras_seconds:.1f} s."
    ]
    return table


def _make_scaling_table() -> ReportTable:
    result = read_result("kernel_methods/scale")
    column_formats = {
        "Rows": "{rows:,}",
        "memory_gb": "{memory_gb:.2f}",
        "Seconds": "{seconds:.1f}",
        "Iterations": "{iterations}",
        "Test MSE": "{test_mse:.4f}",
        "Peak memory, GB": "{process_peak_gb:.1f}",
    }
    rows = [
        [column_format.format(**run) for column_format in column_formats.values()]
        for run in (*result["streamed"], result["default_budget"])
    ]
    return ReportTable("", list(column_formats), rows, [f"{describe_result_hardware(result)}."])


def _describe_gpu_run() -> str:
    result = read_result("kernel_methods/gpu")
    return (
        "One fit on {hardware}, with {rows:,} rows and {n_centers:,} centers, took\n"
        "{seconds:.1f} s, including compilation, data transfer and the preconditioner. Its test "
        "MSE is {test_mse:.4f}.\nEach of its {passes} passes over the rows takes "
        "{pass_seconds:.2f} s. The arithmetic lower bound is {pass_floor_seconds:.2f} s, at the\n"
        "GPU's measured float32 throughput of {float32_tflops:.0f} TFLOP/s.\n"
    ).format(**result, hardware=describe_result_hardware(result))


def _make_theory_table() -> ReportTable:
    result = read_result("kernel_methods/theory")
    slopes = result["rate"]["slope"]
    nystrom, conditioning = result["centres"], result["conditioning"]
    # Each of these maps the number of centers, in units of √n, to the MSE ratio.
    large_penalty_ratios, small_penalty_ratios = (
        dict(zip(nystrom["multiples_of_root_n"], ratios, strict=True))
        for ratios in nystrom["mse_over_exact"].values()
    )
    large_penalty_mse, small_penalty_mse = nystrom["exact_mse"].values()
    unpreconditioned_iterations, published_iterations, sampled_iterations = (
        run["iterations"] for run in conditioning["preconditioners"].values()
    )
    rows = [
        [
            "At λ = 1/√n, the excess risk decreases as 1/√n.",
            f"The log-log slope is {slopes['exact']:.2f} for the exact solver and "
            f"{slopes['√n centres']:.2f} with √n centers, for a target function in the "
            "reproducing kernel Hilbert space of the Laplacian kernel.",
        ],
        [
            "About √n centers match the exact solver.",
            f"At that λ, on {nystrom['rows']:,} rows of waves, the MSE is "
            f"{large_penalty_ratios[1] - 1:.0%} higher with √n centers and "
            f"{large_penalty_ratios[5] - 1:.0%} higher with 5√n. At λ = 0.1/n, where the MSE of "
            f"the exact solver is {large_penalty_mse / small_penalty_mse:.1f} times lower, 5√n "
            f"centers give {small_penalty_ratios[5]:.1f} times its MSE.",
        ],
        [
            "The preconditioner accelerates convergence.",
            f"With {conditioning['rows']:,} rows and {conditioning['n_centers']:,} centers, the "
            f"objective is within 0.1% of its minimum after about {unpreconditioned_iterations} "
            f"iterations without a preconditioner, {published_iterations} with the published one, "
            f"and {sampled_iterations} with that of this package.",
        ],
    ]
    hardware = describe_result_hardware(result)
    note = f"The first two results are means of {result['seeds']} seeds. {hardware}."
    return ReportTable("", ["Claim", "Result"], rows, [note])


def _make_flow_table(experiment_name: str) -> ReportTable:
    result = read_result(f"kernel_flows/{experiment_name}_full")
    table = summarize_runs(experiment_name, result["runs_by_seed"])
    table.notes = [f"{describe_result_hardware(result)}."]
    return table


def make_blocks() -> dict[str, ReportTable | str]:
    """Return the content of each generated block of the page, by block name."""
    return {
        "bridge": _make_bridge_table(),
        "peers": _make_baseline_table(),
        "scale": _make_scaling_table(),
        "theory": _make_theory_table(),
        "gpu": _describe_gpu_run(),
        **{name: _make_flow_table(name) for name in SUMMARY_FORMATS},
    }
