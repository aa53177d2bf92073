"""The corruptions of test images."""

import numpy as np
import pytest

from kf_keras import data

IMAGES = data.load("mnist_sample", "train", size=50).images


@pytest.mark.parametrize("corruption", data.CORRUPTIONS)
def test_corrupt_returns_deterministic_copy_with_bounded_change(corruption):
    images = IMAGES.copy()
    actual = data.corrupt(images, corruption)
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(actual, data.corrupt(images, corruption))
    assert actual.dtype == np.uint8
    assert 5 < np.abs(actual - images.astype(float)).mean() < 40
