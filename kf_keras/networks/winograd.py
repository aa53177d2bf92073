"""3 x 3 convolution by Winograd's minimal filtering, which needs about 4 times fewer products."""

import math

import numpy as np
from keras import layers, ops
from scipy.linalg import block_diag

from kf_keras.backend import Tensor
from kf_keras.keras_utils.registry import register_class
from kf_keras.networks.transforms import ConvolutionTransforms, convolve_transformed

# With the point at infinity, these give 6 outputs for each tile. More points would make the
# rounding error too large.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
_MAX_TILE_SIZE = len(_INTERPOLATION_POINTS) - 1
_MAX_IMAGE_SIZE_PER_FILTER = 0.75


def _make_vandermonde(point_count: int, coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at `point_count` points, infinity last."""
    points = _INTERPOLATION_POINTS[: point_count - 1]
    finite_rows = np.vander(points, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _make_axis_transforms(input_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the transforms of the input, the kernel and the output along one axis."""
    output_indices = np.arange(input_size - 2)
    tiles = np.array_split(output_indices, math.ceil(len(output_indices) / _MAX_TILE_SIZE))
    input_blocks, kernel_blocks, output_blocks = [], [], []
    for tile in tiles:
        point_count = len(tile) + 2
        window = np.eye(point_count, input_size, tile[0])
        input_blocks.append(np.linalg.solve(_make_vandermonde(point_count, point_count).T, window))
        kernel_blocks.append(_make_vandermonde(point_count, 3))
        output_blocks.append(_make_vandermonde(point_count, len(tile)).T)
    return np.vstack(input_blocks), np.vstack(kernel_blocks), block_diag(*output_blocks)


def convolve_winograd(images: Tensor, kernel: Tensor) -> Tensor:
    """Compute `ops.conv(images, kernel, padding="valid")` with Winograd's algorithm.

    Args:
        images: A float32 tensor of shape (n, height, width, channels).
        kernel: A float32 tensor of shape (3, 3, channels, filters).

    Returns:
        A tensor of shape (n, height - 2, width - 2, filters).
    """
    height_input, height_kernel, height_output = _make_axis_transforms(images.shape[1])
    width_input, width_kernel, width_output = _make_axis_transforms(images.shape[2])
    transforms = ConvolutionTransforms(
        height_input, width_input, np.kron(height_kernel, width_kernel), width_output, height_output
    )
    return convolve_transformed(images, kernel, transforms)


@register_class("WinogradConvolution")
class WinogradConvolution(layers.Conv2D):
    """The paper's 3 x 3 convolution, with "valid" padding and no bias or activation.

    It uses Winograd's algorithm for training on small float32 images with many filters. On large
    images the transforms cost more than they save, and in bfloat16 their rounding error is too
    large. The arguments are those of `keras.layers.Conv2D`.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        is_small = max(inputs.shape[1:3]) <= _MAX_IMAGE_SIZE_PER_FILTER * self.filters
        if training and is_small and self.compute_dtype == "float32":
            return convolve_winograd(inputs, ops.convert_to_tensor(self.kernel))
        return super().call(inputs)
