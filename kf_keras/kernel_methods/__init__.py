"""scikit-learn estimators: kernel methods at scale, and kernels learned by Kernel Flows."""

import sys
from typing import TYPE_CHECKING

import lazy_loader

from kf_keras.kernel_methods.direct import KernelRidge, NystromRidge, RandomFeaturesRidge
from kf_keras.kernel_methods.falkon import Falkon, LogisticFalkon
from kf_keras.kernel_methods.kernel_flow import KernelFlow
from kf_keras.kernel_methods.nonparametric_flow import NonparametricKernelFlow
from kf_keras.kernel_methods.serialization import create_estimator as create_estimator
from kf_keras.kernel_methods.serialization import load_estimator, register_released_names
from kf_keras.kernel_methods.tabular import KFClassifier, KFRegressor

if TYPE_CHECKING:
    from kf_keras.kernel_methods.layer import KernelExpansion, as_layer

# The `layer` module imports Keras, so it is imported on first use.
__getattr__, _, _ = lazy_loader.attach(
    __name__, submod_attrs={"layer": ["KernelExpansion", "as_layer"]}
)

__all__ = [
    "Falkon",
    "KFClassifier",
    "KFRegressor",
    "KernelExpansion",
    "KernelFlow",
    "KernelRidge",
    "LogisticFalkon",
    "NonparametricKernelFlow",
    "NystromRidge",
    "RandomFeaturesRidge",
    "as_layer",
    "load_estimator",
]

# Exports the class paths of release 0.6.0 for `pickle.load`, which imports this package first.
register_released_names(sys.modules[__name__])
