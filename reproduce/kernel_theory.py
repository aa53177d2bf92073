"""Test three claims of Rosasco's talk about kernel ridge regression on n rows.

The claims are that the excess risk decreases as 1/√n, that √n Nyström centers suffice, and that
preconditioning accelerates the conjugate gradient method.
"""

import math
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import style
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.kernels.problems import make_waves_problem
from reproduce.kernels.scaling import fit_log_log_slope

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.linalg import eigh

from kf_keras.kernel_methods import KernelRidge, NystromRidge
from kf_keras.kernels import Gaussian, Laplacian
from kf_keras.solvers.basis import CenterBasis, Subspace
from kf_keras.solvers.iteration import WhitenedFeatures, solve_conjugate_gradients
from kf_keras.solvers.matrix import NumpyMatrix

# The iteration has converged when objective / minimum - 1 is at most this value.
_OBJECTIVE_TOLERANCE = 1e-3
_MAX_ITERATIONS = 20_000


def _measure_excess_risk(row_counts: list[int], n_seeds: int) -> dict[str, Any]:
    """Measure the excess risk at λ = 1/√n, for a target function of unit RKHS norm."""
    kernel = Laplacian(1.0)
    risks_by_solver: dict[str, np.ndarray] = {
        name: np.zeros(len(row_counts)) for name in ("exact", "√n centres", "5√n centres")
    }
    for seed in range(n_seeds):
        rng = np.random.default_rng(seed)
        target_centers, x_test = rng.normal(size=(100, 2)), rng.normal(size=(2000, 2))
        coefficients = rng.normal(size=100)
        gram_matrix = kernel(target_centers, target_centers, np)
        coefficients /= np.sqrt(coefficients @ gram_matrix @ coefficients)
        y_test = kernel(x_test, target_centers, np) @ coefficients
        for index, n_rows in enumerate(row_counts):
            x = rng.normal(size=(n_rows, 2))
            y = kernel(x, target_centers, np) @ coefficients + 0.5 * rng.normal(size=n_rows)
            models = [KernelRidge(kernel)] + [
                NystromRidge(kernel, n_centers=multiple * math.isqrt(n_rows), random_state=seed)
                for multiple in (1, 5)
            ]
            for risks, model in zip(risks_by_solver.values(), models, strict=True):
                model.set_params(penalty=n_rows**-0.5, fit_intercept=False).fit(x, y)
                risks[index] += np.mean((model.predict(x_test) - y_test) ** 2) / n_seeds
    return {
        "rows": row_counts,
        "excess_risk": {name: risks.tolist() for name, risks in risks_by_solver.items()},
        "slope": {
            name: fit_log_log_slope(row_counts, risks) for name, risks in risks_by_solver.items()
        },
    }


def _measure_nystrom_error(n_rows: int, n_seeds: int) -> dict[str, Any]:
    """Measure the test MSE relative to the exact solver, against the number of centers.

    The penalties are that of the theory, 1/√n, and the default of the estimators, 0.1/n.
    """
    multiples = [
        multiple
        for multiple in (0.25, 0.5, 1, 2, 5, 10, 20, 40)
        if multiple * math.sqrt(n_rows) <= n_rows
    ]
    center_counts = [round(multiple * n_rows**0.5) for multiple in multiples]
    penalties = {"λ = 1/√n": n_rows**-0.5, "λ = 0.1/n": 0.1 / n_rows}
    error_ratios = {name: np.zeros(len(multiples)) for name in penalties}
    exact_errors = dict.fromkeys(penalties, 0.0)
    for seed in range(n_seeds):
        problem = make_waves_problem(n_rows, 2000, seed)
        for name, penalty in penalties.items():
            models = [KernelRidge(Gaussian(5.0), penalty=penalty)] + [
                NystromRidge(Gaussian(5.0), n_centers=n_centers, penalty=penalty, random_state=seed)
                for n_centers in center_counts
            ]
            exact_error, *nystrom_errors = (
                problem.compute_test_mse(model.fit(problem.x, problem.y).predict(problem.x_test))
                for model in models
            )
            error_ratios[name] += np.array(nystrom_errors) / exact_error / n_seeds
            exact_errors[name] += exact_error / n_seeds
    return {
        "rows": n_rows,
        "multiples_of_root_n": multiples,
        "exact_mse": exact_errors,
        "mse_over_exact": {name: ratios.tolist() for name, ratios in error_ratios.items()},
    }


