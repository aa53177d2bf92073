"""Equivalents of built-in layers that are optimized for GPUs and for several replicas."""

import math
from typing import Any

import keras
from keras import layers, ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.keras_utils.private_api import CustomMomentsBatchNorm
from kf_keras.keras_utils.registry import register_class

CHANNEL_ALIGNMENT = 32
"""Tensor cores are much faster when the channel count is a multiple of this."""


@register_class("PaddedGlorot")
class PaddedGlorot(keras.Initializer):
    """Glorot uniform initializer for the leading channels of a kernel, with 0 in the others.

    A zero channel remains 0 through batch normalization and ReLU, and the zero weights of the next
    layer propagate no gradient to it. So the network computes exactly the unpadded function.

    Args:
        inputs: The number of input channels without padding.
        outputs: The number of output channels without padding.
        seed: The seed of `keras.initializers.GlorotUniform`.
    """

    def __init__(self, inputs: int, outputs: int, seed: int | None = None) -> None:
        self.input_channels, self.output_channels = inputs, outputs
        self.glorot_uniform = keras.initializers.GlorotUniform(seed)

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        unpadded_shape = (*shape[:-2], self.input_channels, self.output_channels)
        padding = [
            (0, size - unpadded_size)
            for size, unpadded_size in zip(shape, unpadded_shape, strict=True)
        ]
        return ops.pad(self.glorot_uniform(unpadded_shape, dtype), padding)

    def get_config(self) -> dict[str, Any]:
        return {
            "inputs": self.input_channels,
            "outputs": self.output_channels,
            "seed": self.glorot_uniform.seed,
        }


@register_class("GlobalBatchNorm")
class GlobalBatchNorm(CustomMomentsBatchNorm):
    """Channels-last batch normalization over the global batch, in one pass over the activations.

    It sums over each image before it sums over the batch, so the rounding does not depend on the
    number of devices. Keras's synchronized batch normalization differs by 1e-5, which is enough to
    change the pixel that max pooling selects. The arguments are those of
    `keras.layers.BatchNormalization`.
    """

    def compute_moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each channel's mean and biased variance over the rows of all replicas."""
        spatial_axes = tuple(range(1, len(inputs.shape) - 1))
        image_sums = [
            ops.sum(values, spatial_axes) if spatial_axes else values
            for values in (inputs, inputs * inputs)
        ]
        mean, mean_square = (
            ops.mean(backend.gather_global_batch(sums), 0) / math.prod(inputs.shape[1:-1])
            for sums in image_sums
        )
        return mean, ops.maximum(mean_square - mean * mean, 0.0)


@backend.define_custom_gradient
def _compute_window_maxima(windows: Tensor) -> Any:
    """Reduce `windows` of shape (n, h, 2, w, 2, c) to their maxima, of shape (n, h, w, c)."""
    corners = [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]
    maxima = ops.maximum(ops.maximum(corners[0], corners[1]), ops.maximum(corners[2], corners[3]))
    argmax = ops.where(
        corners[0] == maxima,
        0,
        ops.where(corners[1] == maxima, 1, ops.where(corners[2] == maxima, 2, 3)),
    )
    argmax = ops.cast(argmax, "int8")[:, :, None, :, None]

    def compute_gradient(upstream: Tensor) -> Tensor:
        upstream = upstream[:, :, None, :, None]
        corner_indices = ops.reshape(ops.convert_to_tensor([0, 1, 2, 3], "int8"), (2, 1, 2, 1))
        return ops.where(argmax == corner_indices, upstream, ops.zeros((), upstream.dtype))

    return maxima, compute_gradient


@register_class("FusedMaxPooling")
class FusedMaxPooling(layers.MaxPooling2D):
    """2 x 2 max pooling with an elementwise backward pass, which fuses with adjacent operations."""

    def call(self, inputs: Tensor) -> Tensor:
        _, height, width, channels = inputs.shape
        cropped = inputs[:, : height // 2 * 2, : width // 2 * 2]
        windows = ops.reshape(cropped, (-1, height // 2, 2, width // 2, 2, channels))
        return _compute_window_maxima(windows)


@register_class("PatchConvolution")
class PatchConvolution(layers.Conv2D):
    """Convolution with "valid" padding, computed as one matrix product over image patches.

    cuDNN is slow on a single input channel. The arguments are those of `keras.layers.Conv2D`.
    """

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        kernel_size = self.kernel_size[0]
        output_height, output_width = (size - kernel_size + 1 for size in inputs.shape[1:3])
        shifted_inputs = [
            inputs[:, row : row + output_height, column : column + output_width]
            for row in range(kernel_size)
            for column in range(kernel_size)
        ]
        patches = ops.concatenate(shifted_inputs, axis=-1)
        padding = (0, -patches.shape[-1] % 16)
        return ops.matmul(
            ops.pad(patches, [(0, 0), (0, 0), (0, 0), padding]),
            ops.pad(ops.reshape(kernel, (-1, self.filters)), [padding, (0, 0)]),
        )
