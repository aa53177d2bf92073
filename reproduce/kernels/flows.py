"""Experiments on the original Kernel Flows algorithms: the swiss roll, and kin40k length scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reproduce.common.report import ReportTable

import numpy as np
from sklearn.metrics import mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from kf_keras.kernel_methods import KernelFlow, KernelRidge, NonparametricKernelFlow
from kf_keras.kernels import Gaussian

SWISS_ROLL_POINT_COUNT = 250
_SWISS_ROLL_TEST_POINT_COUNT = 2000
# The defaults of `KernelFlow` were tuned on the first rows of kin40k, so the splits exclude them.
_DEVELOPMENT_ROW_COUNT = 10_000

SUMMARY_FORMATS = {
    "swiss_roll": ({"own points": "training points", "new points": "test points"}, ".1%"),
    "kin40k": ({"test MSE": "test MSE"}, ".4f"),
}
"""For each experiment, the column title of each stored score, and the number format."""


@dataclass(frozen=True)
class FlowPreset:
    """The sizes of both experiments. The field names are keys of the result files.

    Attributes:
        runs: The number of seeds.
        roll_steps: The number of steps of the nonparametric flow on the swiss roll.
        train_rows: The number of training rows of kin40k.
        validation_rows: The number of validation rows of kin40k.
        test_rows: The number of test rows of kin40k.
        flow_steps: The number of steps of `KernelFlow` on kin40k.
        sigmas: The candidate bandwidths of the isotropic baseline.
        alphas: The candidate ridge penalties, multiplied by `train_rows`.
    """

    runs: int
    roll_steps: int
    train_rows: int
    validation_rows: int
    test_rows: int
    flow_steps: int
    sigmas: tuple[float, ...]
    alphas: tuple[float, ...]


PRESETS = {
    "full": FlowPreset(
        runs=5,
        roll_steps=3000,
        train_rows=3000,
        validation_rows=2000,
        test_rows=20_000,
        flow_steps=KernelFlow().n_steps,
        sigmas=(1.0, 1.25, 1.4, 1.55, 1.7, 1.85, 2.0, 2.5),
        alphas=(1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
    ),
    "smoke": FlowPreset(1, 30, 200, 100, 100, 10, (1.0, 2.0), (1e-2, 1e-1)),
}


def make_swiss_roll(
    size: int, rng: np.random.Generator | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Generate points on the two spirals ±(1.5t + 2)(sin t, cos t), for t in [0, 2π].

    Args:
        size: The number of points. It must be even if `rng` is None.
        rng: Samples t uniformly. If None, t is evenly spaced.

    Returns:
        The points, of shape (size, 2), and their labels ±1, of shape (size,).
    """
    t = rng.uniform(0, 2 * np.pi, size) if rng else np.linspace(0, 2 * np.pi, size // 2).repeat(2)
    labels = np.resize([1, -1], size)
    return (labels * (1.5 * t + 2))[:, None] * np.column_stack([np.sin(t), np.cos(t)]), labels


def fit_swiss_roll_flow(n_steps: int, seed: int) -> NonparametricKernelFlow:
    """Fit the flow of Figure 1 on the evenly spaced swiss roll.

    Args:
        n_steps: The number of steps of the flow.
        seed: Its `random_state`.

    Returns:
        The fitted flow.
    """
    flow = NonparametricKernelFlow(Gaussian(3.0), loss="rho", n_steps=n_steps, random_state=seed)
    return flow.fit(*make_swiss_roll(SWISS_ROLL_POINT_COUNT))


def evaluate_swiss_roll(preset: FlowPreset, seed: int) -> dict[str, dict[str, float]]:
    """Measure the accuracy of a linear SVM on the swiss roll, before and after the flow.

    Args:
        preset: Provides `roll_steps`.
        seed: The seed of the flow and of the test points.

    Returns:
        For "before the flow" and "after the flow", the accuracy on the training points
        ("own points") and on the test points ("new points").
    """
    flow = fit_swiss_roll_flow(preset.roll_steps, seed)
    x, y = make_swiss_roll(SWISS_ROLL_POINT_COUNT)
    x_test, y_test = make_swiss_roll(_SWISS_ROLL_TEST_POINT_COUNT, np.random.default_rng([seed, 1]))

    def score_linear_svm(train_points: np.ndarray, test_points: np.ndarray) -> dict[str, float]:
        classifier = make_pipeline(StandardScaler(), LinearSVC(C=100)).fit(train_points, y)
        return {
            "own points": classifier.score(train_points, y),
            "new points": classifier.score(test_points, y_test),
        }

    return {
        "before the flow": score_linear_svm(x, x_test),
        "after the flow": score_linear_svm(flow.transform(x), flow.transform(x_test)),
    }


def evaluate_kin40k(preset: FlowPreset, seed: int, table: np.ndarray) -> dict[str, dict[str, Any]]:
    """Measure the test error of kernel ridge regression with each choice of length scales.

    Args:
        preset: The sizes of the split, and the hyperparameter grids.
        seed: The seed of the random split and of the flows.
        table: The values of kin40k, of shape (n_rows, n_features + 1), with the target last.

    Returns:
        For the best single bandwidth and for `KernelFlow` with each loss, the length scales, the
        penalty that the validation set selected, and the test MSE.
    """
    rows = np.random.default_rng(seed).permutation(table[_DEVELOPMENT_ROW_COUNT:])
    split_ends = np.cumsum([preset.train_rows, preset.validation_rows, preset.test_rows])
    (x_train, y_train), validation_set, test_set, _ = (
        (split[:, :-1], split[:, -1]) for split in np.split(rows, split_ends)
    )

    def compute_mse(length_scales: Any, alpha: float, x: np.ndarray, y: np.ndarray) -> float:
        ridge = KernelRidge(Gaussian(1.0), penalty=alpha / preset.train_rows)
        ridge.fit(x_train / length_scales, y_train)
        return mean_squared_error(y, ridge.predict(x / length_scales))

    def tune_ridge(candidate_scales: Sequence[Any]) -> dict[str, Any]:
        grid = [(scales, alpha) for scales in candidate_scales for alpha in preset.alphas]
        length_scales, alpha = min(
            grid, key=lambda point: compute_mse(point[0], point[1], *validation_set)
        )
        test_mse = compute_mse(length_scales, alpha, *test_set)
        return {"length_scales": length_scales, "alpha": alpha, "test MSE": test_mse}

    results = {"best single bandwidth": tune_ridge(preset.sigmas)}
    for loss in ("e2", "rho"):
        flow = KernelFlow(loss=loss, n_steps=preset.flow_steps, random_state=seed)
        flow.fit(x_train, y_train)
        results[f"KernelFlow, {loss}"] = tune_ridge([flow.length_scales_.tolist()])
    return results


def summarize_runs(experiment_name: str, runs: list[dict[str, dict[str, Any]]]) -> ReportTable:
    """Tabulate the mean and range of each score over the seeds.

    Args:
        experiment_name: A key of `SUMMARY_FORMATS`.
        runs: For each seed, the result of `evaluate_swiss_roll` or `evaluate_kin40k`.

    Returns:
        A table with one row per method and one column per score.
    """
    column_titles, number_format = SUMMARY_FORMATS[experiment_name]

    def format_score(method: str, score_name: str) -> str:
        values = np.array([run[method][score_name] for run in runs])
        return (
            f"{values.mean():{number_format}} "
            f"({values.min():{number_format}} to {values.max():{number_format}})"
        )

    rows = [
        [method, *(format_score(method, score_name) for score_name in column_titles)]
        for method in runs[0]
    ]
    return ReportTable("", [f"Mean (range) of {len(runs)} seeds", *column_titles.values()], rows)
