"""Samples rows from held-out data as a training step does, for labels of each token or pixel."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kf_keras.backend import Tensor
from kf_keras.features import is_channels_first
from kf_keras.keras_utils.forward_hooks import HookPoint, register_forward_hook
from kf_keras.regularization.layer import KFRegularization
from kf_keras.regularization.step_context import ForwardPassSeed, RecordedFeatures
from kf_keras.regularization.targets import OutputLabels, Targets
from kf_keras.regularization.term_groups import make_term_groups

MAX_ROW_COUNT = 2048
"""No further batch is read once each layer has this many rows, because the model runs eagerly."""


def sample_holdout_rows(
    model: keras.Model,
    layers: Mapping[str, tuple[HookPoint, KFRegularization]],
    batches: Iterable[tuple[Any, Any, Any]],
    select_labels: Callable[..., OutputLabels],
) -> dict[str, tuple[np.ndarray, Targets]]:
    """Pair the features of each layer with targets. Equal batches give the same positions.

    Args:
        model: The model, which runs in inference mode.
        layers: By name, each tensor to read and a KF layer that has its `pooling` and `output`.
        batches: Batches of (x, y, weights).
        select_labels: Maps y, the weights, the model's outputs and an `output` option to the labels
            of that output.

    Returns:
        By name, the features (m, d) and their targets, without masked or ignored positions.

    Raises:
        ValueError: A layer did not run, or the labels cannot be aligned with its features.
    """
    samples: dict[str, list[tuple[np.ndarray, Targets]]] = {name: [] for name in layers}
    features: dict[str, RecordedFeatures] = {}

    def record_features(name: str, tensor: Tensor, mask: Tensor | None) -> None:
        hook_point, kf_layer = layers[name]
        has_channels_first = is_channels_first(hook_point.layer, model)
        features[name] = RecordedFeatures(kf_layer, tensor, mask, has_channels_first, None)

    seed_generator = keras.random.SeedGenerator(0)
    for x, y, weights in batches:
        with contextlib.ExitStack() as hooks:
            for name, (hook_point, _) in layers.items():
                hook = functools.partial(record_features, name)
                hooks.enter_context(register_forward_hook(hook_point, hook))
            outputs = model(tree.map_structure(ops.convert_to_tensor, x), training=False)
        if missing_names := [name for name in layers if name not in features]:
            raise ValueError(f"The layers {missing_names} did not run when the model was called.")
        select_batch_labels = functools.partial(select_labels, y, weights, outputs)
        seed = ForwardPassSeed(seed_generator.next())
        for name in layers:
            (group,) = make_term_groups([features.pop(name)], select_batch_labels, seed)
            # The conversion releases the feature maps, which torch's autograd graph refers to.
            rows = ops.convert_to_numpy(group.inputs[0].features)
            samples[name].append((rows, group.targets))
        if all(sum(len(rows) for rows, _ in parts) >= MAX_ROW_COUNT for parts in samples.values()):
            break
    return {name: _concatenate_samples(parts) for name, parts in samples.items()}


def _concatenate_samples(parts: Sequence[tuple[np.ndarray, Targets]]) -> tuple[np.ndarray, Targets]:
    """Concatenate the features and the targets of all batches, without the rows of weight 0."""
    features, first_targets = np.concatenate([rows for rows, _ in parts]), parts[0][1]
    arrays = {
        name: np.concatenate([ops.convert_to_numpy(getattr(targets, name)) for _, targets in parts])
        for name in ("values", "classes", "weights")
        if getattr(first_targets, name) is not None
    }
    keep_mask = arrays.get("weights", np.ones(len(features))) > 0
    tensors = {name: ops.convert_to_tensor(array[keep_mask]) for name, array in arrays.items()}
    return features[keep_mask], dataclasses.replace(first_targets, **tensors)
