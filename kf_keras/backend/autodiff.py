"""Gradients, custom gradient rules and backward hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kf_keras.backend.config import NAME
from kf_keras.backend.tensors import Tensor, take_rows

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
else:
    import torch


def compute_value_and_gradient(
    function: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, Tensor]:
    """Evaluate a scalar function and its gradient. `ops.grad` returns only the gradient.

    Args:
        function: Maps a tensor to a scalar tensor.
        x: The point of evaluation.

    Returns:
        The value, and the gradient, which has the shape of `x`.
    """
    if NAME == "jax":
        return jax.value_and_grad(function)(x)
    x = ops.convert_to_tensor(x)
    if NAME == "tensorflow":
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            value = function(x)
        return value, tape.gradient(value, x)
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        value = function(x)
    return value.detach(), torch.autograd.grad(value, x)[0]


def define_custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply `ops.custom_gradient`, with the same signature of the gradient rule on all backends.

    On torch, `ops.custom_gradient` would pass the inputs to the rule as well.

    Args:
        function: Maps input tensors to a value and a gradient rule. The rule maps the upstream
            gradient to one gradient for each input.

    Returns:
        A function that returns only the value, and is differentiated with the rule.
    """

    @functools.wraps(function)
    def call_function(*inputs: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        value, compute_gradients = function(*inputs)

        def apply_rule(*args: Tensor, upstream: Tensor | None = None) -> Any:
            return compute_gradients(args[0] if upstream is None else upstream)

        return value, apply_rule

    return ops.custom_gradient(call_function)


def attach_gradient(
    value: Tensor,
    inputs: Sequence[Tensor],
    compute_gradients: Callable[..., Sequence[Tensor]],
    saved_tensors: Any = (),
) -> Tensor:
    """Define the gradients of an already computed value with respect to `inputs`.

    Args:
        value: The result of the forward pass.
        inputs: The tensors that receive gradients.
        compute_gradients: Maps `(upstream, saved_tensors)` to one gradient for each input. It runs
            only when a gradient is traced, and must not capture tensors in a closure.
        saved_tensors: A nested structure of the tensors that `compute_gradients` needs.

    Returns:
        A tensor equal to `value`.
    """
    if NAME == "jax":
        # On JAX, `ops.custom_gradient` would trace `compute_gradients` in the forward pass.
        return_value = jax.custom_vjp(lambda value, saved, *inputs: value)
        return_value.defvjp(
            lambda value, saved, *inputs: (value, saved),
            lambda saved, upstream: (None, None, *compute_gradients(upstream, saved)),
        )
        return return_value(value, saved_tensors, *inputs)

    def apply_rule(upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *compute_gradients(upstream, saved_tensors)

    return define_custom_gradient(lambda value, *inputs: (value, apply_rule))(value, *inputs)


def take_permuted_rows(x: Tensor, indices: Tensor, inverse_indices: Tensor) -> Tensor:
    """Gather `x[indices]`, with a gradient that is a gather too, which is faster than a scatter.

    Args:
        x: A tensor of shape (n, d).
        indices: Integers in [0, n), of any shape.
        inverse_indices: For each row of `x`, an index (n,) at which it occurs in the flattened
            `indices`. The gradient of its other occurrences must be 0.

    Returns:
        A tensor of shape `indices.shape + (d,)`.
    """

    def compute_gradients(upstream: Tensor, saved_indices: Tensor) -> list[Tensor]:
        return [take_rows(ops.reshape(upstream, (-1, ops.shape(upstream)[-1])), saved_indices)]

    rows = take_rows(ops.stop_gradient(x), indices)
    return attach_gradient(rows, [x], compute_gradients, inverse_indices)


def register_backward_hook(x: Tensor, hook: Callable[[], None]) -> Tensor:
    """Call `hook` whenever a gradient through the returned tensor is traced.

    Args:
        x: A floating-point tensor.
        hook: A callback without arguments.

    Returns:
        A tensor equal to `x`, which propagates its gradient to `x` unchanged.
    """

    def call_hook(upstream: Tensor, _: Any) -> tuple[Tensor]:
        hook()
        return (upstream,)

    return attach_gradient(ops.stop_gradient(x), [x], call_hook)


@contextlib.contextmanager
def unwatch_frozen_weights(model: keras.Model) -> Iterator[None]:
    """Stop TensorFlow's gradient tapes from watching non-trainable weights, within the context.

    JAX and torch trace no gradient for these weights by default.

    Args:
        model: The model whose non-trainable weights are excluded.
    """
    frozen_weights = model.non_trainable_weights if NAME == "tensorflow" else []
    # A distributed variable lists its per-replica variables in `values`.
    watched_variables = [
        variable
        for weight in frozen_weights
        for variable in getattr(weight.value, "values", [weight.value])
        if variable.trainable
    ]
    for variable in watched_variables:
        variable._trainable = False
    try:
        yield
    finally:
        for variable in watched_variables:
            variable._trainable = True
