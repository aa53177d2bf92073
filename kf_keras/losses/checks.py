"""Validation of the losses' arguments.

Compiled code cannot raise an error that depends on a tensor's value, so there an invalid value
makes the loss NaN instead.
"""

import numpy as np
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor, convert_to_float32


def mask_invalid_with_nan(value: Tensor, is_valid: Tensor) -> Tensor:
    """Replace a value with NaN where a condition is false.

    Args:
        value: A floating-point tensor.
        is_valid: Booleans that broadcast to the shape of `value`.

    Returns:
        A tensor with the shape of `value`.
    """
    return value * ops.where(is_valid, 1.0, float("nan"))


def check_row_counts(**tensors: Tensor) -> None:
    """Check that tensors have the same number of rows.

    Args:
        **tensors: Tensors of shape (n, ...), by argument name. An unknown n is ignored.

    Raises:
        ValueError: If two row counts differ.
    """
    row_counts = {name: tensor.shape[0] for name, tensor in tensors.items()}
    if len(set(row_counts.values()) - {None}) > 1:
        raise ValueError(
            f"All arguments must have the same number of rows. Received: row counts {row_counts}"
        )


def check_binary_mask(name: str, mask: Tensor) -> Tensor:
    """Check that every entry of a mask is 0 or 1.

    Args:
        name: The name of the argument, for the error message.
        mask: A tensor, an array or a list of shape (n,).

    Returns:
        A boolean scalar tensor with the result of the check, for a mask that is being traced.

    Raises:
        ValueError: If the values are available and one of them is neither 0 nor 1.
    """
    values = backend.get_static_value(mask)
    if values is not None and len(invalid_values := np.setdiff1d(values, [0, 1])):
        raise ValueError(
            f"`{name}` must be 0 or 1 for each row. Received: values {invalid_values[:5]}"
        )
    mask = convert_to_float32(mask)
    return ops.all(mask * mask == mask)


def check_nugget(nugget: float) -> None:
    """Check that a nugget is non-negative.

    Args:
        nugget: A Python number. A tensor is not checked.

    Raises:
        ValueError: If `nugget` is negative or NaN.
    """
    if isinstance(nugget, int | float) and not nugget >= 0:
        raise ValueError(f"`nugget` must be non-negative. Received: nugget={nugget}")


def prepare_regression_inputs(
    gram: Tensor, targets: Tensor, subset: Tensor, nugget: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Validate the arguments of a kernel regression loss, and convert them to float32.

    Args:
        gram: The Gram matrix, of shape (n, n).
        targets: The targets, of shape (n,) or (n, k).
        subset: A mask of 0 and 1, of shape (n,).
        nugget: The value that is added to the diagonal of `gram`.

    Returns:
        `gram`, `targets` with shape (n, k), and `subset`, which is NaN if it is traced and invalid.

    Raises:
        ValueError: If the shapes do not match, `subset` is not binary, or `nugget` is negative.
    """
    is_binary = check_binary_mask("subset", subset)
    subset = mask_invalid_with_nan(convert_to_float32(subset), is_binary)
    gram, targets = convert_to_float32(gram), convert_to_float32(targets)
    if len(gram.shape) != 2 or gram.shape[0] != gram.shape[1]:
        raise ValueError(f"`gram` must be square. Received: gram.shape={tuple(gram.shape)}")
    check_row_counts(gram=gram, targets=targets, subset=subset)
    check_nugget(nugget)
    return gram, targets[:, None] if len(targets.shape) == 1 else targets, subset
