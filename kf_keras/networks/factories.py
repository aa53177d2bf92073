"""Factories that select between a built-in Keras layer and its optimized equivalent."""

from typing import Any

import keras
from keras import layers

from kf_keras.networks.fused import FusedBatchNorm, FusedDropout
from kf_keras.networks.tuned import FusedMaxPooling, GlobalBatchNorm


def make_batch_norm(is_synchronized: bool, is_fused: bool, **options: Any) -> keras.Layer:
    """Create a batch normalization layer with the momentum and epsilon of the authors' code.

    Args:
        is_synchronized: Whether to use `GlobalBatchNorm`. It takes precedence over `is_fused`.
        is_fused: Whether to use `FusedBatchNorm`.
        **options: Further arguments of `keras.layers.BatchNormalization`.

    Returns:
        The unbuilt layer.
    """
    local_class = FusedBatchNorm if is_fused else layers.BatchNormalization
    layer_class = GlobalBatchNorm if is_synchronized else local_class
    return layer_class(momentum=0.9, epsilon=1e-5, **options)


def make_dropout(rate: float, is_fused: bool) -> keras.Layer:
    """Create a dropout layer.

    Args:
        rate: The fraction of the inputs to drop.
        is_fused: Whether to use `FusedDropout`.

    Returns:
        The layer.
    """
    return (FusedDropout if is_fused else layers.Dropout)(rate)


def make_max_pooling(is_tuned: bool, name: str) -> keras.Layer:
    """Create a 2 x 2 max pooling layer.

    Args:
        is_tuned: Whether to use `FusedMaxPooling`.
        name: The name of the layer.

    Returns:
        The layer.
    """
    return (FusedMaxPooling if is_tuned else layers.MaxPooling2D)(name=name)
