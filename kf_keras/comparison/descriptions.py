"""JSON descriptions of data, models and options, which are equal in every process that builds them.

A description omits automatic layer names, addresses and line numbers.
"""

import dis
import enum
import functools
import hashlib
import inspect
import math
import types
import warnings
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import keras
import numpy as np
from keras import tree

from kf_keras.comparison.fingerprints import (
    fingerprint_arrays,
    fingerprint_dataset,
    hash_arrays,
    summarize_weights,
)
from kf_keras.comparison.runner import ExperimentConfig, MethodRunner
from kf_keras.data.batches import is_dataset
from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.graph_copy import is_graph_model
from kf_keras.keras_utils.layer_tree import list_all_layers
from kf_keras.regularization.model import KFModel, list_kf_layers

# These entries of a configuration vary between processes, or have no effect on the scores.
_OMITTED_KEYS = {"name", "shared_object_id", "build_config", "compile_config", "log_dir", "verbose"}
# The code of these packages is identified by name, so that an upgrade does not prevent resuming.
_LIBRARY_PACKAGES = {
    "builtins",
    "jax",
    "keras",
    "keras_hub",
    "kf_keras",
    "numpy",
    "tensorflow",
    "torch",
}
# This limit also ends the recursion through cyclic references.
_MAX_OBJECT_DEPTH = 4


def describe_experiment(config: ExperimentConfig) -> dict[str, Any]:
    """Describe all that determines a run, except its method and its seed.

    Args:
        config: The data and the options that all methods share.

    Returns:
        JSON data, whose keys are mostly the names of the arguments of `compare`.
    """
    validation_set, keras_metric = config.validation_set, config.keras_metric
    fit_defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(keras.Model.fit).parameters.items()
        if parameter.default is not parameter.empty
    }
    fit_options = fit_defaults | config.fit_options
    sample_weight = fit_options["sample_weight"]
    for name in ("x", "y", "sample_weight", "validation_data", "callbacks", "verbose"):
        del fit_options[name]

    x, y, *_ = *config.get_fit_arguments(0), None
    if is_dataset(x):
        steps = fit_options["steps_per_epoch"]
        training_data = fingerprint_dataset(lambda: config.get_fit_arguments(0)[0], steps, "x")
    else:
        training_data = fingerprint_arrays((x, y, sample_weight))
    if is_dataset(dataset := validation_set.data):
        validation_data = fingerprint_dataset(
            lambda: dataset, validation_set.steps, "validation_data"
        )
    else:
        validation_data = fingerprint_arrays(validation_set.data)
    initial_weights = config.get_initial_weights(config.build_baseline, 0)
    return {
        "backend": keras.config.backend(),
        "training_data": training_data,
        "validation_data": validation_data,
        **describe_value(fit_options),
        "callbacks": describe_value(config.callbacks),
        "metric": keras_metric and keras_metric.name,
        "metric_config": keras_metric and describe_value(keras_metric.metric),
        "score": describe_value(config.custom_score),
        "targets": validation_set.target_type,
        "output": validation_set.output,
        "model": describe_model(config.baseline_model, initial_weights),
    }


def describe_method(runner: MethodRunner) -> dict[str, Any]:
    """Describe a method by its KF options, and by its model unless that is the baseline."""
    has_own_model = runner.original_model is not runner.config.baseline_model
    model = runner.original_model
    return {
        "settings": describe_value(runner.kf_options),
        "model": describe_model(model, runner.get_initial_weights(0)) if has_own_model else None,
    }


def describe_model(model: keras.Model, initial_weights: Sequence[np.ndarray]) -> dict[str, Any]:
    """Describe what determines the result of training a model.

    Args:
        model: A built and compiled model, before training.
        initial_weights: Its initial weights for a fixed seed, including any pretrained ones.

    Returns:
        The configuration and the custom code of its layers, their connections, the optimizer, the
        loss and a summary of `initial_weights`.
    """
    layers = dict.fromkeys([model, *list_all_layers(model), *list_kf_layers(model)])
    state = model.kf_state if isinstance(model, KFModel) else None
    return {
        "kf_options": state and [state.target_type, state.target_output, state.seed],
        "layers": [describe_value(layer) for layer in layers],
        "optimizer": describe_value(model.optimizer),
        "loss": describe_value(model.loss),
        "loss_weights": describe_value(
            private_api.get_compile_arguments(model).get("loss_weights")
        ),
        "initial_weights": summarize_weights(initial_weights),
    }


