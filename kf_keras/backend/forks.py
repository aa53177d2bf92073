"""A fork whose backward pass receives the gradient of each branch, and sums that it can update."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kf_keras.backend.config import NAME
from kf_keras.backend.tensors import Tensor

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
else:
    import torch

    class _TorchFork(torch.autograd.Function):
        """`ops.custom_gradient` supports only one output on torch."""

        @staticmethod
        def forward(context: Any, x: Tensor, merge_gradients: Any, channel_size: int) -> Any:
            context.merge_gradients = merge_gradients
            # An output that is a view of an input would forbid later in-place operations.
            channel = x.new_zeros(channel_size, dtype=torch.float32)
            return x.clone(), x.detach().float(), channel

        @staticmethod
        def backward(context: Any, *gradients: Tensor) -> Any:
            return context.merge_gradients(*gradients), None, None


def fork_with_gradient(
    x: Tensor, merge_gradients: Callable[[Tensor, Tensor, Tensor], Tensor], channel_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return two copies of a tensor, whose gradients a function combines instead of their sum.

    Args:
        x: A dense floating-point tensor.
        merge_gradients: Maps the gradients of the three results to that of `x`. The gradient of an
            unused result is 0. It runs only when a gradient with respect to `x` is traced.
        channel_size: The size of the third result.

    Returns:
        `x`, `x` in float32, and float32 zeros of shape (channel_size,). Later operations can pass
        values to `merge_gradients` as the gradient of these zeros.
    """
    if NAME == "torch":
        return _TorchFork.apply(x, merge_gradients, channel_size)

    def make_branches(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x, ops.cast(x, "float32"), ops.zeros((channel_size,), "float32")

    if NAME == "jax":
        fork = jax.custom_vjp(make_branches)
        fork.defvjp(lambda x: (fork(x), None), lambda _, gradients: (merge_gradients(*gradients),))
        return fork(x)

    def merge_dense_gradients(*gradients: Tensor) -> Tensor:
        return merge_gradients(*map(tf.convert_to_tensor, gradients))  # A gather's is sparse.

    return tf.custom_gradient(lambda x: (make_branches(x), merge_dense_gradients))(x)


class BackwardAccumulator:
    """Adds values that a backward pass computes to a variable.

    JAX's stateless training step collects variable updates only from the forward pass. There, the
    values go to a mutable array, and the caller must add `get_pending_sum()` to the step's state.

    Args:
        get_variable: Returns a non-trainable float32 variable. Except on JAX, it is not called
            before the backward pass, because the forward pass may create the variable.
    """

    def __init__(self, get_variable: Callable[[], keras.Variable]) -> None:
        self._get_variable = get_variable
        if NAME == "jax":
            self._pending_sum = jax.new_ref(ops.zeros(get_variable().shape, "float32"))

    def add_value(self, value: Tensor) -> None:
        """Add `value`, which has the shape of the variable."""
        if NAME == "jax":
            self._pending_sum[...] += value
        else:
            self._get_variable().assign_add(value)

    def get_pending_sum(self) -> Tensor:
        """Return the sum of the added values. Only JAX is supported."""
        return self._pending_sum[...]