def _compare_preconditioners(n_rows: int, n_centers: int, penalty: float = 1e-6) -> dict[str, Any]:
    """Measure the condition number and the conjugate gradient convergence of each preconditioner.

    The cases are no preconditioner, the published one, and that of this package.
    """
    x, y = make_waves_problem(n_rows)[:2]
    basis = CenterBasis(Gaussian(5.0), np.zeros(20), x[:n_centers])
    subspace = Subspace.from_candidates(basis, penalty)
    features = WhitenedFeatures(
        NumpyMatrix(x, subspace.centers, np.float64, 1e9), subspace.whitening
    )
    row_weights, identity = np.full(n_rows, 1 / n_rows), np.eye(len(subspace.whitening))
    hessian = features.make_hessian_operator(penalty, row_weights[:, None])(identity)
    rhs = features.rmatmul(y[:, None] / n_rows)
    exact_solution = np.linalg.solve(hessian, rhs)
    min_objective = np.mean(y**2) - np.vdot(exact_solution, rhs)
    inverse_whitening = np.linalg.inv(subspace.whitening)
    preconditioners = {
        # This is the identity on the kernel coefficients, expressed in whitened coordinates.
        "none": inverse_whitening @ inverse_whitening.T,
        "centres (published)": features.make_inverse_hessian(
            penalty, np.arange(n_centers), np.full(n_centers, 1 / n_centers)
        )(identity),
        "sampled rows (ours)": features.make_preconditioner(
            penalty, row_weights, np.random.default_rng(0)
        )(identity),
    }

    def measure_convergence(preconditioner: np.ndarray) -> dict[str, Any]:
        eigenvalues = eigh(hessian, preconditioner, type=2, eigvals_only=True)
        iteration_counts: list[int] = []
        objective_gaps: list[float] = []
        n_iterations, objective_gap = 0, math.inf
        while objective_gap > _OBJECTIVE_TOLERANCE and n_iterations < _MAX_ITERATIONS:
            n_iterations = max(1, math.ceil(1.1 * n_iterations))
            solution = solve_conjugate_gradients(
                hessian.dot, rhs, preconditioner.dot, 0, n_iterations
            ).beta
            error = solution - exact_solution
            objective_gap = float(np.vdot(error, hessian @ error) / min_objective)
            iteration_counts.append(n_iterations)
            objective_gaps.append(objective_gap)
        return {
            "condition_number": eigenvalues[-1] / eigenvalues[0],
            "iterations": n_iterations if objective_gap <= _OBJECTIVE_TOLERANCE else None,
            "steps": iteration_counts,
            "excess": objective_gaps,
        }

    runs = {name: measure_convergence(matrix) for name, matrix in preconditioners.items()}
    return {"rows": n_rows, "n_centers": n_centers, "penalty": penalty, "preconditioners": runs}


def _format_legend_label(stored_key: str) -> str:
    """Convert a key of the result file, which has British spelling, to American spelling."""
    return stored_key.replace("centres", "centers")


def _plot_excess_risk(axes: Axes, result: dict[str, Any]) -> None:
    row_counts = np.array(result["rows"])
    for name, risks in result["excess_risk"].items():
        label = f"{_format_legend_label(name)}, slope {result['slope'][name]:.2f}"
        axes.loglog(row_counts, risks, "o-", label=label)
    reference_line = 1.3 * risks[0] * np.sqrt(row_counts[0] / row_counts)
    axes.loglog(row_counts, reference_line, "--", color=style.GRAY, label="1/√n")
    axes.set(xlabel="rows n", ylabel="excess risk", title="Convergence rate at λ = 1/√n")
    axes.set_xticks(row_counts[::2], [f"{n_rows:,}" for n_rows in row_counts[::2]])
    axes.set_xticks([], minor=True)
    axes.legend(loc="lower left")


def _plot_nystrom_error(axes: Axes, result: dict[str, Any]) -> None:
    for name, ratios in result["mse_over_exact"].items():
        label = f"{name} (exact MSE {result['exact_mse'][name]:.3f})"
        axes.semilogx(result["multiples_of_root_n"], ratios, "o-", label=label)
    axes.axhline(1, linestyle="--", color=style.GRAY)
    axes.set(xlabel="centers / √n", ylabel="test MSE / exact test MSE")
    axes.set_title(f"Number of centers, n = {result['rows']:,}")
    axes.legend()


def _plot_convergence(axes: Axes, result: dict[str, Any]) -> None:
    for name, run in result["preconditioners"].items():
        label = f"{_format_legend_label(name)}, κ = {run['condition_number']:.3g}"
        axes.loglog(run["steps"], run["excess"], label=label)
    axes.set(xlabel="iterations", ylabel="objective / minimum - 1", title="Preconditioners")
    axes.set_ylim(top=1e3)
    axes.legend()


def _make_figure(result: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 3.3))
    risk_axes, nystrom_axes, convergence_axes = figure.subplots(1, 3)
    _plot_excess_risk(risk_axes, result["rate"])
    _plot_nystrom_error(nystrom_axes, result["centres"])
    _plot_convergence(convergence_axes, result["conditioning"])
    return figure


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiments with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "kernel_methods").parse_args(argv)
    is_smoke = arguments.preset == "smoke"
    n_seeds = 1 if is_smoke else 5
    row_counts = [100, 400] if is_smoke else [125, 250, 500, 1000, 2000, 4000, 8000]
    result = {
        "seeds": n_seeds,
        "rate": _measure_excess_risk(row_counts, n_seeds),
        "centres": _measure_nystrom_error(200 if is_smoke else 4000, n_seeds),
        "conditioning": _compare_preconditioners(*((1500, 30) if is_smoke else (40_000, 1000))),
    }
    record_result(arguments, "theory", result)
    caption = f"Left and middle: means of {n_seeds} seeds. Right: one problem."
    figure_path = arguments.out / "kernel-theory.png"
    style.save_figure(_make_figure(result), figure_path, arguments.preset, caption)


if __name__ == "__main__":
    main()
