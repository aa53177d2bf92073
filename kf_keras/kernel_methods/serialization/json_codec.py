"""Converts an estimator to JSON values and numeric arrays, and back.

A value that JSON cannot represent becomes `{"$type": ..., "value": ...}`. Decoding constructs only
the types that this module lists, so a file cannot name a module or a callable.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from kf_keras import kernels
from kf_keras.kernel_methods.serialization import stored_state

_TYPE_KEY = "$type"
_BIT_GENERATORS = {
    "MT19937": np.random.MT19937,
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}


def encode_value(value: Any, store_array: Callable[[np.ndarray], str]) -> Any:
    """Convert `value` to JSON values.

    Args:
        value: An estimator, or any part of its parameters or fitted state.
        store_array: Stores an array that holds no objects, and returns its name.

    Returns:
        Nested dicts, lists and scalars, in which each numeric array is replaced by its name.

    Raises:
        TypeError: A value has a type that only pickle can store.
        ValueError: A kernel is not one of `kf_keras.kernels`.
    """

    def encode_item(item: Any) -> Any:
        return encode_value(item, store_array)

    def add_type_tag(type_name: str, content: Any) -> dict[str, Any]:
        return {_TYPE_KEY: type_name, "value": content}

    match value:
        case float() if not math.isfinite(value):
            return add_type_tag("float", str(float(value)))
        case None | bool() | int() | float() | str():
            return value
        case list():
            return list(map(encode_item, value))
        case dict() if all(isinstance(key, str) and key != _TYPE_KEY for key in value):
            return {key: encode_item(item) for key, item in value.items()}
        case tuple():
            return add_type_tag("tuple", encode_item(list(value)))
        case np.dtype():
            return add_type_tag("dtype", value.name)
        case np.generic():
            return add_type_tag("scalar", store_array(np.asarray(value)))
        case np.ndarray() if value.dtype.hasobject:
            return add_type_tag("object_array", encode_item(value.tolist()))
        case np.ndarray():
            return add_type_tag("array", store_array(value))
        case np.random.Generator():
            return add_type_tag("generator", encode_item(value.bit_generator.state))
        case np.random.RandomState():
            return add_type_tag("random_state", encode_item(value.get_state(legacy=False)))
        case kernels.Kernel():
            return add_type_tag("kernel", kernels.to_config(value))
        case BaseEstimator() if class_name := stored_state.find_exact_class_name(value):
            fitted_state, _ = stored_state.extract_state(value)
            parameters = value.get_params(deep=False)
            content = {"class": class_name, "parameters": parameters, "fitted": fitted_state}
            return add_type_tag("estimator", encode_item(content))
        case _ if hasattr(value, "__array__"):  # such as a data frame passed as `centers`
            return encode_item(np.asarray(value))
    raise TypeError(
        "An estimator file can contain only the classes of kf_keras.kernel_methods, arrays and "
        "built-in values; use pickle for other types, such as a subclass. "
        f"Received: {type(value).__name__}"
    )


def decode_value(encoded: Any, read_array: Callable[[str], np.ndarray]) -> Any:
    """Invert `encode_value`.

    Args:
        encoded: JSON values.
        read_array: Returns the array that was stored under a name.

    Returns:
        The value that was encoded.

    Raises:
        KeyError, TypeError, ValueError: `encode_value` cannot have produced `encoded`.
    """
    if isinstance(encoded, list):
        return [decode_value(item, read_array) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    decoded = {key: decode_value(item, read_array) for key, item in encoded.items()}
    if _TYPE_KEY not in decoded:
        return decoded
    decoders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tuple": tuple,
        "dtype": np.dtype,
        "scalar": lambda name: read_array(name)[()],
        "object_array": lambda items: np.array(items, dtype=object),
        "array": read_array,
        "generator": lambda state: np.random.Generator(_make_bit_generator(state)),
        "random_state": _make_random_state,
        "kernel": kernels.from_config,
        "estimator": _make_estimator,
    }
    return decoders[decoded[_TYPE_KEY]](decoded["value"])


def _make_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    bit_generator = _BIT_GENERATORS[state["bit_generator"]]()
    bit_generator.state = state
    return bit_generator


def _make_random_state(state: Any) -> np.random.RandomState:
    random_state = np.random.RandomState(_make_bit_generator(state))
    random_state.set_state(state)  # also restores the cached Gaussian variate
    return random_state


def _make_estimator(content: dict[str, Any]) -> Any:
    estimator = stored_state.get_estimator_class(content["class"])(**content["parameters"])
    stored_state.restore_state(estimator, content["fitted"])
    return estimator
