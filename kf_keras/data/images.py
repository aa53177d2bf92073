"""Loading of the paper's image sets from a data directory or from the network."""

from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kf_keras.data.catalog import IMAGE_SETS, full_size
from kf_keras.data.downloads import fetch_file
from kf_keras.data.files import StrPath, resolve_data_directory
from kf_keras.data.image_files import read_images
from kf_keras.data.tfds_source import read_tfds_split


class Images(NamedTuple):
    """Labeled images.

    Attributes:
        images: A uint8 array (n, height, width, channels).
        labels: An int32 array (n,) of class indices.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int32]


def load(name: str, split: str, data_dir: StrPath | None = None, size: int | None = None) -> Images:
    """Load one split of an image set. Every source gives the publisher's row order.

    Args:
        name: "mnist", "mnist_sample" (included in the package), "fashion_mnist", "cifar10" or
            "cifar100"; or a set with only a test split: "qmnist", "usps" (resized and centered
            like MNIST), "cifar10_1" (version 4) or "cifar10_1_v6".
        split: "train" or "test".
        data_dir: A directory of the publishers' files, by default `$KF_KERAS_DATA`. If either is
            set, nothing is downloaded. Otherwise the set is downloaded on first use.
        size: The number of rows to load from the start of the split. By default, all.

    Returns:
        The uint8 images (size, height, width, channels) and their int32 labels (size,).

    Raises:
        ValueError: `name` or `split` is unknown, or `size` is out of range.
        DataMissing: A file is missing or cannot be downloaded.
        DataError: A file is truncated or invalid, or the files have fewer than `size` rows.

    Example:
        >>> import kf_keras as kf
        >>> images, labels = kf.data.load("mnist_sample", "train", size=1000)
        >>> images.shape
        (1000, 28, 28, 1)
    """
    split_size = full_size(name, split)
    if size is None:
        size = split_size
    if not isinstance(size, Integral) or not 0 < size <= split_size:
        raise ValueError(
            f"`size` must be an integer from 1 to {split_size:,} for the {split} split of {name}. "
            f"Received: size={size!r}"
        )
    image_set = IMAGE_SETS[name]
    is_bundled = name == "mnist_sample"
    directory = Path(__file__).parent if is_bundled else resolve_data_directory(data_dir)
    if directory is None:
        if image_set.tfds_name:
            return Images(*read_tfds_split(image_set.tfds_name, split, size))
        (directory,) = {fetch_file(download, name).parent for download in image_set.downloads}
    return Images(*read_images(directory, name, split, size))
