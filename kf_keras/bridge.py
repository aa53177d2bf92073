"""Kernel methods on the features of a trained network: classification and drift detection."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags

from kf_keras.features import Pooling, feature_model
from kf_keras.keras_utils.forward_hooks import HookPoint
from kf_keras.keras_utils.layer_tree import (
    check_not_recurrent,
    find_layer,
    find_layer_lineage,
    list_all_layers,
)
from kf_keras.kernel_methods import LogisticFalkon, as_layer
from kf_keras.kernels import Kernel
from kf_keras.regularization import KFModel, KFRegularization
from kf_keras.regularization.model import list_kf_layers
from kf_keras.two_sample import NPLM, Result

__all__ = ["LayerFeatures", "as_layer", "detect_drift", "kernel_classifier"]


def _resolve_layer(model: keras.Model, name: str | None) -> keras.Layer:
    """Return the KF layer that regularizes the layer `name`, or else that layer itself.

    If `name` is `None`, return the last KF layer of `model`.
    """
    kf_layers = model.kf_layers if isinstance(model, KFModel) else list_kf_layers(model)
    if name is not None:
        *ancestors, target = find_layer_lineage(model, find_layer(model, name))
        check_not_recurrent(name, ancestors, keras.layers.RNN)
        # The output of `TimeDistributed` contains the outputs of all calls of its inner layer.
        while isinstance(ancestors[-1], keras.layers.TimeDistributed):
            target = ancestors.pop()
        return next((layer for layer in kf_layers if layer.site == HookPoint(target)), target)
    if not kf_layers:
        raise ValueError(
            f"'{model.name}' has no KF layer, so `layer` must be specified. "
            f"Its last layers are: {[layer.name for layer in model.layers[-5:]]}"
        )
    layer_ids = [id(layer) for layer in list_all_layers(model)]
    return max(kf_layers, key=lambda layer: layer_ids.index(id(layer.site.layer)))


class LayerFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that maps a Keras model's inputs to one layer's pooled output.

    If the layer is called several times, its features are concatenated along the last axis.

    Args:
        model: Any Keras model. It runs in inference mode and is never trained.
        layer: The name of a layer at any depth, or `None` for the model's last KF layer.
        pooling: "average", "flatten" or a callable. `None` selects the pooling of a KF layer, and
            "average" for any other layer.
        batch_size: The batch size of the model's `predict`.
    """

    def __init__(
        self,
        model: keras.Model,
        layer: str | None = None,
        pooling: Pooling | None = None,
        batch_size: int = 256,
    ) -> None:
        self.model = model
        self.layer = layer
        self.pooling = pooling
        self.batch_size = batch_size

    def fit(self, X: Any, y: Any = None) -> Self:
        """Do nothing, because the transformer has no parameters to estimate.

        Args:
            X: Ignored.
            y: Ignored.

        Returns:
            This transformer.
        """
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Compute the layer's features.

        Args:
            X: n inputs, in any format that the model's `predict` accepts.

        Returns:
            A float32 array of shape (n, d).

        Raises:
            ValueError: If `layer` does not identify a layer outside an RNN, `X` contains NaN, or a
                feature is not finite.
        """
        # The feature model is cached, because a new Keras model would be traced again.
        cache_key = (self.model, self.layer, self.pooling)
        if getattr(self, "_extractor_key", None) != cache_key:
            layer = _resolve_layer(self.model, self.layer)
            pooling = self.pooling or getattr(layer, "pooling", None) or "average"
            hook_point = layer.site if isinstance(layer, KFRegularization) else HookPoint(layer)
            self._extractor = feature_model(
                self.model, {hook_point.name: hook_point}, pooling, spread_nan=True
            )
            self._extractor_key = cache_key
        (features,) = self._extractor.predict(X, batch_size=self.batch_size, verbose=0).values()
        if not np.isfinite(features).all():
            raise ValueError(
                "The inputs contain NaN, or the layer's output is not finite. Impute the missing "
                "values, or test the raw inputs with `NPLM`, which supports missing values."
            )
        self._n_features_out = features.shape[1]
        return features

    def __sklearn_clone__(self) -> Self:
        """Return a shallow copy, which shares the Keras model."""
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the cache, and with a copy of the `set_output` settings."""
        cache_names = "_extractor", "_extractor_key"
        state = {name: value for name, value in vars(self).items() if name not in cache_names}
        return state | {"_sklearn_output_config": dict(state.get("_sklearn_output_config", {}))}

    def __sklearn_tags__(self) -> Tags:
        return replace(super().__sklearn_tags__(), requires_fit=False)


def _compute_learned_kernel(layer: KFRegularization, features: np.ndarray) -> Kernel:
    """Return the kernel of `layer`, with the width σ that corresponds to its bandwidth s.

    σ solves s D / mean(D) = D / 2σ², where D holds the squared distances of `features` (n, d).
    """
    mean_squared_distance = 2 * float(features.var(axis=0, dtype=np.float64).sum())
    if not mean_squared_distance:
        raise ValueError(
            f"Cannot derive a kernel width: the features of '{layer.name}' are constant on `x`."
        )
    bandwidth = ops.convert_to_numpy(
        layer.bandwidth_for(ops.full((1, 1, 1), mean_squared_distance, "float32"))
    ).item()
    return replace(layer.kernel, sigma=math.sqrt(mean_squared_distance / (2 * float(bandwidth))))


