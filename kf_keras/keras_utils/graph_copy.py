"""Copies of Functional and Sequential graphs that replace some layers and share the others."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from kf_keras.keras_utils.layer_tree import list_all_layers
from kf_keras.keras_utils.model_copy import copy_model_as


def is_graph_model(operation: Any) -> bool:
    """Check whether an object is a model that is defined by a graph of operations.

    Args:
        operation: Any object.

    Returns:
        Whether `operation` is a Functional or Sequential model.
    """
    return isinstance(operation, keras.Model) and isinstance(
        operation, keras.Sequential | keras.Function
    )


def iterate_operations(model: keras.Model) -> Iterator[keras.Operation]:
    """Iterate over a graph and the graphs nested in it, depth first.

    Args:
        model: A Functional or Sequential model.

    Yields:
        Each layer, and each operation that is not a layer.
    """
    for operation in model.layers if isinstance(model, keras.Sequential) else model.operations:
        yield operation
        if is_graph_model(operation):
            yield from iterate_operations(operation)


def rebuild_graph(
    model: Any,
    replace_operation: Callable[[keras.Operation, Any], Any],
    needs_replacement: Callable[[keras.Operation], bool],
    replacements: dict[int, Any] | None = None,
) -> Any:
    """Rebuild a graph model, including nested ones, with some operations replaced.

    The new graph uses the same input tensors, so their options are preserved and `layer.output`
    remains connected to them.

    Args:
        model: A model or any other operation.
        replace_operation: Maps an operation, and the result of `rebuild_graph` for it, to the
            operation to use in the new graph.
        needs_replacement: Returns whether an operation requires its graph to be rebuilt.
        replacements: The results of `replace_operation` by the `id` of the original operation.
            Recursive calls share it, so that a shared operation is replaced only once.

    Returns:
        An uncompiled model of the same class, or `model` itself if it is not a graph model or none
        of its operations needs replacement.
    """
    if not is_graph_model(model) or not any(map(needs_replacement, iterate_operations(model))):
        return model
    replacements = {} if replacements is None else replacements

    def convert_operation(operation: keras.Operation) -> Any:
        if id(operation) not in replacements:
            rebuilt = rebuild_graph(operation, replace_operation, needs_replacement, replacements)
            replacements[id(operation)] = replace_operation(operation, rebuilt)
        return replacements[id(operation)]

    if isinstance(model, keras.Sequential):
        layers = [*getattr(model, "inputs", []), *map(convert_operation, model.layers)]
        graph = keras.Sequential(layers, name=model.name)
    else:
        functional = keras.Model(model.input, model.output, name=model.name)
        graph = keras.models.clone_model(functional, model.input, clone_function=convert_operation)
    graph.dtype_policy = model.dtype_policy
    if not model.trainable:
        _freeze_top_level(graph)
    if type(graph) is type(model):
        return graph
    graph = copy_model_as(graph, type(model))
    for name in vars(model).keys() - vars(graph).keys():
        vars(graph)[name] = replacements.get(id(vars(model)[name]), vars(model)[name])
    return graph


def _freeze_top_level(graph: keras.Model) -> None:
    """Set `graph.trainable` to false without changing its layers and weights, which are shared."""
    # Keras propagates the flag to all layers and weights, so restore theirs afterward.
    components = [*list_all_layers(graph), *graph.weights]
    trainable_flags = [component.trainable for component in components]
    graph.trainable = False
    for component, is_trainable in zip(components, trainable_flags, strict=True):
        component.trainable = is_trainable
