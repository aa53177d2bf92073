"""Bounds the gradient of a KF term by that of the task, while the features are small.

The gradient of a scale-invariant loss grows as the features shrink, and would then dominate the
task's. The regularized tensor is therefore forked into a branch for the model and a branch for KF.
The backward pass reaches the fork with the gradients of both, and multiplies KF's by

    max(min(1, mean(D))², min(1, |task's gradient| / |KF's gradient|)),

where D is the matrix of squared distances between the features.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor

GRADIENT_DAMPING_THRESHOLD = 1.0
"""The value of mean(D) from which KF's gradient is not bounded."""


class Fork(NamedTuple):
    """The branches of a regularized tensor.

    Attributes:
        task_branch: The tensor that the rest of the model receives.
        kf_branch: The same values in float32, from which the KF term is computed.
        channel: A constant (1,). The KF term must define its gradient as the term's row of
            `make_channel_gradients`, which is how that value reaches the fork's backward pass.
    """

    task_branch: Tensor
    kf_branch: Tensor
    channel: Tensor


def fork_tensor(tensor: Tensor, record_norms: Callable[[Tensor], None]) -> Fork:
    """Fork `tensor`, so that the gradient of its KF branch is bounded.

    Args:
        tensor: This replica's rows of a dense floating-point tensor.
        record_norms: Called in each backward pass with the norms (1, 2) of the bounded KF gradient
            and of the task's gradient, over the global batch. Both are 0 if the pass does not
            differentiate the KF term, or if it overflows, as it may under loss scaling.

    Returns:
        The branches.
    """

    def merge_gradients(task_gradient: Tensor, kf_gradient: Tensor, channel: Tensor) -> Tensor:
        half_squared_norms = ops.stack(
            [
                backend.compute_half_squared_norm(ops.stop_gradient(gradient))
                for gradient in (kf_gradient, task_gradient)
            ]
        )
        factor, norms = _compute_factor(backend.sum_over_replicas(half_squared_norms), channel)
        record_norms(norms)
        return task_gradient + ops.cast(factor * kf_gradient, task_gradient.dtype)

    return Fork(*backend.fork_with_gradient(tensor, merge_gradients, channel_size=1))


def make_channel_gradients(mean_squared_distances: Tensor) -> Tensor:
    """Return the gradients (t, 1) of the `Fork.channel` of t terms, given their mean(D) (t,)."""
    ratios = mean_squared_distances[:, None] / GRADIENT_DAMPING_THRESHOLD
    return ops.square(ops.minimum(ratios, 1.0))


@backend.jit_compile_in_tf_graph
def _compute_factor(half_squared_norms: Tensor, channel: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factor of KF's gradient, and the argument of `record_norms`."""
    kf_norm, task_norm = ops.unstack(ops.sqrt(2 * half_squared_norms), 2)
    min_factor = ops.squeeze(channel, 0)
    factor = ops.maximum(min_factor, ops.where(kf_norm > task_norm, task_norm / kf_norm, 1.0))
    norms = ops.stack([factor * kf_norm, task_norm])[None]
    return factor, ops.where(ops.all(ops.isfinite(norms)), norms, 0.0)
