"""The JSON format of a calibration. Its keys are fixed, and independent of the attribute names."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kf_keras import kernels
from kf_keras.tables.untyped import UNTYPED
from kf_keras.two_sample.calibration.legacy import (
    LEGACY_VERSIONS,
    KernelOnlyNull,
    LegacyCalibration,
)
from kf_keras.two_sample.calibration.state import NULL_TYPES, Calibration, ToyJob
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.reference.parameters import FittedParameters
from kf_keras.two_sample.reference.serial_dependence import SerialDependence
from kf_keras.two_sample.significance import N_SCANS, Null
from kf_keras.utils.atomic_write import write_atomically

_FORMAT_NAME = "kf_keras.NPLM"
_READABLE_VERSIONS = (*LEGACY_VERSIONS, 3, 4, Calibration.format_version)
_LAST_UNTYPED_VERSION = 4


def _replace_infinity(value: float) -> float | None:
    """Return `None` in place of infinity, which JSON cannot represent."""
    return value if value < math.inf else None


def write_calibration(
    path: Path, inputs: ReferenceInputs, parameters: FittedParameters, calibration: Calibration
) -> None:
    """Write a calibration file atomically.

    Args:
        path: The output file.
        inputs: The reference, of which only a fingerprint is stored.
        parameters: The fitted hyperparameters.
        calibration: The calibration.
    """
    nulls, dependence = calibration.nulls, parameters.serial_dependence
    statistics, scans = np.vstack([null.statistics for null in nulls]), None
    if nulls[0].scans is not None:
        scans = np.vstack([np.asarray(null.scans) for null in nulls]).tolist()
    is_typed = UNTYPED not in inputs.columns.types
    version = calibration.format_version
    content = {
        "format": _FORMAT_NAME,
        "version": version if is_typed else min(version, _LAST_UNTYPED_VERSION),
        "reference_sha256": inputs.compute_fingerprint(),
        "kernels": [kernels.to_config(kernel) for kernel in parameters.kernels],
        "centers": parameters.center_indices.tolist(),
        "scale": None if parameters.scale is None else parameters.scale.tolist(),
        "reach": _replace_infinity(parameters.max_center_distance),
        "penalty": parameters.penalty,
        "newton_steps": parameters.newton_steps,
        "first_pooled": parameters.pool_start,
        "order": dependence
        and {"memory": dependence.autocorrelation_time, "is_arranged": dependence.is_sorted},
        "kind": calibration.null_type,
        "expected": calibration.sizes[-1],
        "sizes": calibration.sizes,
        "is_poisson": calibration.is_poisson,
        "n_toys": calibration.n_toys,
        "seed": calibration.seed,
        "jobs": [[job.seed, job.n_toys] for job in calibration.jobs],
        "left_out": calibration.excluded_indices.tolist(),
        "statistics": np.where(np.isnan(statistics), np.array(None), statistics).tolist(),
        "scans": scans,
        "joint_share": nulls[0].joint_share,
        "n_blocks": _replace_infinity(nulls[0].n_blocks),
    }
    if is_typed:
        content["column_types"] = [column_type.name for column_type in inputs.columns.types]
    with write_atomically(path) as file:
        file.write(json.dumps(content, allow_nan=False).encode() + b"\n")


def _parse_parameters(content: dict[str, Any]) -> FittedParameters:
    order = content["order"]
    return FittedParameters(
        kernels=tuple(kernels.from_config(config) for config in content["kernels"]),
        center_indices=np.array(content["centers"], dtype=int),
        scale=None if content["scale"] is None else np.array(content["scale"], dtype=float),
        max_center_distance=float(content["reach"] or math.inf),
        penalty=float(content["penalty"]),
        newton_steps=int(content["newton_steps"]),
        pool_start=int(content["first_pooled"]),
        serial_dependence=order and SerialDependence(order["memory"], order["is_arranged"]),
    )


def _parse_nulls(content: dict[str, Any], statistics: np.ndarray) -> tuple[Null, ...]:
    """Split the toys of a file of version 3 or later into one `Null` for each size."""
    n_sizes = len(content["sizes"])
    scans = np.array(content["scans"], dtype=float).reshape(len(statistics), N_SCANS)
    joint_share, n_blocks = float(content["joint_share"]), float(content["n_blocks"] or math.inf)
    return tuple(
        Null(size_statistics, size_scans, joint_share, n_blocks)
        for size_statistics, size_scans in zip(
            np.split(statistics, n_sizes), np.split(scans, n_sizes), strict=True
        )
    )


def _parse_content(content: dict[str, Any]) -> tuple[FittedParameters, Calibration]:
    if content["version"] < 4:  # These versions have one size and one job.
        job = [content["seed"], content["n_toys"]]
        content = content | {"sizes": [content["expected"]], "jobs": [job]}
    if content["kind"] not in NULL_TYPES:
        raise ValueError(f"unknown null type {content['kind']!r}")
    statistics = np.array(content["statistics"], dtype=float).reshape(-1, len(content["kernels"]))
    calibration_class: type[Calibration]
    nulls: tuple[Null, ...]
    if content["version"] in LEGACY_VERSIONS:
        content = LegacyCalibration.migrate_content(content)
        calibration_class, nulls = LegacyCalibration, (KernelOnlyNull(statistics),)
    else:
        calibration_class, nulls = Calibration, _parse_nulls(content, statistics)
    return _parse_parameters(content), calibration_class(
        null_type=content["kind"],
        sizes=tuple(map(float, content["sizes"])),
        is_poisson=bool(content["is_poisson"]),
        seed=int(content["seed"]),
        jobs=tuple(ToyJob(int(seed), int(n_toys)) for seed, n_toys in content["jobs"]),
        excluded_indices=np.array(content["left_out"], dtype=int),
        nulls=nulls,
    )


@contextmanager
def _wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert the errors that malformed content causes to a `ValueError` that names `path`."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"Cannot parse the calibration file {path} ({type(error).__name__}: {error}). "
            "Recalibrate and save it again."
        ) from error


def _read_content(path: Path) -> dict[str, Any]:
    """Parse a calibration file, and check its format name and version."""
    with _wrap_parse_errors(path):
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT_NAME:
            raise ValueError(f"the format is {content['format']!r}, not {_FORMAT_NAME!r}")
        version = content["version"]
    if version not in _READABLE_VERSIONS:
        raise ValueError(
            f"{path} has format version {version}, and this kf_keras reads versions up to "
            f"{Calibration.format_version}. Upgrade kf_keras."
        )
    return content


def has_typed_schema(path: Path) -> bool:
    """Return the `is_typed` with which the reference of the calibration `path` was read."""
    return _read_content(path)["version"] > _LAST_UNTYPED_VERSION


def read_calibration(path: Path, inputs: ReferenceInputs) -> tuple[FittedParameters, Calibration]:
    """Read a calibration file of any supported version.

    Args:
        path: The file.
        inputs: The reference, which must be the one that the file was calibrated on.

    Returns:
        The fitted hyperparameters and the calibration.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file is malformed, has an unsupported version, or belongs to a different
            reference.
    """
    content = _read_content(path)
    with _wrap_parse_errors(path):
        parameters, calibration = _parse_content(content)
        fingerprint = content["reference_sha256"]
        stored_types = content.get("column_types", [])
    if fingerprint != inputs.compute_fingerprint():
        type_changes = "".join(
            f" Column {key!r} had the type {stored_type!r}, and now has {type_name!r}."
            for (key, type_name), stored_type in zip(
                inputs.columns.get_type_names().items(), stored_types, strict=False
            )
            if type_name != stored_type
        )
        raise ValueError(
            f"{path} was calibrated on another reference. Pass the same rows, columns and weights "
            f"in the same order, and the same nuisances, or recalibrate.{type_changes}"
        )
    return parameters, calibration
