"""`load` on a data directory with synthetic, invalid and real files."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from kf_keras import data
from kf_keras.data import DataError, DataMissing, full_size, load, num_classes
from tests.data.published_files import (
    CIFAR_ARCHIVES,
    PUBLISHED_SPLITS,
    ROW_COUNT,
    assert_synthetic_split,
    compress_files,
    encode_idx,
    encode_npy,
    encode_tar_gz,
    make_published_files,
    make_synthetic_split,
    shrink_catalog,
    write_files,
)


def capture_load_error(*args, **kwargs):
    """Assert that `load` rejects an existing file as invalid, and return the error message."""
    with pytest.raises(DataError) as error_info:
        load(*args, **kwargs)
    assert not isinstance(error_info.value, DataMissing)
    assert "Replace it" in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize("pack_files", [dict, compress_files], ids=["uncompressed", "gzip"])
@pytest.mark.parametrize(("name", "split"), PUBLISHED_SPLITS)
def test_load_reads_published_formats(tmp_path, monkeypatch, name, split, pack_files):
    shrink_catalog(monkeypatch, name)
    write_files(tmp_path, pack_files(make_published_files(name, split)))
    actual = load(name, split, tmp_path)
    assert_synthetic_split(actual, name, split)
    assert actual.images.flags.c_contiguous and actual.images.flags.writeable
    for size in (1, 8, 21):
        assert_synthetic_split(load(name, split, str(tmp_path), size), name, split, size)


@pytest.mark.parametrize(
    "rename_path",
    [
        lambda path: f"{path}.gz",
        lambda path: path.replace("-idx", ".idx"),
        lambda path: path.removeprefix("mnist/"),
    ],
    ids=["uncompressed_with_gz_suffix", "name_from_gzip_header", "no_subdirectory"],
)
def test_load_accepts_file_name_variants(tmp_path, monkeypatch, rename_path):
    files = make_published_files("mnist", "test")
    write_files(tmp_path, {rename_path(path): content for path, content in files.items()})
    monkeypatch.setenv("KF_KERAS_DATA", str(tmp_path))
    assert_synthetic_split(load("mnist", "test", size=np.int64(ROW_COUNT)), "mnist", "test")


@pytest.mark.parametrize("name", CIFAR_ARCHIVES)
def test_load_reads_cifar_archive_and_rejects_incomplete_one(tmp_path, monkeypatch, name):
    shrink_catalog(monkeypatch, name)
    files = dict(reversed(make_published_files(name, "train").items()))
    (archive_path,) = write_files(tmp_path, {CIFAR_ARCHIVES[name][0]: encode_tar_gz(files)})
    assert_synthetic_split(load(name, "train", tmp_path), name, "train")
    assert f"{archive_path} lacks test" in capture_load_error(name, "test", tmp_path)
    archive_path.write_bytes(archive_path.read_bytes()[:5000])
    assert f"{archive_path} is a truncated" in capture_load_error(name, "train", tmp_path)


@pytest.mark.parametrize(("name", "split"), PUBLISHED_SPLITS)
def test_missing_file_error_includes_path(tmp_path, monkeypatch, name, split):
    shrink_catalog(monkeypatch, name)
    path = write_files(tmp_path, make_published_files(name, split))[-1]
    path.unlink()
    with pytest.raises(DataMissing) as error_info:
        load(name, split, tmp_path)
    assert f"{path} is missing" in str(error_info.value)


def test_data_dir_overrides_environment_variable_and_must_exist(tmp_path, monkeypatch):
    write_files(tmp_path, make_published_files("mnist", "test"))
    monkeypatch.setenv("KF_KERAS_DATA", str(tmp_path))
    with pytest.raises(DataMissing, match="typo is not a directory"):
        load("mnist", "test", tmp_path / "typo", size=1)


@pytest.mark.parametrize("pack_files", [dict, compress_files], ids=["uncompressed", "gzip"])
@pytest.mark.parametrize(("name", "split"), PUBLISHED_SPLITS)
def test_truncated_or_html_file_error_includes_path(tmp_path, monkeypatch, name, split, pack_files):
    shrink_catalog(monkeypatch, name)
    rng = np.random.default_rng(0)
    for path in write_files(tmp_path, pack_files(make_published_files(name, split))):
        valid_content = path.read_bytes()
        lengths = (0, 3, 6, *rng.integers(len(valid_content), size=3), -1)
        truncated_contents = [valid_content[:length] for length in lengths]
        for content in (*truncated_contents, b"<html>Sign in to this network</html>"):
            path.write_bytes(content)
            assert str(path) in capture_load_error(name, split, tmp_path)
        path.write_bytes(valid_content)


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar10_1"])
def test_checksum_detects_single_changed_pixel(tmp_path, monkeypatch, name):
    shrink_catalog(monkeypatch, name)
    path = write_files(tmp_path, make_published_files(name, "test"))[0]
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert f"{path} has the wrong checksum" in capture_load_error(name, "test", tmp_path)


@pytest.mark.parametrize("name", ["mnist", "qmnist", "cifar10", "cifar100", "cifar10_1"])
def test_short_file_loads_only_up_to_its_row_count(tmp_path, name):
    write_files(tmp_path, make_published_files(name, "test"))
    assert_synthetic_split(load(name, "test", tmp_path, ROW_COUNT), name, "test")
    for size in (ROW_COUNT + 1, None):
        message = capture_load_error(name, "test", tmp_path, size)
        assert f"only {ROW_COUNT} of its {full_size(name, 'test'):,} rows" in message


def test_short_batch_file_is_not_completed_from_next_file(tmp_path):
    write_files(tmp_path, make_published_files("cifar10", "train"))
    assert "data_batch_1.bin has only 8" in capture_load_error("cifar10", "train", tmp_path, size=9)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.full(ROW_COUNT, 10), "labels outside 0 to 9"),
        (np.zeros(ROW_COUNT - 1), "39 labels for 40 images"),
        (np.zeros(10_001), "but the published file has 10,000"),
        (np.zeros((ROW_COUNT, 28, 28)), "not integer labels"),
        (np.resize([9, 2, 1, 1, 6, 1, 4, 6], ROW_COUNT), "belongs to fashion_mnist"),
    ],
)
def test_load_rejects_invalid_labels(tmp_path, labels, message):
    _, label_path = write_files(tmp_path, make_published_files("mnist", "test"))
    label_path.write_bytes(encode_idx(labels))
    assert message in capture_load_error("mnist", "test", tmp_path, size=5)


def test_load_rejects_pickled_and_non_uint8_npy_files(tmp_path):
    marker_path = tmp_path / "unpickled"

    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    path = write_files(tmp_path, make_published_files("cifar10_1", "test"))[0]
    path.write_bytes(encode_npy(np.array([TouchOnUnpickle()])))
    assert "numeric dtype" in capture_load_error("cifar10_1", "test", tmp_path, size=1)
    assert not marker_path.exists()
    path.write_bytes(encode_npy(make_synthetic_split("cifar10_1", "test")[0] / 255))
    assert "not uint8 images" in capture_load_error("cifar10_1", "test", tmp_path, size=1)


@pytest.mark.parametrize(
    ("name", "split", "size", "message"),
    [
        ("MNIST!", "test", 1, "`name`"),
        ("qmnist", "train", 1, "`split`"),
        *(("mnist", "test", size, "`size`") for size in (0, -1, 0.5, 10_001)),
    ],
)
def test_load_rejects_invalid_arguments(tmp_path, name, split, size, message):
    with pytest.raises(ValueError, match=message):
        load(name, split, tmp_path, size)


@pytest.mark.parametrize("split", ["train", "test"])
def test_mnist_sample_has_balanced_prefixes_and_ignores_data_dir(tmp_path, split):
    images, labels = load("mnist_sample", split, tmp_path)
    assert images.shape == (full_size("mnist_sample", split), 28, 28, 1)
    assert (np.sort(labels.reshape(-1, 10)) == np.arange(10)).all()


def test_mnist_sample_is_at_most_two_megabytes():
    paths = (Path(data.__file__).parent / "mnist_sample").glob("*.gz")
    assert 0 < sum(path.stat().st_size for path in paths) <= 2_000_000


@pytest.mark.skipif(not find_spec("jax"), reason="requires JAX")
def test_load_from_directory_on_jax_does_not_require_tensorflow(tmp_path):
    write_files(tmp_path, make_published_files("mnist", "test"))
    program = f"""
