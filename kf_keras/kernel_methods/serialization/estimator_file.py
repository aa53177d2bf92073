"""The estimator file: a ZIP archive of one JSON document and `.npy` arrays, with no pickle."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from kf_keras.kernel_methods.serialization import stored_state
from kf_keras.kernel_methods.serialization.json_codec import decode_value, encode_value
from kf_keras.utils.atomic_write import write_atomically

_DOCUMENT_NAME = "estimator.json"
_FORMAT_NAME = "kf_keras.estimator"
_ZIP_SIGNATURE = b"PK\x03\x04"
_PARSE_ERRORS = (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError)


def write_estimator(estimator: Any, path: Path) -> None:
    """Write `estimator` to `path` atomically. See `StorableEstimator.save`."""
    arrays: dict[int, tuple[str, np.ndarray]] = {}

    def store_array(array: np.ndarray) -> str:
        """Return the name of `array` in the archive. An array that occurs twice is stored once."""
        return arrays.setdefault(id(array), (f"array_{len(arrays)}", array))[0]

    document = {
        "format": _FORMAT_NAME,
        "version": stored_state.FORMAT_VERSION,
        "estimator": encode_value(estimator, store_array),
    }
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_DOCUMENT_NAME, json.dumps(document, indent=1, allow_nan=False))
        for name, array in arrays.values():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_estimator(path: Path) -> Any:
    """Return the estimator in the file `path`. See `load_estimator`."""
    with path.open("rb") as file:
        if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
            raise ValueError(
                f"{path} is not an estimator file: it is not a ZIP archive. `load_estimator` reads "
                "the files that `estimator.save` writes, and no pickles."
            )
        try:
            archive = zipfile.ZipFile(file)
            if corrupted_member := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum or header in {corrupted_member}")
        except Exception as error:  # `zipfile` has no common base class for its errors
            raise ValueError(f"{path} is truncated or corrupted: {error}.") from error
        return _decode_estimator(archive, _read_document(archive, path), path)


def _read_document(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    """Parse the JSON document, and check its format name and version."""
    try:
        document = json.loads(archive.read(_DOCUMENT_NAME))
        is_estimator_file = document["format"] == _FORMAT_NAME and type(document["version"]) is int
    except _PARSE_ERRORS:
        is_estimator_file = False
    if not is_estimator_file:
        raise ValueError(
            f"{path} is not an estimator file: it has no {_DOCUMENT_NAME} of the format "
            f"{_FORMAT_NAME!r}. Received: an archive that starts with {archive.namelist()[:3]}"
        )
    stored_state.check_version(document["version"], str(path))
    return document


def _decode_estimator(archive: zipfile.ZipFile, document: dict[str, Any], path: Path) -> Any:
    def read_array(name: str) -> np.ndarray:
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    try:
        estimator = decode_value(document["estimator"], read_array)
        if missing_fields := stored_state.list_missing_fields(estimator):
            raise ValueError(f"The fitted state is missing the fields {missing_fields}")
    except _PARSE_ERRORS as error:
        raise ValueError(f"{path} is corrupted: its estimator is invalid ({error!r}).") from error
    return estimator
