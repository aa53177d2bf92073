"""The logistic loss, and its minimization with an inexact Newton method."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logsumexp, softmax

from kf_keras.solvers.iteration.conjugate_gradients import SolverResult, solve_conjugate_gradients
from kf_keras.solvers.iteration.whitened_features import WhitenedFeatures
from kf_keras.solvers.matrix import Operator
from kf_keras.utils.threads import limit_blas_to_one_thread

# Each Newton system is solved only to this relative residual; the next step corrects the error.
_DEFAULT_FORCING_TERM = 0.1
_MAX_LINE_SEARCH_STEPS = 30


@dataclass(frozen=True)
class LogisticLoss:
    """The weighted sum of the rows' cross-entropies, as a function of their logits.

    Args:
        targets: Class probabilities of shape (n, k). One column selects the binary loss, and more
            select the softmax loss.
        weights: Row weights of shape (n,).
    """

    targets: np.ndarray
    weights: np.ndarray

    @property
    def is_binary(self) -> bool:
        """Whether the targets have a single column."""
        return self.targets.shape[1] == 1

    @limit_blas_to_one_thread()
    def __call__(self, scores: np.ndarray) -> float:
        """Evaluate the loss.

        Args:
            scores: Logits of shape (n, k).

        Returns:
            The weighted sum over the rows.
        """
        log_partition = (
            np.logaddexp(0, scores[:, 0]) if self.is_binary else logsumexp(scores, axis=1)
        )
        return float(self.weights @ (log_partition - np.einsum("ij,ij->i", self.targets, scores)))

    def compute_derivatives(self, scores: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Compute the first and second derivatives of the loss with respect to the logits.

        Args:
            scores: Logits of shape (n, k).

        Returns:
            The gradient, of shape (n, k), and the rows' Hessians as arguments of
            `apply_row_hessians`.
        """
        weights = self.weights[:, None]
        probabilities = expit(scores) if self.is_binary else softmax(scores, axis=1)
        gradient = weights * (probabilities - self.targets)
        if self.is_binary:
            return gradient, (weights * probabilities * (1 - probabilities),)
        return gradient, (weights * probabilities, np.sqrt(weights) * probabilities)


def _compute_mean_curvatures(
    diagonal: np.ndarray, rank_one_factor: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean nonzero eigenvalue of each row's Hessian, of shape (n,).

    With one curvature for each row, all classes can share one preconditioner.
    """
    if rank_one_factor is None:
        return diagonal[:, 0]
    return np.maximum((diagonal - rank_one_factor**2).sum(axis=1), 0.0) / (diagonal.shape[1] - 1)


def minimize_logistic_loss(
    features: WhitenedFeatures,
    loss: LogisticLoss,
    penalty: float,
    *,
    beta: np.ndarray,
    scores: np.ndarray,
    precondition: Callable[[np.ndarray], Operator],
    tol: float,
    max_steps: int,
    forcing: float = _DEFAULT_FORCING_TERM,
    max_iter: int = 100,
) -> SolverResult:
    """Minimize loss(scores) + (λ/2)|β|² with Newton steps and a backtracking line search.

    Args:
        features: The matrix Φ that maps a change of β to a change of the scores.
        loss: The loss.
        penalty: The regularization parameter λ.
        beta: The initial coordinates, of shape (m, k).
        scores: The logits at `beta`, of shape (n, k).
        precondition: Maps the rows' curvatures, of shape (n,), to an approximate inverse Hessian.
        tol: The residual at which the iteration stops. The residual is the square root of a step's
            predicted decrease divided by the objective.
        max_steps: The maximum number of Newton steps.
        forcing: The relative residual to which each Newton system is solved.
        max_iter: The maximum number of conjugate gradient iterations in each Newton step.

    Returns:
        The final coordinates, the number of Newton steps, and the last residual.
    """

    def compute_objective(beta: np.ndarray, scores: np.ndarray) -> float:
        return loss(scores) + penalty / 2 * float(np.vdot(beta, beta))

    objective, relative_residual, n_steps = compute_objective(beta, scores), np.inf, 0
    while n_steps < max_steps and relative_residual > tol:
        n_steps += 1
        grad_scores, row_hessians = loss.compute_derivatives(scores)
        gradient = features.rmatmul(grad_scores) + penalty * beta
        direction = solve_conjugate_gradients(
            features.make_hessian_operator(penalty, *row_hessians),
            -gradient,
            precondition(_compute_mean_curvatures(*row_hessians)),
            forcing,
            max_iter,
        ).beta
        predicted_decrease = -float(np.vdot(gradient, direction)) / 2
        relative_residual = np.sqrt(abs(predicted_decrease) / objective)
        score_direction = features.matmul(direction)
        for step_size in 0.5 ** np.arange(_MAX_LINE_SEARCH_STEPS):
            candidate = beta + step_size * direction, scores + step_size * score_direction
            candidate_objective = compute_objective(*candidate)
            if candidate_objective <= objective - 1e-4 * step_size * predicted_decrease:
                (beta, scores), objective = candidate, candidate_objective
                break
        else:
            break  # Any further decrease is smaller than the rounding error.
    return SolverResult(beta, n_steps, float(relative_residual))
