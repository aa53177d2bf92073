"""The catalog of image sets: their sizes, files, checksums and download URLs."""

from dataclasses import dataclass, field, replace

from kf_keras.data.downloads import GITHUB_RAW_URL, Download


@dataclass(frozen=True)
class ImageSet:
    """The metadata of one published image set.

    Attributes:
        sizes: The number of images in each split.
        shape: The height, width and channel count of an image.
        subdirectory: The set's directory inside the data directory.
        files: The file names of each split: an image file and a label file, or equally sized batch
            files that hold both images and labels.
        class_count: The number of classes.
        label_byte_count: The number of label bytes in a CIFAR record, and 0 for other formats.
        archive_name: The name of a tar archive that contains `files`, if one is published.
        checksums: A prefix of the SHA-256 digest of each complete, decompressed file, where known.
        first_labels: The first 8 labels of each split, which distinguish two sets that have the
            same file names.
        tfds_name: The set's name in TensorFlow Datasets, if it is downloaded through TFDS.
        downloads: The files to download, if `tfds_name` is empty.
    """

    sizes: dict[str, int]
    shape: tuple[int, int, int]
    subdirectory: str
    files: dict[str, tuple[str, ...]]
    class_count: int = 10
    label_byte_count: int = 0
    archive_name: str = ""
    checksums: dict[str, str] = field(default_factory=dict)
    first_labels: dict[str, tuple[int, ...]] = field(default_factory=dict)
    tfds_name: str = ""
    downloads: tuple[Download, ...] = ()


_MNIST_LAYOUT = ImageSet(
    sizes={"train": 60_000, "test": 10_000},
    shape=(28, 28, 1),
    subdirectory="mnist",
    files={
        "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
        "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
    },
)
_QMNIST_URL = f"{GITHUB_RAW_URL}/facebookresearch/qmnist/94061367ec2e099ea18c553c75727ecf849ddb9b"
_CIFAR10_1_URL = (
    f"{GITHUB_RAW_URL}/modestyachts/CIFAR-10.1/d9982abb0bfc4846b8d13a11e66b887d946205d0/datasets"
)
_USPS_URL = (
    f"{GITHUB_RAW_URL}/phase/cs570/9d992c4c1abf812d7223f56047a25d0c53cc7299/data/zip.test.gz"
)


def _make_cifar10_1_set(version: str, size: int, *checksums: str) -> ImageSet:
    """Describe one version of CIFAR-10.1, given the checksums of its image and label files."""
    file_names = (f"cifar10.1_{version}_data.npy", f"cifar10.1_{version}_labels.npy")
    checksum_by_name = dict(zip(file_names, checksums, strict=True))
    return ImageSet(
        sizes={"test": size},
        shape=(32, 32, 3),
        subdirectory="cifar10_1",
        files={"test": file_names},
        checksums=checksum_by_name,
        downloads=tuple(
            Download(f"{_CIFAR10_1_URL}/{name}", checksum_by_name[name]) for name in file_names
        ),
    )


