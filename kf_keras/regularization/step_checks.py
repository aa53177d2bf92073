"""Checks that a training step runs the KF layers and trains on their terms."""

import warnings
from collections.abc import Sequence

from kf_keras.regularization.attached_layer import AttachedKFLayer
from kf_keras.regularization.layer import KFRegularization
from kf_keras.regularization.step_context import ForwardPassRecord, TrainStepContext


def check_layers_called(context: TrainStepContext, forward_pass: ForwardPassRecord) -> None:
    """Raise `ValueError` unless `forward_pass` ran every attached layer, and at least one layer."""
    model = context.model
    called_layers = [features.layer for features in forward_pass.features]
    required_layers = model.kf_state.attached_layers if called_layers else model.kf_layers
    if uncalled_layers := [layer for layer in required_layers if layer not in called_layers]:
        raise _make_uncalled_layers_error(uncalled_layers)


def check_train_step(context: TrainStepContext) -> None:
    """Check a finished `train_step`, and warn once if a KF term reaches no trainable weight.

    Raises:
        ValueError: The step ran no KF layer, or did not train on the KF terms.
    """
    state, kf_layers = context.model.kf_state, context.model.kf_layers
    called_layer_ids = {
        id(features.layer)
        for forward_pass in context.forward_passes
        for features in forward_pass.features
    }
    if not called_layer_ids:
        if state.is_train_step_verified:  # The user's `tf.function` is reusing an earlier trace.
            return
        raise _make_uncalled_layers_error(kf_layers)
    has_terms = any(forward_pass.terms is not None for forward_pass in context.forward_passes)
    # Without a trainable bandwidth, the terms may depend on no trainable weight.
    expects_gradient = any(layer.trainable and layer.learn_bandwidth for layer in kf_layers)
    if not has_terms or (expects_gradient and not context.is_differentiated):
        raise ValueError(
            f"The `train_step` of {type(context.model).__name__} omits the KF terms. It must train "
            "on `self.compute_loss(...)`, or add `sum(self.losses)` to its loss."
        )
    state.is_train_step_verified = True

    frozen_layer_names = [
        layer.guard.layer_name
        for layer in kf_layers
        if layer.weight
        and (layer.trainable or id(layer) in called_layer_ids)
        and id(layer) not in context.trained_layer_ids
    ]
    if frozen_layer_names and not state.has_warned_frozen_layers:
        state.has_warned_frozen_layers = True
        warnings.warn(
            f"KF has nothing to train at {frozen_layer_names}: the features depend on no trainable "
            "weight. KF takes effect after you unfreeze those layers and call `compile` again.",
            stacklevel=2,
        )


def _make_uncalled_layers_error(layers: Sequence[KFRegularization]) -> ValueError:
    if any(isinstance(layer, AttachedKFLayer) and not layer.is_attached for layer in layers):
        return ValueError(
            "The training step never calls the model itself, so KF cannot find the last hidden "
            "layer. Call the model once first, or pass `layers` to `regularize`."
        )
    layer_names = [layer.guard.layer_name for layer in layers]
    return ValueError(
        f"None of the KF layers {layer_names} ran in the training step. Regularize layers that the "
        "step calls. It must call a `KFRegularization` itself, not the wrapped layer."
    )
