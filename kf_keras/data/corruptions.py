"""Deterministic corruptions of a test set, which simulate a distribution shift."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage


def _add_noise(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return images + 0.15 * 255 * rng.standard_normal(images.shape, np.float32)


def _blur_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return ndimage.gaussian_filter(images, sigma=1.2, axes=(1, 2))


def _rotate_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    for start, degrees in enumerate((25, -25)):
        images[start::2] = ndimage.rotate(
            images[start::2], degrees, axes=(1, 2), reshape=False, order=1, mode="nearest"
        )
    return images


def _reduce_contrast(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    means = images.mean(axis=(1, 2), keepdims=True)
    return means + 0.4 * (images - means)


CORRUPTIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "noise": _add_noise,
    "blur": _blur_images,
    "rotation": _rotate_images,
    "contrast": _reduce_contrast,
}


def corrupt(images: np.ndarray, kind: str, seed: int = 0) -> np.ndarray:
    """Return a corrupted copy of `images`.

    Args:
        images: A uint8 array (n, h, w, c), with pixel values from 0 to 255.
        kind: "noise" (Gaussian, with σ = 15% of the pixel range), "blur" (Gaussian, with σ = 1.2
            pixels), "rotation" (by 25°, in alternating directions) or "contrast" (reduced to 40%).
        seed: The random seed of the noise.

    Returns:
        A uint8 array (n, h, w, c).

    Raises:
        ValueError: `kind` is unknown, or `images` has another dtype or rank.
    """
    if kind not in CORRUPTIONS:
        raise ValueError(f"`kind` must be one of {list(CORRUPTIONS)}. Received: kind={kind!r}")
    if images.dtype != np.uint8 or images.ndim != 4:
        raise ValueError(
            "`images` must be a uint8 array of shape (n, h, w, c). "
            f"Received: dtype={images.dtype}, shape={images.shape}"
        )
    corrupted_images = CORRUPTIONS[kind](images.astype(np.float32), np.random.default_rng(seed))
    return corrupted_images.round().clip(0, 255).astype(np.uint8)
