"""A user's `.npz` file: equivalent layouts give equal images, and invalid ones raise errors."""

from reproduce.paper.image_file import read_image_file

import numpy as np
import pytest

from kf_keras.data import DataError

LABELS = np.repeat([0, 1, 2], [50, 30, 20])
IMAGES = np.random.default_rng(0).integers(0, 256, (100, 16, 18, 3), dtype=np.uint8)
IMAGES[:, 0, 0, 0] = np.arange(100)  # the row index


def round_trip_arrays(path, **arrays):
    np.savez(path, **arrays)
    return read_image_file(path)


def test_sorted_file_is_split_and_shuffled_by_class(tmp_path):
    _, train, test, class_count = round_trip_arrays(
        tmp_path / "a.npz", images=IMAGES, labels=LABELS
    )
    assert (class_count, list(np.bincount(test.labels))) == (3, [10, 6, 4])
    assert list(np.bincount(train.labels[:10])) == [5, 3, 2]
    images, labels = (np.concatenate(parts) for parts in zip(train, test, strict=True))
    row_indices = images[:, 0, 0, 0]
    assert sorted(row_indices) == list(range(100))
    np.testing.assert_array_equal(images, IMAGES[row_indices])
    np.testing.assert_array_equal(labels, LABELS[row_indices])


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": IMAGES / 255, "y": LABELS[:, None]},
        {"x": IMAGES / np.float32(255), "y": np.eye(3)[LABELS]},
        {"x": IMAGES / 127.5 - 1, "y": LABELS * 2.0 - 1},
        {"images": IMAGES.astype(np.uint16) * 257, "labels": LABELS + 1, "notes": np.zeros(2)},
        {"images": IMAGES.transpose(0, 3, 1, 2), "labels": np.array(["a", "b", "c"])[LABELS]},
    ],
    ids=["unit range", "one-hot", "signed", "16 bits", "channels original"],
)
def test_equivalent_file_has_same_digest(arrays, tmp_path):
    expected = round_trip_arrays(tmp_path / "a b.npz", images=IMAGES, labels=LABELS)
    assert round_trip_arrays(tmp_path / "a-b.npz", **arrays).name == expected.name


def test_one_changed_pixel_changes_digest(tmp_path):
    changed_images = IMAGES.copy()
    changed_images[7, 3, 3, 1] ^= 1
    original = round_trip_arrays(tmp_path / "a b.npz", images=IMAGES, labels=LABELS)
    assert (
        round_trip_arrays(tmp_path / "a-b.npz", images=changed_images, labels=LABELS).name
        != original.name
    )


def test_explicit_test_split_and_fractional_pixels_are_preserved(tmp_path):
    images = IMAGES[..., 0] + np.float32(0.25) * (IMAGES[..., 0] < 255)
    splits = {"x_train": images[::2], "x_test": images[1::2]}
    splits |= {"y_train": LABELS[::2], "y_test": LABELS[1::2]}
    test = round_trip_arrays(tmp_path / "a.npz", **splits).test.images
    np.testing.assert_array_equal(test[np.argsort(test[:, 0, 0, 0]), ..., 0], images[1::2])


SPLIT_ARRAYS = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES}, "lacks `labels`"),
        ({"arr_0": IMAGES, "arr_1": LABELS}, "must be named x_train.*arr_0"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES}, "lacks `x_train`, `y_train`, `y_test`"),
        ({"x": IMAGES, "y": LABELS[1:]}, r"100 images of `x`. Received: shape \(99,\)"),
        ({"x": IMAGES.reshape(100, -1), "y": LABELS}, r"\(n, height, width\).*\(100, 864\)"),
        ({"x": IMAGES, "y": LABELS + 0.5}, "fractional"),
        ({"x": IMAGES, "y": LABELS * 0}, "2 classes or more"),
        ({"x": np.where(IMAGES == 3, np.nan, IMAGES), "y": LABELS}, "NaN or infinite pixels"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "`y` must be a non-object array"),
        (SPLIT_ARRAYS | {"x_test": IMAGES[:, 1:]}, "one image shape"),
        (SPLIT_ARRAYS | {"y_test": LABELS + 1}, r"test classes \[3\]"),
    ],
)
def test_invalid_arrays_raise_named_error(arrays, message, tmp_path):
    with pytest.raises(DataError, match=rf"a\.npz: .*{message}"):
        round_trip_arrays(tmp_path / "a.npz", **arrays)


def test_truncated_file_raises_named_error(tmp_path):
    np.savez(path := tmp_path / "a.npz", **SPLIT_ARRAYS)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"a\.npz: File is not a zip file"):
        read_image_file(path)
