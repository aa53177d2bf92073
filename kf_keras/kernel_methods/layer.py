"""Exports a fitted estimator as a Keras layer."""

import math
import warnings
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from kf_keras import backend, kernels
from kf_keras.backend import Tensor
from kf_keras.keras_utils.registry import register_class
from kf_keras.kernel_methods.base import BaseKernelModel
from kf_keras.solvers.basis import Basis, CenterBasis, FourierBasis
from kf_keras.solvers.matrix import NumpyMatrix

# The layer's rounding error is measured on this many rows, relative to the largest output.
_MAX_PROBE_ROWS = 256
_MAX_RELATIVE_ERROR = 0.01


@register_class("KernelExpansion")
class KernelExpansion(keras.layers.Layer):
    """A layer that computes activation(intercept + Σ_j coefficients_j · basis_j(row)).

    It maps rows of shape (n, n_features) to outputs of shape (n, units). `as_layer` creates it. Its
    weights are not trainable, and it ignores the global mixed-precision policy.

    Args:
        kernel: The kernel, with its bandwidth.
        n_features: The number of input features.
        size: The number of basis functions.
        units: The number of outputs.
        cosines: Whether the basis consists of random Fourier features instead of kernel functions
            at centers.
        activation: The name of a Keras activation, such as "softmax".
        **kwargs: The arguments of `keras.Layer`.
    """

    def __init__(
        self,
        kernel: kernels.Kernel,
        n_features: int,
        size: int,
        units: int,
        cosines: bool = False,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.kernel, self.cosines, self.activation = kernel, cosines, activation
        self.input_spec = keras.InputSpec(shape=(None, n_features))

        def add_frozen_weight(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape=shape, initializer="zeros", trainable=False, name=name)

        self.origin = add_frozen_weight("origin", n_features)
        # Each row is (center - origin) / bandwidth, or a frequency vector followed by its phase.
        self.basis = add_frozen_weight("basis", size, n_features + cosines)
        self.coefficients = add_frozen_weight("coefficients", size, units)
        self.intercept = add_frozen_weight("intercept", units)
        self.built = True

    def scores(self, rows: Tensor) -> Tensor:
        """Compute the outputs before the activation.

        Args:
            rows: A tensor of shape (n, n_features).

        Returns:
            A tensor of shape (n, units).
        """
        n_features = self.origin.shape[0]
        bandwidths = ops.convert_to_tensor(self.kernel.widths(n_features), self.compute_dtype)
        points = (ops.cast(rows, self.compute_dtype) - self.origin) / bandwidths
        basis = ops.convert_to_tensor(self.basis)
        if self.cosines:
            angles = backend.matmul(points, ops.transpose(basis[:, :-1])) + basis[:, -1]
            features = ops.cos(angles) * math.sqrt(2 / basis.shape[0])
        else:
            features = self.kernel.at_unit_width(points, basis)
        return backend.matmul(features, ops.convert_to_tensor(self.coefficients)) + self.intercept

    def call(self, rows: Tensor) -> Tensor:
        return keras.activations.get(self.activation)(self.scores(rows))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], *self.intercept.shape)

    def get_config(self) -> dict[str, Any]:
        basis_size, units = self.coefficients.shape
        return super().get_config() | {
            "kernel": kernels.to_config(self.kernel),
            "n_features": self.origin.shape[0],
            "size": basis_size,
            "units": units,
            "cosines": self.cosines,
            "activation": self.activation,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config, kernel=kernels.from_config(config["kernel"]))
        return cls(**config)


def as_layer(estimator: BaseKernelModel, **kwargs: Any) -> KernelExpansion:
    """Convert a fitted estimator to a frozen Keras layer.

    Args:
        estimator: A fitted `KernelRidge`, `RandomFeaturesRidge`, `NystromRidge`, `Falkon` or
            `LogisticFalkon`.
        **kwargs: The arguments of `keras.Layer`, such as `name`, or `dtype="float64"` on
            TensorFlow.

    Returns:
        A layer that maps rows of shape (n, d) to a regressor's predictions, of shape
        (n, n_outputs), or to a classifier's probabilities, of shape (n, n_classes).

    Raises:
        TypeError: `estimator` is not one of those classes.
        NotFittedError: `estimator` is not fitted.

    Warns:
        UserWarning: The layer's rounding error exceeds 1% of its outputs. That occurs with a very
            small penalty and few features.
    """
    if not isinstance(estimator, BaseKernelModel):
        raise TypeError(
            "`estimator` must be a ridge or Falkon model from kf_keras.kernel_methods. For a "
            f"KFRegressor or KFClassifier, call `to_keras`. Received: {type(estimator).__name__}"
        )
    check_is_fitted(estimator, "coef_")
    basis, coefficients, intercept = estimator.basis_, estimator.coef_, estimator.intercept_
    if is_classifier(estimator) and len(intercept) == 1:
        # A binary classifier has one output. Prepend the logit 0 for the first class.
        coefficients, intercept = np.pad(coefficients, ((0, 0), (1, 0))), np.r_[0, intercept]
    activation = "softmax" if is_classifier(estimator) else None
    return build_expansion_layer(basis, coefficients, intercept, activation, **kwargs)


def build_expansion_layer(
    basis: Basis,
    coefficients: np.ndarray,
    intercept: np.ndarray,
    activation: str | None,
    **kwargs: Any,
) -> KernelExpansion:
    """Create a `KernelExpansion` with its weights, and warn if its rounding error is large.

    Args:
        basis: The m basis functions.
        coefficients: An array of shape (m, units).
        intercept: An array of shape (units,).
        activation: The name of a Keras activation, or `None`.
        **kwargs: The arguments of `keras.Layer`.

    Returns:
        The built layer.
    """
    if isinstance(basis, FourierBasis):
        basis_weight = np.c_[basis.frequencies.T, basis.phases]
        # This basis stores no training rows, so use points within one bandwidth of the origin.
        offsets = np.sin(basis_weight[:_MAX_PROBE_ROWS, :-1])
        probe_rows = basis.origin + basis.kernel.widths(len(basis.origin)) * offsets
    else:
        assert isinstance(basis, CenterBasis)
        basis_weight, probe_rows = basis.scale_rows(basis.points), basis.points[:_MAX_PROBE_ROWS]
    layer = KernelExpansion(
        basis.kernel,
        len(basis.origin),
        len(basis),
        len(intercept),
        cosines=isinstance(basis, FourierBasis),
        activation=activation,
        **kwargs,
    )
    layer.set_weights([basis.origin, basis_weight, coefficients, intercept])

    expected = NumpyMatrix(probe_rows, basis, np.float64).matmul(coefficients)
    actual = ops.convert_to_numpy(layer.scores(probe_rows)) - intercept
    max_error, max_output = np.abs(actual - expected).max(), np.abs(expected).max()
    if max_error > _MAX_RELATIVE_ERROR * max_output > 0:
        warnings.warn(
            f"In {layer.compute_dtype}, the layer's outputs are off by up to {max_error:.2g}, and "
            f"differ from the intercept by up to {max_output:.2g}. Fit with a larger `penalty`, "
            'center the data, or pass dtype="float64" on TensorFlow.',
            stacklevel=3,
        )
    return layer
