"""Learns a `TableFeatureMap` by Kernel Flows, on the leave-one-out loss of each batch."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kf_keras.kernel_methods.optimization import AdamWLoop, compile_loss_and_gradient
from kf_keras.kernel_methods.tabular.encoding import N_BINS, PiecewiseLinearEncoding
from kf_keras.kernel_methods.tabular.feature_map import KERNEL, LinearFeatureMap, TableFeatureMap
from kf_keras.kernel_methods.tabular.parameters import (
    ParameterLayout,
    compute_initial_slopes,
    compute_nugget,
    compute_score_scale,
)
from kf_keras.utils.array_library import Tensor
from kf_keras.utils.progress import ProgressCallback
from kf_keras.utils.threads import limit_blas_to_one_thread

# Batches are sampled from a buffer of encoded rows, which is resampled at a fixed interval.
MAX_BUFFER_ROWS = 4000
_STEPS_PER_BUFFER = 20
_MAX_BATCH_SIZE = 256
_LEARNING_RATE = 0.06
# With fewer rows the weight decay is larger, and with more rows there are more steps.
_REFERENCE_ROWS = 2500
# After this fraction of the steps, each batch consists of nearest neighbors.
_RANDOM_BATCH_FRACTION = 0.5
# Keeps the Cholesky factorization stable in float32.
_MIN_NUGGET = 1e-4


class TabularTrainingSet(NamedTuple):
    """The rows of a table that are fitted, in random order.

    Attributes:
        values: The entire table, in the format of `Columns.values`.
        row_indices: The rows of `values` to fit, of shape (n,).
        targets: Their centered targets, of shape (n, n_outputs).
        weights: Their weights, of shape (n,), with a mean of 1.
        class_frequencies: The means that were subtracted from one-hot targets, of shape
            (n_outputs,), or `None` for real targets.
    """

    values: np.ndarray
    row_indices: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    class_frequencies: np.ndarray | None


class MapTrainingResult(NamedTuple):
    """The result of `learn_feature_map`.

    Attributes:
        feature_map: The learned map.
        nugget: The learned value on the diagonal of the Gram matrix.
        score_scale: The learned factor that converts class scores to logits.
        losses: The loss of each batch, of shape (n_steps,).
    """

    feature_map: TableFeatureMap
    nugget: float
    score_scale: float
    losses: np.ndarray


@functools.lru_cache(maxsize=16)  # so that a cross-validation compiles once
def _compile_batch_loss(
    layout: ParameterLayout, is_classification: bool, *shapes: tuple[int, ...]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return a function that computes a batch's loss and its gradient in the parameter vector.

    Both are 0 if the Cholesky factorization fails.
    """
    from keras import ops

    from kf_keras.losses import compute_leave_one_out_residuals, compute_log_mean_square

    def compute_loss(
        parameter_vector: Tensor,
        features: Tensor,
        targets: Tensor,
        weights: Tensor,
        target_means: Tensor,
        initial_slopes: Tensor,
        group_mask: Tensor,
    ) -> Tensor:
        parameters = layout.split_parameters(parameter_vector, ops)
        points = layout.build_linear_map(parameters, initial_slopes, group_mask, ops)(features, ops)
        nuggets = _MIN_NUGGET + compute_nugget(parameters, ops) / weights
        residuals, is_solved = compute_leave_one_out_residuals(
            KERNEL.at_unit_width(points, points), targets, nuggets
        )
        if is_classification:
            one_hot = targets + target_means
            logits = compute_score_scale(parameters, ops) * (one_hot - residuals)
            cross_entropies = -ops.sum(one_hot * ops.log_softmax(logits), axis=1)
            loss = ops.sum(weights * cross_entropies) / ops.sum(weights)
        else:
            loss = compute_log_mean_square(residuals, weights)
        return loss * ops.cast(is_solved, "float32")

    return compile_loss_and_gradient(compute_loss, shapes)


def compute_default_steps(n_rows: int) -> int:
    """Return the default number of gradient steps for `n_rows` rows, between 100 and 1,000."""
    return int(np.clip(200 * (n_rows / _REFERENCE_ROWS) ** (2 / 3), 100, 1000))


