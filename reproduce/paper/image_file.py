"""A user's own images and labels, from an `.npz` file."""

import functools
import hashlib
import re
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kf_keras.data import DataError, Images

_SPLIT_LAYOUTS = (
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_images", "train_labels", "test_images", "test_labels"),
)
_UNSPLIT_LAYOUTS = (("images", "labels"), ("x", "y"))
_TEST_FRACTION = 0.2
_MAX_CHANNELS = 4


class ImageFile(NamedTuple):
    """Both splits, with pixels from 0 to 255 and labels from 0 to `class_count - 1`."""

    name: str
    """The file's stem and a digest of its arrays, so that runs on other data are never pooled."""
    train: Images
    test: Images
    class_count: int


@functools.cache
def read_image_file(path: Path) -> ImageFile:
    """Read and validate an `.npz` file. Without a test split, a fifth of each class is held out.

    The rows are shuffled with a fixed seed, so that a prefix of a sorted file has all its classes.

    Raises:
        DataError: The file is unreadable, or an array is missing, mismatched or invalid.
    """
    try:
        arrays = _read_arrays(path)
        names = list(arrays)
        splits = [
            _check_split(arrays, images_name, labels_name)
            for images_name, labels_name in zip(names[::2], names[1::2], strict=True)
        ]
        train, test = splits if len(splits) == 2 else _hold_out_test_split(splits[0])
        if train.images.shape[1:] != test.images.shape[1:]:
            raise ValueError(
                f"`{names[0]}` and `{names[2]}` must have one image shape. "
                f"Received: {train.images.shape[1:]} and {test.images.shape[1:]}"
            )
        classes = _list_classes(train.labels, test.labels)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"Cannot use {path}: {error}") from error

    pixel_range = _infer_pixel_range(train.images)
    digest, encoded_splits = hashlib.sha256(), []
    for images, labels in (train, test):
        order = _shuffle_stratified(labels)
        pixels = _scale_pixels(images[order], *pixel_range)
        class_indices = np.searchsorted(classes, labels[order]).astype(np.int32)
        encoded_splits.append(Images(pixels, class_indices))
        for part in (repr(pixels.shape).encode(), pixels.tobytes(), class_indices.tobytes()):
            digest.update(part)
    stem = re.sub(r"\W+", "_", path.stem)[:40]
    train, test = encoded_splits
    return ImageFile(f"{stem}-{digest.hexdigest()[:8]}", train, test, len(classes))


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of one layout, in its order. Names match in any letter case."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        stored_names = {name.lower(): name for name in archive.files}
        layouts = _SPLIT_LAYOUTS + _UNSPLIT_LAYOUTS
        # A partial split layout is an error, since ignoring its test arrays would be silent.
        layout = next((names for names in layouts if stored_names.keys() & set(names)), ())
        if not layout or not set(layout) <= stored_names.keys():
            missing = ", ".join(f"`{name}`" for name in layout if name not in stored_names)
            expected = "; or ".join(", ".join(names) for names in layouts)
            raise ValueError(
                f"it lacks {missing or 'the images and labels'}. "
                f"Its arrays must be named {expected}. Received: {archive.files}"
            )
        return {stored_names[name]: _read_array(archive, stored_names[name]) for name in layout}


def _read_array(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:  # an object array, which is a pickle
        raise ValueError(
            f"`{name}` must be a non-object array of numbers or strings, as from "
            f"`np.array(list(...))`, and all images must have one shape ({error})"
        ) from error


def _check_split(arrays: dict[str, np.ndarray], images_name: str, labels_name: str) -> Images:
    """Return channels-last images (n, h, w, c) and labels (n,), in their stored dtypes."""
    images, labels = arrays[images_name], arrays[labels_name]
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] <= _MAX_CHANNELS < images.shape[3]:
        images = np.moveaxis(images, 1, 3)
    if images.ndim != 4 or not images.size or images.dtype.kind not in "buif":
        raise ValueError(
            f"`{images_name}` must be numbers of shape (n, height, width) or "
            f"(n, height, width, channels). Received: {images.dtype} {images.shape}"
        )
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and np.all(labels.sum(axis=1) == 1):
        labels = labels.argmax(axis=1)
    if labels.shape != (len(images),):
        raise ValueError(
            f"`{labels_name}` must have one class or one one-hot row for each of the "
            f"{len(images)} images of `{images_name}`. Received: shape {labels.shape}"
        )
    if not np.isfinite(images).all():
        raise ValueError(f"`{images_name}` has NaN or infinite pixels")
    if labels.dtype.kind == "f" and not np.all(np.isfinite(labels) & (labels == labels.round())):
        raise ValueError(f"`{labels_name}` must be classes, but has NaN or fractional values")
    return Images(images, labels)


def _list_classes(train_labels: np.ndarray, test_labels: np.ndarray) -> np.ndarray:
    """Return the sorted training classes, and check that they include the test classes."""
    classes = np.unique(train_labels)
    if len(classes) < 2:
        raise ValueError(f"the labels must have 2 classes or more. Received: {classes.tolist()}")
    if unknown_classes := set(np.unique(test_labels).tolist()) - set(classes.tolist()):
        raise ValueError(f"the test classes {sorted(unknown_classes)[:10]} have no training image")
    return classes


def _compute_class_quantiles(labels: np.ndarray) -> np.ndarray:
    """Return each row's rank in a fixed shuffle of its class, scaled into (0, 1)."""
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), class_indices))
    ranks = np.argsort(order) - (np.cumsum(counts) - counts)[class_indices]
    return (ranks + 0.5) / counts[class_indices]


def _shuffle_stratified(labels: np.ndarray) -> np.ndarray:
    """Return row indices of which every prefix has about the class frequencies of `labels`."""
    return np.argsort(_compute_class_quantiles(labels), kind="stable")


def _hold_out_test_split(split: Images) -> tuple[Images, Images]:
    is_test = _compute_class_quantiles(split.labels) < _TEST_FRACTION
    train, test = (Images(split.images[mask], split.labels[mask]) for mask in (~is_test, is_test))
    return train, test


def _infer_pixel_range(images: np.ndarray) -> tuple[float, float]:
    """Return the values of black and white: 0 and 1, 0 and 255, or else the extremes."""
    minimum, maximum = float(images.min()), float(images.max())
    if minimum < 0 or maximum > 255:
        return minimum, maximum if maximum > minimum else minimum + 1
    return 0.0, 1.0 if maximum <= 1 else 255.0


def _scale_pixels(images: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `black` to 0 and `white` to 255. The result is uint8 if that conversion is lossless."""
    if images.dtype == np.uint8 and (black, white) == (0, 255):
        return images
    pixels = images.astype(np.result_type(images, np.float32)) - black
    pixels *= 255 / (white - black)
    rounded = pixels.round().clip(0, 255)
    is_8_bit = np.abs(pixels - rounded).max(initial=0) < 1e-3
    return rounded.astype(np.uint8) if is_8_bit else pixels.astype(np.float32)
