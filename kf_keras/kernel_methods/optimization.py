"""Stochastic gradient descent for Kernel Flows. Keras is imported on first use."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kf_keras.utils.array_library import Tensor


def compile_loss_and_gradient(
    compute_loss: Callable[..., Tensor], shapes: tuple[tuple[int, ...], ...]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Compile a loss together with its gradient with respect to its first argument.

    Args:
        compute_loss: Maps float32 tensors to a scalar. It may use a Cholesky factorization.
        shapes: The shape of each argument of `compute_loss`.

    Returns:
        A function that takes those arguments as NumPy values, and returns the loss and the gradient
        as tensors.
    """
    from keras import ops

    from kf_keras import backend

    def differentiate_loss(variable: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor]:
        return backend.compute_value_and_gradient(
            lambda value: compute_loss(value, *constants), variable
        )

    differentiate_compiled = backend.jit_compile_with_cholesky(differentiate_loss, shapes)

    def compute_loss_and_gradient(*arrays: Any) -> tuple[Tensor, Tensor]:
        tensors = (ops.convert_to_tensor(np.asarray(array, np.float32)) for array in arrays)
        return differentiate_compiled(*tensors)

    return compute_loss_and_gradient


class AdamWLoop:
    """AdamW on one parameter vector that starts at 0, with a learning rate that decays linearly.

    Args:
        n_parameters: The length of the vector.
        n_steps: The number of batches that `minimize_loss` will receive.
        learning_rate: The initial learning rate, which is about the size of each parameter's first
            update.
        weight_decay: A scalar, or an array of shape (n_parameters,). It keeps a parameter near 0
            if its gradient is mostly noise.

    Attributes:
        parameters: The current float32 vector, of shape (n_parameters,).
    """

    def __init__(
        self, n_parameters: int, n_steps: int, learning_rate: float, weight_decay: Any = 0.0
    ) -> None:
        self.parameters = np.zeros(n_parameters, np.float32)
        self._learning_rates = np.linspace(learning_rate, 0, n_steps, endpoint=False)
        self._weight_decay = weight_decay

    def minimize_loss[Batch](
        self,
        batches: Iterable[Batch],
        compute_loss_and_gradient: Callable[[Batch], tuple[Any, Any]],
    ) -> np.ndarray:
        """Update `parameters` once for each batch.

        Args:
            batches: Exactly `n_steps` batches.
            compute_loss_and_gradient: Returns a batch's loss and its gradient at `parameters`.

        Returns:
            The loss of each batch, of shape (n_steps,).
        """
        import keras
        from keras import ops

        variable = keras.Variable(self.parameters, dtype="float32", name="parameters")
        optimizer = keras.optimizers.Adam(beta_2=0.99, epsilon=1e-8)
        optimizer.build([variable])
        losses: list[float] = []
        for batch, learning_rate in zip(batches, self._learning_rates.tolist(), strict=True):
            loss, gradient = compute_loss_and_gradient(batch)
            variable.assign(self.parameters * np.float32(1 - learning_rate * self._weight_decay))
            # `optimizer.apply` raises an error inside the scope of a distribution strategy, which
            # the caller may have entered to distribute Falkon's rows.
            gradient = ops.convert_to_tensor(gradient, "float32")
            optimizer.update_step(gradient, variable, learning_rate)
            optimizer.iterations.assign(len(losses) + 1)
            self.parameters = np.array(ops.convert_to_numpy(variable))
            losses.append(float(loss))
        return np.array(losses)
