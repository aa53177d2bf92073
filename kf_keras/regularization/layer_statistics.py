"""The KF error and the distance ratio of held-out features."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kf_keras import backend, losses
from kf_keras.backend import Tensor
from kf_keras.kernels import Gaussian
from kf_keras.losses.holdout_error import compute_holdout_errors
from kf_keras.losses.split import Split
from kf_keras.regularization.split_targets import draw_split_targets, gather_split_features
from kf_keras.regularization.targets import (
    Targets,
)


class LayerStatistics:
    """Computes the KF error and the distance ratio of features, for fixed targets.

    The split, the bandwidth and the nugget are constant, so the results are comparable between
    layers, epochs and models.

    Args:
        targets: The targets of n rows.
        batch_size: The size of the class-balanced batches into which the rows are divided.
    """

    def __init__(self, targets: Targets, batch_size: int = 100) -> None:
        self.targets = targets
        self._compute_statistics = _make_statistics_function(
            targets.class_count, targets.is_standardized, batch_size
        )

    def __call__(self, features: np.ndarray) -> dict[str, float]:
        """Compute the statistics of `features` (n, d).

        Returns:
            `kf_error`, and `distance_ratio`: the mean Euclidean distance between classes, divided
            by that within classes. The ratio is NaN for targets without classes.
        """
        error, distance_ratio = self._compute_statistics(
            ops.convert_to_tensor(features, "float32"),
            self.targets.values,
            self.targets.classes,
            self.targets.weights,
        )
        return {"kf_error": float(error), "distance_ratio": float(distance_ratio)}


@functools.cache
def _make_statistics_function(
    class_count: int | None, is_standardized: bool, batch_size: int
) -> Callable[..., Any]:
    """Return a function of features and target tensors. The cache avoids recompiling it on JAX."""

    def compute_statistics(
        features: Tensor, values: Tensor, classes: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        targets = Targets(values, classes, weights, class_count, is_standardized)
        group_count = math.ceil(len(features) / batch_size)
        split_targets = draw_split_targets(targets, seed=0, group_count=group_count)
        split = split_targets.split
        features = gather_split_features([features], split, targets.row_count)
        errors = compute_holdout_errors(
            features,
            ops.full((1,), losses.DEFAULT_BANDWIDTH, "float32"),
            ops.full((1,), losses.DEFAULT_NUGGET, "float32"),
            split_targets.centered,
            split.active,
            split_targets.scored_weights,
            Gaussian(),
        ).values
        if classes is None:
            return errors[0], np.nan
        return errors[0], _compute_distance_ratio(features, classes, split)

    return backend.jit_compile_on_jax(compute_statistics)


def _compute_distance_ratio(features: Tensor, classes: Tensor, split: Split) -> Tensor:
    """Compute the ratio for `features` (1, g, 2m, d) in split order and `classes` (n,)."""
    indices, active_mask = split.indices, split.active
    squared_distances, _ = losses.compute_scaled_distances(features, active_mask)
    classes = backend.take_rows(classes, indices)
    same_class_mask = ops.cast(classes[:, :, None] == classes[:, None, :], "float32")
    off_diagonal_mask = 1 - backend.make_identity(active_mask.shape[1])
    pair_mask = active_mask[:, :, None] * active_mask[:, None, :] * off_diagonal_mask
    between_class_distance, within_class_distance = (
        ops.sum(ops.sqrt(squared_distances[0]) * mask) / ops.sum(mask)
        for mask in (pair_mask * (1 - same_class_mask), pair_mask * same_class_mask)
    )
    return between_class_distance / within_class_distance
