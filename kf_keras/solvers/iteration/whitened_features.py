"""The kernel matrix in orthonormal coordinates, with its Hessians and preconditioners."""

from dataclasses import dataclass

import numpy as np

from kf_keras.solvers.iteration.cholesky import make_inverse_operator
from kf_keras.solvers.matrix import KernelMatrix, Operator
from kf_keras.utils.threads import limit_blas_to_one_thread


@dataclass(frozen=True)
class WhitenedFeatures:
    """The implicit matrix Φ = K_nm T⁻¹ of n rows in the orthonormal coordinates of a subspace.

    Args:
        matrix: The kernel matrix K_nm.
        whitening: The subspace's T⁻¹, of shape (m, m).
    """

    matrix: KernelMatrix
    whitening: np.ndarray

    @limit_blas_to_one_thread()
    def matmul(self, beta: np.ndarray) -> np.ndarray:
        """Multiply by Φ.

        Args:
            beta: Coordinates of shape (m, k).

        Returns:
            Φ β, of shape (n, k).
        """
        return self.matrix.matmul(self.whitening @ beta)

    @limit_blas_to_one_thread()
    def rmatmul(self, values: np.ndarray) -> np.ndarray:
        """Multiply by Φᵀ.

        Args:
            values: An array of shape (n, k).

        Returns:
            The product, of shape (m, k).
        """
        return self.whitening.T @ self.matrix.rmatmul(values)

    def make_hessian_operator(self, penalty: float, *row_hessians: np.ndarray) -> Operator:
        """Create the Hessian of the penalized loss as an operator.

        Args:
            penalty: The regularization parameter λ.
            *row_hessians: The Hessians H of the rows' losses, in the format of
                `apply_row_hessians`.

        Returns:
            The function β → Φᵀ H Φ β + λ β, for β of shape (m, k).
        """
        apply_normal = self.matrix.make_normal_operator(*row_hessians)
        return lambda beta: self.whitening.T @ apply_normal(self.whitening @ beta) + penalty * beta

    @limit_blas_to_one_thread()
    def compute_coefficients(self, beta: np.ndarray) -> np.ndarray:
        """Convert orthonormal coordinates to the coefficients of the centers.

        Args:
            beta: Coordinates of shape (m, k).

        Returns:
            α = T⁻¹ β, of shape (m, k).
        """
        return self.whitening @ beta

    def make_inverse_hessian(
        self, penalty: float, row_indices: np.ndarray, weights: np.ndarray
    ) -> Operator:
        """Create (Φᵀ diag(weights) Φ + λI)⁻¹ as an operator, from a subset of the rows of Φ.

        Args:
            penalty: The regularization parameter λ.
            row_indices: The indices of the subset, of shape (s,).
            weights: The weights of those rows, of shape (s,).

        Returns:
            A function of arrays of shape (m, k).

        Raises:
            numpy.linalg.LinAlgError: If the Hessian is not numerically positive definite.
        """
        gram = self.matrix.compute_weighted_gram(self.whitening, row_indices, weights)
        relative_jitter = 100 * np.finfo(self.matrix.dtype).eps
        return make_inverse_operator(gram, penalty, relative_jitter)

    def make_preconditioner(
        self, penalty: float, curvatures: np.ndarray, rng: np.random.Generator
    ) -> Operator:
        """Approximate the inverse Hessian from rows sampled in proportion to their curvature.

        The published Falkon algorithm uses the m centers as the sample. A sample that is several
        times larger costs about as much as four passes over the data, and saves many more.

        Args:
            penalty: The regularization parameter λ.
            curvatures: The second derivative of each row's loss, of shape (n,).
            rng: The generator that samples the rows.

        Returns:
            A function of arrays of shape (m, k).

        Raises:
            numpy.linalg.LinAlgError: If the sampled Hessian is not numerically positive definite.
        """
        n_rows, n_centers = len(curvatures), len(self.whitening)
        target_count = max(np.clip(100 * n_rows / n_centers, 3 * n_centers, 25 * n_centers), 1000)
        probabilities = (curvatures > 0).astype(float)
        if probabilities.sum() > target_count:
            probabilities = np.minimum(1.0, curvatures * (target_count / curvatures.sum()))
        row_indices = np.flatnonzero(rng.random(n_rows) < probabilities)
        weights = curvatures[row_indices] / probabilities[row_indices]
        return self.make_inverse_hessian(penalty, row_indices, weights)
