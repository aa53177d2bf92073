"""Kernel Flow regularization for `model.fit`."""

from kf_keras.regularization.api import regularize, strip
from kf_keras.regularization.diagnostics import KFDiagnostics
from kf_keras.regularization.layer import KFRegularization
from kf_keras.regularization.model import KFModel

__all__ = [
    "KFDiagnostics",
    "KFModel",
    "KFRegularization",
    "regularize",
    "strip",
]
