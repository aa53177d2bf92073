"""The mixins that add KF to a model's training. They surround the user's class in the MRO.

One rule determines when the KF terms of a forward pass are computed: once, as soon as its labels
are final. Labels that are final in advance (`StepLabels.is_final`) give the terms at the end of the
pass. Other labels become final when the step requests its loss, from `compute_loss` or `losses`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops, tree

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.keras_utils import private_api
from kf_keras.regularization import default_layer
from kf_keras.regularization.attached_layer import AttachedKFLayer
from kf_keras.regularization.guard import INACTIVE_GUARD_LOSS
from kf_keras.regularization.loss_terms import compute_loss_terms
from kf_keras.regularization.metrics import compute_mean_error
from kf_keras.regularization.step_checks import check_layers_called, check_train_step
from kf_keras.regularization.step_context import (
    ForwardPassRecord,
    ForwardPassSeed,
    StepLabels,
    StepScope,
    TrainStepContext,
    activate_context,
    get_active_context,
)
from kf_keras.regularization.targets import select_output_labels
from kf_keras.regularization.term_groups import make_term_groups

_COMPUTE_LOSS_PARAMETERS = ("x", "y", "y_pred", "sample_weight")


@contextlib.contextmanager
def enter_train_step(model: keras.Model, y: Any, sample_weight: Any) -> Iterator[TrainStepContext]:
    """Enter the active context of `model`, or a new one, and register the forward hooks.

    Args:
        model: A `KFModel`.
        y: The labels, which replace those of an active context.
        sample_weight: The sample weights, or `None`.

    Yields:
        The context.
    """
    context = _get_model_context(model)
    manager = (
        contextlib.nullcontext(context) if context else activate_context(TrainStepContext(model))
    )
    with manager as context:
        context.labels.y, context.labels.sample_weight = y, sample_weight
        for layer in model.kf_layers:
            if isinstance(layer, AttachedKFLayer) and layer.is_attached:
                layer.register_hooks(context)
        yield context


class InnerTrainingMixin(keras.Model):
    """Mixin that follows the user's class in the MRO, directly before Keras's `train_step`.

    It reads the labels that an override passes to `super().train_step`, as mixup does.
    """

    @backend.disable_torch_compile
    def train_step(self, *args: Any) -> Any:
        with enter_train_step(self, *_unpack_labels(args[-1])) as context:
            context.scope = StepScope.BUILTIN_TRAIN_STEP
            context.mark_differentiated()
            return super().train_step(*args)


class OuterTrainingMixin(private_api.EpochLogsMixin):
    """Mixin that precedes the user's class in the MRO.

    An overridden `compute_loss` or `train_step` therefore still includes the KF terms.
    """

    train_function: Any

    @backend.disable_torch_compile
    def train_step(self, *args: Any) -> Any:
        """Run the model's `train_step` in a `TrainStepContext`, and add `kf_error` to its logs.

        Args:
            *args: `(data,)`, or `(state, data)` on JAX.

        Returns:
            The logs, or `(logs, state)` on JAX.
        """
        with (
            enter_train_step(self, *_unpack_labels(args[-1])) as context,
            backend.unwatch_frozen_weights(self),
        ):
            gradient_norms = backend.BackwardAccumulator(lambda: self.kf_logs.gradient_norms)
            context.gradient_norms = gradient_norms
            results = super().train_step(*args)
            check_train_step(context)
        if backend.NAME != "jax":
            return _add_kf_error(results, ops.convert_to_tensor(self.kf_logs.sums))
        logs, (trainable_values, non_trainable_values, *other_values) = results
        variable_ids = [id(variable) for variable in self.non_trainable_variables]
        sums_index, norms_index = map(variable_ids.index, map(id, self.kf_logs.variables))
        non_trainable_values = list(non_trainable_values)
        non_trainable_values[norms_index] += gradient_norms.get_pending_sum()
        state = trainable_values, non_trainable_values, *other_values
        return _add_kf_error(logs, non_trainable_values[sums_index]), state

    def make_train_function(self, *args: Any, **kwargs: Any) -> Any:
        """Make Keras's `train_function`, and on JAX restore the variables if it raises.

        On JAX, Keras removes the variables' values from the model during `fit`, so a `ValueError`
        from the step would otherwise lose them.
        """
        previous_function = self.train_function
        result = super().make_train_function(*args, **kwargs)
        train_function = self.train_function
        if backend.NAME != "jax" or train_function is previous_function:
            return result

        def train_or_restore_variables(state: Any, batches: Any) -> Any:
            try:
                return train_function(state, batches)
            except ValueError:
                variables = [self.trainable_variables, self.non_trainable_variables]
                variables += [self.optimizer.variables, self.metrics_variables]
                for variable, value in zip(*map(tree.flatten, (variables, state)), strict=True):
                    variable.assign(value)
                raise

        self.train_function = train_or_restore_variables
        return result

    def call(self, *args: Any, **kwargs: Any) -> Any:
        state, call_model, context = self.kf_state, super().call, get_active_context()
        self._attach_kf_layers(call_model, (args, kwargs))
        if context is None:
            outputs = call_model(*args, **kwargs)
            state.guard.layer_name = self.kf_logs.layers[0].guard.layer_name
            if not backend.is_in_symbolic_scope():
                for layer in state.attached_layers:
                    layer.guard.has_unlabeled_pass = True
            return state.guard.guard_outputs(outputs, kwargs.get("training"), self.trainable)

        for layer in state.attached_layers:
            if layer in context.model.kf_layers:
                layer.register_hooks(context)
        # Neither a nested model nor a repeated call inside `compute_loss` starts a forward pass.
        if context.model is not self or (
            context.scope is StepScope.COMPUTE_LOSS and context.forward_passes[-1].features
        ):
            return call_model(*args, **kwargs)
        forward_pass = ForwardPassRecord()
        context.forward_passes.append(forward_pass)
        forward_pass.outputs = call_model(*args, **kwargs)
        if context.labels.is_final:
            self._get_or_compute_kf_terms(context, forward_pass)
        return forward_pass.outputs

    def rematerialized_call(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        """Skip rematerialization during a step, because the features are used outside `call`.

        Rematerializing a whole model saves no memory in any case.
        """
        return call if get_active_context() else super().rematerialized_call(call, *args, **kwargs)

    @property
    def losses(self) -> list[Tensor]:
        """Keras's `losses`. They include the KF terms only if custom code reads them in a step."""
        if (context := _get_model_context(self)) is None:
            return self._list_keras_losses()
        forward_pass = context.forward_passes[-1]
        # In the other scopes, `compute_loss` adds the terms.
        if context.scope is StepScope.CUSTOM_CODE and forward_pass.features:
            terms = self._get_or_compute_kf_terms(context, forward_pass)
            terms = terms if context.labels.is_explicit else _subtract_detached_values(terms)
            return forward_pass.other_losses + terms
        if forward_pass.terms is None:
            return self._list_keras_losses()
        return list(forward_pass.other_losses)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's loss. Its gradient includes the KF terms, and its value does not."""
        context = _get_model_context(self)
        if context is None or context.scope is StepScope.COMPUTE_LOSS:
            return super().compute_loss(*args, **kwargs)
        last_pass = context.forward_passes[-1]
        previous_features, previous_scope = last_pass.features, context.scope
        context.scope = StepScope.COMPUTE_LOSS
        try:
            loss = super().compute_loss(*args, **kwargs)
        finally:
            context.scope = previous_scope
        # A distiller calls its layers again in `compute_loss`. Discard those duplicate features.
        last_pass.features = previous_features or last_pass.features

        arguments = dict(zip(_COMPUTE_LOSS_PARAMETERS, args, strict=False)) | kwargs
        forward_pass = context.find_forward_pass(arguments.get("y_pred"))
        if forward_pass.is_added_to_loss or not ops.is_tensor(loss):
            return loss
        _update_labels(context.labels, forward_pass, arguments)
        terms = self._get_or_compute_kf_terms(context, forward_pass)
        total = functools.reduce(ops.add, _subtract_detached_values(terms))
        forward_pass.is_added_to_loss = True
        # Keras also divides the losses from `add_loss` by the replica count.
        replica_count = backend.get_replica_count()
        return loss + ops.cast(total / replica_count if replica_count > 1 else total, loss.dtype)

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self.kf_state.kf_metrics is not None:
            self.kf_state.kf_metrics.reset_state()

    def _get_epoch_logs(self, last_logs: Any, get_default_logs: Callable[[Any], Any]) -> Any:
        if not isinstance(last_logs, dict) or "kf_error" not in last_logs:  # From `evaluate`.
            return get_default_logs(last_logs)
        other_logs = self._select_listed_logs(last_logs)
        return dict(get_default_logs(other_logs)) | self.kf_logs.compute_epoch_logs(self.kf_layers)

    def _select_listed_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Omit `kf_error`, so that `train_on_batch` returns the values of `metrics_names`."""
        return {name: value for name, value in logs.items() if name != "kf_error"}

    def _attach_kf_layers(self, call_model: Callable[..., Any], arguments: Any) -> None:
        """Resolve the remaining target layers, tracing `call_model` to find the default one."""
        self._attach_kf_layers_by_path()
        state = self.kf_state
        for layer in state.attached_layers:
            if not layer.is_attached:
                output = state.target_output if layer.target_output is None else layer.target_output
                hook_point = default_layer.find_by_tracing(self, call_model, arguments, output)
                layer.attach_to_layer(self, hook_point)

    def _get_or_compute_kf_terms(
        self, context: TrainStepContext, forward_pass: ForwardPassRecord
    ) -> list[Tensor]:
        """Return the terms of `forward_pass`. The first call computes them and calls `add_loss`."""
        if forward_pass.terms is not None:
            return forward_pass.terms
        check_layers_called(context, forward_pass)
        # Replicas share each layer's list of losses, and the first `all_gather` switches threads.
        forward_pass.other_losses = self._list_keras_losses()
        select_labels = functools.partial(
            select_output_labels,
            self,
            context.labels.y,
            context.labels.sample_weight,
            forward_pass.outputs,
        )
        seed, metrics = ForwardPassSeed(self.kf_state.split_seed.next()), self.kf_logs
        terms: list[Tensor] = []
        term_layers: list[keras.Layer] = []
        for group in make_term_groups(forward_pass.features, select_labels, seed):
            loss_terms = compute_loss_terms(group.inputs, group.targets, seed)
            group_layers = [group.layers[index] for index in loss_terms.input_indices]
            metrics.sums.assign_add(metrics.sum_by_layer(group_layers, loss_terms.statistics))
            terms += loss_terms.values
            term_layers += group_layers
        if not context.is_differentiated:
            terms = [
                backend.register_backward_hook(term, context.mark_differentiated) for term in terms
            ]
        forward_pass.terms = terms
        for layer, term in zip(term_layers, terms, strict=True):
            layer.add_loss(term)
        return terms

    def _list_keras_losses(self) -> list[Tensor]:
        """Return the losses that Keras collects, without those of inactive guards."""
        return [loss for loss in super().losses if loss is not INACTIVE_GUARD_LOSS]


def _get_model_context(model: keras.Model) -> TrainStepContext | None:
    """Return the active context if it belongs to `model`, and otherwise `None`."""
    context = get_active_context()
    return context if context is not None and context.model is model else None


def _add_kf_error(logs: Any, sums: Tensor) -> Any:
    """Add `kf_error` to the `logs` of a step if they are a dict, given `KFMetrics.sums`."""
    return logs | {"kf_error": compute_mean_error(sums)} if isinstance(logs, dict) else logs


def _unpack_labels(data: Any) -> tuple[Any, Any]:
    """Return `y` and `sample_weight` of a batch, or `(None, None)` if it has a custom format."""
    has_keras_format = isinstance(data, tuple | list) and len(data) <= 3
    return keras.utils.unpack_x_y_sample_weight(data)[1:] if has_keras_format else (None, None)


def _update_labels(
    labels: StepLabels, forward_pass: ForwardPassRecord, arguments: dict[str, Any]
) -> None:
    """Use the labels among the `arguments` of `compute_loss`, which may differ from the batch's.

    Raises:
        ValueError: The terms of `forward_pass` were already computed from other labels.
    """
    y = arguments.get("y")
    if labels.is_explicit or y is None:
        return
    if forward_pass.terms is None:
        labels.y, labels.sample_weight = y, arguments.get("sample_weight")
        forward_pass.outputs = arguments.get("y_pred", forward_pass.outputs)
    elif not {*map(id, tree.flatten(y))} <= {*map(id, tree.flatten(labels.y))}:
        raise ValueError(
            "The KF terms were computed from the batch's labels, but `compute_loss` received a "
            "different `y`. Pass the modified batch to `super().train_step`, or call the model "
            "inside `self.kf_step(y)`."
        )


def _subtract_detached_values(terms: Sequence[Tensor]) -> list[Tensor]:
    """Return tensors whose values are 0 and whose gradients are those of `terms`."""
    return [term - ops.stop_gradient(term) for term in terms]