IMAGE_SETS = {
    "mnist": replace(
        _MNIST_LAYOUT,
        checksums={
            "train-images-idx3-ubyte": "ba891046e6505d7a",
            "train-labels-idx1-ubyte": "65a50cbbf4e906d7",
            "t10k-images-idx3-ubyte": "0fa7898d509279e4",
            "t10k-labels-idx1-ubyte": "ff7bcfd416de3373",
        },
        first_labels={"train": (5, 0, 4, 1, 9, 2, 1, 3), "test": (7, 2, 1, 0, 4, 1, 4, 9)},
        tfds_name="mnist",
    ),
    "mnist_sample": replace(
        _MNIST_LAYOUT, sizes={"train": 10_000, "test": 2_000}, subdirectory="mnist_sample"
    ),
    "fashion_mnist": replace(
        _MNIST_LAYOUT,
        subdirectory="fashion_mnist",
        checksums={
            "train-images-idx3-ubyte": "c59f468a2f672dc8",
            "train-labels-idx1-ubyte": "bad3541b69d91243",
            "t10k-images-idx3-ubyte": "5b4141f0afbad91e",
            "t10k-labels-idx1-ubyte": "0402a96d92fd2663",
        },
        first_labels={"train": (9, 0, 0, 3, 0, 2, 7, 2), "test": (9, 2, 1, 1, 6, 1, 4, 6)},
        tfds_name="fashion_mnist",
    ),
    "qmnist": ImageSet(
        sizes={"test": 60_000},
        shape=(28, 28, 1),
        subdirectory="qmnist",
        files={"test": ("qmnist-test-images-idx3-ubyte", "qmnist-test-labels-idx2-int")},
        checksums={"qmnist-test-labels-idx2-int": "92d0ccb8c25f9c65"},
        downloads=(
            Download(
                f"{_QMNIST_URL}/qmnist-test-images-idx3-ubyte.gz",
                "1394631089c404de565df7b7aeaf9412",
                "md5",
            ),
            Download(
                f"{_QMNIST_URL}/qmnist-test-labels-idx2-int.gz",
                "5b5b05890a5e13444e108efe57b788aa",
                "md5",
            ),
        ),
    ),
    "usps": ImageSet(
        sizes={"test": 2007},
        shape=(28, 28, 1),
        subdirectory="usps",
        files={"test": ("zip.test",)},
        checksums={"zip.test": "6bde17b4f1cd68e0"},
        downloads=(
            Download(_USPS_URL, "157928669fe902de2c31ac9e0000e13fc6dc67c6fc84c62c5af2500b4e0ebe25"),
        ),
    ),
    "cifar10": ImageSet(
        sizes={"train": 50_000, "test": 10_000},
        shape=(32, 32, 3),
        subdirectory="cifar-10-batches-bin",
        files={
            "train": tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
            "test": ("test_batch.bin",),
        },
        label_byte_count=1,
        archive_name="cifar-10-binary.tar",
        checksums={
            "data_batch_1.bin": "cee916563c9f80d8",
            "data_batch_2.bin": "a591ca11fa1708a9",
            "data_batch_3.bin": "bbe8596564c0f864",
            "data_batch_4.bin": "014e562d6e23c721",
            "data_batch_5.bin": "755304fc0b379cae",
            "test_batch.bin": "8e2eb146ae340b09",
        },
        tfds_name="cifar10",
    ),
    "cifar100": ImageSet(
        sizes={"train": 50_000, "test": 10_000},
        shape=(32, 32, 3),
        subdirectory="cifar-100-binary",
        files={"train": ("train.bin",), "test": ("test.bin",)},
        class_count=100,
        label_byte_count=2,
        archive_name="cifar-100-binary.tar",
        tfds_name="cifar100",
    ),
    "cifar10_1": _make_cifar10_1_set(
        "v4",
        2021,
        "5aaedc268df8f4cffca2ac0cf9e608ae1897a8cddb630c7a850a2ea8f6558e75",
        "1f9544300ded199539b6662364ce7fe6c2e1ea9f87408f06db4b1a6184cffb18",
    ),
    "cifar10_1_v6": _make_cifar10_1_set(
        "v6",
        2000,
        "2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6",
        "ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448",
    ),
}


def _get_image_set(name: str) -> ImageSet:
    if name not in IMAGE_SETS:
        raise ValueError(f"`name` must be one of {', '.join(IMAGE_SETS)}. Received: name={name!r}")
    return IMAGE_SETS[name]


def num_classes(name: str) -> int:
    """Return the number of classes of an image set.

    Args:
        name: The name of the image set, as for `load`.

    Returns:
        The class count.

    Raises:
        ValueError: `name` is unknown.
    """
    return _get_image_set(name).class_count


def full_size(name: str, split: str) -> int:
    """Return the number of images in a complete published split.

    Args:
        name: The name of the image set, as for `load`.
        split: "train" or "test".

    Returns:
        The image count.

    Raises:
        ValueError: `name` is unknown, or the image set has no such `split`.
    """
    sizes = _get_image_set(name).sizes
    if split not in sizes:
        raise ValueError(
            f"`split` must be {' or '.join(sizes)} for {name}. Received: split={split!r}"
        )
    return sizes[split]
