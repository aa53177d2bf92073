"""Fingerprints of data and weights, and the comparison of descriptions that contain them."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops, tree

from kf_keras.data.batches import is_infinite, iterate_batches
from kf_keras.data.indexing import make_indexable

_COMPONENT_NAMES = "x", "y", "sample_weight"
_ROW_SAMPLE_SIZE = 32
# Random initializers round differently on different hardware.
_WEIGHT_TOLERANCE = 1e-5
_MAX_VALUE_LENGTH = 80


def _hash_bytes(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()[:8]


def _hash_array(value: Any) -> bytes:
    array = np.asarray(value, order="C")
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    is_object = array.dtype == object
    digest.update(repr(array.tolist()).encode() if is_object else array.ravel().view(np.uint8).data)
    return digest.digest()


def _list_dense_parts(leaf: Any) -> list[np.ndarray]:
    """Return the NumPy arrays that define a leaf of `make_indexable`, which may be sparse."""
    if isinstance(leaf, np.ndarray):
        return [leaf]
    if hasattr(leaf, "indptr"):  # a CSR matrix
        return [leaf.data, leaf.indices, leaf.indptr]
    structure = leaf.indices if hasattr(leaf, "indices") else leaf.row_splits
    return [np.asarray(structure), *_list_dense_parts(make_indexable(leaf.values))]


def hash_arrays(arrays: Any) -> str | None:
    """Return the shapes and a hash of the contents of nested arrays, or `None` for `None`."""
    if arrays is None:
        return None
    leaves = tree.flatten(make_indexable(arrays))
    part_hashes = [_hash_array(part) for leaf in leaves for part in _list_dense_parts(leaf)]
    shapes = ", ".join(str(tuple(leaf.shape)) for leaf in leaves)
    return f"shape {shapes}, hash {_hash_bytes(part_hashes).hex()}"


def fingerprint_arrays(arrays: Sequence[Any]) -> dict[str, Any]:
    """Return the hash of each of (x, y) or (x, y, sample_weight) by name."""
    return dict(zip(_COMPONENT_NAMES, map(hash_arrays, arrays), strict=False))


def fingerprint_dataset(get_dataset: Callable[[], Any], steps: int | None, name: str) -> Any:
    """Fingerprint the rows of a dataset, independently of their order and of the random state.

    The dataset is read twice. If the passes have the same rows, the fingerprint is their hash. If
    they share most rows, as when a random remainder is dropped, it is a sample of the shared rows.
    Randomly augmented inputs have neither, so only their number and their labels identify them.

    Args:
        get_dataset: A function that returns the dataset.
        steps: The number of batches to read if the dataset's length is unknown or infinite.
        name: The name of the argument that holds the dataset, for error messages.

    Returns:
        JSON data, with the batch size and an entry for each of x, y and sample_weight.
    """
    first_pass, batch_size = _hash_rows(get_dataset(), steps, name)
    second_pass, _ = _hash_rows(get_dataset(), steps, name)
    # The labels alone may be equal by chance, so all components must be.
    is_reproducible = first_pass == second_pass
    fingerprint: dict[str, Any] = {"batch_size": batch_size}
    for component, row_hashes in first_pass.items():
        shared_rows = sorted(set(row_hashes) & set(second_pass[component]))
        has_sample = 2 * len(shared_rows) > len(set(row_hashes))
        fingerprint[component] = {
            "row_count": len(row_hashes),
            "is_row_count_constant": len(row_hashes) == len(second_pass[component]),
            "hash": _hash_bytes(row_hashes).hex() if is_reproducible else None,
            "row_sample": [row.hex() for row in shared_rows[:_ROW_SAMPLE_SIZE] if has_sample],
        }
    return fingerprint


def _hash_rows(dataset: Any, steps: int | None, name: str) -> tuple[dict[str, list[bytes]], int]:
    """Return the sorted hashes of the rows of each component, and the largest batch size."""
    is_length_known = not is_infinite(dataset) and operator.length_hint(dataset) > 0
    row_hashes: dict[str, list[bytes]] = defaultdict(list)
    batch_size = 0
    for batch in iterate_batches(dataset, 1, None if is_length_known else steps, name):
        for component, arrays in zip(_COMPONENT_NAMES, batch, strict=True):
            if arrays is not None:
                leaves = map(_convert_to_dense, tree.flatten(make_indexable(arrays)))
                rows = list(zip(*leaves, strict=True))
                row_hashes[component] += [_hash_bytes(map(_hash_array, row)) for row in rows]
                batch_size = max(batch_size, len(rows))
    return {component: sorted(hashes) for component, hashes in row_hashes.items()}, batch_size


def _convert_to_dense(batch: Any) -> np.ndarray:
    if hasattr(batch, "toarray"):
        return np.asarray(batch.toarray())
    return batch if isinstance(batch, np.ndarray) else ops.convert_to_numpy(batch)


def summarize_weights(weights: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    """Return the shape, the norm and a projection on a fixed direction of each array."""
    summaries = []
    for weight in weights:
        values = np.nan_to_num(weight.astype(np.float32)).astype(np.float64).ravel()
        projection = float(values @ np.cos(np.arange(values.size, dtype=np.float64) ** 1.5))
        norm = float(np.linalg.norm(values))
        summaries.append({"shape": list(weight.shape), "norm": norm, "projection": projection})
    return summaries


def iterate_differences(stored: Any, current: Any, path: str) -> Iterator[str]:
    """Compare two descriptions, with the tolerances of the fingerprints of this module.

    Args:
        stored: The JSON data in a file.
        current: The JSON data of this call.
        path: The name of both in the messages.

    Yields:
        A message for each difference, with its path and both values.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        if "row_sample" in stored and "row_sample" in current:
            if not _have_same_rows(stored, current):
                counts = f"{stored['row_count']} stored, {current['row_count']} received"
                yield f"{path} has other rows ({counts})"
        elif "projection" in stored and stored.get("shape") == current.get("shape"):
            errors = (abs(stored[key] - current[key]) for key in ("norm", "projection"))
            if max(errors) > _WEIGHT_TOLERANCE * stored["norm"]:
                yield f"{path} has other values"
        elif stored.get("class") != current.get("class"):
            yield from iterate_differences(stored.get("class"), current.get("class"), path)
        else:
            for key in stored | current:
                key_path = f"{path}.{key}" if path else key
                yield from iterate_differences(stored.get(key), current.get(key), key_path)
    elif isinstance(stored, list) and isinstance(current, list):
        if len(stored) != len(current):
            yield f"{path} has {len(current)} entries (stored: {len(stored)})"
        else:
            for index, items in enumerate(zip(stored, current, strict=True)):
                yield from iterate_differences(items[0], items[1], f"{path}[{index}]")
    elif stored != current:
        yield f"{path}={current!r:.{_MAX_VALUE_LENGTH}} (stored: {stored!r:.{_MAX_VALUE_LENGTH}})"


def _have_same_rows(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    """Return whether two entries of `fingerprint_dataset` can belong to the same dataset."""
    if stored["hash"] and current["hash"]:
        return bool(stored["hash"] == current["hash"])
    are_counts_constant = stored["is_row_count_constant"] and current["is_row_count_constant"]
    if are_counts_constant and stored["row_count"] != current["row_count"]:
        return False
    samples = set(stored["row_sample"]), set(current["row_sample"])
    return not all(samples) or not samples[0].isdisjoint(samples[1])
