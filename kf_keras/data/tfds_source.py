"""Loading of image sets through TensorFlow Datasets (TFDS), in their publishers' row order.

TFDS is imported inside the functions, so that local data on JAX or torch need no TensorFlow.
"""

import hashlib
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kf_keras.data.downloads import (
    DATA_DIRECTORY_HINT,
    Download,
    fetch_file,
    get_cache_directory,
    make_file_lock,
)
from kf_keras.data.errors import DataError, DataMissing


def _prepare_dataset(builder: Any) -> None:
    """Download the source files of a TFDS builder, convert them to records, and delete them."""
    import tensorflow_datasets as tfds

    # TFDS's downloader is bypassed, because it cannot resume and has no timeout.
    paths = [
        fetch_file(Download(url, url_info.checksum), builder.name)
        for url, url_info in builder.url_infos.items()
    ]
    config = tfds.download.DownloadConfig(manual_dir=paths[0].parent, try_download_gcs=False)
    with redirect_stdout(sys.stderr):  # stdout is reserved for results, which may be piped
        builder.download_and_prepare(download_config=config)
    for path in paths:
        path.unlink()


def _make_corrupt_cache_error(directory: object) -> DataError:
    return DataError(
        f"The TFDS data in {directory} are corrupt. Delete that directory to download them again."
    )


def _compute_source_order(split: str, row_count: int) -> NDArray[np.intp]:
    """Return the indices that sort the stored rows of `split` into the publisher's order.

    TFDS sorts a split by the MD5 digest of its name followed by each row's key. For these data
    sets, the key is the row's index in the publisher's files.
    """

    def hash_index(index: int) -> bytes:
        return hashlib.md5(f"{split}{index}".encode(), usedforsecurity=False).digest()

    return np.argsort(sorted(range(row_count), key=hash_index))


def read_tfds_split(tfds_name: str, split: str, size: int) -> tuple[NDArray, NDArray]:
    """Read the first rows of a split, and download and prepare the dataset on first use.

    Args:
        tfds_name: The dataset's name in TFDS.
        split: "train" or "test".
        size: The number of rows to return.

    Returns:
        The uint8 images (size, h, w, c) and their int32 labels (size,).

    Raises:
        DataMissing: TensorFlow or TFDS is not installed, or a download failed.
        DataError: A download has the wrong checksum, or the prepared data are corrupt.
    """
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
        from google.protobuf.json_format import ParseError
    except ImportError as error:
        raise DataMissing(
            f"Downloading {tfds_name} requires {error.name}. Install it, or {DATA_DIRECTORY_HINT}."
        ) from error

    data_directory = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    builder_class = tfds.builder_cls(tfds_name)
    try:
        builder = builder_class(data_dir=data_directory)
    except (OSError, ParseError, ValueError) as error:
        raise _make_corrupt_cache_error(data_directory / tfds_name) from error
    if not builder.is_prepared():
        with make_file_lock(get_cache_directory() / tfds_name):
            # Another process may have prepared it while this one waited for the lock.
            builder = builder_class(data_dir=data_directory)
            if not builder.is_prepared():
                _prepare_dataset(builder)

    # Without interleaving, the rows are read in their stored order.
    read_config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    try:
        tensors = builder.as_dataset(
            split, as_supervised=True, batch_size=-1, read_config=read_config
        )
    except tf.errors.OpError as error:
        raise _make_corrupt_cache_error(builder.data_dir) from error
    images, labels = tfds.as_numpy(tensors)

    indices = _compute_source_order(split, len(labels))[:size]
    return images[indices], labels[indices].astype(np.int32)
