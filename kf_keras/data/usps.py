"""Parsing of the USPS postal digits, which are resized and centered like those of MNIST."""

import io

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

# The side lengths of a USPS image, of an MNIST digit's bounding box, and of an MNIST image.
_USPS_SIDE_PIXELS = 16
_BOX_SIDE_PIXELS = 20
_MNIST_SIDE_PIXELS = 28


def parse_usps(content: bytes) -> tuple[NDArray, NDArray]:
    """Parse a USPS text file.

    Args:
        content: n lines, each with a label and 256 pixel values from -1 to 1.

    Returns:
        The uint8 images (n, 28, 28, 1) and their int32 labels (n,).

    Raises:
        ValueError: `content` has another format.
    """
    message = f"does not have a label and {_USPS_SIDE_PIXELS**2} pixel values on each line"
    try:
        rows = np.loadtxt(io.BytesIO(content), ndmin=2) if content.strip() else np.empty((0, 0))
    except ValueError as error:
        raise ValueError(message) from error
    if rows.shape[1] != 1 + _USPS_SIDE_PIXELS**2 or not np.isfinite(rows).all():
        raise ValueError(message)
    digits = (rows[:, 1:].reshape(-1, _USPS_SIDE_PIXELS, _USPS_SIDE_PIXELS) + 1) * 127.5
    images = np.stack([_normalize_digit(digit) for digit in digits])[..., None]
    return images, rows[:, 0].astype(np.int32)


def _normalize_digit(digit: NDArray) -> NDArray[np.uint8]:
    """Resize `digit` to 20 x 20, and center its mass in a 28 x 28 image, as MNIST does."""
    scale = _BOX_SIDE_PIXELS / len(digit)
    resized_digit = ndimage.zoom(digit, scale, order=1, mode="nearest", grid_mode=True)
    image = np.pad(resized_digit, (_MNIST_SIDE_PIXELS - _BOX_SIDE_PIXELS) // 2)
    if image.any():
        offset = np.round(_MNIST_SIDE_PIXELS // 2 - np.array(ndimage.center_of_mass(image)))
        image = ndimage.shift(image, offset, order=0)
    return image.round().clip(0, 255).astype(np.uint8)
