"""Raises an error when a KF layer is trained without labels, where it would have no effect."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kf_keras import backend
from kf_keras.backend import Tensor, register_backward_hook

INACTIVE_GUARD_LOSS = np.float32(0)
"""A guard's entry in `losses` unless its layer ran without labels. It is compared by identity."""


class _TrainingBackwardHook(keras.Layer):
    """Registers a backward hook in training mode.

    It is a layer so that Keras passes it the `training` argument and propagates masks through it.
    """

    def __init__(self, hook: Callable[[], None]) -> None:
        super().__init__(name="kf_guard", dtype="float32", autocast=False)
        self.hook = hook
        self.supports_masking = True
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        return register_backward_hook(inputs, self.hook) if training else inputs


class MissingLabelsGuard(keras.regularizers.Regularizer):
    """Raises `RuntimeError` when a forward pass outside a KF step is used for training.

    `training=True` does not imply training, since Monte Carlo dropout also passes it. The guard
    therefore raises only when a gradient flows through one of the following. A saliency map
    differentiates neither.

    - The outputs of the pass, in training mode.
    - The model's `losses`. `fit` differentiates those even if it calls a base model with
      `training=False`.

    Attributes:
        layer_name: The name of the KF layer in error messages.
        has_unlabeled_pass: Whether the layer's last forward pass was outside a KF step.
    """

    def __init__(self, layer_name: str) -> None:
        self.layer_name = layer_name
        self.has_unlabeled_pass = False
        self._hook_layer = _TrainingBackwardHook(self._raise_missing_labels)

    def guard_outputs(self, outputs: Any, training: bool | None, is_trainable: bool) -> Any:
        """Record a forward pass outside a KF step, and make its gradient raise in training mode.

        Args:
            outputs: The outputs of the pass, in any structure.
            training: The `training` argument of the pass. If `None`, Keras's call context applies.
            is_trainable: Whether the guarded layer or model is trainable.

        Returns:
            `outputs`, with unchanged values.
        """
        if backend.is_in_symbolic_scope():
            return outputs
        self.has_unlabeled_pass = True
        if training is False or not is_trainable:
            return outputs

        def register_hook(output: Any) -> Any:
            if not backend.is_dense_float(output):
                return output
            return self._hook_layer(output, training=True) if training else self._hook_layer(output)

        return tree.map_structure(register_hook, outputs)

    def __call__(self, weight: Tensor) -> Tensor:
        """Return a zero loss on `weight`, whose gradient raises after a pass without labels.

        Keras omits this loss while `weight` is frozen.
        """
        if not self.has_unlabeled_pass or backend.is_in_symbolic_scope():
            return INACTIVE_GUARD_LOSS
        return register_backward_hook(0 * ops.convert_to_tensor(weight), self._raise_missing_labels)

    def _raise_missing_labels(self) -> None:
        raise RuntimeError(
            f"The KF layer '{self.layer_name}' is being trained without its labels, and would have "
            "no effect. Call `fit` on `kf_keras.KFModel(model)` of the outermost model, use "
            "`KFModel.kf_step` in a custom loop, or remove KF with `kf_keras.strip`."
        )
