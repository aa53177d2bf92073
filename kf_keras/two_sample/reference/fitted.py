"""The fitted reference: the pool, and the cached quantities that every type of null shares."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from joblib import cpu_count

from kf_keras.solvers.basis import CenterBasis, Subspace
from kf_keras.solvers.matrix import estimate_solver_bytes
from kf_keras.two_sample.reference.dependence import DesignEffectEstimator
from kf_keras.two_sample.reference.encoding import (
    MAX_ABS_VALUE,
    CenterAssignment,
    ClippedEncoder,
    RowEncoder,
)
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.reference.parameters import FittedParameters
from kf_keras.two_sample.reference.segments import (
    NUISANCE_KNOTS,
    compute_segment_lengths,
    compute_segment_slopes,
)
from kf_keras.two_sample.reference.weights import make_positive_weights
from kf_keras.utils import validation

_MIN_RATE_FACTOR = 1e-3
_RATE_BOUND_SIGMAS = 3.5


class EncodedRows(NamedTuple):
    """The two representations of n rows that the statistics use.

    Attributes:
        points: The inputs of the kernels, shape (n, p).
        values: The inputs of the per-column tests: the d columns in the user's units, followed by
            the distance to the nearest center if d > 1.
    """

    points: np.ndarray
    values: np.ndarray


class FittedReference:
    """The N pool rows of a reference, with the encoder and the kernel subspaces fitted to it.

    Args:
        inputs: The whole reference, including the centers.
        row_encoder: The encoder that `parameters` define.
        parameters: The selected hyperparameters.
        memory_gb: The memory budget.

    Attributes:
        encoder: Maps rows to the inputs of the kernels.
        subspaces: The whitened span of the centers, for each kernel.
        max_cache_bytes: The budget of each cached kernel matrix.
        variations: The effects of the nuisances on the pool, or `None`.
        signed_weights: The pool's weights, scaled to a magnitude of at most 1, shape (N,).
        sampling_weights: The positive weights by which toys are drawn, shape (N,).
        sign_residuals: `signed_weights - sampling_weights` as a fraction of the total weight,
            shape (N,), or `None` if no weight is negative.

    Raises:
        MemoryError: The centers need more than `memory_gb`.
        ValueError: The pool's weights do not have a positive sum.
    """

    def __init__(
        self,
        inputs: ReferenceInputs,
        row_encoder: RowEncoder,
        parameters: FittedParameters,
        memory_gb: float,
    ) -> None:
        self.inputs, self.parameters = inputs, parameters
        self.encoder = ClippedEncoder(
            row_encoder, inputs.rows[parameters.center_indices], parameters.max_center_distance
        )
        centers, n_kernels = self.encoder.centers, len(parameters.kernels)
        available_bytes = validation.compute_available_bytes(
            memory_gb,
            estimate_solver_bytes(*centers.shape) + 16.0 * (n_kernels - 1) * len(centers) ** 2,
            f"NPLM with {len(centers):,} centers",
            "Lower `n_centers`",
        )
        # There is one matrix of the pool for each kernel, and one of a toy for each thread.
        self.max_cache_bytes = available_bytes / (n_kernels + cpu_count())
        self.subspaces = [
            Subspace.from_candidates(
                CenterBasis(kernel, self.encoder.origin, centers), parameters.penalty
            )
            for kernel in parameters.kernels
        ]

        self._pool_mask = np.arange(len(inputs.rows)) >= parameters.pool_start
        self._pool_mask[parameters.center_indices] = False
        self.variations = inputs.variations and inputs.variations.select_rows(self._pool_mask)
        self.signed_weights = inputs.signed_weights[self._pool_mask] / inputs.absolute_weights.max()
        self.sampling_weights, self.sign_residuals = self.signed_weights, None
        if inputs.has_negative_weights:
            region_indices = self.encoder.find_nearest_indices(self.encoded_pool.points)
            self.sampling_weights = make_positive_weights(self.signed_weights, region_indices)
            residuals = self.signed_weights - self.sampling_weights
            self.sign_residuals = residuals / self.sampling_weights.sum()

    @property
    def pool_size(self) -> int:
        """The number of pool rows, N."""
        return len(self.signed_weights)

    @cached_property
    def effective_size(self) -> float:
        """Kish's effective sample size of the pool."""
        return float(self.signed_weights.sum() ** 2 / np.sum(self.signed_weights**2))

    @cached_property
    def pool_rows(self) -> np.ndarray:
        """The pool in the user's units, shape (N, d)."""
        return self.inputs.rows[self._pool_mask]

    @cached_property
    def encoded_pool(self) -> EncodedRows:
        """The encoded `pool_rows`."""
        return self.encode_rows(self.pool_rows)

    @cached_property
    def design_effect_estimator(self) -> DesignEffectEstimator | None:
        """The estimator for this reference, or `None` if rows are assumed to be independent."""
        serial_dependence = self.parameters.serial_dependence
        return serial_dependence and DesignEffectEstimator(
            self.inputs.rows, self.inputs.absolute_weights, serial_dependence
        )

    @cached_property
    def moved_columns(self) -> list[int]:
        """The sorted indices of the columns that any `Moved` nuisance shifts."""
        row_shifts = self.variations.row_shifts.values() if self.variations else ()
        return sorted({int(index) for column_indices, _ in row_shifts for index in column_indices})

    @property
    def has_weight_nuisances(self) -> bool:
        """Whether any nuisance is `Reweighted`."""
        return bool(self.variations and self.variations.weight_changes)

    @property
    def has_shape_nuisances(self) -> bool:
        """Whether any nuisance is `Moved` or `Reweighted`."""
        return self.has_weight_nuisances or bool(self.variations and self.variations.row_shifts)

    @cached_property
    def log_rate_slopes(self) -> np.ndarray:
        """The slope of log(expected count) on each nuisance segment, shape (k · n_segments,)."""
        variations = self.variations
        assert variations
        log_rates = np.outer(variations.log_rates, NUISANCE_KNOTS)
        for index in variations.weight_changes:
            totals = np.array(
                [
                    self.signed_weights @ variations.compute_weight_factors(nuisance_values)
                    for nuisance_values in variations.make_scan_vectors(index, NUISANCE_KNOTS)
                ]
            )
            rate_factors = totals / self.signed_weights.sum()
            log_rates[index] = np.log(rate_factors.clip(min=_MIN_RATE_FACTOR))
        return compute_segment_slopes(log_rates[..., None])[:, 0]

    def compute_rate_factor(self, nuisance_values: np.ndarray | None) -> float:
        """Return the factor of the expected count at `nuisance_values` (k,), or 1 for `None`."""
        if nuisance_values is None:
            return 1.0
        return float(np.exp(compute_segment_lengths(nuisance_values) @ self.log_rate_slopes))

    @property
    def max_rate_factor(self) -> float:
        """A bound on `compute_rate_factor` that the nuisances of a toy very rarely exceed."""
        if not self.variations:
            return 1.0
        max_factors = [
            max(self.compute_rate_factor(values), self.compute_rate_factor(-values), 1)
            for values in _RATE_BOUND_SIGMAS * np.eye(len(self.variations.names))
        ]
        return float(np.exp(np.linalg.norm(np.log(max_factors))))

    @cached_property
    def _pool_assignment(self) -> CenterAssignment:
        return self.encoder.assign_centers(self.encoded_pool.points)

    def encode_rows(
        self, rows: np.ndarray, source_indices: np.ndarray | slice | None = None
    ) -> EncodedRows:
        """Encode rows for the kernels and for the per-column tests.

        Args:
            rows: The rows in the user's units, shape (n, d).
            source_indices: If `rows` are shifted pool rows, their indices in the pool. They speed
                up the nearest-center search.

        Returns:
            The encoded rows.
        """
        points, values = self.encoder(rows), rows.clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)
        if rows.shape[1] == 1:  # The distance would add nothing to the column's window tests.
            return EncodedRows(points, values)
        if source_indices is None:
            distances = self.encoder.compute_center_distances(points)
        else:
            previous = CenterAssignment(*(array[source_indices] for array in self._pool_assignment))
            distances = self.encoder.update_center_distances(points, previous)
        return EncodedRows(points, np.c_[values, distances])

    def encode_moved_pool(self, nuisance_values: np.ndarray) -> EncodedRows:
        """Return the encoded pool after applying the `Moved` nuisances at `nuisance_values`."""
        assert self.variations
        moved_rows = self.variations.move_rows(self.pool_rows, nuisance_values)
        return self.encode_rows(moved_rows, slice(None))
