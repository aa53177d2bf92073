"""Synthetic data in the publishers' file formats, encoded independently of the package's code."""

import gzip
import hashlib
import io
import struct
import tarfile
from dataclasses import replace

import numpy as np

from kf_keras.data.catalog import IMAGE_SETS

ROW_COUNT = 40
PUBLISHED_SPLITS = [
    (name, split)
    for name, image_set in IMAGE_SETS.items()
    for split in image_set.sizes
    if name != "mnist_sample"
]
# The file name of each CIFAR archive, and the directory inside it.
CIFAR_ARCHIVES = {
    "cifar10": ("cifar-10-binary.tar.gz", "cifar-10-batches-bin"),
    "cifar100": ("cifar-100-binary.tar.gz", "cifar-100-binary"),
}


def make_synthetic_split(name, split):
    """Return `ROW_COUNT` random images and labels, seeded by `name` and `split`."""
    rng = np.random.default_rng(list(f"{name} {split}".encode()))
    shape = (32, 32, 3) if name.startswith("cifar") else (28, 28, 1)
    images = rng.integers(0, 256, (ROW_COUNT, *shape), dtype=np.uint8)
    if name == "usps":
        # Resizing and centering leave a blank image unchanged. Other tests cover them.
        images[:] = 0
    return images, rng.integers(0, 100 if name == "cifar100" else 10, ROW_COUNT)


def encode_idx(array, type_code=0x08):
    values = array.astype({0x08: "u1", 0x0C: ">i4"}[type_code]).tobytes()
    return struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape) + values


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_cifar(images, *label_arrays):
    return b"".join(
        bytes(map(int, labels)) + b"".join(image[..., channel].tobytes() for channel in range(3))
        for image, *labels in zip(images, *label_arrays, strict=True)
    )


def encode_tar_gz(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), compresslevel=1)


def make_published_files(name, split):
    """Return the uncompressed files of a synthetic split, by path in the data directory."""
    images, labels = make_synthetic_split(name, split)
    if name == "qmnist":
        labels_with_metadata = np.column_stack([labels, np.full((ROW_COUNT, 7), 2100)])
        return {
            "qmnist/qmnist-test-images-idx3-ubyte": encode_idx(images[..., 0]),
            "qmnist/qmnist-test-labels-idx2-int": encode_idx(labels_with_metadata, 0x0C),
        }
    if name == "usps":
        return {"usps/zip.test": "".join(f"{label}{' -1' * 256}\n" for label in labels).encode()}
    if name.endswith("mnist"):
        prefix = f"{name}/{'train' if split == 'train' else 't10k'}"
        return {
            f"{prefix}-images-idx3-ubyte": encode_idx(images[..., 0]),
            f"{prefix}-labels-idx1-ubyte": encode_idx(labels),
        }
    if name.startswith("cifar10_1"):
        prefix = f"cifar10_1/cifar10.1_{'v6' if name.endswith('v6') else 'v4'}"
        return {
            f"{prefix}_data.npy": encode_npy(images),
            f"{prefix}_labels.npy": encode_npy(labels.astype("i4")),
        }
    if name == "cifar100":
        return {f"cifar-100-binary/{split}.bin": encode_cifar(images, labels // 5, labels)}
    if split == "test":
        return {"cifar-10-batches-bin/test_batch.bin": encode_cifar(images, labels)}
    return {
        f"cifar-10-batches-bin/data_batch_{number}.bin": encode_cifar(images[batch], labels[batch])
        for number, batch in enumerate(np.split(np.arange(ROW_COUNT), 5), start=1)
    }


def write_files(directory, files):
    """Write `files`, a dict of contents by relative path, to `directory`, and return the paths."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return [directory / name for name in files]


def compress_files(files):
    return {f"{name}.gz": gzip.compress(content, mtime=0) for name, content in files.items()}


def pack_as_download(name, files):
    """Compress and rename the `files` of the image set `name` as its publisher serves them."""
    if name in CIFAR_ARCHIVES:
        archive_name, directory = CIFAR_ARCHIVES[name]
        class_counts = {"batches.meta": 10, "coarse_label_names": 20, "fine_label_names": 100}
        class_name_files = {
            f"{directory}/{stem}.txt": "\n".join(map(str, range(class_count))).encode()
            for stem, class_count in class_counts.items()
        }
        return {archive_name: encode_tar_gz(files | class_name_files)}
    files = {path.rpartition("/")[2]: content for path, content in files.items()}
    return files if name.startswith("cifar10_1") else compress_files(files)


def shrink_catalog(monkeypatch, name):
    """Patch the catalog entry `name` with the sizes and checksums of its synthetic files."""
    image_set = IMAGE_SETS[name]
    checksums = {
        path.rpartition("/")[2]: hashlib.sha256(content).hexdigest()
        for split in image_set.sizes
        for path, content in make_published_files(name, split).items()
        if image_set.checksums
    }
    sizes = dict.fromkeys(image_set.sizes, ROW_COUNT)
    monkeypatch.setitem(IMAGE_SETS, name, replace(image_set, sizes=sizes, checksums=checksums))


def assert_synthetic_split(actual, name, split, size=ROW_COUNT):
    """Assert that `actual` has the first `size` images and labels of the synthetic split."""
    images, labels = make_synthetic_split(name, split)
    np.testing.assert_array_equal(actual.images, images[:size], strict=True)
    np.testing.assert_array_equal(actual.labels, labels[:size].astype(np.int32), strict=True)
