"""TensorFlow's fused optimizer kernel."""

from collections.abc import Sequence
from typing import Any

from kf_keras.backend.config import NAME
from kf_keras.backend.tensors import Tensor

if NAME == "tensorflow":
    import tensorflow as tf


def apply_adam(variable: Any, moments: Sequence[Any], step: Tensor, **options: Any) -> None:
    """Apply one Adam update in place, with a single kernel. Only TensorFlow is supported.

    Args:
        variable: The `tf.Variable` to update.
        moments: The variables that hold its first and second moment estimates, updated too.
        step: The number of this update, starting at 1.
        **options: `grad`, `lr`, `beta1`, `beta2` and `epsilon` of `tf.raw_ops.ResourceApplyAdam`.
    """
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=moments[0].handle,
        v=moments[1].handle,
        beta1_power=tf.pow(options["beta1"], step),
        beta2_power=tf.pow(options["beta2"], step),
        **options,
    )
