"""NPLM with a Keras neural network, for the timing comparison in Table 1 of Rosasco's talk."""

from typing import Any

from reproduce.common.command import time_call

import keras
import numpy as np
from keras import ops

from kf_keras.backend import Tensor
from kf_keras.two_sample import NPLM

_MAX_ABS_WEIGHT = 8


def _compute_loss(targets: Tensor, log_ratios: Tensor) -> Tensor:
    """Compute -t/2 = Σ_reference w (exp(f) - 1) - Σ_data f, where f is `log_ratios`.

    `targets` has shape (n_rows, 2): the indicator of a data row, and the reference weight w.
    """
    is_data, weights = targets[:, :1], targets[:, 1:]
    return ops.sum(weights * ops.expm1(log_ratios) - is_data * log_ratios)


def _compute_network_statistic(
    reference: np.ndarray,
    sample: np.ndarray,
    expected_count: float,
    hidden_units: tuple[int, ...],
    n_steps: int,
) -> float:
    """Return t after `n_steps` full-batch Adam steps on a sigmoid MLP with clipped weights."""
    keras.utils.set_random_seed(0)
    x = (np.vstack([sample, reference]) - reference.mean(axis=0)) / reference.std(axis=0)
    is_data = np.arange(len(x)) < len(sample)
    targets = np.c_[is_data, ~is_data * expected_count / len(reference)]

    def clip_weights(weights: Tensor) -> Tensor:
        return ops.clip(weights, -_MAX_ABS_WEIGHT, _MAX_ABS_WEIGHT)

    def make_layer(units: int, activation: str | None) -> keras.Layer:
        return keras.layers.Dense(units, activation, kernel_constraint=clip_weights)

    hidden_layers = [make_layer(units, "sigmoid") for units in hidden_units]
    model = keras.Sequential([*hidden_layers, make_layer(1, None)])
    model.compile(keras.optimizers.Adam(0.01), _compute_loss, jit_compile="auto")
    x, targets = (ops.convert_to_tensor(array, "float32") for array in (x, targets))
    for _ in range(n_steps):
        model.train_on_batch(x, targets)
    return -2 * float(ops.convert_to_numpy(_compute_loss(targets, model(x))))


def time_kernel_and_network(
    nplm: NPLM,
    reference: np.ndarray,
    sample: np.ndarray,
    hidden_units: tuple[int, ...],
    n_steps: int,
    **calibration_options: Any,
) -> dict[str, Any]:
    """Time one toy with the kernel model and with a neural network, and print both times.

    Args:
        nplm: The kernel test, which this function fits and calibrates in place.
        reference: An array of shape (n_reference, n_features).
        sample: An array of shape (size, n_features).
        hidden_units: The width of each hidden layer of the network.
        n_steps: The number of training steps of the network.
        **calibration_options: Arguments of `NPLM.calibrate`, which must include `n_toys`.

    Returns:
        For "kernel" and "network", the seconds per toy and the statistic t of `sample`. The time
        of the kernel model includes `fit`, divided over the toys.
    """
    _, kernel_seconds = time_call(lambda: nplm.fit(reference).calibrate(**calibration_options))
    n_toys = calibration_options["n_toys"]
    expected_count = calibration_options.get("expected", len(sample))
    network_statistic, network_seconds = time_call(
        _compute_network_statistic, reference, sample, expected_count, hidden_units, n_steps
    )
    timings = {
        "kernel": {
            "seconds_per_toy": kernel_seconds / n_toys,
            "toys": n_toys,
            "t": nplm.test(sample).statistics.tolist(),
        },
        "network": {
            "seconds_per_toy": network_seconds,
            "hidden": hidden_units,
            "steps": n_steps,
            "t": network_statistic,
        },
    }
    for method, timing in timings.items():
        print(f"{method:8}{timing['seconds_per_toy']:10.4f} s per toy")
    return timings
