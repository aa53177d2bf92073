"""Shallow model copies, which share the layers but have a different class and optimizer."""

import copy
import functools
import inspect
import types
from collections import OrderedDict
from typing import Any

import keras

from kf_keras.keras_utils import private_api


def copy_model_as(
    model: keras.Model, model_class: type[keras.Model], keep_compiled: bool = True
) -> Any:
    """Create a shallow copy of a model, without rebuilding or modifying its graph or layers.

    Args:
        model: Any Keras model, built or not.
        model_class: The class of the copy: that of `model`, a subclass of it, or a base class that
            needs no further attributes.
        keep_compiled: Whether to compile the copy, with new optimizers, if `model` is compiled.

    Returns:
        An instance of `model_class` with the attributes of `model`.
    """
    model_copy = keras.Layer.__new__(model_class)
    # Keras wraps a few methods, such as `build`, separately for each instance.
    method_wrappers = {
        name: value
        for name, value in vars(model_copy).items()
        if isinstance(value, types.FunctionType)
    }
    _transfer_state(model, model_copy, overrides=method_wrappers)
    if not model.built:
        _delegate_build(model, model_copy, method_wrappers)
    if keep_compiled:
        copy_compile_config(model, model_copy)
    return model_copy


def _transfer_state(model: keras.Model, model_copy: keras.Model, overrides: dict[str, Any]) -> None:
    """Assign the attributes of `model`, except its compile state, and then `overrides`."""
    vars(model_copy).update(_copy_attributes(model, model_copy))
    private_api.reset_compile_state(model_copy)
    vars(model_copy).pop("optimizer", None)
    vars(model_copy).update(overrides)
    if model.built:
        private_api.register_parameters(model_copy)


def _copy_attributes(model: keras.Model, model_copy: keras.Model) -> dict[str, Any]:
    """Return the attributes of `model`, with its methods rebound to `model_copy`.

    If `model` is built, the containers in which Keras tracks its state are copied too.
    """
    tracker = private_api.get_tracker(model)
    copies_by_id: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is model:
            return types.MethodType(value.__func__, model_copy)
        if not model.built:  # Share the containers, because both models need what `build` adds.
            return value
        if id(value) in copies_by_id:
            return copies_by_id[id(value)]
        if value is tracker:
            value_copy = copy.copy(tracker)
            vars(value_copy).update(copy_value(vars(tracker)))
        elif type(value) in (dict, OrderedDict):
            value_copy = type(value)((key, copy_value(item)) for key, item in value.items())
        elif type(value) in (list, tuple, set):
            value_copy = type(value)(map(copy_value, value))
        else:
            return value
        copies_by_id[id(value)] = value_copy
        return value_copy

    return {name: copy_value(value) for name, value in vars(model).items()}


def _delegate_build(
    model: keras.Model, model_copy: keras.Model, method_wrappers: dict[str, Any]
) -> None:
    """Make `model_copy.build` build `model`, and then copy its state.

    A model may create layers in `build`, so building both would give them different layers.
    """

    @functools.wraps(method_wrappers["build"])
    def build(*args: Any, **kwargs: Any) -> None:
        if not model.built:
            model.build(*args, **kwargs)
        modified_attributes = {
            name: value
            for name, value in vars(model_copy).items()
            if name not in initial_attributes or value is not initial_attributes[name]
        }
        _transfer_state(model, model_copy, modified_attributes | method_wrappers | {"built": True})

    initial_attributes = dict(vars(model_copy))
    vars(model_copy)["build"] = build


def copy_compile_config(source: keras.Model, target: keras.Model) -> None:
    """Compile `target` with the losses and metrics of `source`, and clones of its optimizers.

    `target` is left unchanged if `source` is not compiled.

    Args:
        source: The model whose `compile` arguments are read.
        target: The model to compile.
    """
    if not (arguments := private_api.get_compile_arguments(source)):
        return
    # An overridden `compile` has already stored its state, including any further optimizers, in
    # attributes.
    extra_optimizers = {
        name: clone_optimizer(value)
        for name, value in vars(source).items()
        if isinstance(value, keras.Optimizer) and name != "optimizer"
    }
    vars(target).update(extra_optimizers)
    optimizer = arguments["optimizer"] and clone_optimizer(arguments["optimizer"])
    keras.Model.compile(target, **arguments | {"optimizer": optimizer})


def clone_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Create an optimizer with the same settings and no state.

    Args:
        optimizer: The optimizer to clone. It need not be serializable.

    Returns:
        An unbuilt optimizer, which has the same exclusions from weight decay. It shares a learning
        rate that is a schedule or a function.
    """
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return type(optimizer)(
            clone_optimizer(optimizer.inner_optimizer),
            initial_scale=optimizer.initial_scale,
            dynamic_growth_steps=optimizer.dynamic_growth_steps,
            name=optimizer.name,
        )
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        optimizer_map = _clone_optimizer_map(private_api.get_optimizer_map(optimizer))
        return type(optimizer)(optimizer_map, optimizer.loss_scale_factor, name=optimizer.name)
    # A custom optimizer trains without overriding `get_config`, which then omits its arguments.
    parameter_names = inspect.signature(type(optimizer).__init__).parameters.keys()
    arguments = {name: vars(optimizer)[name] for name in parameter_names & vars(optimizer).keys()}
    clone = type(optimizer).from_config(arguments | private_api.get_optimizer_config(optimizer))
    vars(clone).update(private_api.get_weight_decay_exclusions(optimizer))
    return clone


def _clone_optimizer_map(optimizer_map: Any) -> Any:
    """Clone the `optimizer_map` of a `MultiOptimizer`, cloning each optimizer only once."""
    get_clone = functools.cache(clone_optimizer)
    if not isinstance(optimizer_map, keras.optimizers.OptimizerMap):
        return lambda variable: get_clone(optimizer_map(variable))
    clones = {pattern: get_clone(optimizer) for pattern, optimizer in optimizer_map.items()}
    return keras.optimizers.OptimizerMap(get_clone(optimizer_map.default_optimizer), clones)
