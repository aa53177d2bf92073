"""`regularize` and `strip`, which add KF to an existing model and remove it."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from kf_keras.keras_utils.forward_hooks import HookPoint
from kf_keras.keras_utils.graph_copy import is_graph_model, rebuild_graph
from kf_keras.keras_utils.layer_tree import find_layer, list_all_layers
from kf_keras.keras_utils.model_copy import copy_compile_config, copy_model_as
from kf_keras.regularization import default_layer
from kf_keras.regularization.attached_layer import AttachedKFLayer
from kf_keras.regularization.layer import KFRegularization, Weight
from kf_keras.regularization.model import KFModel, check_model


def regularize(
    model: keras.Model,
    layers: str | Sequence[str] | None = None,
    weight: Weight | Sequence[Weight] | Mapping[str, Weight] = 1.0,
    *,
    targets: str | Mapping[str, str] | None = None,
    output: str | int | Sequence[str | int] | None = None,
    seed: int = 0,
    verbose: bool = True,
    **options: Any,
) -> KFModel:
    """Return a new model that trains the layers of `model` with KF regularization.

    Args:
        model: Any Keras model: Functional, Sequential or subclassed, built or not. It is not
            modified, so its own `fit` trains without KF. It shares its weights with the result.
        layers: Layer names, at any depth. The default is the input of the last dense or
            convolutional layer, before any dropout. If no convolution is frozen, a
            `GlobalAveragePooling2D` that precedes several such layers is used instead. A subclassed
            model's layers are resolved in its first forward pass.
        weight: The coefficient of the KF terms, or a schedule from `keras.optimizers.schedules`:
            one for all layers, or one for each, as a sequence or by name.
        targets: See `KFModel`.
        output: The name or index of the output whose targets KF uses, or a list with one for each
            of `layers`. Without `layers`, each output in the list gets its own default layer.
        seed: See `KFModel`.
        verbose: Whether to print which layer is selected by default.
        **options: Keyword arguments of `KFRegularization`.

    Returns:
        A `KFModel` that is also an instance of the class of `model`, with the same layers, graph,
        attributes and methods. If `model` is compiled, so is the result, with a new optimizer.

    Raises:
        TypeError: `model` is not a Keras model.
        ValueError: `model` already has KF layers or has no default layer, or `layers`, `weight` or
            an option is invalid.

    Example:
        >>> import keras, kf_keras as kf
        >>> layers = [keras.layers.Dense(64, "relu", name="hidden"), keras.layers.Dense(10)]
        >>> model = kf.regularize(keras.Sequential([keras.Input((784,)), *layers]))
        The returned model has KF on the output of 'hidden'. The original model has no KF.
    """
    _check_not_regularized(model)
    if layers is None and isinstance(weight, Mapping):
        layers = list(weight)
    names, outputs = _pair_layers_with_outputs(layers, output)
    hook_points = [_find_hook_point(model, *pair) for pair in zip(names, outputs, strict=True)]
    sites = [point or name for point, name in zip(hook_points, names, strict=True)]
    if len(set(zip(sites, outputs, strict=True))) < max(len(names), 1):
        raise ValueError(
            f"`layers` must name at least one layer, without duplicates. Received: layers={names}"
        )
    model_output: Any = None if isinstance(output, list | tuple) else output
    attached_layers = []
    for name, hook_point, layer_weight, layer_output in zip(
        names, hook_points, _broadcast_weight(weight, names), outputs, strict=True
    ):
        target_name = hook_point.name if hook_point else (name or "features").replace("/", "_")
        has_own_output = layer_output != model_output
        attached_layer = AttachedKFLayer(
            name,
            layer_weight,
            output=layer_output if has_own_output else None,
            # An unresolved default layer is printed later, when the returned model is first called.
            verbose=verbose and not name and not hook_point,
            name=f"kf_{target_name}_{layer_output}" if has_own_output else f"kf_{target_name}",
            **options,
        )
        if hook_point:
            attached_layer.attach_to_layer(model, hook_point)
        attached_layers.append(attached_layer)
    kf_model = KFModel(model, targets=targets, output=model_output, seed=seed, taps=attached_layers)
    if verbose and layers is None and any(hook_points):
        description = " and ".join(dict.fromkeys(str(point) for point in hook_points if point))
        print(f"The returned model has KF on {description}. The original model has no KF.")
    return kf_model


def strip(model: keras.Model) -> keras.Model:
    """Remove KF from `model`, so that it can be loaded and served without kf_keras.

    Args:
        model: A `KFModel`, or any model that contains KF layers.

    Returns:
        A model of the original class, with the same layers and weights. It is compiled if `model`
        is.

    Raises:
        TypeError: A KF layer is inside a subclassed layer or model.
    """
    stripped_model = _remove_kf(model)
    if any(map(_is_kf_object, list_all_layers(stripped_model))):
        raise TypeError(
            f"'{model.name}' has KF inside a subclassed layer or model, whose code Keras cannot "
            "change. Strip the inner model, or serve this one through `model.export(path)`."
        )
    if stripped_model is not model:
        stripped_model = copy_model_as(stripped_model, type(stripped_model), keep_compiled=False)
        copy_compile_config(model, stripped_model)
    return stripped_model


def _check_not_regularized(model: Any) -> None:
    """Raise unless `model` is a Keras model, not a `KFModel`, whose KF layers are all frozen."""
    if not isinstance(model, KFModel):
        check_model(model)
        if not any(_is_kf_object(layer) and layer.trainable for layer in list_all_layers(model)):
            return
    raise ValueError(
        f"'{model.name}' already has KF layers. Train it as a `KFModel`, "
        "or select other layers with `regularize(strip(model))`."
    )


def _find_hook_point(
    model: keras.Model, name: str | None, output: str | int | None
) -> HookPoint | None:
    """Find the layer `name`, or the default. Return `None` if that needs a forward pass."""
    if name is None:
        return default_layer.find_in_graph(model, output)
    try:
        return HookPoint(find_layer(model, name))
    except ValueError:
        unbuilt_layers = [
            layer
            for layer in [model, *list_all_layers(model)]
            if not layer.built and not is_graph_model(layer)
        ]
        if all(map(default_layer.is_builtin_layer, unbuilt_layers)):
            raise
        return None  # A custom `build` may still create the layer.


def _pair_layers_with_outputs(layers: Any, output: Any) -> tuple[list[Any], list[Any]]:
    """Return the name and the output of each KF layer. The name `None` selects the default."""
    names = [layers] if layers is None or isinstance(layers, str) else list(layers)
    if not isinstance(output, list | tuple):
        return names, [output] * len(names)
    if output and (layers is None or isinstance(layers, str)):
        names *= len(output)
    if len(output) != len(names):
        raise ValueError(
            "`output` must be one output, or a list with one for each of `layers`. "
            f"Received: layers={layers}, output={output}"
        )
    return names, list(output)


def _broadcast_weight(weight: Any, names: list[str]) -> list[Weight]:
    """Return one weight for each of `names`, from a scalar, a sequence or a mapping."""
    if isinstance(weight, Mapping):
        if set(weight) == set(names):
            return [weight[name] for name in names]
    elif not getattr(weight, "ndim", isinstance(weight, Sequence)):
        return [weight] * len(names)
    elif len(weight) == len(names):
        return list(weight)
    raise ValueError(
        f"`weight` must be one number, or one for each of {names}. Received: weight={weight}"
    )


def _remove_kf(layer: Any) -> Any:
    """Unwrap `layer` recursively, and rebuild the graphs that contain KF layers."""
    if isinstance(layer, KFRegularization):
        return _remove_kf(layer.layer)
    if isinstance(layer, KFModel):
        return _remove_kf(layer.without_taps())
    return rebuild_graph(
        layer,
        lambda operation, rebuilt: _remove_kf(operation) if _is_kf_object(operation) else rebuilt,
        _is_kf_object,
    )


def _is_kf_object(layer: Any) -> bool:
    return isinstance(layer, KFRegularization | KFModel)
