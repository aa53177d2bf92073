"""The augmentation layers, checked against SciPy and NumPy."""

import numpy as np
import pytest
from keras import ops
from scipy import ndimage

from kf_keras import data
from kf_keras.data.augmentation import _make_smoothing_matrix, warp_images
from tests.support import to_numpy


@pytest.mark.backends
def test_warp_images_matches_scipy():
    rng = np.random.default_rng(0)
    images = rng.random((3, 6, 7, 1), "float32")
    rows, columns = rng.uniform(-3, 10, (2, 3, 6, 7)).astype("float32")
    expected = [
        ndimage.map_coordinates(image[..., 0], coordinates, order=1, mode="grid-constant")
        for image, *coordinates in zip(images, rows, columns, strict=True)
    ]
    actual = warp_images(*map(ops.convert_to_tensor, (images, rows, columns)))
    np.testing.assert_allclose(to_numpy(actual)[..., 0], expected, atol=1e-5)


def test_smoothing_matrix_matches_scipy():
    noise = np.random.default_rng(0).uniform(-1, 1, (28, 28))
    matrix = to_numpy(_make_smoothing_matrix(28, 10))
    expected = ndimage.gaussian_filter(noise, 10, mode="constant")
    np.testing.assert_allclose(matrix @ noise @ matrix, expected, atol=1e-5)


@pytest.mark.backends
def test_mnist_augmentation_changes_two_thirds_of_images_and_preserves_intensity():
    images = data.load("mnist_sample", "train", size=600).images.astype("float32")
    layer = data.MnistAugmentation(seed=0)
    first_output, second_output = (to_numpy(layer(images, training=True)) for _ in range(2))
    is_unchanged = np.all(first_output == images, axis=(1, 2, 3))
    assert np.mean(is_unchanged) == pytest.approx(1 / 3, abs=0.06)
    intensity_ratios = first_output.sum(axis=(1, 2, 3)) / images.sum(axis=(1, 2, 3))
    assert np.median(intensity_ratios) == pytest.approx(1, 0.02)
    assert np.any(first_output != second_output)
    same_seed_output = to_numpy(data.MnistAugmentation(0)(images, training=True))
    np.testing.assert_array_equal(same_seed_output, first_output)
    np.testing.assert_array_equal(to_numpy(layer(images)), images)


@pytest.mark.backends
def test_shift_and_flip_outputs_equal_set_of_reflected_crops():
    image = np.random.default_rng(0).random((10, 12, 2), "float32")
    padded_image = np.pad(image, [(4, 4), (4, 4), (0, 0)], "reflect")
    crops = [padded_image[top : top + 10, left : left + 12] for top, left in np.ndindex(9, 9)]
    expected = {variant.tobytes() for crop in crops for variant in (crop, crop[:, ::-1])}
    outputs = to_numpy(data.ShiftAndFlip(seed=0)(np.stack([image] * 3000), training=True))
    assert {output.tobytes() for output in outputs} == expected
