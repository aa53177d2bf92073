"""Dispatch between NumPy and `keras.ops`, for formulas that take the array library as `xp`.

Keras is imported only when a formula runs on it.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from kf_keras.backend import Tensor
else:
    Tensor = Any


def resolve_library(xp: Any) -> Any:
    """Resolve an `xp` argument to an array library.

    Args:
        xp: `numpy`, `keras.ops` or `None`.

    Returns:
        `xp`, or `keras.ops` if it is `None`.
    """
    if xp is not None:
        return xp
    from keras import ops

    return ops


def matmul(left: Tensor, right: Tensor, xp: Any, transpose_right: bool = False) -> Tensor:
    """Multiply matrices in full precision, including on a GPU.

    Args:
        left: Matrices of shape (..., n, k).
        right: Matrices of shape (..., k, m), or (..., m, k) if `transpose_right`.
        xp: The array library. Any value other than `numpy` selects the Keras backend.
        transpose_right: Whether to transpose the last two axes of `right` first.

    Returns:
        The products, of shape (..., n, m).
    """
    if xp is np:
        return left @ (np.swapaxes(right, -1, -2) if transpose_right else right)
    from kf_keras import backend

    return backend.matmul(left, right, transpose_b=transpose_right)
