"""Selects the bandwidth and the penalty by the leave-one-out error on a sample of the rows.

Each candidate kernel is evaluated by a Nyström ridge fit on a few centers, in which one
eigendecomposition gives the error at every penalty. The penalty is transferred to the full fit as
the ridge nλ, whose optimum, like that of the bandwidth, depends only weakly on n.

Bandwidths lie on a logarithmic grid: the grid index i stands for √2^i times the median distance of
the rows from their median.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh

from kf_keras.kernels import Kernel
from kf_keras.solvers.basis import (
    CenterBasis,
    Subspace,
    estimate_bandwidth_and_origin,
    sample_row_indices,
)
from kf_keras.solvers.matrix import NumpyMatrix
from kf_keras.tables.schema import find_unique_rows
from kf_keras.utils.threads import limit_blas_to_one_thread, map_in_threads

MAX_TUNING_OUTPUTS = 32

# The coarse search uses a small sample, and the fine search refines its result on a larger one.
_MAX_COARSE_ROWS, _MAX_COARSE_CENTERS = 1000, 200
_MAX_FINE_ROWS, _MAX_FINE_CENTERS = 4000, 600

_RIDGE_GRID = np.geomspace(1e3, 1e-4, 22)
_TYPICAL_RIDGE = 0.1
# From this number of rows on, the selected ridge is at least `_TYPICAL_RIDGE`.
_LARGE_PROBLEM_ROWS = 500_000

_MIN_GRID_INDEX, _MAX_GRID_INDEX = -12, 6
_PROBE_GRID_INDICES = (-6, -10)
# Errors that differ by less than this fraction count as equal.
_RELATIVE_TOLERANCE = 0.002

# A finite substitute for an infinite bandwidth, with which the kernel ignores a column.
_CONSTANT_COLUMN_BANDWIDTH = 1e30
# Columns may stay unscaled if the largest range is at most this multiple of the lower quartile.
_MAX_UNSCALED_RANGE_RATIO = 8
# A row is uncovered if its kernel values at the other centers sum to less than this.
_MIN_COVERED_KERNEL_SUM = 0.1
_MAX_UNCOVERED_FRACTION = 0.02
_MAX_BLOCK_VALUES = 2**17


class TuningResult(NamedTuple):
    """The selected hyperparameters.

    Attributes:
        kernel: The kernel, with its bandwidth.
        ridge: nλ. The penalty λ is `ridge / n_distinct_rows`.
        n_distinct_rows: The estimated number of distinct rows in the full data.
        error: The leave-one-out mean squared error, averaged over the outputs.
    """

    kernel: Kernel
    ridge: float
    n_distinct_rows: float
    error: float


class _KernelEvaluation(NamedTuple):
    """The leave-one-out result of one kernel.

    Attributes:
        error: The lowest mean squared error over the candidate ridges.
        ridge: The largest ridge whose error is within `_RELATIVE_TOLERANCE` of `error`.
        kernel: The evaluated kernel.
        uncovered_fraction: The weighted fraction of rows that are far from all other centers.
    """

    error: float
    ridge: float
    kernel: Kernel
    uncovered_fraction: float


@dataclass(frozen=True, eq=False)
class _TuningSample:
    """Distinct rows in random order, of which the first `n_centers` are the centers.

    Attributes:
        x: The rows, of shape (n, d).
        targets: The centered targets, of shape (n, n_outputs).
        weights: The row weights, of shape (n,), with a mean of 1.
        origin: The origin of the basis, of shape (d,).
        n_centers: The maximum number of centers.
        ridges: The candidate ridges, in descending order.
    """

    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    origin: np.ndarray
    n_centers: int
    ridges: np.ndarray

    def subsample_rows(self, n_rows: int, max_centers: int) -> Self:
        """Return the sample of the first `n_rows` rows, with at most `max_centers` centers."""
        return replace(
            self,
            x=self.x[:n_rows],
            targets=self.targets[:n_rows],
            weights=self.weights[:n_rows] / self.weights[:n_rows].mean(),
            n_centers=min(max_centers, self.n_centers),
        )

    def evaluate_kernel(self, kernel: Kernel) -> _KernelEvaluation:
        """Compute the leave-one-out error of `kernel` at each ridge, and select a ridge."""
        centers = CenterBasis(kernel, self.origin, self.x[: self.n_centers])
        subspace = Subspace.from_candidates(centers, _TYPICAL_RIDGE / len(self.x))
        sqrt_weights = np.sqrt(self.weights)[:, None]
        # A column of ones yields the row sums of K_nm in the same pass as the features.
        whitening_and_ones = np.c_[subspace.whitening, np.ones(len(subspace.whitening))]
        products = NumpyMatrix(self.x, subspace.centers, np.float64).matmul(whitening_and_ones)
        features, kernel_sums = sqrt_weights * products[:, :-1], products[:, -1]
        kernel_sums[: self.n_centers] -= 1  # Exclude k(x, x) for the rows that are centers.

        eigenvalues, eigenvectors = eigh(features.T @ features, driver="evd", check_finite=False)
        features = features @ eigenvectors
        targets = sqrt_weights * self.targets
        shrinkage = 1 / (eigenvalues.clip(min=0)[:, None] + self.ridges)
        coefficients = (features.T @ targets)[:, :, None] * shrinkage[:, None, :]
        predictions = features @ coefficients.reshape(len(eigenvalues), -1)
        residuals = targets[:, :, None] - predictions.reshape(*targets.shape, -1)
        # A row's leave-one-out residual is its training residual divided by 1 - its leverage.
        denominators = (1 - np.square(features, out=features) @ shrinkage).clip(min=1e-12)
        errors = np.mean((residuals / denominators[:, None, :]) ** 2, axis=(0, 1))

        ridge_index = np.argmax(errors <= errors.min() * (1 + _RELATIVE_TOLERANCE))
        is_uncovered = np.abs(kernel_sums) < _MIN_COVERED_KERNEL_SUM
        return _KernelEvaluation(
            error=float(errors.min()),
            ridge=float(self.ridges[ridge_index]),
            kernel=kernel,
            uncovered_fraction=float(np.mean(self.weights * is_uncovered)),
        )


def _list_column_scalings(
    x: np.ndarray, sample: _TuningSample, weights: np.ndarray
) -> list[np.ndarray]:
    """Return the candidate scales of the columns, each of shape (d,), in order of preference.

    The candidates are the standard deviations, the ranges, and all ones. The first two exclude the
    outer 1% of each column's values, to be robust to outliers, and are infinite for a constant
    column.
    """
    from sklearn.preprocessing import StandardScaler  # slow to import, and only `fit` needs it

    lower_bounds, upper_bounds = np.quantile(
        sample.x, [0.005, 0.995], axis=0, weights=sample.weights, method="inverted_cdf"
    )
    clipped_rows = sample.x.clip(lower_bounds, upper_bounds) - sample.origin
    deviations = np.sqrt(StandardScaler().fit(clipped_rows, sample_weight=sample.weights).var_)
    ranges = upper_bounds - lower_bounds
    # A column that is constant between the quantiles, such as a rare indicator, may vary elsewhere.
    # Measure its range on all rows.
    if len(rare_columns := np.flatnonzero(ranges == 0)):
        block_size = max(1, _MAX_BLOCK_VALUES // x.shape[1])
        for start in range(0, len(x), block_size):
            block = x[start : start + block_size][weights[start : start + block_size] > 0]
            offsets = np.abs(block[:, rare_columns] - lower_bounds[rare_columns])
            ranges[rare_columns] = np.maximum(ranges[rare_columns], offsets.max(axis=0, initial=0))
        deviations[rare_columns] = ranges[rare_columns] / 4

    is_varying = ranges > 0
    scalings = [np.where(is_varying, scales, np.inf) for scales in (deviations, ranges)]
    unit_scales = np.ones(len(ranges))
    if is_varying.sum() <= 1:
        return [unit_scales] if len(ranges) == 1 else scalings[:1]
    # Columns with very different ranges are always scaled, so that the fit is independent of units.
    lower_quartile = np.quantile(ranges[is_varying], 0.25, method="lower")
    if ranges.max() > _MAX_UNSCALED_RANGE_RATIO * lower_quartile:
        return scalings
    return [*scalings, unit_scales]


def _find_local_minimum(
    evaluate_index: Callable[[int], _KernelEvaluation], start_index: int, stride: int
) -> tuple[_KernelEvaluation, int]:
    """Move from `start_index` in steps of `stride` while the error decreases.

    Returns:
        The evaluation at the last grid index, and that index.
    """
    evaluations: dict[int, _KernelEvaluation] = {}
    current_index = start_index
    while True:
        candidates = [current_index + offset for offset in (0, -stride, stride)]
        candidates = [index for index in candidates if _MIN_GRID_INDEX <= index <= _MAX_GRID_INDEX]
        new_indices = [index for index in candidates if index not in evaluations]
        with map_in_threads(evaluate_index, new_indices) as new_evaluations:
            evaluations.update(zip(new_indices, new_evaluations, strict=True))
        best_index = min(candidates, key=lambda index: evaluations[index].error)
        current_evaluation = evaluations[current_index]
        if evaluations[best_index].error >= current_evaluation.error * (1 - _RELATIVE_TOLERANCE):
            return current_evaluation, current_index
        current_index = best_index


def _search_bandwidth(
    kernel: Kernel, sample: _TuningSample, scalings: list[np.ndarray], is_classification: bool
) -> _KernelEvaluation:
    """Search the grid coarsely for each of `scalings`, and then finely for the best of them."""
    coarse_sample = sample.subsample_rows(_MAX_COARSE_ROWS, _MAX_COARSE_CENTERS)

    def estimate_base_sigma(scales: np.ndarray) -> np.ndarray:
        """Return the bandwidth at grid index 0, which is a scalar for unscaled columns."""
        scaled_rows = (coarse_sample.x - coarse_sample.origin) / scales
        sigma = estimate_bandwidth_and_origin(kernel, scaled_rows, coarse_sample.weights)[0].sigma
        return sigma if np.all(scales == 1) else sigma * scales

    def make_evaluator(
        evaluation_sample: _TuningSample, base_sigma: np.ndarray
    ) -> Callable[[int], _KernelEvaluation]:
        def evaluate_index(index: int) -> _KernelEvaluation:
            sigma = np.nan_to_num(base_sigma * 2 ** (index / 2), posinf=_CONSTANT_COLUMN_BANDWIDTH)
            evaluation = evaluation_sample.evaluate_kernel(replace(kernel, sigma=sigma))
            # The squared error favors a narrow kernel for a sharp class boundary in a dense
            # cluster, even if the outer rows are then uncovered. The logistic loss can fit that
            # boundary with a wide kernel, so reject the narrow one.
            is_too_narrow = index < 0 and evaluation.uncovered_fraction > _MAX_UNCOVERED_FRACTION
            if is_classification and is_too_narrow:
                return evaluation._replace(error=np.inf)
            return evaluation

        return evaluate_index

    def search_coarse_grid(base_sigma: np.ndarray) -> tuple[_KernelEvaluation, int]:
        evaluate_index = make_evaluator(coarse_sample, base_sigma)
        evaluation, index = _find_local_minimum(evaluate_index, start_index=0, stride=2)
        # For high-frequency targets the error is flat at large σ. If it exceeds half the targets'
        # variance, also probe the narrow bandwidths in `_PROBE_GRID_INDICES`.
        variance = np.mean(coarse_sample.weights[:, None] * coarse_sample.targets**2)
        if evaluation.error > variance / 2:
            for probe_index in _PROBE_GRID_INDICES:
                if (
                    probe_index < index
                    and evaluate_index(probe_index).error < 0.9 * evaluation.error
                ):
                    return _find_local_minimum(evaluate_index, probe_index, stride=2)
        return evaluation, index

    base_sigmas = list(map(estimate_base_sigma, scalings))
    evaluations, grid_indices = zip(*map(search_coarse_grid, base_sigmas), strict=True)
    errors = [evaluation.error for evaluation in evaluations]
    max_error = min(errors) * (1 + 5 * _RELATIVE_TOLERANCE)
    scaling_index = next(index for index, error in enumerate(errors) if error <= max_error)
    evaluate_index = make_evaluator(sample, base_sigmas[scaling_index])
    return _find_local_minimum(evaluate_index, grid_indices[scaling_index], stride=1)[0]


@limit_blas_to_one_thread()
def tune_hyperparameters(
    kernel: Kernel,
    penalty: float | None,
    x: np.ndarray,
    get_targets: Callable[[np.ndarray], np.ndarray],
    weights: np.ndarray,
    origin: np.ndarray,
    *,
    basis_size: int,
    budget_bytes: float,
    is_classification: bool,
) -> TuningResult:
    """Select the bandwidth if `kernel.sigma` is `None`, and the ridge if `penalty` is `None`.

    Duplicate rows are merged and their weights are summed. Thus no held-out row is predicted from
    its own duplicate, and a weight of 2 is equivalent to two copies of a row.

    Args:
        kernel: The estimator's kernel, with or without a bandwidth.
        penalty: The estimator's λ, or `None`.
        x: All training rows, of shape (n, d).
        get_targets: Maps b row indices to centered targets of shape (b, n_outputs), with at most
            `MAX_TUNING_OUTPUTS` outputs.
        weights: The row weights, of shape (n,).
        origin: The median of each column of `x`, of shape (d,).
        basis_size: The number of basis functions of the full fit.
        budget_bytes: The memory limit, which bounds the size of the sample.
        is_classification: Whether the targets are one-hot classes.

    Returns:
        The kernel and the ridge for the full fit.
    """
    n_centers = min(basis_size, _MAX_FINE_CENTERS)
    # The search holds several copies of each row, and its features and residuals in each thread.
    n_residuals = len(_RIDGE_GRID) * get_targets(np.flatnonzero(weights)[:1]).shape[1]
    row_bytes = 8 * (6 * x.shape[1] + 8 * (n_centers + n_residuals))
    sample_size = int(np.clip(budget_bytes / 2 / row_bytes, 30, _MAX_FINE_ROWS))
    row_indices = sample_row_indices(weights, sample_size)
    rows, targets = np.asarray(x[row_indices], np.float64), get_targets(row_indices)
    first_indices, group_ids = find_unique_rows(np.c_[rows, targets])
    merged_weights = np.bincount(group_ids, weights[row_indices])
    n_distinct_rows = np.count_nonzero(weights) * len(first_indices) / len(row_indices)

    # With many rows, a small ridge barely lowers the error, and makes float32 insufficient.
    min_ridge = max(
        _RIDGE_GRID[-1] * n_distinct_rows / len(first_indices),
        _TYPICAL_RIDGE * (n_distinct_rows / _LARGE_PROBLEM_ROWS) ** 2,
    )
    ridges = _RIDGE_GRID[min(min_ridge, _TYPICAL_RIDGE) * 0.999 <= _RIDGE_GRID]
    if penalty is not None:
        ridges = np.array([max(penalty * n_distinct_rows, 1e-8)])
    sample = _TuningSample(
        x=rows[first_indices],
        targets=targets[first_indices],
        weights=merged_weights / merged_weights.mean(),
        origin=origin,
        n_centers=n_centers,
        ridges=ridges,
    )
    if kernel.sigma:
        evaluation = sample.evaluate_kernel(kernel)
    else:
        scalings = _list_column_scalings(x, sample, weights)
        evaluation = _search_bandwidth(kernel, sample, scalings, is_classification)
    return TuningResult(evaluation.kernel, evaluation.ridge, n_distinct_rows, evaluation.error)
