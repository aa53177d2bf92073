"""Preconditioned conjugate gradients, and Newton's method for the logistic loss.

The unknown is β, the vector of orthonormal coordinates, in which the penalty is (λ/2)|β|².
"""

from kf_keras.solvers.iteration.cholesky import compute_cholesky_factor, make_inverse_operator
from kf_keras.solvers.iteration.conjugate_gradients import SolverResult, solve_conjugate_gradients
from kf_keras.solvers.iteration.logistic import LogisticLoss, minimize_logistic_loss
from kf_keras.solvers.iteration.whitened_features import WhitenedFeatures

__all__ = [
    "LogisticLoss",
    "SolverResult",
    "WhitenedFeatures",
    "compute_cholesky_factor",
    "make_inverse_operator",
    "minimize_logistic_loss",
    "solve_conjugate_gradients",
]
