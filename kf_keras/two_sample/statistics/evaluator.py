"""Computation of all test statistics of samples against one pool."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.reference.fitted import EncodedRows, FittedReference
from kf_keras.two_sample.significance import N_SCANS
from kf_keras.two_sample.statistics.column_nuisance_fit import ColumnNuisanceFitter
from kf_keras.two_sample.statistics.column_statistics import (
    TIE_FAMILY,
    WINDOW_FAMILY,
    ColumnStatistics,
)
from kf_keras.two_sample.statistics.density_ratio import DensityRatioFit, DensityRatioFitter
from kf_keras.two_sample.statistics.evidence import compute_poisson_deviance, compute_prior_penalty
from kf_keras.two_sample.statistics.finding import Finding
from kf_keras.two_sample.statistics.nuisance_fit import NuisanceFit
from kf_keras.two_sample.statistics.nuisance_response import compute_varied_means, measure_slopes
from kf_keras.two_sample.statistics.sample import (
    EncodedSample,
    PoolWeights,
    TestSample,
    estimate_max_rows,
)
from kf_keras.two_sample.statistics.sample_encoder import SampleEncoder
from kf_keras.two_sample.statistics.ties import TieScan
from kf_keras.two_sample.statistics.window_scan import BinCounts, WindowScan
from kf_keras.utils.threads import map_in_threads

_COUNT_PRIOR_WEIGHT = 0.05
_MAX_SIGN_BLOCK_VALUES = 4_000_000
_PROBE_NUISANCE_VALUES = np.array([-1.5, 1.5])  # These lie between the knots.


class SampleStatistics(NamedTuple):
    """All statistics of one sample.

    Attributes:
        kernel_fits: The density ratio fit of each kernel.
        columns: The outcome of the per-column tests.
        inflation: The design effect by which each t was divided.
    """

    kernel_fits: tuple[DensityRatioFit, ...]
    columns: ColumnStatistics
    inflation: float

    @property
    def kernel_statistics(self) -> np.ndarray:
        """t for each kernel, shape (n_kernels,), with NaN where the fit was unstable."""
        return np.array([fit.statistic for fit in self.kernel_fits])

    @property
    def nuisance_fit(self) -> NuisanceFit | None:
        """The nuisance fit of the kernel with the smallest total variance, if there is any."""
        nuisance_fits = [fit.nuisance_fit for fit in self.kernel_fits if fit.nuisance_fit]
        return min(nuisance_fits, key=lambda fit: fit.covariance.trace(), default=None)


class StatisticsEvaluator:
    """Precomputes the terms that depend only on the pool, and evaluates batches of samples.

    Args:
        reference: The fitted reference.
        pool: The rows that samples are tested against. For permutations, they include the data.
        weights: The weights of `pool`.
        columns: The table that provides the column names and the categories of `pool`.
        sizes: The mean sizes of the samples, in ascending order.
        is_poisson: Whether a sample's size is a Poisson variable, and therefore evidence.

    Attributes:
        sample_encoder: Produces the input of `evaluate_samples` and `evaluate_toys`.
    """

    def __init__(
        self,
        reference: FittedReference,
        pool: EncodedRows,
        weights: PoolWeights,
        columns: Columns,
        sizes: Sequence[float],
        is_poisson: bool,
    ) -> None:
        self._reference, self._pool, self._is_poisson = reference, pool, is_poisson
        self._n_columns = len(columns.categories)
        self._ratio_fitters = [
            DensityRatioFitter(
                subspace,
                pool.points,
                weights,
                reference.parameters.penalty,
                reference.parameters.newton_steps,
                reference.max_cache_bytes,
            )
            for subspace in reference.subspaces
        ]
        typical_size = math.sqrt(sizes[0] * sizes[-1])
        self._window_scan = WindowScan(
            columns, pool.values, weights, typical_size, reference.sign_residuals
        )
        max_rows = estimate_max_rows(sizes[-1], is_poisson)
        self._tie_scan = TieScan(pool.values[:, : self._n_columns], weights.values, max_rows)
        self.sample_encoder = SampleEncoder(reference, pool, self._window_scan, self._tie_scan)

        self._column_fitter = None
        if reference.variations:
            *kernel_slopes, bin_slopes = measure_slopes(reference, weights, self._compute_all_sums)
            log_rate_slopes = reference.log_rate_slopes * is_poisson
            for fitter, slopes in zip(self._ratio_fitters, kernel_slopes, strict=True):
                fitter.enable_nuisances(slopes, log_rate_slopes)
            self._column_fitter = ColumnNuisanceFitter(
                self._window_scan, bin_slopes, log_rate_slopes, reference.effective_size
            )

    def _compute_bin_sums(self, rows: EncodedRows, weights: np.ndarray) -> list[np.ndarray]:
        """Return the histograms of the nominal or shifted pool, as a `SumFunction` of one group."""
        bin_indices = (
            self._window_scan.pool_bin_indices
            if rows is self._pool
            else self.sample_encoder.find_moved_bins(rows)
        )
        return [self._window_scan.compute_histograms(bin_indices, weights)]

    def _compute_all_sums(self, rows: EncodedRows, weights: np.ndarray) -> list[np.ndarray]:
        """Return the feature sums of each kernel, followed by the histograms."""
        feature_sums = [fitter.sum_features(rows.points, weights) for fitter in self._ratio_fitters]
        return feature_sums + self._compute_bin_sums(rows, weights)

    def find_unmodeled_variations(self, size: float) -> list[tuple[str, Finding]]:
        """Find the nuisances whose variation at ±1.5σ remains significant after the nuisance fit.

        Args:
            size: The size of the hypothetical sample.

        Returns:
            The name of each such nuisance, with the largest residual that it leaves in a column.
        """
        reference, scan, variations = self._reference, self._window_scan, self._reference.variations
        if not (variations and self._column_fitter):
            return []
        weights, total = reference.signed_weights[:, None], scan.weights.total
        nominal = self._compute_bin_sums(self._pool, weights)[0][0] * (total / weights.sum())
        sample, unmodeled = TestSample(size=round(size), expected=size), []
        for index in (*variations.row_shifts, *variations.weight_changes):
            (varied_fractions,) = compute_varied_means(
                reference, weights, self._compute_bin_sums, index, _PROBE_NUISANCE_VALUES
            )
            for fractions in varied_fractions[0]:
                counts = BinCounts(size * fractions, nominal, size, total, size)
                counts = self._column_fitter.fit_counts(counts, sample)
                evidence = scan.compute_column_evidence(counts, sample.design_effect)
                if evidence.max() > 0:
                    window_evidence = scan.compute_window_evidence(counts, sample.design_effect)
                    finding = scan.describe_column(counts, window_evidence, int(evidence.argmax()))
                    unmodeled.append((variations.names[index], finding))
                    break
        return unmodeled

    def _compute_sign_shifts(
        self, samples: Sequence[EncodedSample]
    ) -> list[Sequence[np.ndarray | None]]:
        """Return the shifts of the reference's means that are due to signed weights.

        The result is indexed by the group of `_compute_all_sums`, then by the sample. A toy gets
        the sign residuals with random signs (a wild bootstrap), and real data gets them unchanged.
        """
        residuals, weights = self._reference.sign_residuals, self._reference.sampling_weights
        if residuals is None:
            return [[None] * len(samples)] * (len(self._ratio_fitters) + 1)
        normalized_weights, block_sums = weights / weights.sum(), []
        for block in itertools.batched(samples, 1 + _MAX_SIGN_BLOCK_VALUES // len(residuals)):
            flip_masks = (encoded.sample.sign_flips for encoded in block)
            weight_changes = np.column_stack(
                [
                    residuals if mask is None else np.where(mask, -residuals, residuals)
                    for mask in flip_masks
                ]
            )
            weight_changes -= np.outer(normalized_weights, weight_changes.sum(axis=0))
            block_sums.append(self._compute_all_sums(self._pool, weight_changes))
        return [list(np.vstack(group)) for group in zip(*block_sums, strict=True)]

    def _test_columns(
        self, encoded: EncodedSample, sign_shift: np.ndarray | None
    ) -> ColumnStatistics:
        sample, design_effect = encoded.sample, encoded.sample.design_effect
        counts = self._window_scan.count_bins(encoded)
        if sign_shift is not None:
            counts = counts._replace(
                reference=counts.reference + counts.reference_total * sign_shift
            )
        if self._column_fitter:
            counts = self._column_fitter.fit_counts(counts, sample)
        tie_tests = self._tie_scan.run_tests(
            encoded.values[sample.distinct_indices],
            encoded.frequencies[sample.distinct_indices],
            design_effect,
            [column_type.float_bits for column_type in sample.data.types] if sample.data else (),
        )

        evidence = np.full((N_SCANS, self._n_columns + 2), -np.inf)
        window_evidence = self._window_scan.compute_column_evidence(counts, design_effect)
        evidence[WINDOW_FAMILY, : len(window_evidence)] = window_evidence
        evidence[TIE_FAMILY, : self._n_columns] = self._tie_scan.compute_column_evidence(tie_tests)
        # The exact values of a column that a nuisance shifts are unknown.
        evidence[TIE_FAMILY, self._reference.moved_columns] = -np.inf
        if self._is_poisson:
            deviance = compute_poisson_deviance(counts.data_total, counts.expected)
            deviance /= design_effect.data
            if counts.constraint_penalties is not None:
                deviance += counts.constraint_penalties[-1]
            evidence[WINDOW_FAMILY, -1] = deviance - compute_prior_penalty(_COUNT_PRIOR_WEIGHT)
        return ColumnStatistics(
            evidence=evidence,
            bin_counts=counts,
            tie_tests=tie_tests,
            design_effect=design_effect,
            window_scan=self._window_scan,
        )

    def _map_statistics[T](
        self, samples: Sequence[EncodedSample], extract: Callable[[SampleStatistics], T]
    ) -> list[T]:
        """Compute the statistics of each sample in threads, and retain only `extract` of them."""
        *kernel_shifts, bin_shifts = self._compute_sign_shifts(samples)
        fits_by_kernel = [
            fitter.fit_samples(samples, shifts)
            for fitter, shifts in zip(self._ratio_fitters, kernel_shifts, strict=True)
        ]

        def evaluate_sample(index: int) -> T:
            kernel_fits = tuple(fits[index] for fits in fits_by_kernel)
            columns = self._test_columns(samples[index], bin_shifts[index])
            return extract(SampleStatistics(kernel_fits, columns, samples[index].inflation))

        with map_in_threads(evaluate_sample, range(len(samples))) as outputs:
            return list(outputs)

    def evaluate_samples(self, samples: Sequence[EncodedSample]) -> list[SampleStatistics]:
        """Return the statistics of each of `samples`, which share one pass over the pool."""
        return self._map_statistics(samples, lambda statistics: statistics)

    def evaluate_toys(self, toys: Sequence[EncodedSample]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Evaluate toys without retaining their histograms, which are large for a wide table.

        Args:
            toys: The toys, which share one pass over the pool.

        Returns:
            For each toy, t of shape (n_kernels,), and the scan statistics of shape (2,).
        """
        return self._map_statistics(
            toys,
            lambda statistics: (statistics.kernel_statistics, statistics.columns.scan_statistics),
        )