import sys
sys.modules["tensorflow"] = sys.modules["tensorflow_datasets"] = None  # importing them now fails
from kf_keras.data import load
print(len(load("mnist", "test", size={ROW_COUNT}).labels))
"""
    environment = os.environ | {"KERAS_BACKEND": "jax", "KF_KERAS_DATA": str(tmp_path)}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=root)
    assert int(output) == ROW_COUNT


@pytest.mark.parametrize("split", ["train", "test"])
def test_mnist_sample_is_subset_of_same_mnist_split(real_data, split):
    def load_examples(name):
        images, labels = load(name, split, real_data)
        return {(image.tobytes(), label) for image, label in zip(images, labels, strict=True)}

    sample = load_examples("mnist_sample")
    assert len(sample) == full_size("mnist_sample", split)
    assert sample <= load_examples("mnist")


@pytest.mark.parametrize(
    ("name", "split", "expected_means"),
    [
        ("mnist", "train", [0.1307]),
        ("fashion_mnist", "train", [0.2860]),
        ("cifar10", "train", [0.4914, 0.4822, 0.4465]),
    ],
)
def test_real_images_have_published_channel_means(real_data, name, split, expected_means):
    images, labels = load(name, split, real_data)
    np.testing.assert_allclose(images.mean(axis=(0, 1, 2)) / 255, expected_means, atol=1e-4)
    assert len(np.unique(labels)) == num_classes(name)


def test_real_cifar100_uses_fine_labels(real_data):
    assert np.bincount(load("cifar100", "test", real_data).labels).tolist() == [100] * 100


@pytest.mark.parametrize("pattern", ["t10k-images*", "t10k-labels*", "t10k*"])
def test_real_fashion_mnist_files_are_rejected_as_mnist(real_data, tmp_path, pattern):
    paths = [*(real_data / "mnist").glob("t10k*"), *(real_data / "fashion_mnist").glob(pattern)]
    write_files(tmp_path, {f"mnist/{path.name}": path.read_bytes() for path in paths})
    message = capture_load_error("mnist", "test", tmp_path, size=10)
    assert str(tmp_path / "mnist" / pattern[:-1]) in message


def test_real_qmnist_labels_are_accepted_despite_mnist_prefix(real_data, qmnist_labels, tmp_path):
    files = {
        "qmnist-test-labels-idx2-int.gz": qmnist_labels,
        "qmnist-test-images-idx3-ubyte": encode_idx(np.zeros((60_000, 28, 28), "u1")),
    }
    write_files(tmp_path, files)
    labels = load("qmnist", "test", tmp_path).labels
    assert len(labels) == 60_000
    np.testing.assert_array_equal(labels[:10_000], load("mnist", "test", real_data).labels)


def test_usps_digit_is_resized_and_centered_by_mass(tmp_path):
    digit = np.full((16, 16), -1)
    digit[:12, 9:13] = 1
    write_files(tmp_path, {"usps/zip.test": f"7 {' '.join(map(str, digit.ravel()))}".encode()})
    (image,), labels = load("usps", "test", tmp_path, size=1)
    rows, columns = np.nonzero(image[..., 0] > 127)
    assert (np.ptp(rows) + 1, np.ptp(columns) + 1, *labels) == (15, 5, 7)
    assert (rows.mean(), columns.mean()) == (14, 14)


def test_real_usps_matches_mnist_position_and_scale(real_data):
    def measure_geometry(images):
        """Return the mean center of mass, and the median length of a digit's longer side."""
        pixels = images[..., 0].astype(float)
        profiles = pixels.sum(2), pixels.sum(1)
        center = [np.mean(profile @ np.arange(28) / profile.sum(1)) for profile in profiles]
        side_lengths = [(profile > 0).sum(1) for profile in profiles]
        return [*center, np.median(np.maximum(*side_lengths))]

    usps, mnist = load("usps", "test", real_data), load("mnist", "test", real_data)
    assert np.bincount(usps.labels).tolist() == [359, 264, 198, 166, 200, 160, 170, 147, 166, 177]
    actual, expected = measure_geometry(usps.images), measure_geometry(mnist.images)
    np.testing.assert_allclose(actual, expected, atol=0.1)
    class_means = [
        [images[labels == digit].mean(0).ravel() for digit in range(10)]
        for images, labels in (usps, mnist)
    ]
    assert np.corrcoef(*class_means)[:10, 10:].argmax(1).tolist() == list(range(10))
