"""An estimator's fitted state under stable names, which estimator files and pickles both contain.

In each table, the keys are the stored format and must never change. The values name the classes
and attributes of this source tree, and must be updated when those are renamed.

An instance of a private class is stored as a record: a dict with its fields, and with the name of
the record under the key "record".
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from kf_keras.solvers.basis import CenterBasis, FourierBasis
from kf_keras.tables.coercion import ColumnType
from kf_keras.tables.schema import Columns
from kf_keras.tables.untyped import UNTYPED

FORMAT_VERSION = 2
PUBLIC_MODULE = "kf_keras.kernel_methods"

# The `tabular` package imports this module, so it adds its classes with `register_record`.
_RECORD_CLASSES: dict[str, type] = {
    "center_basis": CenterBasis,
    "fourier_basis": FourierBasis,
    "schema": Columns,
    "column_type": ColumnType,
}
_RECORD_FIELDS = {
    "center_basis": {"kernel": "kernel", "origin": "origin", "centers": "points"},
    "fourier_basis": {
        "kernel": "kernel",
        "origin": "origin",
        "frequencies": "frequencies",
        "phases": "phases",
    },
    "schema": {"column_names": "names", "column_categories": "categories", "column_types": "types"},
    "column_type": {"name": "name", "float_bits": "float_bits", "convention": "convention"},
    "feature_encoding": {
        "column_indices": "column_indices",
        "lower_edges": "lower_edges",
        "inverse_widths": "inverse_widths",
        "upper_limits": "upper_limits",
        "missing_values": "fill_values",
        "feature_means": "feature_means",
    },
    "linear_map": {
        "warp_slopes": "warp_slopes",
        "indicator_scales": "indicator_scales",
        "mixing_matrix": "mixing_matrix",
        "bin_scales": "bin_scales",
    },
    "feature_map": {
        "feature_encoding": "encoding",
        "linear_map": "linear_map",
        "output_indices": "output_indices",
    },
    "importance_sample": {
        "feature_map": "feature_map",
        "ridge": "ridge",
        "values": "values",
        "targets": "targets",
        "weights": "weights",
        "held_out_count": "n_held_out",
    },
    "probability_calibration": {
        "score_scale": "score_scale",
        "log_scale": "log_scale",
        "class_biases": "class_biases",
    },
}

_OPTIONAL_FIELDS = {
    "feature_names": "feature_names_in_",
    "output_config": "_sklearn_output_config",
}
_COMMON_FIELDS = {"feature_count": "n_features_in_", "kernel": "kernel_"}
_EXPANSION_FIELDS = _COMMON_FIELDS | {
    "penalty": "penalty_",
    "coefficients": "coef_",
    "intercept": "intercept_",
}
_KERNEL_MODEL_FIELDS = _EXPANSION_FIELDS | {"basis": "basis_"}
_NYSTROM_FIELDS = _KERNEL_MODEL_FIELDS | {"engine": "engine_", "dtype": "dtype_"}
_ITERATIVE_FIELDS = _NYSTROM_FIELDS | {"iteration_count": "n_iter_", "residual": "residual_"}
_FLOW_FIELDS = _COMMON_FIELDS | {"loss_curve": "loss_curve_"}
_TABULAR_FIELDS = _EXPANSION_FIELDS | {
    "loss_curve": "loss_curve_",
    "schema": "_schema",
    "calendar_features": "_calendar_features",
    "feature_map": "_feature_map",
    "output_feature_count": "_n_features_out",
    "basis": "_basis",
    "importance_sample": "_permutation_importance",
}
_REGRESSOR_FIELDS = {"has_1d_targets": "_has_1d_targets"}
_CLASSIFIER_FIELDS = {"classes": "classes_"}
_INTERVAL_FIELDS = {"residuals": "_held_out_residuals", "residual_weights": "_held_out_weights"}

# The attributes that `fit` sets, for each class that `PUBLIC_MODULE` exports.
_FITTED_FIELDS = {
    "KernelRidge": _KERNEL_MODEL_FIELDS | _REGRESSOR_FIELDS,
    "RandomFeaturesRidge": _KERNEL_MODEL_FIELDS | _REGRESSOR_FIELDS,
    "NystromRidge": _NYSTROM_FIELDS | _REGRESSOR_FIELDS,
    "Falkon": _ITERATIVE_FIELDS | _REGRESSOR_FIELDS,
    "LogisticFalkon": _ITERATIVE_FIELDS | _CLASSIFIER_FIELDS,
    "KernelFlow": _FLOW_FIELDS | {"length_scales": "length_scales_", "regressor": "regressor_"},
    "NonparametricKernelFlow": _FLOW_FIELDS
    | {"origin": "_origin", "centers": "centers_", "coefficients": "coef_"},
    "KFRegressor": _TABULAR_FIELDS | _REGRESSOR_FIELDS | _INTERVAL_FIELDS,
    "KFClassifier": _TABULAR_FIELDS
    | _CLASSIFIER_FIELDS
    | {"probability_calibration": "_calibration"},
}


def register_record[T: type](record_name: str) -> Callable[[T], T]:
    """Create a class decorator, after which instances of the class are stored as records.

    Args:
        record_name: A key of `_RECORD_FIELDS`. The class must accept the attributes that are listed
            there as keyword arguments.

    Returns:
        A decorator that returns the class unchanged.
    """

    def add_record_class(record_class: T) -> T:
        _RECORD_CLASSES[record_name] = record_class
        return record_class

    return add_record_class


def get_estimator_class(class_name: str) -> type:
    """Return the estimator class that is stored as `class_name`.

    Raises:
        ValueError: `class_name` is not the name of a public estimator.
    """
    if class_name not in _FITTED_FIELDS:
        raise ValueError(
            f"The estimator class must be one of {list(_FITTED_FIELDS)}. "
            f"Received: class_name={class_name!r}"
        )
    return getattr(importlib.import_module(PUBLIC_MODULE), class_name)


def find_class_name(estimator: Any) -> str | None:
    """Return the name of the public class that `estimator` is an instance of, if there is one."""
    matches = (name for name in _FITTED_FIELDS if isinstance(estimator, get_estimator_class(name)))
    return next(matches, None)


def find_exact_class_name(estimator: Any) -> str | None:
    """Return `find_class_name(estimator)`, or `None` for an instance of a subclass."""
    class_name = find_class_name(estimator)
    return class_name if class_name and type(estimator) is get_estimator_class(class_name) else None


def check_version(version: int, source: str) -> None:
    """Raise a `ValueError` that names `source` if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, which is newer than version {FORMAT_VERSION} "
            "of this release. Upgrade kf-keras to load it."
        )


