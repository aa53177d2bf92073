"""The basis functions of a kernel model, and the selection of their bandwidth and centers."""

from kf_keras.solvers.basis.bandwidth import (
    estimate_bandwidth_and_origin,
    make_bandwidth_grid,
    sample_row_indices,
)
from kf_keras.solvers.basis.functions import Basis, CenterBasis, FourierBasis, fill_in_parallel
from kf_keras.solvers.basis.subspace import Subspace

__all__ = [
    "Basis",
    "CenterBasis",
    "FourierBasis",
    "Subspace",
    "estimate_bandwidth_and_origin",
    "fill_in_parallel",
    "make_bandwidth_grid",
    "sample_row_indices",
]
