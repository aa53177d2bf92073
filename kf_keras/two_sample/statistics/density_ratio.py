"""Fits of the log density ratio f of many samples to one pool, which share the pool's terms.

The first Newton step starts from f = 0, where the reference adds the same gradient and Hessian to
every fit. In the coordinates that diagonalize that Hessian, a step reads only the sample's rows,
and the diagonal is its preconditioner. All arithmetic is in float64, as the penalties are tiny.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from kf_keras.solvers.basis import CenterBasis, Subspace
from kf_keras.solvers.iteration import (
    LogisticLoss,
    WhitenedFeatures,
    minimize_logistic_loss,
    solve_conjugate_gradients,
)
from kf_keras.solvers.matrix import NumpyMatrix
from kf_keras.two_sample.reference.segments import compute_segment_lengths
from kf_keras.two_sample.statistics.nuisance_fit import (
    NuisanceFit,
    NuisanceFitter,
    NuisanceSlopes,
    compute_count_terms,
)
from kf_keras.two_sample.statistics.sample import EncodedSample, PoolWeights, TestSample
from kf_keras.utils.threads import (
    limit_blas_threads_by_size,
    limit_blas_to_one_thread,
    map_in_threads,
)

_CG_TOLERANCE = 1e-4
_MAX_CG_ITERATIONS = 2000
_MAX_LOG_RATIO = 20.0  # One reference row with this f already makes t large and negative.
_STATISTIC_TOLERANCE = 1e-6  # The rounding error of t when the data equals the reference.


class DensityRatioFit(NamedTuple):
    """The fit of one kernel to one sample.

    Attributes:
        statistic: t, or NaN if the fit was unstable.
        basis: The kernel and its m centers.
        coefficients: The coefficients of f in `basis`, shape (m,).
        nuisance_fit: The nuisances fitted under the null, or `None` if there are none.
    """

    statistic: float
    basis: CenterBasis
    coefficients: np.ndarray
    nuisance_fit: NuisanceFit | None


class _NewtonSolution(NamedTuple):
    """A fitted f, with the terms of t that do not need a pass over the pool.

    Attributes:
        weight_scale: The factor that makes the remaining pool weights sum to the expected count.
        sample_terms: Σ_data f, plus the corrections of the sum over the pool for the excluded rows
            and for the shift of the reference.
    """

    coefficients: np.ndarray
    has_converged: bool
    weight_scale: float
    sample_terms: float
    nuisance_fit: NuisanceFit | None


def _apply_expm1_in_place(log_ratios: np.ndarray) -> np.ndarray:
    np.exp(np.minimum(log_ratios, _MAX_LOG_RATIO, out=log_ratios), out=log_ratios)
    log_ratios -= 1
    return log_ratios


class DensityRatioFitter:
    """Fits one kernel, with q whitened features, to samples that share one weighted pool.

    Args:
        subspace: The whitened span of the centers.
        pool_points: The pool's kernel inputs, shape (N, p).
        weights: The pool's weights.
        penalty: λ of (λ/2)|f|² on the loss averaged over all rows.
        newton_steps: The number of Newton steps.
        max_cache_bytes: The budget of each cached kernel matrix.
    """

    def __init__(
        self,
        subspace: Subspace,
        pool_points: np.ndarray,
        weights: PoolWeights,
        penalty: float,
        newton_steps: int,
        max_cache_bytes: float,
    ) -> None:
        self._basis, self._pool_points = subspace.centers, pool_points
        self._weights = weights.values / weights.total
        self._removable_weights = weights.removable / weights.total
        self._penalty, self._newton_steps = penalty, newton_steps
        self._max_cache_bytes = max_cache_bytes
        self._pool_matrix = self._make_kernel_matrix(pool_points)
        mean_kernel_values = self._pool_matrix.rmatmul(self._weights[:, None])
        gram_matrix = self._pool_matrix.compute_weighted_gram(
            subspace.whitening, np.arange(len(pool_points)), self._weights
        )
        with limit_blas_threads_by_size(len(gram_matrix)):
            variances, rotation = eigh(gram_matrix, lower=False, overwrite_a=True, driver="evd")
        with limit_blas_to_one_thread():
            self._whitening = subspace.whitening @ rotation
            self._pool_mean = self._whitening.T @ mean_kernel_values
        self._variances = variances.clip(min=0)[:, None]
        self._slopes: NuisanceSlopes | None = None

    def _make_kernel_matrix(self, points: np.ndarray) -> NumpyMatrix:
        return NumpyMatrix(points, self._basis, np.float64, self._max_cache_bytes)

    def _make_features(self, points: np.ndarray) -> WhitenedFeatures:
        return WhitenedFeatures(self._make_kernel_matrix(points), self._whitening)

    def sum_features(self, points: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum the whitened features of n points under j sets of weights.

        Args:
            points: The kernel inputs, shape (n, p).
            weights: The sets of row weights, shape (n, j).

        Returns:
            The sums, shape (j, q).
        """
        is_pool = points is self._pool_points
        matrix = self._pool_matrix if is_pool else NumpyMatrix(points, self._basis, np.float64)
        return WhitenedFeatures(matrix, self._whitening).rmatmul(weights).T

    def enable_nuisances(self, slopes: NuisanceSlopes, log_rate_slopes: np.ndarray) -> None:
        """Profile the nuisances in all later fits.

        Args:
            slopes: The slopes of the pool's mean features.
            log_rate_slopes: The slopes of log(expected count), shape (k · n_segments,).
        """
        self._slopes, self._log_rate_slopes = slopes, log_rate_slopes
        self._data_fitter = NuisanceFitter(np.c_[slopes.data, log_rate_slopes])
        self._toy_fitter = NuisanceFitter(np.c_[slopes.toy, log_rate_slopes])

    def _fit_nuisances(
        self, encoded: EncodedSample, mean_difference: np.ndarray, count: float, penalty: float
    ) -> tuple[NuisanceFit, np.ndarray, float]:
        """Return the nuisances fitted under the null, their mean feature shift and rate factor.

        `mean_difference` is the data's mean features minus the reference's. The fit uses the
        metric of t, so t at the fitted ν, plus |ν|², is the likelihood ratio with the nuisances
        profiled under both hypotheses.
        """
        assert self._slopes
        sample, variances = encoded.sample, count * self._variances[:, 0]
        fitter, slopes, shift = self._data_fitter, self._slopes.data, np.zeros(len(mean_difference))
        if sample.nuisance_values is not None:
            fitter, slopes = self._toy_fitter, self._slopes.toy
            removed_fraction = sample.compute_removed_weights(self._removable_weights).sum()
            excluded_shift = compute_segment_lengths(sample.nuisance_values) @ self._slopes.excluded
            shift = removed_fraction / (1 - removed_fraction) * excluded_shift
        precision_scale = count**2 / encoded.variance_factor
        precisions = precision_scale * (variances + 4 * penalty) / (variances + 2 * penalty) ** 2
        residual, precision = compute_count_terms(count, sample.expected, encoded.inflation)
        nuisance_fit = fitter.fit(
            np.append(mean_difference - shift, residual), np.append(precisions, precision)
        )
        lengths = compute_segment_lengths(nuisance_fit.values)
        rate_factor = float(np.exp(lengths @ self._log_rate_slopes))
        return nuisance_fit, shift + lengths @ slopes, rate_factor

    def _solve(self, encoded: EncodedSample, sign_shift: np.ndarray | None) -> _NewtonSolution:
        """Take the Newton steps on the summed loss, whose penalty is λ times the number of rows."""
        sample, points = encoded.sample, encoded.points
        n_excluded, expected = len(sample.excluded_indices), sample.expected
        if not len(points):  # The solver needs a row, so add one with zero weight.
            points = self._pool_points[:1]
        data_weights, removed_fractions = np.zeros((2, len(points), 1))
        data_weights[: sample.size, 0] = 1 if sample.weights is None else sample.data_weights
        removed_fractions[len(points) - n_excluded :, 0] = sample.compute_removed_weights(
            self._removable_weights
        )
        count, remaining_fraction = data_weights.sum(), 1 - removed_fractions.sum()
        penalty = self._penalty * (len(self._pool_points) - n_excluded + sample.size)

        features = self._make_features(points)
        data_sum, removed_sum = features.rmatmul(np.c_[data_weights, removed_fractions]).T
        reference_mean = (self._pool_mean[:, 0] - removed_sum) / remaining_fraction
        shift, nuisance_fit = np.zeros(len(data_sum)), None
        if sign_shift is not None:
            shift += sign_shift
        if self._slopes:
            mean_difference = data_sum / max(count, 1e-9) - reference_mean - shift
            nuisance_fit, nuisance_shift, rate_factor = self._fit_nuisances(
                encoded, mean_difference, count, penalty
            )
            shift, expected = shift + nuisance_shift, expected * rate_factor
        weight_scale = expected / remaining_fraction
        removed_weights = weight_scale * removed_fractions

        # At f = 0, a row's gradient is ±1/2 and its curvature 1/4, times its weight. The shift of
        # the reference enters only the gradient, which keeps the Hessian positive definite.
        apply_sample_hessian = features.make_hessian_operator(
            penalty, (data_weights - removed_weights) / 4
        )
        pool_hessian = weight_scale * self._variances / 4
        preconditioner = (expected + count) * self._variances / 4 + penalty
        beta, _, residual = solve_conjugate_gradients(
            lambda direction: apply_sample_hessian(direction) + pool_hessian * direction,
            (data_sum - expected * (reference_mean + shift))[:, None] / 2,
            lambda gradient: gradient / preconditioner,
            _CG_TOLERANCE,
            _MAX_CG_ITERATIONS,
        )
        if self._newton_steps > 1:
            beta = self._refine_solution(
                beta, sample, points[: sample.size], weight_scale, penalty, preconditioner
            )
        log_ratios = features.matmul(beta)
        sample_terms = np.vdot(data_weights, log_ratios) - expected * (shift @ beta[:, 0])
        sample_terms += np.vdot(removed_weights, _apply_expm1_in_place(log_ratios))
        return _NewtonSolution(
            coefficients=features.compute_coefficients(beta),
            has_converged=residual <= _CG_TOLERANCE,
            weight_scale=weight_scale,
            sample_terms=sample_terms,
            nuisance_fit=nuisance_fit,
        )

    def _refine_solution(
        self,
        beta: np.ndarray,
        sample: TestSample,
        data_points: np.ndarray,
        weight_scale: float,
        penalty: float,
        preconditioner: np.ndarray,
    ) -> np.ndarray:
        """Take the remaining Newton steps from `beta`. Each one reads the whole pool."""
        features = self._make_features(np.vstack([data_points, self._pool_points]))
        excluded_indices = sample.excluded_indices
        weights = np.r_[np.ones(sample.size), weight_scale * self._weights]
        removed_weights = weight_scale * self._removable_weights[excluded_indices]
        weights[sample.size + excluded_indices] -= removed_weights
        return minimize_logistic_loss(
            features,
            LogisticLoss(np.arange(len(weights))[:, None] < sample.size, weights),
            penalty,
            beta=beta,
            scores=features.matmul(beta),
            precondition=lambda _: lambda gradient: gradient / preconditioner,
            tol=1e-7,
            max_steps=self._newton_steps - 1,
            forcing=_CG_TOLERANCE,
            max_iter=_MAX_CG_ITERATIONS,
        ).beta

    def fit_samples(
        self, samples: Sequence[EncodedSample], sign_shifts: Sequence[np.ndarray | None]
    ) -> list[DensityRatioFit]:
        """Fit f to each sample, and compute t = 2[Σ_data f - Σ_ref w(e^f - 1)].

        A valid fit is at least as good as f = 0, so t < 0 marks a fit as unstable.

        Args:
            samples: The samples, which share one pass over the pool.
            sign_shifts: For each sample, the shift of the reference's mean features that is due to
                signed weights, shape (q,), or `None`.

        Returns:
            The fit of each sample. t is divided by the sample's `inflation`, and includes |ν|².
        """
        arguments = list(zip(samples, sign_shifts, strict=True))
        with map_in_threads(lambda pair: self._solve(*pair), arguments) as solutions:
            columns, has_converged, weight_scales, sample_terms, nuisance_fits = zip(
                *solutions, strict=True
            )
        coefficients = np.hstack(columns)
        pool_terms = self._pool_matrix.reduce_blocks(
            lambda block, rows: self._weights[rows] @ _apply_expm1_in_place(block @ coefficients)
        )
        t = 2 * (np.array(sample_terms) - np.array(weight_scales) * pool_terms)
        t = np.where(np.array(has_converged) & (t > -_STATISTIC_TOLERANCE), t.clip(min=0), np.nan)
        t /= [sample.inflation for sample in samples]
        t += [fit.values @ fit.values if fit else 0 for fit in nuisance_fits]
        return [
            DensityRatioFit(statistic, self._basis, column, nuisance_fit)
            for statistic, column, nuisance_fit in zip(
                t, coefficients.T, nuisance_fits, strict=True
            )
        ]
