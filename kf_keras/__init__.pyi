from . import (
    bridge,
    data,
    features,
    kernel_methods,
    kernels,
    losses,
    networks,
    regularization,
    two_sample,
)
from .comparison import Comparison, compare
from .losses import e2, kf_error, rho
from .losses.split import balanced_halves
from .regularization import (
    KFDiagnostics,
    KFModel,
    KFRegularization,
    regularize,
    strip,
)

__version__: str

__all__ = [
    "Comparison",
    "KFDiagnostics",
    "KFModel",
    "KFRegularization",
    "balanced_halves",
    "bridge",
    "compare",
    "data",
    "e2",
    "features",
    "kernel_methods",
    "kernels",
    "kf_error",
    "losses",
    "networks",
    "regularization",
    "regularize",
    "rho",
    "strip",
    "two_sample",
]
