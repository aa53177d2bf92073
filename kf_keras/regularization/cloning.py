"""Attaches the KF layers of a model to its clone from `keras.models.clone_model`."""

import itertools
from collections.abc import Callable

import keras

from kf_keras.keras_utils.forward_hooks import HookPoint
from kf_keras.keras_utils.layer_tree import find_layer_lineage, list_child_layers
from kf_keras.regularization.attached_layer import AttachedKFLayer


def clone_attached_layer(
    layer: AttachedKFLayer,
    model: keras.Model,
    model_clone: keras.Model,
    get_layer_clone: Callable[[keras.Layer], keras.Layer],
) -> AttachedKFLayer:
    """Create a KF layer with the options of `layer`, and attach it to the clone of its target.

    Args:
        layer: A KF layer that `regularize` attached to `model`.
        model: A Functional or Sequential model.
        model_clone: The clone of `model`. A `clone_function` may have changed its structure.
        get_layer_clone: Maps a top-level layer of `model` to its clone.

    Returns:
        A KF layer with the initial bandwidth. It is unresolved if `layer` is.

    Raises:
        ValueError: `model_clone` has no counterpart of the target.
    """
    layer_clone = AttachedKFLayer(layer.layer_path, name=layer.name, **layer.options)
    if not layer.is_attached:
        return layer_clone
    _, *lineage = find_layer_lineage(model, layer.site.layer)
    target = get_layer_clone(lineage[0])
    for parent, child in itertools.pairwise(lineage):
        if target is not None:
            target = _find_child_clone(parent, child, target)
    if target is None or not find_layer_lineage(model_clone, target):
        raise ValueError(
            f"KF regularizes {layer.site}, but the clone of '{model.name}' has no such layer. "
            "Clone `kf_keras.strip(model)`, and call `regularize` on the result."
        )
    layer_clone.attach_to_layer(model_clone, HookPoint(target, layer.is_input))
    return layer_clone


def _find_child_clone(
    parent: keras.Layer, child: keras.Layer, parent_clone: keras.Layer
) -> keras.Layer | None:
    """Find the counterpart of `child` by name, or by index if `parent_clone` has the same layers.

    The children that a custom layer creates get new automatic names in its clone.
    """
    children, child_clones = list_child_layers(parent), list_child_layers(parent_clone)
    if list(map(type, children)) == list(map(type, child_clones)):
        return child_clones[children.index(child)]
    return next((clone for clone in child_clones if clone.name == child.name), None)
