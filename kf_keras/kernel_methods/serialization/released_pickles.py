"""Opens the estimator pickles of release 0.6.0, which name private modules, classes and attributes.

Every string in this module is stored data: either a name in release 0.6.0, or a key of format
version 1 in `stored_state`. None of them may change when the source is renamed. Unpickled private
objects are read only through `vars` or by index, so they do not depend on the current classes.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import numpy as np

type _Converter = Callable[[Any], dict[str, Any]]
"""Converts one released value to entries of the stored state."""


class _ReleasedObject:
    """Receives the attributes of a released dataclass."""


class _ReleasedTuple(tuple[Any, ...]):
    """Receives the fields of a released named tuple."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


# The class that substitutes for each released one. `None` is the public estimator of that name.
_RELEASED_CLASSES: dict[str, type | None] = {
    "kf_keras.kernel_methods.direct:KernelRidge": None,
    "kf_keras.kernel_methods.direct:NystromRidge": None,
    "kf_keras.kernel_methods.direct:RandomFeaturesRidge": None,
    "kf_keras.kernel_methods.falkon:Falkon": None,
    "kf_keras.kernel_methods.falkon:LogisticFalkon": None,
    "kf_keras.kernel_methods.kernel_flow:KernelFlow": None,
    "kf_keras.kernel_methods.nonparametric_flow:NonparametricKernelFlow": None,
    "kf_keras.kernel_methods.learned:KFClassifier": None,
    "kf_keras.kernel_methods.learned:KFRegressor": None,
    "kf_keras.kernel_methods._column_map:ColumnMap": _ReleasedTuple,
    "kf_keras.kernel_methods._column_map:Stretch": _ReleasedTuple,
    "kf_keras.kernel_methods._encoding:Encoding": _ReleasedTuple,
    "kf_keras.kernel_methods._importances:ByColumn": np.ndarray,
    "kf_keras.kernel_methods._importances:Shuffling": _ReleasedObject,
    "kf_keras.kernel_methods._map_learning:Learned": _ReleasedTuple,
    "kf_keras.kernel_methods._uncertainty:Calibration": _ReleasedTuple,
    "kf_keras.solvers.basis:Centers": _ReleasedObject,
    "kf_keras.solvers.basis:Cosines": _ReleasedObject,
    "kf_keras.tables:Columns": _ReleasedObject,
}

# For each record, the stored key of each released tuple index or attribute name.
_RECORD_KEYS: dict[str, dict[Any, str]] = {
    "center_basis": {"kernel": "kernel", "origin": "origin", "points": "centers"},
    "fourier_basis": {name: name for name in ("kernel", "origin", "frequencies", "phases")},
    "schema": {"names": "column_names", "categories": "column_categories"},
    "feature_encoding": {
        0: "column_indices",
        1: "lower_edges",
        2: "inverse_widths",
        3: "upper_limits",
        4: "missing_values",
        5: "feature_means",
    },
    "linear_map": {0: "warp_slopes", 1: "indicator_scales", 2: "mixing_matrix", 3: "bin_scales"},
    "feature_map": {0: "feature_encoding", 1: "linear_map", 2: "output_indices"},
    "importance_sample": {"column_map": "feature_map", "n_held": "held_out_count"}
    | {name: name for name in ("ridge", "values", "targets", "weights")},
    "probability_calibration": {0: "score_scale", 1: "log_scale", 2: "class_biases"},
}


def _convert_value(key: str, released_value: Any) -> Any:
    """Return `released_value` as the record `key`, or unchanged if there is no such record."""
    if key not in _RECORD_KEYS:
        return released_value
    fields = released_value if isinstance(released_value, tuple) else vars(released_value)
    return {"record": key} | {
        stored_key: _convert_value(stored_key, fields[released_key])
        for released_key, stored_key in _RECORD_KEYS[key].items()
    }


def _convert_basis(basis: Any) -> dict[str, Any]:
    record_name = "fourier_basis" if "phases" in vars(basis) else "center_basis"
    return {"basis": _convert_value(record_name, basis)}


def _make_converter(key: str) -> _Converter:
    """Return a converter that stores a released value under `key`."""
    return lambda released_value: {key: _convert_value(key, released_value)}


# The converter of each attribute that is not public. Public attributes have kept their names.
_KERNEL_MODEL_CONVERTERS: dict[str, _Converter] = {"basis_": _convert_basis}
_REGRESSOR_CONVERTERS: dict[str, _Converter] = {"_is_flat": _make_converter("has_1d_targets")}
_TABULAR_CONVERTERS: dict[str, _Converter] = {
    "_basis": _convert_basis,
    "_table": _make_converter("schema"),
    "_learned": lambda result: _make_converter("feature_map")(result[0]),
    "_shuffling": _make_converter("importance_sample"),
}
_INTERVAL_CONVERTERS: dict[str, _Converter] = {
    "_held_out": lambda pair: {"residuals": pair[0], "residual_weights": pair[1]}
}
_ATTRIBUTE_CONVERTERS: dict[str | None, dict[str, _Converter]] = {
    "KernelRidge": _KERNEL_MODEL_CONVERTERS | _REGRESSOR_CONVERTERS,
    "RandomFeaturesRidge": _KERNEL_MODEL_CONVERTERS | _REGRESSOR_CONVERTERS,
    "NystromRidge": _KERNEL_MODEL_CONVERTERS | _REGRESSOR_CONVERTERS,
    "Falkon": _KERNEL_MODEL_CONVERTERS | _REGRESSOR_CONVERTERS,
    "LogisticFalkon": _KERNEL_MODEL_CONVERTERS,
    "NonparametricKernelFlow": {"_origin": _make_converter("origin")},
    "KFRegressor": _TABULAR_CONVERTERS | _REGRESSOR_CONVERTERS | _INTERVAL_CONVERTERS,
    "KFClassifier": _TABULAR_CONVERTERS
    | {"_calibration": _make_converter("probability_calibration")},
}


def migrate_state(
    class_name: str | None, released_state: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert the `__dict__` of a released estimator.

    Args:
        class_name: The public class that the estimator is an instance of.
        released_state: Its unpickled attributes.

    Returns:
        The private attributes as stored state of format version 1, and the other attributes.
    """
    fitted_state: dict[str, Any] = {}
    attributes = dict(released_state)
    for attribute, convert_attribute in _ATTRIBUTE_CONVERTERS.get(class_name, {}).items():
        if attribute in attributes:
            fitted_state |= convert_attribute(attributes.pop(attribute))
    return fitted_state, attributes


def register_released_names(public_module: ModuleType) -> None:
    """Make each released class path resolvable, where its module or its class no longer exists.

    Pickle imports `kf_keras.kernel_methods`, which calls this, before it resolves any such path.

    Args:
        public_module: The module that exports the estimators.
    """
    for class_path, substitute in _RELEASED_CLASSES.items():
        module_name, class_name = class_path.split(":")
        namespace = vars(_import_or_create_module(module_name))
        namespace.setdefault(class_name, substitute or getattr(public_module, class_name))


def _import_or_create_module(name: str) -> ModuleType:
    """Import the module `name`, or add an empty one to `sys.modules` if it does not exist."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the module exists, but its import failed
            raise
    sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    return sys.modules[name]
