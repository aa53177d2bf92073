"""Measurement of mean(D), the mean squared distance between KF's features, in a paper network."""

import functools
import math

from reproduce.paper.training import PaperExperiment

import keras
from keras import ops

from kf_keras.backend import Tensor
from kf_keras.features import pool_features
from kf_keras.regularization.gradient_bound import GRADIENT_DAMPING_THRESHOLD


def _pool_and_update_minimum(minimum: keras.Variable, output: Tensor) -> Tensor:
    """Return the pooled `output` (n, d), and lower `minimum` to its mean(D) if that is smaller."""
    features = pool_features(output, None, "average", has_channels_first=False)
    mean_distance = 2 * ops.sum(ops.var(ops.stop_gradient(features), axis=0))
    minimum.assign(ops.minimum(minimum, mean_distance))
    return features


def measure_min_distances(
    experiment: PaperExperiment, seed: int, max_step_count: float = math.inf
) -> dict[str, list[float]]:
    """Train a new `experiment` with `seed`, and record mean(D) at each step, in training mode.

    Training stops after the first epoch in which mean(D) is below the damping threshold, or in
    which the number of steps after the warmup reaches `max_step_count`.

    Returns:
        For each KF layer, the minimum in each epoch. Epochs within the warmup are omitted.
    """
    settings, model = experiment.settings, experiment.model
    experiment.reset_variables(seed)
    variables = {}
    for layer in model.kf_layers:
        variable = model.add_weight(shape=(), dtype="float32", trainable=False, autocast=False)
        layer.pooling = functools.partial(_pool_and_update_minimum, variable)
        variables[layer.site.name] = variable
    minima: dict[str, list[float]] = {name: [] for name in variables}
    for epoch in range(settings.epochs):
        for variable in variables.values():
            variable.assign(math.inf)
        experiment.fit_epoch(seed, epoch)
        step_count = (epoch + 1) * settings.steps_per_epoch - settings.method.warmup
        if step_count <= 0:
            continue
        for name, variable in variables.items():
            minima[name].append(float(variable.numpy()))
        is_damped = min(map(min, minima.values())) < GRADIENT_DAMPING_THRESHOLD
        if is_damped or step_count >= max_step_count:
            break
    return minima
