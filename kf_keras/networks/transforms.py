"""Convolution as a product of channel matrices between linear transforms of the image axes.

The Fourier and Winograd algorithms differ only in the transforms. Every step is a matrix product,
and automatic differentiation reuses the transformed images of the forward pass.
"""

from typing import NamedTuple

import numpy as np
from keras import ops

from kf_keras.backend import Tensor


class ConvolutionTransforms(NamedTuple):
    """The real matrices that define a convolution algorithm for one image size.

    A transformed image has G groups of r rows, and each group is transformed into p planes.

    Attributes:
        height: Transforms the vertical axis. Its shape is (G * r, input height).
        width: Maps the rows of a group to its planes. Its shape is (p, r * input width).
        kernel: Maps the kernel to the planes of all groups. Its shape is (G * p, kernel size²).
        inverse_width: Maps the planes of a group to rows. Its shape is (r * output width, p).
        inverse_height: Restores the vertical axis. Its shape is (output height, G * r).
    """

    height: np.ndarray
    width: np.ndarray
    kernel: np.ndarray
    inverse_width: np.ndarray
    inverse_height: np.ndarray


def convolve_transformed(
    images: Tensor, kernel: Tensor, transforms: ConvolutionTransforms
) -> Tensor:
    """Convolve images with a kernel in the domain that `transforms` defines.

    Args:
        images: A tensor of shape (n, input height, input width, channels).
        kernel: A tensor of shape (size, size, channels, filters).
        transforms: The matrices for this image size and kernel size.

    Returns:
        A tensor of shape (n, output height, output width, filters).
    """
    channels, filters = kernel.shape[2:]
    plane_count = len(transforms.kernel)
    group_count = plane_count // len(transforms.width)
    output_height, row_count = transforms.inverse_height.shape
    output_width = len(transforms.inverse_width) * group_count // row_count

    def apply_matrix(matrix: np.ndarray, x: Tensor, *batch_shape: int) -> Tensor:
        x = ops.reshape(x, (*batch_shape, matrix.shape[1], -1))
        return ops.matmul(ops.cast(matrix.astype("float32"), images.dtype), x)

    x = apply_matrix(transforms.height, ops.transpose(images, (1, 2, 0, 3)))
    x = apply_matrix(transforms.width, x, group_count)
    x = ops.matmul(
        ops.reshape(x, (plane_count, -1, channels)),
        ops.reshape(apply_matrix(transforms.kernel, kernel), (plane_count, channels, filters)),
    )
    x = apply_matrix(transforms.inverse_width, x, group_count)
    x = apply_matrix(transforms.inverse_height, x)
    return ops.transpose(ops.reshape(x, (output_height, output_width, -1, filters)), (2, 0, 1, 3))
