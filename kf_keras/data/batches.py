"""Iteration over labeled data in every form that `keras.Model.evaluate` accepts."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kf_keras.data.indexing import make_indexable, select_rows

_TF_INFINITE_CARDINALITY = -1


def is_dataset(data: Any) -> bool:
    """Return whether `data` yields batches, as opposed to being an array or a structure of them."""
    is_array = hasattr(data, "shape") or isinstance(data, tuple | list | dict)
    return not is_array and (hasattr(data, "__iter__") or hasattr(data, "__getitem__"))


def is_infinite(dataset: Any) -> bool:
    """Return whether `dataset` is a `tf.data.Dataset` or a `PyDataset` that is known not to end."""
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches is None
    return hasattr(dataset, "cardinality") and bool(
        dataset.cardinality() == _TF_INFINITE_CARDINALITY
    )


def iterate_batches(
    data: Any, batch_size: int, steps: int | None, name: str
) -> Iterator[tuple[Any, Any, Any]]:
    """Iterate over the batches of arrays or of a dataset.

    Args:
        data: The arrays (x, y) or (x, y, weights), or a dataset of such batches.
        batch_size: The number of rows in a batch, if `data` consists of arrays.
        steps: The maximum number of batches, or `None` for all.
        name: The name of the argument that holds `data`, for error messages.

    Returns:
        An iterator of (x, y, weights), with `None` for an absent element. The arrays are NumPy
        arrays or tensors of the Keras backend.

    Raises:
        ValueError: `data` is not 2 or 3 nonempty arrays with equal row counts, or it is infinite
            and `steps` is `None`.
    """
    batches = data
    if isinstance(data, tuple | list):
        arrays = tuple(make_indexable(element) for element in data if element is not None)
        row_counts = {array.shape[0] for array in tree.flatten(arrays)}
        if len(arrays) not in (2, 3) or len(row_counts) != 1 or not max(row_counts):
            raise ValueError(
                f"`{name}` must be (x, y) or (x, y, weights), with equal, nonzero row counts. "
                f"Received: {len(arrays)} elements with row counts {sorted(row_counts)}"
            )
        (row_count,) = row_counts
        batch_indices = np.split(np.arange(row_count), range(batch_size, row_count, batch_size))
        batches = (select_rows(arrays, indices) for indices in batch_indices)
    elif steps is None and is_infinite(data):
        raise ValueError(
            f"`{name}` must be finite unless the number of steps is given. "
            f"Received: an infinite {type(data).__name__}"
        )
    return (
        keras.utils.unpack_x_y_sample_weight(tree.map_structure(_convert_foreign_tensor, batch))
        for batch in itertools.islice(batches, steps)
    )


def _convert_foreign_tensor(value: Any) -> Any:
    """Convert `value` to NumPy if it is an array of a library other than the Keras backend."""
    is_foreign = hasattr(value, "__array__") and not ops.is_tensor(value)
    return np.asarray(value) if is_foreign else value
