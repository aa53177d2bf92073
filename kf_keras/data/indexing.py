"""Row indexing of every array type that `keras.Model.fit` accepts."""

import sys
from typing import Any

import keras
import numpy as np
from keras import tree

from kf_keras import backend


def make_indexable(structure: Any) -> Any:
    """Convert arrays to the types that `select_rows` supports.

    Args:
        structure: An array, data frame, tensor, sparse matrix or list of scalars with n rows, or
            nested dicts, lists and tuples of those.

    Returns:
        The same structure, with tuples for nested lists. Each leaf is a NumPy array, a CSR matrix,
        or a sparse or ragged TensorFlow tensor.
    """
    if isinstance(structure, list) and structure and np.isscalar(structure[0]):
        return _convert_leaf(structure)
    if isinstance(structure, dict):
        return {key: make_indexable(value) for key, value in structure.items()}
    if isinstance(structure, list | tuple):
        return tuple(map(make_indexable, structure))
    return _convert_leaf(structure)


def _convert_leaf(leaf: Any) -> Any:
    """Convert one array of any supported type, as `make_indexable` describes."""
    if hasattr(leaf, "tocsr"):
        matrix = leaf.tocsr()
        return matrix.astype(keras.config.floatx()) if leaf.dtype.kind == "f" else matrix
    if _is_sparse_or_ragged_tensor(leaf):
        return leaf
    array = keras.ops.convert_to_numpy(leaf) if hasattr(leaf, "detach") else np.asarray(leaf)
    if hasattr(leaf, "iloc") and array.ndim == 1:  # `fit` gives a pandas Series the shape (n, 1)
        array = array[:, None]
    if array.dtype == object and not _is_string_array(array):  # a data frame with mixed dtypes
        return array.astype(keras.config.floatx())
    return array


def _is_string_array(array: np.ndarray) -> bool:
    return array.size > 0 and isinstance(array.flat[0], str | bytes)


def _is_sparse_or_ragged_tensor(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")  # not imported here, since other backends do not need it
    return tf is not None and isinstance(value, tf.SparseTensor | tf.RaggedTensor)


def select_rows(arrays: Any, indices: np.ndarray) -> Any:
    """Select the same rows from each array of a structure.

    Args:
        arrays: A structure that `make_indexable` returned.
        indices: The row indices (b,).

    Returns:
        The same structure, with b rows in each leaf, in types that the backend accepts.
    """

    def index_leaf(leaf: Any) -> Any:
        if _is_sparse_or_ragged_tensor(leaf):
            return gather_tf_rows(leaf, indices)
        if isinstance(leaf, np.ndarray):
            return _convert_dense_batch(leaf[indices])
        return _convert_sparse_batch(leaf[indices])

    return tree.map_structure(index_leaf, arrays)


def _convert_dense_batch(batch: np.ndarray) -> Any:
    """Convert an array of strings to a TensorFlow tensor, and return other arrays unchanged."""
    if not _is_string_array(batch):
        return batch
    import tensorflow as tf  # no other backend has string tensors

    return tf.constant(batch)


def _convert_sparse_batch(batch: Any) -> Any:
    """Convert a SciPy matrix as `fit` would. For a `PyDataset`, Keras does so only on JAX."""
    if backend.NAME != "tensorflow":
        return batch if backend.NAME == "jax" else batch.toarray()
    import tensorflow as tf

    entries = batch.sorted_indices().tocoo()
    return tf.SparseTensor(np.stack([entries.row, entries.col], 1), entries.data, batch.shape)


def gather_tf_rows(tensor: Any, indices: Any) -> Any:
    """Gather rows of a TensorFlow tensor.

    Args:
        tensor: A dense, ragged or sparse tensor (n, ...).
        indices: The row indices (b,).

    Returns:
        A tensor (b, ...) of the same type.
    """
    import tensorflow as tf

    if not isinstance(tensor, tf.SparseTensor):
        return tf.gather(tensor, indices)
    serialized_rows = tf.gather(tf.io.serialize_many_sparse(tensor), indices)
    rows = tf.io.deserialize_many_sparse(serialized_rows, tensor.dtype)
    rows.set_shape((None, *tensor.shape[1:]))
    return rows
