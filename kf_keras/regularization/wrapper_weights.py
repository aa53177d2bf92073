"""Loads a weights file with the wrapper layout of releases 0.1 and 0.2 into a model copy."""

from collections.abc import Callable
from typing import Any

import keras

from kf_keras.keras_utils.graph_copy import rebuild_graph
from kf_keras.keras_utils.model_copy import clone_optimizer
from kf_keras.regularization.attached_layer import AttachedKFLayer
from kf_keras.regularization.layer import KFRegularization


def load_wrapper_weights(
    model: keras.Model, wrapper_class: Any, load_file: Callable[[keras.Model], None]
) -> None:
    """Load the file into a temporary wrapper, and copy the KF and optimizer variables to `model`.

    The saved model had its KF layers in its graph, so the wrapper's graph gets a `KFRegularization`
    for each attached layer. It shares all other layers with `model`.

    Args:
        model: A `KFModel` in the copy form.
        wrapper_class: The class of a `KFModel` in the wrapper form.
        load_file: Loads the file into the model that it receives.
    """
    attached_by_target_id = {
        id(layer.site.layer): layer for layer in model.kf_state.attached_layers
    }
    layer_pairs: list[tuple[AttachedKFLayer, KFRegularization]] = []

    def insert_kf_layer(operation: keras.Operation, rebuilt_operation: Any) -> Any:
        if (attached_layer := attached_by_target_id.get(id(operation))) is None:
            return rebuilt_operation
        wrapped_layer = keras.layers.Identity() if attached_layer.is_input else rebuilt_operation
        kf_layer = KFRegularization(
            wrapped_layer, **attached_layer.options, name=attached_layer.name
        )
        layer_pairs.append((attached_layer, kf_layer))
        if attached_layer.is_input:
            return lambda inputs, **kwargs: rebuilt_operation(kf_layer(inputs), **kwargs)
        return kf_layer

    graph = rebuild_graph(
        model.without_taps(),
        insert_kf_layer,
        lambda operation: id(operation) in attached_by_target_id,
    )
    wrapper = wrapper_class(graph)
    variable_pairs = [(model.kf_state.split_seed.state, wrapper.kf_state.split_seed.state)]
    for attached_layer, kf_layer in layer_pairs:
        # The weights of `kf_layer` itself precede those of the layer that it wraps.
        variable_pairs += zip(attached_layer.weights, kf_layer.weights, strict=False)
    if getattr(model, "optimizer", None) and model.optimizer.built:
        wrapper.optimizer = clone_optimizer(model.optimizer)
        wrapper.optimizer.build(wrapper.trainable_variables)
        # Optimizer variables follow the order of the weights, which differs between the forms.
        sorted_variables = (
            sorted(optimizer.variables, key=lambda variable: variable.name)
            for optimizer in (model.optimizer, wrapper.optimizer)
        )
        variable_pairs += zip(*sorted_variables, strict=True)
    for model_variable, wrapper_variable in variable_pairs:
        wrapper_variable.assign(model_variable)
    load_file(wrapper)
    for model_variable, wrapper_variable in variable_pairs:
        model_variable.assign(wrapper_variable)
