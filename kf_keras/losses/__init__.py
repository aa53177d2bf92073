"""The Kernel Flow losses: `kf_error`, the paper's `rho` and `e2`, and a leave-one-out form of e₂.

Throughout this package, `active` is a float mask that is 1.0 for each row that enters the loss and
0.0 for any other. Leading axes broadcast, so that one call handles all layers, groups and halves.
"""

from kf_keras.losses.classification import DEFAULT_BANDWIDTH, DEFAULT_NUGGET, kf_error
from kf_keras.losses.cross_validation import (
    compute_leave_one_out_residuals,
    compute_log_mean_square,
    leave_one_out,
)
from kf_keras.losses.distances import compute_scaled_distances
from kf_keras.losses.interpolation import (
    compute_interpolation_errors,
    compute_squared_rkhs_norm,
    e2,
    rho,
)
from kf_keras.losses.labels import compute_scored_mask, encode_one_hot

__all__ = [
    "DEFAULT_BANDWIDTH",
    "DEFAULT_NUGGET",
    "compute_interpolation_errors",
    "compute_leave_one_out_residuals",
    "compute_log_mean_square",
    "compute_scaled_distances",
    "compute_scored_mask",
    "compute_squared_rkhs_norm",
    "e2",
    "encode_one_hot",
    "kf_error",
    "leave_one_out",
    "rho",
]
