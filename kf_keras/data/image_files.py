"""Reading of images and labels from the publishers' files, validated against the catalog."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kf_keras.data.catalog import IMAGE_SETS
from kf_keras.data.errors import DataError, make_invalid_file_error
from kf_keras.data.files import DataFile, read_files
from kf_keras.data.formats import parse_cifar, parse_idx, parse_npy
from kf_keras.data.usps import parse_usps


@contextmanager
def _translate_parse_errors(file: DataFile) -> Iterator[None]:
    """Convert a `ValueError` to a `DataError` whose message starts with the name of `file`."""
    try:
        yield
    except ValueError as error:
        raise make_invalid_file_error(file.source_name, str(error)) from error


def _check_images(images: NDArray, shape: tuple[int, int, int]) -> None:
    stored_shape = shape[:2] if shape[2] == 1 else shape
    if images.dtype != np.uint8 or images.shape[1:] != stored_shape:
        raise ValueError(
            f"contains {images.dtype} values of shape {images.shape}, not uint8 images of shape "
            f"{stored_shape}"
        )


def _check_labels(labels: NDArray, name: str) -> None:
    """Check that `labels` are class indices of the image set `name`, and not of another set."""
    image_set = IMAGE_SETS[name]
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError(
            f"contains {labels.dtype} values of shape {labels.shape}, not integer labels"
        )
    if np.any((labels < 0) | (labels >= image_set.class_count)):
        raise ValueError(f"has labels outside 0 to {image_set.class_count - 1}")
    for other_name, other_set in IMAGE_SETS.items():
        # Only sets with the same file names can be confused. Others may have the same first
        # labels, as QMNIST and MNIST do.
        has_same_file_names = other_name != name and other_set.files == image_set.files
        if has_same_file_names and tuple(labels[:8]) in other_set.first_labels.values():
            raise ValueError(f"belongs to {other_name}, not to {name}")


def _check_size_and_checksum(
    file: DataFile, row_count: int, published_count: int, required_count: int, checksum: str
) -> None:
    """Check that `file` has `required_count` to `published_count` rows.

    `checksum` is verified only if the file has all `published_count` rows.
    """
    if row_count > published_count:
        raise ValueError(f"has {row_count:,} rows, but the published file has {published_count:,}")
    if row_count < required_count:
        raise DataError(
            f"{file.source_name} has only {row_count:,} of its {published_count:,} rows. Replace "
            "it with the publisher's file, or request fewer rows (`size`, --train-size)."
        )
    is_complete = row_count == published_count
    if is_complete and not hashlib.sha256(file.content).hexdigest().startswith(checksum):
        raise ValueError("has the wrong checksum, so it is corrupt or from another dataset")


def _read_file_pair(directory: Path, name: str, split: str, size: int) -> tuple[NDArray, NDArray]:
    """Read the first `size` rows of a split that has one image file and one label file."""
    image_set = IMAGE_SETS[name]
    file_names = image_set.files[split]
    image_file, label_file = files = read_files(directory, image_set.subdirectory, file_names)
    parse_array = parse_npy if file_names[0].endswith(".npy") else parse_idx
    with _translate_parse_errors(image_file):
        images = parse_array(image_file.content)
        _check_images(images, image_set.shape)
    with _translate_parse_errors(label_file):
        labels = parse_array(label_file.content)
        if labels.shape[1:] == (8,):  # QMNIST stores the class and 7 columns of metadata
            labels = labels[:, 0]
        _check_labels(labels, name)
    for file, file_name, array in zip(files, file_names, (images, labels), strict=True):
        with _translate_parse_errors(file):
            checksum = image_set.checksums.get(file_name, "")
            _check_size_and_checksum(file, len(array), image_set.sizes[split], size, checksum)
    if len(images) != len(labels):
        raise make_invalid_file_error(
            label_file.source_name, f"has {len(labels):,} labels for {len(images):,} images"
        )
    return images[:size].reshape(size, *image_set.shape), labels[:size]


def _read_batch_files(
    directory: Path, name: str, split: str, size: int
) -> list[tuple[NDArray, NDArray]]:
    """Read the first `size` rows of a split, as the images and labels of each batch file."""
    image_set = IMAGE_SETS[name]
    rows_per_file = image_set.sizes[split] // len(image_set.files[split])
    file_names = image_set.files[split][: math.ceil(size / rows_per_file)]
    files = read_files(directory, image_set.subdirectory, file_names, image_set.archive_name)
    batches = []
    for index, file in enumerate(files):
        required_count = min(rows_per_file, size - index * rows_per_file)
        with _translate_parse_errors(file):
            if name == "usps":
                images, labels = parse_usps(file.content)
            else:
                images, labels = parse_cifar(file.content, image_set.label_byte_count)
            _check_labels(labels, name)
            checksum = image_set.checksums.get(file_names[index], "")
            _check_size_and_checksum(file, len(labels), rows_per_file, required_count, checksum)
        batches.append((images[:required_count], labels[:required_count]))
    return batches


def read_images(directory: Path, name: str, split: str, size: int) -> tuple[NDArray, NDArray]:
    """Read the first rows of a split from the publisher's files.

    Args:
        directory: The data directory.
        name: A key of `IMAGE_SETS`.
        split: "train" or "test".
        size: The number of rows to read.

    Returns:
        New, writable arrays of uint8 images (size, h, w, c) and int32 labels (size,).

    Raises:
        DataMissing: A file is missing or unreadable.
        DataError: A file is invalid, or the files have fewer than `size` rows.
    """
    image_set = IMAGE_SETS[name]
    has_label_file = len(image_set.files[split]) == 2
    if has_label_file:
        batches = [_read_file_pair(directory, name, split, size)]
    else:
        batches = _read_batch_files(directory, name, split, size)
    images = np.empty((size, *image_set.shape), np.uint8)
    # Copying one channel at a time converts CIFAR's planes to channels-last several times faster.
    for channel in range(image_set.shape[2]):
        planes = [batch_images[..., channel] for batch_images, _ in batches]
        np.concatenate(planes, out=images[..., channel])
    return images, np.concatenate([labels for _, labels in batches], dtype=np.int32)