def kernel_classifier(
    model: keras.Model,
    x: Any,
    y: Any,
    layer: str | None = None,
    *,
    estimator: Any = None,
    pooling: Pooling | None = None,
    batch_size: int = 256,
) -> Pipeline:
    """Fit a kernel classifier to a layer's features on an entire training set.

    KF trains a layer so that kernel regression from half of a batch is accurate. This function
    applies the same kernel, with its learned width, to all rows.

    Args:
        model: Any Keras model. It runs in inference mode and is not trained.
        x: n inputs of `model`, in the order of `y`.
        y: Class labels of shape (n,) or (n, 1), or one-hot labels of shape (n, k).
        layer: The name of a layer at any depth, or `None` for the model's last KF layer.
        estimator: An estimator to clone instead of `LogisticFalkon(random_state=0)`. A regressor,
            such as `Falkon`, receives `y` unchanged. If its `kernel` is `None` and the layer is a
            KF layer, it receives that layer's kernel.
        pooling: The pooling of the layer's output, as for `LayerFeatures`.
        batch_size: The batch size of the model's `predict`.

    Returns:
        A fitted pipeline whose `predict`, `predict_proba` and `score` accept the inputs of `model`.
        Its last step, `[-1]`, is the fitted estimator.

    Raises:
        ValueError: If `layer` does not identify a layer, the features are not finite, the features
            of a KF layer are constant, or the rows of one-hot labels do not sum to 1.

    Example:
        >>> import keras, numpy as np
        >>> from kf_keras.bridge import kernel_classifier
        >>> x = np.random.default_rng(0).normal(size=(300, 2))
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, name="hidden")])
        >>> classifier = kernel_classifier(model, x[:200], x[:200, 0] > 0, layer="hidden")
        >>> classifier.score(x[200:], x[200:, 0] > 0) > 0.9
        True
    """
    estimator = LogisticFalkon(random_state=0) if estimator is None else clone(estimator)
    transformer = LayerFeatures(model, layer, pooling, batch_size)
    feature_layer = _resolve_layer(model, layer)
    features, y = transformer.transform(x), np.asarray(y)
    if isinstance(estimator, LogisticFalkon) and y.ndim == 2:
        if y.shape[1] > 1 and not np.allclose(row_sums := y.sum(axis=1), 1, atol=1e-3):
            raise ValueError(
                "`y` must specify one class for each row, so each row must sum to 1. "
                f"Received: row sums from {row_sums.min():g} to {row_sums.max():g}"
            )
        y = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0]
    if isinstance(feature_layer, KFRegularization) and getattr(estimator, "kernel", "") is None:
        estimator.set_params(kernel=_compute_learned_kernel(feature_layer, features))
    return Pipeline([("features", transformer), ("estimator", estimator.fit(features, y))])


def detect_drift(
    model: keras.Model,
    reference: Any,
    data: Any,
    layer: str | None = None,
    *,
    n_toys: int = 1000,
    pooling: Pooling | None = None,
    batch_size: int = 256,
    random_state: Any = 0,
    **options: Any,
) -> Result:
    """Test whether a layer's features have the same distribution on two sets of inputs.

    This runs `NPLM` with a permutation null, which is exact for any sample sizes. The features have
    a common unit, so by default they are not standardized.

    Args:
        model: Any Keras model. It runs in inference mode and is not trained.
        reference: Inputs that `model` was not trained on. The features of training inputs have a
            different distribution, which would be detected as drift.
        data: The inputs to test.
        layer: The name of a layer at any depth, or `None` for the model's last KF layer.
        n_toys: The number of permutations.
        pooling: The pooling of the layer's output, as for `LayerFeatures`.
        batch_size: The batch size of the model's `predict`.
        random_state: The seed of `NPLM`.
        **options: Further arguments of `NPLM`.

    Returns:
        The result of the test. Its `scores` rank the rows of `data`.

    Raises:
        ValueError: If `layer` does not identify a layer, or the features are not finite.

    Example:
        >>> import keras, numpy as np
        >>> from kf_keras.bridge import detect_drift
        >>> x = np.random.default_rng(0).normal(size=(300, 2))
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, name="hidden")])
        >>> detect_drift(model, x[:250], x[250:] + 2, layer="hidden", n_toys=100).p_value < 0.05
        True
    """
    transformer = LayerFeatures(model, layer, pooling, batch_size)
    options.setdefault("standardize", False)
    nplm = NPLM(random_state=random_state, **options).fit(transformer.transform(reference))
    features = transformer.transform(data)
    return nplm.calibrate(size=len(features), n_toys=n_toys, null="permutation").test(features)
