"""The paper's networks for a configuration, with its dropout and KF."""

from dataclasses import replace
from typing import Any

from reproduce.common.hardware import Hardware
from reproduce.paper.settings import PaperMethod, Settings

import keras
import numpy as np

import kf_keras as kf
from kf_keras import data, networks


def _build_network(
    settings: Settings, hardware: Hardware, images: np.ndarray, seed: int
) -> keras.Model:
    """Build the network without KF. A WRN standardizes its input by a sample of `images`."""
    keras.utils.set_random_seed(seed)
    method = settings.method
    common_options: dict[str, Any] = {
        "tuned": hardware.has_gpu,
        "synchronized": not hardware.uses_fused_ops,
        "fused": hardware.uses_fused_ops,
        "input_shape": images.shape[1:],
        "classes": settings.class_count,
    }
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(settings.precision)
    try:
        if settings.network == "cnn":
            first_filters, second_filters, first_units, second_units = settings.size
            return networks.paper_cnn(
                (first_filters, second_filters),
                (first_units, second_units),
                dropout=dict(method.dropout),
                augmentation=data.MnistAugmentation(seed) if settings.augment else None,
                **common_options,
            )
        pixels = images[:: len(images) // 5000 + 1].reshape(-1, images.shape[-1])
        return networks.wide_resnet(
            *settings.size,
            dropout=method.dropout[0][1] if method.dropout else 0.0,
            augmentation=data.ShiftAndFlip(seed) if settings.augment else None,
            mean=pixels.mean(axis=0).tolist(),
            deviation=pixels.std(axis=0).tolist(),
            **common_options,
        )
    finally:
        keras.config.set_dtype_policy(previous_policy)


def build_model(
    settings: Settings, hardware: Hardware, images: np.ndarray, seed: int
) -> keras.Model:
    """Build the uncompiled model of `settings`, for training `images` (n, height, width, channels).

    For one `seed`, all methods have the same initial weights.
    """
    method, model = settings.method, _build_network(settings, hardware, images, seed)
    if method.dropout:  # dropout layers draw seeds, which changes the seeds of the initializers
        baseline_settings = replace(settings, method=PaperMethod("bn"))
        model.set_weights(_build_network(baseline_settings, hardware, images, seed).get_weights())
    option_names = "bandwidth", "nugget", "kernel", "warmup", "objective"
    options = {name: getattr(method, name) for name in option_names}
    # The augmentation uses `seed`, and the batch split must be independent of it.
    return method.apply_to(model, seed=seed + 10**6, **options)


def build_statistics_updater(model: keras.Model) -> keras.Model:
    """Return a model whose `predict` updates the batch norm statistics of `model`.

    It shares all layers except the dropout layers, and calls them in training mode.
    """

    def remove_dropout(layer: keras.Layer) -> keras.Layer:
        is_dropout = isinstance(layer, keras.layers.Dropout)
        return keras.layers.Identity(dtype=layer.dtype_policy) if is_dropout else layer

    network = kf.strip(model)
    network_without_dropout = keras.models.clone_model(
        keras.Model(network.input, network.output), clone_function=remove_dropout
    )
    images = keras.Input(network.input_shape[1:])
    return keras.Model(images, network_without_dropout(images, training=True))
