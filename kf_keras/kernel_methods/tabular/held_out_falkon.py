"""Falkon on mapped rows, with residuals for the held-out rows."""

import numpy as np

from kf_keras.kernel_methods.falkon import Falkon
from kf_keras.kernel_methods.tabular.feature_map import KERNEL
from kf_keras.kernel_methods.tabular.held_out_fit import HeldOutFit, HeldOutProblem
from kf_keras.solvers.iteration import solve_conjugate_gradients
from kf_keras.utils.progress import ProgressCallback


class HeldOutFalkon(Falkon):
    """Falkon that solves without the held-out rows, and then warm-starts a solve on all rows."""

    @staticmethod
    def _count_values_per_row(n_outputs: int) -> int:
        return 6 + 4 * n_outputs

    def estimate_peak_bytes(self, n_rows: int, n_features: int, n_outputs: int) -> float:
        """Return the memory that `solve_problem` requires with `n_centers` centers and no cache."""
        assert self.n_centers is not None
        return self._estimate_required_bytes(n_rows, n_features, self.n_centers, n_outputs)

    def solve_problem(
        self, problem: HeldOutProblem, ridge: float, update_progress: ProgressCallback
    ) -> HeldOutFit:
        """Fit all rows of `problem`.

        Args:
            problem: The rows and their targets.
            ridge: nλ.
            update_progress: Receives the number of rows in each processed block.

        Returns:
            The fit on all rows, with the residuals of the fit without the held-out rows.

        Raises:
            MemoryError: The fit requires more than `memory_gb`.
        """
        points, targets, weights, n_held_out = problem
        self.kernel_, self.penalty_, rng = KERNEL, ridge / len(points), self._make_generator()
        weights = weights / len(points)
        training_weights = np.r_[weights[:-n_held_out], np.zeros(n_held_out)]
        origin = np.zeros(points.shape[1])
        features = self._build_features(
            points, training_weights, origin, rng, update_progress, targets.shape[1]
        )
        apply_preconditioner = features.make_preconditioner(self.penalty_, weights, rng)

        def solve_system(
            row_weights: np.ndarray, rhs: np.ndarray, initial_objective: np.ndarray
        ) -> np.ndarray:
            apply_hessian = features.make_hessian_operator(self.penalty_, row_weights[:, None])
            tol, max_iter = self._validate_stopping_criteria()
            solution = solve_conjugate_gradients(
                apply_hessian, rhs, apply_preconditioner, tol, max_iter, initial_objective
            )
            self._record_convergence(solution)
            return solution.beta

        def compute_mean_squares(values: np.ndarray) -> np.ndarray:
            return np.einsum("i,ij,ij->j", weights, values, values)

        rhs = features.rmatmul(training_weights[:, None] * targets)
        beta = solve_system(training_weights, rhs, compute_mean_squares(targets))

        residuals = targets - features.matmul(beta)
        rhs = features.rmatmul(weights[:, None] * residuals) - self.penalty_ * beta
        objective = compute_mean_squares(residuals) + self.penalty_ * np.sum(beta**2, axis=0)
        beta += solve_system(weights, rhs, objective)
        coefficients = features.compute_coefficients(beta)
        return HeldOutFit(self.basis_, coefficients, residuals[-n_held_out:], ridge)
