"""Selection of the validation rows and of their weights, given the training data."""

import math
from typing import Any

import numpy as np
from keras import tree

from kf_keras.comparison.predictions import read_class_indices
from kf_keras.data.batches import is_dataset
from kf_keras.data.indexing import make_indexable, select_rows

# Without `validation_data` and `validation_split`, one of this many rows is held out.
_HOLDOUT_PERIOD = 5


def split_arrays(
    x: Any, y: Any, sample_weight: Any, validation_split: float | None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Divide the training arrays into training and validation rows, independently of any seed.

    Args:
        x: The inputs of n rows.
        y: Their labels.
        sample_weight: Their weights, or `None`.
        validation_split: The fraction of the last rows that is held out, as for `fit`. If `None`,
            a random fifth of the rows is, stratified by label.

    Returns:
        The training arrays and the validation arrays, each (x, y) or (x, y, weights).

    Raises:
        ValueError: The data is not arrays with equal row counts, or a part would be empty.
    """
    if y is None or callable(x) or is_dataset(x):
        raise ValueError(
            "`validation_data` is required unless `x` and `y` are arrays, of which rows can be "
            f"held out. Received: x of type {type(x).__name__}, y of type {type(y).__name__}"
        )
    arrays = make_indexable((x, y) if sample_weight is None else (x, y, sample_weight))
    row_counts = [array.shape[0] for array in tree.flatten(arrays)]
    if len(set(row_counts)) > 1:
        raise ValueError(
            "`x`, `y` and `sample_weight` must have equal row counts. "
            f"Received: row counts {row_counts}"
        )
    row_count = row_counts[0]
    is_held_out = np.zeros(row_count, bool)
    if validation_split:
        is_held_out[max(math.floor(row_count * (1.0 - validation_split)), 0) :] = True
    else:
        indices = np.random.default_rng(0).permutation(row_count)
        labels = tree.flatten(arrays[1])[0]
        if isinstance(labels, np.ndarray) and labels.ndim <= 2 and labels.size:
            labels = labels.reshape(row_count, -1)
            strata = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(axis=1)
            indices = indices[np.argsort(strata[indices], kind="stable")]
        is_held_out[indices[_HOLDOUT_PERIOD // 2 :: _HOLDOUT_PERIOD]] = True
    if is_held_out.all() or not is_held_out.any():
        raise ValueError(
            "Both the training rows and the held-out rows must be nonempty. "
            f"Received: {row_count} rows, validation_split={validation_split}"
        )
    training_indices, validation_indices = map(np.flatnonzero, (~is_held_out, is_held_out))
    return select_rows(arrays, training_indices), select_rows(arrays, validation_indices)


def infer_class_weight(y: Any, sample_weight: Any) -> dict[int, float]:
    """Return the class weights that extend the training weights to unweighted validation rows.

    Unweighted scores would favor a model that ignores the rows with large weights.

    Args:
        y: The training labels, or `None` if they are not classes or are in a dataset.
        sample_weight: The training weights.

    Returns:
        The weight of each class.

    Raises:
        ValueError: The weight of a row is not determined by its class.
    """
    weights, labels = make_indexable(sample_weight), None if y is None else make_indexable(y)
    if (
        isinstance(labels, np.ndarray)
        and isinstance(weights, np.ndarray)
        and labels.size % weights.size == 0
    ):
        labels, weights = labels.reshape(weights.size, -1), weights.ravel()
        classes, first_indices, indices = np.unique(
            read_class_indices(labels), return_index=True, return_inverse=True
        )
        if np.array_equal(weights[first_indices][indices], weights):
            return dict(zip(classes.tolist(), weights[first_indices].tolist(), strict=True))
    raise ValueError(
        "The training data has sample weights, so `validation_data` must be (x, y, weights) or "
        "yield such batches. To score all rows equally, pass weights of 1. "
        "Received: `validation_data` without weights"
    )
