"""The paper's augmentations, as layers that run on the device inside the compiled step."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.keras_utils.registry import register_class


def _gather_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Index `images` (n, h, w, c) with integer `rows` and `columns`, broadcast to (n, h', w')."""
    _, height, width, channel_count = images.shape
    image_indices = ops.arange(ops.shape(images)[0], dtype="int32")[:, None, None]
    pixels = ops.reshape(images, (-1, channel_count))
    return backend.take_rows(pixels, (image_indices * height + rows) * width + columns)


@backend.jit_compile_in_tf_graph
def warp_images(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sample images at real-valued coordinates, with bilinear interpolation and zero padding.

    Args:
        images: The source images (n, h, w, c).
        rows: The source row coordinate of each output pixel, (n, h, w).
        columns: The source column coordinate of each output pixel, (n, h, w).

    Returns:
        The warped images (n, h, w, c).
    """
    _, height, width, _ = images.shape
    padded_images = ops.pad(images, [(0, 0), (1, 2), (1, 2), (0, 0)])
    rows, columns = ops.clip(rows + 1, 0, height + 1), ops.clip(columns + 1, 0, width + 1)
    top, left = ops.cast(rows, "int32"), ops.cast(columns, "int32")
    bottom_weight = (rows - ops.floor(rows))[..., None]
    right_weight = (columns - ops.floor(columns))[..., None]
    top_values, bottom_values = (
        _gather_pixels(padded_images, row, left) * (1 - right_weight)
        + _gather_pixels(padded_images, row, left + 1) * right_weight
        for row in (top, top + 1)
    )
    return top_values * (1 - bottom_weight) + bottom_values * bottom_weight


def _make_smoothing_matrix(size: int, sigma: float) -> Tensor:
    """Return the matrix (size, size) of a zero-padded Gaussian filter with deviation `sigma`."""
    offsets = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    weights = np.exp(-0.5 * offsets**2) / (sigma * math.sqrt(2 * math.pi))
    return ops.convert_to_tensor(weights, "float32")


class _BaseAugmentation(keras.Layer):
    """A layer that randomly transforms images in training, and is the identity in inference."""

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.input_spec = keras.InputSpec(ndim=4)

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self._augment_images(ops.cast(images, "float32")) if training else images

    def _augment_images(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"seed": self.seed}


@register_class("MnistAugmentation")
class MnistAugmentation(_BaseAugmentation):
    """The paper's MNIST augmentation of channels-last images (n, h, w, c), in training only.

    Each image gets one of three transformations, with equal probability:

    - The identity.
    - An affine map: a rotation and a shear of up to 10°, a zoom of up to 3%, and a shift of up to
      2 pixels.
    - An elastic deformation, whose displacements are 150 times uniform noise that is smoothed with
      a Gaussian filter of σ = 10 pixels.

    Args:
        seed: The random seed.
        **kwargs: Arguments of `keras.Layer`.
    """

    def _augment_images(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        # A single random draw: each row has an image's 7 parameters, then its 2 noise fields.
        noise = keras.random.uniform(
            (ops.shape(images)[0], 7 + 2 * height * width), -1, 1, "float32", self.seed_generator
        )
        selector, angle, shear, zoom_y, zoom_x, shift_y, shift_x = ops.unstack(
            noise[:, :7, None, None], num=7, axis=1
        )
        angle, shear = angle * math.radians(10), shear * math.radians(10)
        rows = ops.arange(height, dtype="float32")[:, None]
        columns = ops.arange(width, dtype="float32")[None, :]
        centered_y, centered_x = rows - (height - 1) / 2, columns - (width - 1) / 2
        zoomed_y, zoomed_x = centered_y * (1 + 0.03 * zoom_y), centered_x * (1 + 0.03 * zoom_x)
        affine_offsets = (
            ops.cos(angle) * zoomed_y
            - ops.sin(angle + shear) * zoomed_x
            + 2 * shift_y
            - centered_y,
            ops.sin(angle) * zoomed_y
            + ops.cos(angle + shear) * zoomed_x
            + 2 * shift_x
            - centered_x,
        )
        noise_fields = ops.reshape(noise[:, 7:], (-1, 2, height, width))
        elastic_offsets = 150 * ops.matmul(
            _make_smoothing_matrix(height, 10),
            ops.matmul(noise_fields, _make_smoothing_matrix(width, 10)),
        )
        row_offsets, column_offsets = (
            ops.where(
                selector < -1 / 3,
                0.0,
                ops.where(selector < 1 / 3, affine_offsets[axis], elastic_offsets[:, axis]),
            )
            for axis in range(2)
        )
        return warp_images(images, rows + row_offsets, columns + column_offsets)


@register_class("ShiftAndFlip")
class ShiftAndFlip(_BaseAugmentation):
    """A random shift and flip of channels-last images (n, h, w, c), in training only.

    Each image is shifted by up to 4 pixels along each axis, with reflection padding, and is flipped
    horizontally with probability 1/2.

    Args:
        seed: The random seed.
        **kwargs: Arguments of `keras.Layer`.
    """

    def _augment_images(self, images: Tensor) -> Tensor:
        _, height, width, _ = images.shape
        # 18 values divide evenly into both the 9 shifts and the 2 flip states.
        draws = keras.random.randint((3, ops.shape(images)[0], 1), 0, 18, seed=self.seed_generator)
        rows, columns = (
            size - 1 - ops.abs(size - 1 - ops.abs(ops.arange(size, dtype="int32") + draw % 9 - 4))
            for size, draw in ((height, draws[0]), (width, draws[1]))
        )
        columns = ops.where(draws[2] < 9, columns, width - 1 - columns)
        return _gather_pixels(images, rows[:, :, None], columns[:, None, :])
