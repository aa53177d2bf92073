"""Batched float32 matrix products and Cholesky solves."""

from collections.abc import Callable
from typing import Any

from keras import ops

from kf_keras.backend.autodiff import define_custom_gradient
from kf_keras.backend.config import NAME
from kf_keras.backend.tensors import Tensor

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
else:
    import torch

# A pivot within a few float32 rounding errors of 0 is noise, as is any solution divided by it.
_MIN_PIVOT = 5e-7


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    """Multiply matrices in full float32 precision.

    GPUs default to TF32, whose relative error of 3e-4 is too large for a Gram matrix.

    Args:
        a: Matrices of shape (..., n, k).
        b: Matrices of shape (..., k, m), or (..., m, k) if `transpose_b`.
        transpose_b: Whether to transpose the last two axes of `b` first.

    Returns:
        The products, of shape (..., n, m).
    """
    if NAME == "tensorflow":
        needs_float64 = bool(tf.config.list_physical_devices("GPU"))
        operands = (tf.cast(x, "float64") if needs_float64 else x for x in (a, b))
        return tf.cast(tf.matmul(*operands, transpose_b=transpose_b), a.dtype)
    b = ops.swapaxes(b, -1, -2) if transpose_b else b
    return jax.numpy.matmul(a, b, precision="highest") if NAME == "jax" else a @ b


def compute_half_squared_norm(x: Tensor) -> Tensor:
    """Return half the float32 sum of the squared entries of `x`. TensorFlow has a kernel for it."""
    x = ops.cast(x, "float32")
    return tf.nn.l2_loss(x) if NAME == "tensorflow" else ops.sum(x * x) / 2


def make_identity(size: Tensor) -> Tensor:
    """Create a float32 identity matrix.

    Args:
        size: An integer, or a scalar tensor whose value is known only at run time.

    Returns:
        A tensor of shape (size, size).
    """
    indices = ops.arange(size, dtype="int32")
    return ops.cast(indices[:, None] == indices, "float32")


def get_diagonal(matrix: Tensor) -> Tensor:
    """Extract the main diagonal of each matrix.

    Args:
        matrix: Matrices of shape (..., m, m), where m may be known only at run time.

    Returns:
        The diagonals, of shape (..., m).
    """
    if NAME == "tensorflow":
        return tf.linalg.diag_part(matrix)
    return ops.diagonal(matrix, axis1=-2, axis2=-1)


def compute_cholesky(matrix: Tensor) -> Tensor:
    """Compute Cholesky factors for `solve_cholesky`.

    Args:
        matrix: Symmetric matrices of shape (..., m, m).

    Returns:
        Lower triangular factors of shape (..., m, m). A failed factorization raises no error, so
        check the factors with `is_valid_cholesky`.
    """
    if NAME == "tensorflow":
        return tf.linalg.cholesky(matrix)
    if NAME == "jax":
        # LAPACK needs column-major order. Transposing the symmetric matrix avoids XLA's copy.
        return jax.lax.linalg.cholesky(jax.numpy.swapaxes(matrix, -1, -2), symmetrize_input=False)
    factor, status = torch.linalg.cholesky_ex(matrix)
    return factor * (status == 0)[..., None, None]


def is_valid_cholesky(factor: Tensor) -> Tensor:
    """Check each factorization. A failure leaves NaN or 0 on the diagonal of its factor.

    Args:
        factor: The result of `compute_cholesky`, of shape (..., m, m).

    Returns:
        Booleans of shape (...), true where every pivot exceeds the rounding error.
    """
    diagonal = get_diagonal(factor)
    return ops.all(diagonal * diagonal > _MIN_PIVOT, axis=-1)


def solve_cholesky(factor: Tensor, rhs: Tensor) -> Tensor:
    """Solve linear systems from the Cholesky factors of their matrices.

    Args:
        factor: The result of `compute_cholesky`, of shape (..., m, m).
        rhs: Right-hand sides of shape (..., m, k).

    Returns:
        The solutions, of shape (..., m, k).
    """
    if NAME == "tensorflow":
        return tf.linalg.cholesky_solve(factor, rhs)
    if NAME == "jax":
        forward_solution = jax.lax.linalg.triangular_solve(factor, rhs, left_side=True, lower=True)
        return jax.lax.linalg.triangular_solve(
            factor, forward_solution, left_side=True, lower=True, transpose_a=True
        )
    return torch.cholesky_solve(rhs, factor)


@define_custom_gradient
def _solve_with_gradient(
    matrix: Tensor, factor: Tensor, rhs: Tensor
) -> tuple[Tensor, Callable[..., Any]]:
    """Solve with `factor`, and propagate the gradient to `matrix` and `rhs`."""
    solution = solve_cholesky(factor, rhs)

    # A second solve with the same factor is far cheaper than differentiating the factorization.
    def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad_rhs = solve_cholesky(factor, upstream)
        return matmul(-grad_rhs, solution, transpose_b=True), ops.zeros_like(factor), grad_rhs

    return solution, compute_gradients


def solve_positive_definite(matrix: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    """Solve a batch of positive definite systems, differentiably.

    Args:
        matrix: Symmetric matrices of shape (..., m, m).
        rhs: Right-hand sides of shape (..., m, k).

    Returns:
        The solutions, of shape (..., m, k), and booleans of shape (...) that are true where the
        factorization succeeded. Elsewhere the solution and its gradient are finite but invalid.
    """
    factor = compute_cholesky(ops.stop_gradient(matrix))
    is_solved = is_valid_cholesky(factor)
    factor = ops.where(is_solved[..., None, None], factor, make_identity(ops.shape(matrix)[-1]))
    return _solve_with_gradient(matrix, factor, rhs), is_solved
