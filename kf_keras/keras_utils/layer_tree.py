"""Traversal of the layers nested in a model."""

import difflib
from collections.abc import Sequence
from typing import Any

import keras


def list_child_layers(layer: keras.Layer) -> list[keras.Layer]:
    """List the direct children of a layer.

    Args:
        layer: Any layer or model.

    Returns:
        Each child once, in an order that saving and loading preserve.
    """
    public_layers = layer.layers if isinstance(layer, keras.Model) else []
    # Every layer tracks its children, but only `keras.Model` has a property that lists them.
    tracked_layers = keras.Model.layers.fget(layer)
    return list({id(child): child for child in [*public_layers, *tracked_layers]}.values())


def list_all_layers(model: keras.Layer) -> list[keras.Layer]:
    """List the layers nested in a model, at any depth.

    Args:
        model: Any layer or model.

    Returns:
        Each layer once, without `model` itself. Stored files depend on this order.
    """
    visited_layers: dict[int, keras.Layer] = {}
    stack = list_child_layers(model)[::-1]
    while stack:
        if id(layer := stack.pop()) not in visited_layers:
            visited_layers[id(layer)] = layer
            stack += list_child_layers(layer)
    return list(visited_layers.values())


def find_layer(model: keras.Layer, name: str) -> keras.Layer:
    """Find a layer by name, at any depth.

    Args:
        model: The layer or model to search.
        name: A layer name, or a path such as "base/conv" for the layer "conv" inside "base".

    Returns:
        The layer. If several layers have the name, the one in `model.layers` is returned.

    Raises:
        ValueError: If no layer has the name, or if several do and none is in `model.layers`.
    """
    parent_name, _, name = name.rpartition("/")
    if parent_name:
        model = find_layer(model, parent_name)
    layers = list_all_layers(model)
    matches = [layer for layer in layers if layer.name == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        top_level_matches = [layer for layer in getattr(model, "layers", []) if layer.name == name]
        if top_level_matches:
            return top_level_matches[0]
        raise ValueError(
            f"'{model.name}' has {len(matches)} layers named '{name}'. "
            f"Select one with a path of the form '<parent model name>/{name}'."
        )
    similar_names = difflib.get_close_matches(name, {layer.name for layer in layers}, n=5, cutoff=0)
    raise ValueError(
        f"'{model.name}' has no layer named '{name}'. Closest matches: {similar_names}"
    )


def find_layer_lineage(root: keras.Layer, layer: keras.Layer) -> list[keras.Layer]:
    """Find the chain of nested layers that leads from `root` to `layer`.

    Args:
        root: The layer or model to search.
        layer: The layer to find.

    Returns:
        The layers from `root` to `layer`, inclusive, or an empty list if `root` lacks `layer`.
    """
    if root is layer:
        return [layer]
    child_lineages = (find_layer_lineage(child, layer) for child in list_child_layers(root))
    return next(([root, *lineage] for lineage in child_lineages if lineage), [])


def check_not_recurrent(
    name: str, ancestors: Sequence[keras.Layer], *loop_classes: type[Any]
) -> None:
    """Check that a layer is not nested in a layer that calls it once for each time step.

    Args:
        name: The name of the layer, for the error message.
        ancestors: The layers that contain it, outermost first.
        *loop_classes: The layer classes to reject, such as `keras.layers.RNN`.

    Raises:
        ValueError: If an ancestor is an instance of one of `loop_classes`.
    """
    if loop_names := [layer.name for layer in ancestors if isinstance(layer, loop_classes)]:
        raise ValueError(
            f"Layer '{name}' runs once for each time step. "
            f"Select the enclosing layer '{loop_names[0]}' instead."
        )