def describe_value(value: Any, depth: int = 0) -> Any:
    """Convert any value to JSON data that differs if the value's configuration or code does.

    Args:
        value: A number, a string, an array, a function, an object, or a structure of those.
        depth: The number of objects and functions that contain `value`.

    Returns:
        Nested dicts, lists, strings, finite numbers, booleans and `None`.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value
    if isinstance(value, Mapping):
        if value.get("class_name") == "__lambda__":  # Keras serializes its file and line number.
            return "lambda"
        return {str(key): describe_value(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_value(item, depth) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((describe_value(item, depth) for item in value), key=str)
    if isinstance(value, slice | range):
        return describe_value([value.start, value.stop, value.step], depth)
    if isinstance(value, bytes | complex | enum.Enum | PurePath):
        return repr(value)
    if isinstance(value, types.ModuleType | type):
        return value.__name__
    if hasattr(value, "__array__") and not isinstance(value, keras.KerasTensor):
        return hash_arrays(value.value if isinstance(value, keras.Variable) else value)
    if depth >= _MAX_OBJECT_DEPTH:
        return type(value).__name__
    if isinstance(value, functools.partial):
        return describe_value([value.func, value.args, value.keywords], depth + 1)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _describe_function(inspect.unwrap(value), depth + 1)
    return _describe_object(value, depth + 1)


def _is_library_code(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARY_PACKAGES


def _is_constant(value: Any) -> bool:
    """Return whether `value` is a setting or data. A list or an object may be a log or a cache."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | int | float | np.generic | np.ndarray | types.FunctionType)


def _describe_function(function: Any, depth: int) -> Any:
    """Describe the code of `function`, and the constants and functions to which it refers."""
    if not hasattr(function, "__code__") or _is_library_code(function):
        return getattr(function, "__name__", type(function).__name__)
    variables = inspect.getclosurevars(function)
    assigned_names = {
        instruction.argval
        for instruction in dis.get_instructions(function)
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    constants = {
        name: value
        for name, value in {**variables.globals, **variables.nonlocals}.items()
        if _is_constant(value) and name not in assigned_names
    }
    return {
        "code": _hash_code(function.__code__),
        "defaults": describe_value([function.__defaults__, function.__kwdefaults__], depth),
        "constants": describe_value(constants, depth),
    }


def _hash_code(code: types.CodeType) -> str:
    """Hash the bytecode, which does not depend on comments, the file name or line numbers."""
    constants = [
        _hash_code(constant) if isinstance(constant, types.CodeType) else describe_value(constant)
        for constant in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:16]


def _describe_object(value: Any, depth: int) -> dict[str, Any]:
    """Describe an object by its class, its configuration and the methods of its custom classes."""
    attributes = getattr(value, "__dict__", {})
    # A configuration has only the name of a function, and a schedule may have no configuration.
    callables = {
        name: attribute
        for name, attribute in attributes.items()
        if isinstance(attribute, keras.optimizers.schedules.LearningRateSchedule)
        or (inspect.isfunction(attribute) and not _is_library_code(attribute))
    }
    methods = {
        f"{base.__name__}.{name}": method
        for base in type(value).__mro__
        if not _is_library_code(base)
        for name, method in vars(base).items()
        if inspect.isfunction(method) and not _is_library_code(method)
    }
    config = _remove_omitted_keys(describe_value(_get_config(value), depth))
    return {"class": type(value).__name__, **config, **describe_value(callables | methods, depth)}


def _get_config(value: Any) -> dict[str, Any]:
    """Return the Keras configuration of `value`, and the constructor arguments that it lacks."""
    if is_graph_model(value):  # `describe_model` lists the layers.
        is_functional = isinstance(value, keras.Function)
        return {"graph": _describe_graph(value)} if is_functional else {}
    parameters = getattr(getattr(type(value).__init__, "__code__", None), "co_varnames", ())
    attributes = getattr(value, "__dict__", {})
    arguments = {name: item for name, item in attributes.items() if name in parameters}
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns about saving a lambda.
            config = dict(value.get_config())
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return arguments  # The object is not serializable, which `compare` does not require.
    return config if _is_library_code(type(value)) else arguments | config


def _describe_graph(graph: keras.Function) -> list[Any]:
    """List each call's operation and arguments, with symbolic tensors numbered in graph order."""
    tensor_indices: dict[int, int] = {}

    def describe_argument(argument: Any) -> Any:
        if not isinstance(argument, keras.KerasTensor):
            return argument
        return f"tensor {tensor_indices.setdefault(id(argument), len(tensor_indices))}"

    return [
        [
            type(operation).__name__ if isinstance(operation, keras.Layer) else operation,
            tree.map_structure(describe_argument, [arguments, outputs]),
        ]
        for operation, arguments, outputs in private_api.list_graph_calls(graph)
    ]


def _remove_omitted_keys(config: Any) -> Any:
    if isinstance(config, list):
        return list(map(_remove_omitted_keys, config))
    if not isinstance(config, dict):
        return config
    return {
        key: _remove_omitted_keys(item) for key, item in config.items() if key not in _OMITTED_KEYS
    }
