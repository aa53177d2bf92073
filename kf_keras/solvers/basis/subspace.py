"""Selection of linearly independent centers, and orthonormal coordinates for their span."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import blas, lapack

from kf_keras.solvers.basis.functions import MAX_ROUNDING_ERROR, CenterBasis
from kf_keras.utils.threads import limit_blas_threads_by_size

# Conjugate gradients diverge when the amplified rounding error approaches 1.
_ROUNDING_SAFETY_FACTOR = 20


def _count_float32_centers(
    candidates: CenterBasis, factor: np.ndarray, whitening: np.ndarray, penalty: float
) -> int:
    """Return the number of leading centers that a float32 fit can use.

    The solver amplifies the rounding error of K_nm by the column norms of Falkon's preconditioner
    T⁻¹A⁻¹, where T is `factor`, T⁻¹ is `whitening`, λ is `penalty`, and AᵀA = TTᵀ/m + λI. Both T
    and A are triangular, so a column does not depend on the centers after it.
    """
    rounding_errors = candidates.estimate_rounding_error(np.float32)
    if rounding_errors.max() > MAX_ROUNDING_ERROR:
        return 0

    def count_stable_columns(matrix: np.ndarray, scale: float = 1.0) -> int:
        column_norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
        amplified_errors = scale * np.median(rounding_errors) * column_norms
        return int(np.cumprod(_ROUNDING_SAFETY_FACTOR * amplified_errors < 1).sum())

    # The bound AᵀA ≥ λI is often sufficient, and needs no factorization.
    if count_stable_columns(whitening, penalty**-0.5) == len(whitening):
        return len(whitening)
    hessian = blas.dsyrk(1 / len(candidates), factor)
    np.fill_diagonal(hessian, np.diag(hessian) * (1 + 1e-10) + penalty)
    inverse_factor, _ = lapack.dtrtri(lapack.dpotrf(hessian, overwrite_a=True)[0], overwrite_c=True)
    return count_stable_columns(blas.dtrmm(1.0, whitening, inverse_factor, overwrite_b=True))


@dataclass(frozen=True, eq=False)
class Subspace:
    """The span of m kernel functions, with a map from orthonormal coordinates β to coefficients α.

    With K_mm = TᵀT, the function f with coefficients α = T⁻¹β has the squared RKHS norm |β|².

    Args:
        centers: The basis of the subspace.
        whitening: The upper triangular matrix T⁻¹, of shape (m, m).
        n_float32: The number of leading centers that float32 kernel values can resolve.
    """

    centers: CenterBasis
    whitening: np.ndarray
    n_float32: int

    @classmethod
    def from_candidates(cls, candidates: CenterBasis, penalty: float) -> "Subspace":
        """Select numerically independent centers with a pivoted Cholesky factorization.

        This removes duplicates and, in low dimensions, most candidates, so K_mm needs no jitter. A
        removed candidate has a residual variance a thousand times below `penalty`, so the penalty
        would have suppressed its contribution.

        Args:
            candidates: The candidate centers.
            penalty: The regularization parameter λ of the fit.

        Returns:
            The span of the selected centers, which are in pivot order.
        """
        tolerance = float(np.clip(1e-3 * penalty, 1e-13, 1e-8))
        gram = candidates.compute_gram()
        with limit_blas_threads_by_size(len(gram)):
            factor, pivots, rank, _ = lapack.dpstrf(gram, tol=tolerance, overwrite_a=True)
        # LAPACK leaves the entries of K_mm below the diagonal.
        for column in range(rank):
            factor[column + 1 : rank, column] = 0.0

        with limit_blas_threads_by_size(rank):
            whitening, _ = lapack.dtrtri(factor[:rank, :rank])
            n_float32 = _count_float32_centers(candidates, factor[:rank], whitening, penalty)
        centers = replace(candidates, points=candidates.points[pivots[:rank] - 1])
        return cls(centers, whitening, n_float32)

    def truncate_to_float32(self) -> "Subspace":
        """Remove the centers that float32 cannot resolve, for an engine without float64, and warn.

        Returns:
            The span of the first `n_float32` centers.

        Raises:
            ValueError: If `n_float32` is 0.
        """
        center_count = self.n_float32
        if center_count == 0:
            raise ValueError(
                "Some centers are more than 90 kernel widths from the median of the data, which is "
                'too far for float32. Increase `sigma`, clip the outliers, or pass engine="numpy".'
            )
        warnings.warn(
            f"float32 can resolve only {center_count:,} of the {len(self.centers):,} centers, so "
            "the fit will be less accurate. Increase `penalty`, decrease `sigma`, or pass "
            'engine="numpy".',
            stacklevel=6,
        )
        centers = replace(self.centers, points=self.centers.points[:center_count])
        whitening = np.asfortranarray(self.whitening[:center_count, :center_count])
        return Subspace(centers, whitening, center_count)
