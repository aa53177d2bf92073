"""Regenerate the bundled sample of MNIST: python -m kf_keras.data.mnist_sample.make"""

import gzip
from pathlib import Path

import numpy as np

from kf_keras.data.catalog import IMAGE_SETS
from kf_keras.data.formats import serialize_idx
from kf_keras.data.images import load


def main() -> None:
    """Draw a class-balanced sample of each MNIST split, and write it to this directory."""
    image_set = IMAGE_SETS["mnist_sample"]
    rng = np.random.default_rng(0)
    for split, size in image_set.sizes.items():
        images, labels = load("mnist", split)
        indices_by_digit = [
            rng.choice(np.flatnonzero(labels == digit), size // 10, replace=False)
            for digit in range(10)
        ]
        # Each block of ten rows contains every digit once, so that a prefix is balanced too.
        indices = rng.permuted(np.stack(indices_by_digit, axis=1), axis=1).ravel()
        arrays = (images[indices, :, :, 0], labels[indices].astype(np.uint8))
        for file_name, array in zip(image_set.files[split], arrays, strict=True):
            content = gzip.compress(serialize_idx(array), mtime=0)
            Path(__file__).with_name(f"{file_name}.gz").write_bytes(content)


if __name__ == "__main__":
    main()
