"""Base class of the Nyström and Falkon estimators: selects the centers, engine and precision."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from kf_keras.kernel_methods.base import (
    BaseKernelModel,
    compute_default_basis_size,
    format_output_count,
)
from kf_keras.solvers.basis import CenterBasis, Subspace
from kf_keras.solvers.devices import has_accelerator
from kf_keras.solvers.iteration import WhitenedFeatures
from kf_keras.solvers.matrix import KernelMatrix, NumpyMatrix, estimate_solver_bytes
from kf_keras.utils import validation
from kf_keras.utils.progress import ProgressCallback

# For a K_nm with up to this many entries, float64 on the CPU is faster than starting a device.
_MAX_SMALL_MATRIX_ENTRIES = 2e6


class BaseNystromEstimator(BaseKernelModel):
    """Base class of the models in the span of the kernel functions at m centers.

    Attributes:
        engine_: The engine that computed the kernel values, "numpy" or "keras".
        dtype_: The precision of the kernel values.
    """

    n_centers: int | None
    centers: Any
    engine: str
    basis_: CenterBasis

    @property
    def centers_(self) -> np.ndarray:
        """The centers, of shape (m, d), without those that depend linearly on the others."""
        return self.basis_.points

    def _validate_centers(self, n_features: int) -> np.ndarray:
        """Return the `centers` parameter as a float64 array of shape (m, n_features)."""
        if self.n_centers is not None:
            raise ValueError(
                "Pass `n_centers` or `centers`, not both. "
                f"Received: `centers` and n_centers={self.n_centers!r}"
            )
        centers = check_array(self.centers, dtype=np.float64, input_name="centers")
        if centers.shape[1] != n_features:
            raise ValueError(
                f"`centers` must have the {n_features} features of `X`. "
                f"Received: centers.shape={centers.shape}"
            )
        return centers

    def _count_candidate_centers(self, n_features: int, n_weighted_rows: int) -> int:
        if self.centers is not None:
            return len(self._validate_centers(n_features))
        n_centers = self.n_centers
        if n_centers is None:
            n_centers = compute_default_basis_size(n_weighted_rows)
        return min(validation.check_positive_int("n_centers", n_centers), n_weighted_rows)

    def _select_candidate_centers(
        self, x: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `centers`, or else rows with a positive weight, sampled without replacement."""
        if self.centers is not None:
            return self._validate_centers(x.shape[1])
        row_indices = np.flatnonzero(weights)
        n_centers = self._count_candidate_centers(x.shape[1], len(row_indices))
        if n_centers < len(row_indices):
            row_indices = np.sort(rng.choice(row_indices, n_centers, replace=False))
        return np.asarray(x[row_indices], np.float64)

    @staticmethod
    def _count_values_per_row(n_outputs: int) -> int:
        """Return the number of float64 values that the solver holds for each training row."""
        raise NotImplementedError

    @classmethod
    def _estimate_row_bytes(cls, n_rows: int, n_outputs: int) -> float:
        """Return the part of the solver's memory that is proportional to `n_rows`."""
        return 8.0 * cls._count_values_per_row(n_outputs) * n_rows

    @classmethod
    def _estimate_required_bytes(
        cls, n_rows: int, n_features: int, n_centers: int, n_outputs: int
    ) -> float:
        """Return the solver's peak memory, excluding the cached blocks of K_nm."""
        return (
            estimate_solver_bytes(n_centers, n_features)
            + 80.0 * n_centers * n_outputs
            + cls._estimate_row_bytes(n_rows, n_outputs)
        )

    def _compute_cache_bytes(self, x: np.ndarray, n_centers: int, n_outputs: int) -> float:
        """Return the part of `memory_gb` that is available for caching K_nm.

        Raises:
            MemoryError: The solver requires more than `memory_gb` without a cache.
        """
        n_rows, n_features = x.shape
        budget_bytes = validation.check_positive_float("memory_gb", self.memory_gb) * 1e9
        can_fit_all_rows = self._estimate_row_bytes(n_rows, n_outputs) < 0.9 * budget_bytes
        return validation.compute_available_bytes(
            self.memory_gb,
            self._estimate_required_bytes(n_rows, n_features, n_centers, n_outputs),
            f"{type(self).__name__} with {n_centers:,} centers, {n_rows:,} rows and "
            f"{format_output_count(n_outputs)}",
            "Lower `n_centers`" if can_fit_all_rows else "Fit fewer rows or outputs",
        )

    def _resolve_basis_size(self, x: np.ndarray, n_weighted_rows: int, n_outputs: int) -> int:
        n_centers = self._count_candidate_centers(x.shape[1], n_weighted_rows)
        self._compute_cache_bytes(x, n_centers, n_outputs)
        return n_centers

    def _should_use_keras(self, n_entries: int, is_float32_sufficient: bool = True) -> bool:
        """Return whether the Keras engine should compute a K_nm with `n_entries` entries."""
        if self.engine not in ("auto", "numpy", "keras"):
            raise ValueError(
                f'`engine` must be "auto", "numpy" or "keras". Received: engine={self.engine!r}'
            )
        if self.engine != "auto":
            return self.engine == "keras"
        return is_float32_sufficient and n_entries > _MAX_SMALL_MATRIX_ENTRIES and has_accelerator()

    def _build_features(
        self,
        x: np.ndarray,
        weights: np.ndarray,
        origin: np.ndarray,
        rng: np.random.Generator,
        update_progress: ProgressCallback,
        n_outputs: int,
        is_iterative: bool = True,
    ) -> WhitenedFeatures:
        """Set `basis_`, `engine_` and `dtype_`, and return the whitened features of `x`.

        If `is_iterative`, the features cache as many blocks of K_nm as `memory_gb` allows.
        """
        candidates = CenterBasis(
            self.kernel_, origin, self._select_candidate_centers(x, weights, rng)
        )
        cache_bytes = self._compute_cache_bytes(x, len(candidates), n_outputs)
        subspace = Subspace.from_candidates(candidates, self.penalty_)
        del candidates  # With many features, this copy of the centers is a large allocation.
        n_entries = len(x) * len(subspace.centers)
        is_float32_sufficient = subspace.n_float32 == len(subspace.centers)
        matrix: KernelMatrix
        if self._should_use_keras(n_entries, is_float32_sufficient):
            from kf_keras.solvers.keras_matrix import KerasMatrix

            self.engine_ = "keras"
            if not is_float32_sufficient:
                subspace = subspace.truncate_to_float32()
            matrix = KerasMatrix(x, subspace.centers, cache_bytes, is_iterative, update_progress)
        else:
            self.engine_ = "numpy"
            is_large = n_entries > _MAX_SMALL_MATRIX_ENTRIES
            dtype = (
                np.float32 if is_iterative and is_float32_sufficient and is_large else np.float64
            )
            cache_bytes = cache_bytes if is_iterative else 0
            matrix = NumpyMatrix(x, subspace.centers, dtype, cache_bytes, update_progress)
        self.basis_, self.dtype_ = subspace.centers, matrix.dtype
        return WhitenedFeatures(matrix, subspace.whitening)

    def _make_prediction_matrix(self, x: np.ndarray) -> KernelMatrix:
        if self.dtype_ == np.float32 and self._should_use_keras(len(x) * len(self.basis_)):
            from kf_keras.solvers.keras_matrix import KerasMatrix

            return KerasMatrix(x, self.basis_, self.memory_gb * 1e9, is_cached=False)
        return NumpyMatrix(x, self.basis_, self.dtype_)
