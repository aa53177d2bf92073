"""Pairs the features of a forward pass with targets. The terms of a group share their rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras

from kf_keras.features import pool_features
from kf_keras.regularization import positions
from kf_keras.regularization.layer import KFRegularization, make_term_input
from kf_keras.regularization.objectives import TermInput
from kf_keras.regularization.step_context import ForwardPassSeed, RecordedFeatures
from kf_keras.regularization.targets import OutputLabels, Targets, read_row_targets

# Keeps the sampled positions independent of the split, which is drawn from the same seed.
_SAMPLING_SEED_OFFSET = 2**28


class TermGroup(NamedTuple):
    """KF terms that have the same targets, and therefore one split.

    Attributes:
        layers: The KF layer of each term.
        inputs: The features and settings of each term.
        targets: This replica's targets.
    """

    layers: list[keras.Layer]
    inputs: list[TermInput]
    targets: Targets


def make_term_groups(
    recorded_features: Sequence[RecordedFeatures],
    select_labels: Callable[[str | int | None], OutputLabels],
    seed: ForwardPassSeed,
) -> list[TermGroup]:
    """Create a group for the pooled layers of each output, and one for each sampled feature map.

    Args:
        recorded_features: One entry for each call of a KF layer.
        select_labels: Maps the `output` option of a KF layer to the labels of that output.
        seed: The seed of this forward pass.

    Returns:
        The groups.

    Raises:
        ValueError: The labels are missing or ambiguous, or cannot be aligned with the features.
    """
    pooled_groups: dict[str | int | None, TermGroup] = {}
    sampled_groups = []
    for features in recorded_features:
        layer: KFRegularization = features.layer
        labels = select_labels(layer.target_output)
        position_labels = positions.find_position_labels(labels, features)
        if position_labels and positions.should_sample_positions(position_labels, features):
            rows, targets = positions.sample_positions(
                position_labels, features, ForwardPassSeed(seed.value + _SAMPLING_SEED_OFFSET)
            )
            term_input = make_term_input(layer, rows, features.channel)
            sampled_groups.append(TermGroup([layer], [term_input], targets))
            continue
        if layer.target_output not in pooled_groups:
            if position_labels:
                targets = positions.read_flattened_targets(position_labels)
            else:
                targets = read_row_targets(labels)
            pooled_groups[layer.target_output] = TermGroup([], [], targets)
        rows = pool_features(
            features.tensor, features.mask, layer.pooling, features.has_channels_first
        )
        group = pooled_groups[layer.target_output]
        group.layers.append(layer)
        group.inputs.append(make_term_input(layer, rows, features.channel))
    return [*pooled_groups.values(), *sampled_groups]
