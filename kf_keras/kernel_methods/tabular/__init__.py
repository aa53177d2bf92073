"""`KFRegressor` and `KFClassifier`: kernel ridge on a learned feature map of a raw table."""

from kf_keras.kernel_methods.tabular.estimators import KFClassifier, KFRegressor

__all__ = ["KFClassifier", "KFRegressor"]