def list_missing_fields(estimator: Any) -> list[str]:
    """Return the stored names of the attributes that `fit` sets and `estimator` lacks."""
    fields = _FITTED_FIELDS[str(find_class_name(estimator))]
    return [key for key, attribute in fields.items() if attribute not in vars(estimator)]


def extract_state(estimator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the attributes of an estimator into its fitted state and the rest.

    Args:
        estimator: A fitted or unfitted estimator.

    Returns:
        The fitted state by stored name, and all other attributes by attribute name.
    """
    attributes = dict(vars(estimator))
    fitted_state = {
        key: _convert_to_record(attributes.pop(attribute))
        for key, attribute in _get_fields(estimator).items()
        if attribute in attributes
    }
    return fitted_state, attributes


def restore_state(estimator: Any, fitted_state: dict[str, Any]) -> None:
    """Set the fitted attributes of an estimator.

    Args:
        estimator: The estimator to modify.
        fitted_state: The first result of `extract_state`.

    Raises:
        KeyError: `fitted_state` has an unknown key or record, or a record lacks a field.
    """
    fields, fitted_state = _get_fields(estimator), _migrate_version_1(fitted_state)
    vars(estimator).update(
        {fields[key]: _convert_from_record(value) for key, value in fitted_state.items()}
    )


def _migrate_version_1(fitted_state: dict[str, Any]) -> dict[str, Any]:
    """Give a schema without column types the type that encodes tables as version 1 did."""
    schema = fitted_state.get("schema")
    if schema is None or "column_types" in schema:
        return fitted_state
    column_types = (UNTYPED,) * len(schema["column_categories"])
    return fitted_state | {
        "schema": schema | {"column_types": column_types},
        "calendar_features": (),
    }


def _get_fields(estimator: Any) -> dict[str, str]:
    """Return the attribute name for each stored key of the class of `estimator`."""
    return _FITTED_FIELDS.get(str(find_class_name(estimator)), {}) | _OPTIONAL_FIELDS


def _convert_to_record(value: Any) -> Any:
    """Return `value` as a record, or unchanged if its class is not in `_RECORD_CLASSES`."""
    if type(value) is tuple:
        return tuple(map(_convert_to_record, value))
    for record_name, record_class in _RECORD_CLASSES.items():
        if type(value) is record_class:
            return {"record": record_name} | {
                key: _convert_to_record(getattr(value, attribute))
                for key, attribute in _RECORD_FIELDS[record_name].items()
            }
    return value


def _convert_from_record(value: Any) -> Any:
    """Invert `_convert_to_record`."""
    if type(value) is tuple:
        return tuple(map(_convert_from_record, value))
    if not (isinstance(value, dict) and "record" in value):
        return value
    record_name = value["record"]
    attributes = {
        attribute: _convert_from_record(value[key])
        for key, attribute in _RECORD_FIELDS[record_name].items()
    }
    if record_name == "schema":
        return _make_empty_table(**attributes)
    return _RECORD_CLASSES[record_name](**attributes)


def _make_empty_table(names: Any, categories: Any, types: Any) -> Columns:
    return Columns(np.empty((0, len(categories))), names, categories, types)
