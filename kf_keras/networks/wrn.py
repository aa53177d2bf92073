"""The Wide ResNet of the paper's Table 3."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from kf_keras.backend import Tensor
from kf_keras.networks.factories import make_batch_norm, make_dropout, make_max_pooling


def wide_resnet(
    depth: int = 16,
    width: int = 8,
    *,
    dropout: float = 0.0,
    l2: float = 5e-4,
    augmentation: keras.Layer | None = None,
    mean: Sequence[float] = (127.5,),
    deviation: Sequence[float] = (64.0,),
    tuned: bool = False,
    synchronized: bool = False,
    fused: bool = False,
    input_shape: tuple[int, int, int] = (32, 32, 3),
    classes: int = 10,
) -> keras.Model:
    """Build WRN-`depth`-`width` with the architecture of the paper's Table 3.

    The paper's h⁽¹⁾ to h⁽⁴⁾ are the outputs of the layers "block1" to "block4". Blocks 3 and 4 end
    in max pooling, and a hidden dense layer precedes the logits.

    Args:
        depth: 6N + 4, for N residual units in each of blocks 2 to 4.
        width: The widening factor k. The blocks have 16, 16k, 32k and 64k filters.
        dropout: The dropout rate between the two convolutions of each residual unit.
        l2: The L2 coefficient. `l2 / 2` times each kernel's squared norm is added to the loss.
        augmentation: A layer that is applied to the standardized images.
        mean: The mean of each channel of the training images.
        deviation: The standard deviation of each channel of the training images.
        tuned: Whether to compute the same function faster on a GPU, using the layers of
            `networks.tuned`.
        synchronized: Whether to compute the batch normalization statistics over all replicas.
            `tuned` implies this.
        fused: Whether to compute the same function faster with TensorFlow on a CPU, using the
            layers of `networks.fused`.
        input_shape: The (height, width, channels) of one image.
        classes: The number of logits.

    Returns:
        An uncompiled model that maps images of shape (n, *input_shape), with values in [0, 255],
        to logits of shape (n, classes).

    Raises:
        ValueError: If `depth` is not 6N + 4 with N ≥ 1, or `width` is less than 1.
    """
    if depth < 10 or depth % 6 != 4 or width < 1:
        raise ValueError(
            "`depth` must be 6N + 4 (10, 16, 22, ...) and `width` must be at least 1. "
            f"Received: depth={depth}, width={width}"
        )
    regularizer = keras.regularizers.L2(l2 / 2) if l2 else None

    def make_convolution(filters: int, kernel_size: int, name: str | None = None) -> keras.Layer:
        return layers.Conv2D(
            filters,
            kernel_size,
            padding="same",
            use_bias=False,
            kernel_initializer="he_normal",
            kernel_regularizer=regularizer,
            name=name,
        )

    def apply_batch_norm_relu(x: Tensor) -> Tensor:
        return layers.ReLU()(make_batch_norm(tuned or synchronized, fused)(x))

    def apply_residual_unit(x: Tensor, filters: int, name: str | None) -> Tensor:
        activations = apply_batch_norm_relu(x)
        shortcut = x if x.shape[-1] == filters else make_convolution(filters, 1)(activations)
        residual = apply_batch_norm_relu(make_convolution(filters, 3)(activations))
        residual = make_dropout(dropout, fused)(residual) if dropout else residual
        return layers.Add(name=name)([shortcut, make_convolution(filters, 3)(residual)])

    images = keras.Input(input_shape, name="images")
    scale = 1 / np.asarray(deviation)
    x = layers.Rescaling(scale.tolist(), (-scale * mean).tolist(), dtype="float32")(images)
    x = make_convolution(16, 3, name="block1")(x if augmentation is None else augmentation(x))
    units_per_block = (depth - 4) // 6
    for block_number, pooling_name in ((2, None), (3, "block3"), (4, "pool4")):
        for unit_number in range(1, units_per_block + 1):
            name = "block2" if (block_number, unit_number) == (2, units_per_block) else None
            x = apply_residual_unit(x, 4 * 2**block_number * width, name)
        x = make_max_pooling(tuned, pooling_name)(x) if pooling_name else x
    x = layers.GlobalAveragePooling2D(name="block4")(apply_batch_norm_relu(x))
    x = layers.Dense(64 * width, "relu", kernel_regularizer=regularizer, name="dense")(x)
    x = layers.Dense(classes, kernel_regularizer=regularizer, name="logits", dtype="float32")(x)
    return keras.Model(images, x, name=f"wrn_{depth}_{width}")