@limit_blas_to_one_thread()
def learn_feature_map(
    training_set: TabularTrainingSet,
    encoding: PiecewiseLinearEncoding,
    n_numeric_columns: int,
    n_steps: int,
    rng: np.random.Generator,
    update_progress: ProgressCallback,
) -> MapTrainingResult:
    """Train the map on random batches, and then on batches of nearest neighbors.

    Nearest neighbors are about as dense as the rows of the final fit. The map, its scale and the
    nugget are thus optimized for that fit, and not for a fit on a few hundred rows.

    Args:
        training_set: The rows, without the held-out ones.
        encoding: The encoding of the table.
        n_numeric_columns: The number of columns that have bin features in `encoding`.
        n_steps: The number of gradient steps.
        rng: The generator of the batches.
        update_progress: Called with 1 after each step.

    Returns:
        The map and the other learned parameters.
    """
    n_rows = len(training_set.row_indices)
    batch_size = min(n_rows, int(np.clip(n_rows // 4, 16, _MAX_BATCH_SIZE)))
    indicator_columns = encoding.column_indices[n_numeric_columns * N_BINS :]
    _, group_ids = np.unique(indicator_columns, return_inverse=True)
    group_mask = (group_ids[:, None] == np.arange(group_ids.max() + 1)).astype(np.float32)
    layout = ParameterLayout(n_numeric_columns, *group_mask.shape)
    decay_factor = np.clip(math.sqrt(_REFERENCE_ROWS / n_rows), 0.3, 3)
    weight_decays = layout.make_weight_decays() * decay_factor
    optimizer = AdamWLoop(len(weight_decays), n_steps, _LEARNING_RATE, weight_decays)

    def sample_buffer() -> tuple[np.ndarray, np.ndarray]:
        """Return random indices into `training_set`, and the encoded features of those rows."""
        indices = rng.choice(n_rows, min(n_rows, MAX_BUFFER_ROWS), replace=False)
        values = training_set.values[training_set.row_indices[indices]]
        return indices, encoding(values).astype(np.float32)

    first_buffer = sample_buffer()
    initial_slopes = compute_initial_slopes(encoding, n_numeric_columns, first_buffer[1])
    initial_slopes = initial_slopes.astype(np.float32)

    def build_current_map() -> LinearFeatureMap:
        parameters = layout.split_parameters(optimizer.parameters, np)
        return layout.build_linear_map(parameters, initial_slopes, group_mask, np)

    def sample_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        buffer_indices, buffer_features = first_buffer
        for start in range(0, n_steps, _STEPS_PER_BUFFER):
            if start and n_rows > MAX_BUFFER_ROWS:
                buffer_indices, buffer_features = sample_buffer()
            if uses_neighbors := start >= _RANDOM_BATCH_FRACTION * n_steps:
                points = build_current_map()(buffer_features)
                squared_norms = np.einsum("ij,ij->i", points, points)
            for _ in range(min(_STEPS_PER_BUFFER, n_steps - start)):
                batch_indices = rng.choice(len(buffer_indices), batch_size, replace=False)
                if uses_neighbors:
                    # The squared distances to the batch's first point, up to a constant.
                    distances = squared_norms - 2 * (points @ points[batch_indices[0]])
                    batch_indices = np.argpartition(distances, batch_size - 1)[:batch_size]
                features = buffer_features[batch_indices]
                # Center the batch: far from the origin, float32 distances lose precision.
                yield buffer_indices[batch_indices], features - features.mean(axis=0)
                update_progress(1)

    is_classification = training_set.class_frequencies is not None
    target_means = training_set.class_frequencies
    if target_means is None:
        target_means = np.zeros(1)

    def differentiate_batch(batch: tuple[np.ndarray, np.ndarray]) -> tuple[Tensor, Tensor]:
        indices, features = batch
        inputs = (
            optimizer.parameters,
            features,
            training_set.targets[indices],
            training_set.weights[indices].clip(min=1e-6),
            target_means,
            initial_slopes,
            group_mask,
        )
        return _compile_batch_loss(layout, is_classification, *map(np.shape, inputs))(*inputs)

    losses = optimizer.minimize_loss(sample_batches(), differentiate_batch)
    parameters = layout.split_parameters(optimizer.parameters, np)
    return MapTrainingResult(
        feature_map=TableFeatureMap.from_components(encoding, build_current_map()),
        nugget=_MIN_NUGGET + compute_nugget(parameters, np).item(),
        score_scale=compute_score_scale(parameters, np).item(),
        losses=losses,
    )
