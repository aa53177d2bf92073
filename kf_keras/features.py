"""Extraction of a layer's output from a model, pooled to one feature vector for each row."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops, tree

from kf_keras.backend import Tensor, is_dense_float
from kf_keras.keras_utils.forward_hooks import HookPoint, register_forward_hook
from kf_keras.keras_utils.layer_tree import find_layer, list_all_layers
from kf_keras.keras_utils.model_copy import copy_model_as

type Pooling = str | Callable[[Tensor], Tensor]


def check_pooling(pooling: Pooling) -> None:
    """Validate a `pooling` argument.

    Args:
        pooling: The value to check.

    Raises:
        ValueError: If `pooling` is not "average", "flatten" or a callable.
    """
    if not callable(pooling) and pooling not in ("average", "flatten"):
        raise ValueError(
            f"`pooling` must be 'average', 'flatten' or a callable. Received: pooling={pooling!r}"
        )


def is_channels_first(layer: keras.Layer, model: keras.Layer) -> bool:
    """Determine the data format of a layer's output.

    Args:
        layer: The layer.
        model: The model that contains it. Its layers determine the result if `layer` has no
            `data_format`, as is the case for a ReLU.

    Returns:
        Whether the channel axis precedes the spatial axes.
    """
    sources = [layer] if hasattr(layer, "data_format") else list_all_layers(model)
    return any(getattr(source, "data_format", None) == "channels_first" for source in sources)


def pool_features(
    output: Tensor, mask: Tensor | None, pooling: Pooling, has_channels_first: bool
) -> Tensor:
    """Reduce a layer's output to one feature vector for each row.

    Args:
        output: A tensor of shape (n, ...).
        mask: The Keras mask of `output`, or `None`. Masked positions are excluded from the average,
            and set to 0 before flattening.
        pooling: "average" over the spatial or time axes, "flatten", or a function of `output`.
        has_channels_first: Whether the channel axis of `output` is axis 1 instead of the last.

    Returns:
        A float32 tensor of shape (n, d).
    """
    output = ops.cast(output, "float32")
    if callable(pooling):
        return flatten_rows(ops.cast(pooling(output), "float32"))
    rank = len(output.shape)
    if rank <= 2:
        return flatten_rows(output)
    pooled_axes = tuple(range(2, rank) if has_channels_first else range(1, rank - 1))
    if mask is None:
        return flatten_rows(output) if pooling == "flatten" else ops.mean(output, axis=pooled_axes)
    mask = ops.cast(mask, "float32")
    while len(mask.shape) < rank:
        mask = ops.expand_dims(mask, 1 if has_channels_first else -1)
    if pooling == "flatten":
        return flatten_rows(output * mask)
    unmasked_count = ops.sum(mask * ops.ones_like(output), axis=pooled_axes)
    return ops.sum(output * mask, axis=pooled_axes) / ops.maximum(unmasked_count, 1.0)


def flatten_rows(x: Tensor) -> Tensor:
    """Reshape `x` from (n, ...) to (n, d)."""
    if len(x.shape) == 2:
        return x
    # The column count is explicit, because -1 is ambiguous on a replica that has no rows.
    row_count, *row_shape = ops.shape(x)
    return ops.reshape(x, (row_count, math.prod(row_shape)))


@dataclass(frozen=True)
class _FeatureConfig:
    """The options of `feature_model`."""

    hook_points: dict[str, HookPoint]
    pooling: Pooling
    outputs_key: str | None
    should_propagate_nan: bool


class _PredictionComplete(BaseException):
    """Returns the features from `predict`, bypassing the postprocessing of a model's override."""


class _PredictionInterceptorMixin(keras.Model):
    """Mixin that follows the user's class in the MRO, and raises the result of `predict`."""

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise _PredictionComplete(super().predict(*args, **kwargs))


class _FeatureExtractorMixin(keras.Model):
    """Mixin that precedes the user's class in the MRO, and replaces its outputs with features.

    The `predict` method of the user's class still runs, because it may preprocess the inputs.
    """

    _feature_config: _FeatureConfig
    compute_output_spec = keras.Operation.compute_output_spec
    predict_step = keras.Model.predict_step

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        try:
            super().predict(*args, **kwargs)
        except _PredictionComplete as completion:
            return completion.args[0]
        # The user's class overrides `predict` without calling the base implementation.
        return keras.Model.predict(self, *args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        config = self._feature_config
        recorded_features: dict[str, list[Tensor]] = {name: [] for name in config.hook_points}

        def record_features(name: str, tensor: Tensor, mask: Tensor | None) -> None:
            has_channels_first = is_channels_first(config.hook_points[name].layer, self)
            pooled = pool_features(tensor, mask, config.pooling, has_channels_first)
            recorded_features[name].append(pooled)

        with contextlib.ExitStack() as hooks:
            for name, hook_point in config.hook_points.items():
                hook = functools.partial(record_features, name)
                hooks.enter_context(register_forward_hook(hook_point, hook))
            outputs = super().call(*args, **kwargs)
        if missing_names := [name for name in config.hook_points if not recorded_features[name]]:
            raise ValueError(f"The layers {missing_names} did not run when the model was called.")
        features = {
            name: ops.concatenate(tensors, axis=1) for name, tensors in recorded_features.items()
        }
        checked_inputs = tree.flatten(args) if config.should_propagate_nan else ()
        for input_tensor in filter(is_dense_float, checked_inputs):
            has_nan = ops.any(ops.isnan(input_tensor))
            features = {
                name: ops.where(has_nan, math.nan, tensor) for name, tensor in features.items()
            }
        return features | ({config.outputs_key: outputs} if config.outputs_key else {})


@functools.cache
def _make_extractor_class(model_class: type[keras.Model]) -> type[keras.Model]:
    bases = _FeatureExtractorMixin, model_class, _PredictionInterceptorMixin
    return type(model_class.__name__, bases, {})


def feature_model(
    model: keras.Model,
    names: Sequence[str] | Mapping[str, HookPoint],
    pooling: Pooling = "average",
    outputs: str | None = None,
    spread_nan: bool = False,
) -> keras.Model:
    """Create a model that returns the pooled outputs of the named layers.

    Args:
        model: Any Keras model.
        names: The names of layers at any depth, or a mapping from output keys to hook points. If a
            layer is called several times, its features are concatenated along the last axis.
        pooling: "average" over the spatial or time axes, "flatten", or a callable.
        outputs: A key under which the outputs of `model` are returned too, or `None` to omit them.
        spread_nan: Whether a NaN in the inputs of a batch makes all features of that batch NaN.
            Otherwise the NaN may be lost, because TensorFlow's ReLU maps it to 0.

    Returns:
        A model that shares the weights of `model`. Its `predict` accepts the same inputs, such as
        raw images or strings for a KerasHub task, and returns a dict that maps each name to
        features of shape (n, d).

    Raises:
        ValueError: If `pooling` is invalid, or a name does not identify exactly one layer.
    """
    check_pooling(pooling)
    if not isinstance(names, Mapping):
        names = {name: HookPoint(find_layer(model, name)) for name in names}
    model_class: Any = type(model)
    extractor = copy_model_as(model, _make_extractor_class(model_class), keep_compiled=False)
    extractor._feature_config = _FeatureConfig(dict(names), pooling, outputs, spread_nan)
    return extractor
