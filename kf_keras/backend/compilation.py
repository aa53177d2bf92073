"""Just-in-time compilation of tensor functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kf_keras.backend import devices
from kf_keras.backend.config import NAME

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
else:
    import torch


def jit_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with XLA.

    Args:
        function: A function of tensors.

    Returns:
        The compiled function, or `function` itself on torch.
    """
    if NAME == "tensorflow":
        return tf.function(function, jit_compile=True, autograph=False)
    return jax.jit(function) if NAME == "jax" else function


def jit_compile_with_cholesky(
    function: Callable[..., Any], shapes: Sequence[tuple[int, ...]]
) -> Callable[..., Any]:
    """Compile a function that computes a Cholesky factorization.

    On a CPU, XLA makes TensorFlow's Cholesky factorization several times slower, so there the
    function is only traced into a graph. Elsewhere this is equivalent to `jit_compile`.

    Args:
        function: A function of float32 tensors.
        shapes: The shape of each argument of `function`.

    Returns:
        A function that accepts float32 tensors of these shapes.
    """
    if NAME != "tensorflow" or devices.has_gpu():
        return jit_compile(function)
    # Explicit tracing avoids the retracing warnings that repeated fits in cross-validation cause.
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


def jit_compile_on_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a rarely called function on JAX, which otherwise compiles each operation separately.

    Args:
        function: A function of tensors.

    Returns:
        The compiled function on JAX, and `function` itself on the other backends.
    """
    return jax.jit(function) if NAME == "jax" else function


def jit_compile_in_tf_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Fuse many small operations with XLA when they are traced into a TensorFlow graph on a CPU.

    Each new batch size then triggers a compilation.

    Args:
        function: A function of positional arguments. No gradient may propagate through it.

    Returns:
        A wrapper with the same arguments on TensorFlow, and `function` itself on other backends.
    """
    if NAME != "tensorflow":
        return function
    compiled_function: Any = jit_compile(function)

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        # On a GPU, Keras compiles the entire training step if the model supports it.
        if tf.executing_eagerly() or devices.has_gpu():
            return function(*arguments)
        # Explicit tracing avoids retracing warnings.
        return compiled_function.get_concrete_function(*arguments)(*arguments)

    return call_function


def disable_torch_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Exclude the body of a function, but not its callees, from `torch.compile`.

    Args:
        function: A function that must not be traced, such as one that updates thread-local state.

    Returns:
        The wrapped function on torch, and `function` itself on the other backends.
    """
    return torch.compiler.disable(function, recursive=False) if NAME == "torch" else function
