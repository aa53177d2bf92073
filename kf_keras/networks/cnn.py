"""The CNN of the paper's Table 1."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import layers

from kf_keras.backend import Tensor
from kf_keras.networks.factories import make_batch_norm, make_dropout, make_max_pooling
from kf_keras.networks.spectral import SpectralConvolution
from kf_keras.networks.tuned import CHANNEL_ALIGNMENT, PaddedGlorot, PatchConvolution
from kf_keras.networks.winograd import WinogradConvolution

_LOGITS_LAYER_NUMBER = 9


def paper_cnn(
    filters: tuple[int, int] = (150, 300),
    units: tuple[int, int] = (1200, 300),
    *,
    dropout: Mapping[int, float] | None = None,
    augmentation: keras.Layer | None = None,
    tuned: bool = False,
    synchronized: bool = False,
    fused: bool = False,
    input_shape: tuple[int, int, int] = (28, 28, 1),
    classes: int = 10,
) -> keras.Model:
    """Build the paper's CNN, which has six convolutions and three dense layers.

    The paper's h⁽³⁾ and h⁽⁶⁾ are the outputs of the layers "layer3" and "layer6". Each hidden layer
    has batch normalization before its ReLU, whose offset serves as the layer's bias.

    Args:
        filters: The number of filters of convolutions 1 to 3, and of convolutions 4 to 6.
        units: The number of units of the two hidden dense layers.
        dropout: Maps the number of a hidden layer, from 1 to 8, to the dropout rate after that
            layer. Dropout precedes any pooling.
        augmentation: A layer that is applied to the images after they are scaled to [0, 1].
        tuned: Whether to compute the same function faster on a GPU. Channel counts are padded with
            channels that remain 0, and the layers of `networks.tuned` replace built-in ones.
        synchronized: Whether to compute the batch normalization statistics over all replicas.
            `tuned` implies this.
        fused: Whether to compute the same function faster with TensorFlow on a CPU, using the
            layers of `networks.fused`, `networks.spectral` and `networks.winograd`.
        input_shape: The (height, width, channels) of one image.
        classes: The number of logits.

    Returns:
        An uncompiled model that maps images of shape (n, *input_shape), with values in [0, 255],
        to logits of shape (n, classes).
    """
    channel_counts = [input_shape[-1], *[filters[0]] * 3, *[filters[1]] * 3, *units, classes]

    def make_linear_layer(
        layer_number: int, layer_class: type[keras.Layer], **options: Any
    ) -> keras.Layer:
        input_channels, output_channels = channel_counts[layer_number - 1 : layer_number + 1]
        is_padded = tuned and layer_number < _LOGITS_LAYER_NUMBER
        initializer = PaddedGlorot(input_channels, output_channels) if tuned else "glorot_uniform"
        return layer_class(
            output_channels + (-output_channels % CHANNEL_ALIGNMENT if is_padded else 0),
            kernel_initializer=initializer,
            **options,
        )

    def apply_hidden_layer(
        x: Tensor, layer_number: int, layer_class: type[keras.Layer], **options: Any
    ) -> Tensor:
        x = make_linear_layer(layer_number, layer_class, use_bias=False, **options)(x)
        x = make_batch_norm(tuned or synchronized, fused, scale=False)(x)
        x = layers.ReLU(name=f"relu{layer_number}")(x)
        if dropout and layer_number in dropout:
            x = make_dropout(dropout[layer_number], fused)(x)
        return x

    images = keras.Input(input_shape, name="images")
    x = layers.Rescaling(1 / 255, dtype="float32")(images)
    x = x if augmentation is None else augmentation(x)
    for layer_number in range(1, 7):
        layer_class = PatchConvolution if tuned and layer_number == 1 else layers.Conv2D
        kernel_size, padding = (3, "valid") if layer_number % 3 else (5, "same")
        if fused and layer_number > 1:
            layer_class = SpectralConvolution if kernel_size == 5 else WinogradConvolution
        name = f"conv{layer_number}"
        x = apply_hidden_layer(
            x, layer_number, layer_class, kernel_size=kernel_size, padding=padding, name=name
        )
        if layer_number % 3 == 0:
            x = make_max_pooling(tuned, "layer3" if layer_number == 3 else "pool6")(x)
    x = layers.GlobalAveragePooling2D(name="layer6")(x)
    x = apply_hidden_layer(x, 7, layers.Dense, name="dense1")
    x = apply_hidden_layer(x, 8, layers.Dense, name="dense2")
    logits_layer = make_linear_layer(
        _LOGITS_LAYER_NUMBER, layers.Dense, name="logits", dtype="float32"
    )
    return keras.Model(images, logits_layer(x), name="paper_cnn")
