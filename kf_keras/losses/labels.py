"""Class ids, one-hot encoding, and the mask of the rows that the KF error scores."""

import numpy as np
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor

# Assumed in place of a row count that is unknown during tracing.
_DEFAULT_ROW_COUNT = 128


def compute_class_ids(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Convert labels to integer class ids.

    Args:
        labels: Class ids of shape (n,) or (n, 1), or one-hot or soft labels of shape (n, k).

    Returns:
        The int32 class ids, of shape (n,), and a boolean scalar tensor that is false if traced
        `labels` contain a class id that is not an integer.

    Raises:
        ValueError: If the values are available and a class id is not an integer.
    """
    values, labels = backend.get_static_value(labels), ops.convert_to_tensor(labels)
    if len(labels.shape) > 1 and labels.shape[1] != 1:
        return ops.cast(ops.argmax(labels, axis=-1), "int32"), ops.convert_to_tensor(True)
    if values is not None and np.any(values % 1 != 0):
        raise ValueError(
            "A single column of `labels` must contain integer class ids. Pass soft labels as one "
            "column for each class, and use `e2` for real-valued targets. "
            f"Received: values {values[values % 1 != 0][:5]}"
        )
    class_ids = ops.cast(labels, "int32")
    return ops.reshape(class_ids, (-1,)), ops.all(ops.cast(class_ids, labels.dtype) == labels)


def encode_one_hot(class_ids: Tensor, class_count: int | None = None) -> Tensor:
    """Encode class ids as one-hot rows, at a cost that does not grow with the number of classes.

    Args:
        class_ids: Integers of shape (..., n).
        class_count: The number of classes, or `None` if it is unknown.

    Returns:
        A float32 tensor of shape (..., n, class_count). If `class_count` is `None` or exceeds n,
        the shape is (..., n, n), and the column of each class is the index of its first row.
    """
    row_count = class_ids.shape[-1]
    if class_count is None or class_count > (row_count or _DEFAULT_ROW_COUNT):
        same_class_mask = ops.cast(class_ids[..., :, None] == class_ids[..., None, :], "int32")
        class_count = ops.shape(class_ids)[-1]
        class_ids = ops.cast(ops.argmax(same_class_mask, axis=-1), "int32")
    return ops.cast(class_ids[..., None] == ops.arange(class_count, dtype="int32"), "float32")


def compute_scored_mask(class_ids: Tensor, active: Tensor) -> Tensor:
    """Mark the active rows whose class also occurs among the active rows of the other half.

    Args:
        class_ids: Integers of shape (..., 2, m), for two halves of m rows.
        active: The mask of active rows, of shape (..., 2, m).

    Returns:
        A float32 mask of shape (..., 2, m).
    """
    is_same_class = class_ids[..., :, None] == ops.flip(class_ids, -2)[..., None, :]
    matches = ops.cast(is_same_class, "float32") * ops.flip(active, -2)[..., None, :]
    return active * ops.max(matches, axis=-1)
