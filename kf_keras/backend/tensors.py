"""Conversion, inspection, sorting and indexing of tensors."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kf_keras.backend.config import NAME

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
else:
    import torch

type Tensor = Any
"""A tensor of the active backend, or any value that converts to one."""


def convert_to_float32(x: Tensor) -> Tensor:
    """Convert a value to a float32 tensor.

    Args:
        x: A tensor, an array, a list or a number.

    Returns:
        A tensor with the shape of `x`.
    """
    return ops.cast(ops.convert_to_tensor(x), "float32")


def get_static_value(x: Tensor) -> np.ndarray | None:
    """Return the value of `x` as a NumPy array, if it is available.

    Args:
        x: A tensor, an array or a list.

    Returns:
        An array with the shape of `x`, or `None` if `x` is being traced.
    """
    if not ops.is_tensor(x):
        return np.asarray(x)
    if NAME == "tensorflow":
        is_traced = tf.is_symbolic_tensor(x)
    elif NAME == "jax":
        is_traced = isinstance(x, jax.core.Tracer)
    else:
        is_traced = torch.compiler.is_compiling()
    return None if is_traced else ops.convert_to_numpy(x)


def is_in_symbolic_scope() -> bool:
    """Return whether Keras is running the current call only to infer shapes."""
    with keras.SymbolicScope() as scope:
        return scope.original_scope is not None


def assert_at_run_time(condition: Tensor, message: str) -> None:
    """Make a TensorFlow graph fail with `message` unless the scalar `condition` is true.

    This checks shapes that are unknown during tracing. The other backends have static shapes.
    """
    if NAME == "tensorflow":
        tf.debugging.Assert(condition, [message])


def is_dense_float(x: Any) -> bool:
    """Check whether a gradient can propagate through a value.

    Args:
        x: Any value.

    Returns:
        Whether `x` is a dense floating-point tensor.
    """
    is_dense = isinstance(x, tf.Tensor) if NAME == "tensorflow" else ops.is_tensor(x)
    return is_dense and keras.backend.is_float_dtype(x.dtype)


def lexsort(keys: Sequence[Tensor]) -> Tensor:
    """Sort stably by several keys, as `numpy.lexsort` does.

    Args:
        keys: Tensors of shape (n,). The last is the primary key, and earlier ones break its ties.

    Returns:
        The indices that sort the keys, of shape (n,).
    """
    if NAME == "jax":
        return jax.numpy.lexsort(keys)
    argsort = tf.argsort if NAME == "tensorflow" else torch.argsort
    indices = argsort(keys[0], stable=True)
    for key in keys[1:]:
        indices = take_rows(indices, argsort(take_rows(key, indices), stable=True))
    return indices


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Gather `x[indices]` without handling negative or out-of-range indices.

    Args:
        x: A tensor of shape (n, ...).
        indices: Integers in [0, n), of any shape.

    Returns:
        A tensor of shape `indices.shape + x.shape[1:]`.
    """
    if NAME == "tensorflow":
        return tf.gather(x, indices)
    return x.at[indices].get(mode="promise_in_bounds") if NAME == "jax" else x[indices]
