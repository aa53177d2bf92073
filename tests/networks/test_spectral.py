from reproduce.common.hardware import select_fastest_precision

import numpy as np
import pytest
from keras import ops
from scipy import ndimage

from kf_keras.networks.spectral import convolve_spectral
from tests.support import BACKEND, to_numpy


@pytest.mark.backends
@pytest.mark.parametrize(
    ("height", "width", "kernel_size"), [(8, 8, 5), (7, 4, 5), (2, 9, 5), (6, 5, 3)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_spectral_convolution_matches_direct_convolution(
    height, width, kernel_size, dtype, tolerance
):
    uses_tensorflow_bfloat16 = dtype == "bfloat16" and BACKEND == "tensorflow"
    if uses_tensorflow_bfloat16 and select_fastest_precision(True) == "float32":
        tolerance *= 2  # When TensorFlow emulates bfloat16, it also rounds the partial sums.
    rng = np.random.default_rng(0)
    images = rng.random((2, height, width, 3))
    kernel = rng.normal(size=(kernel_size, kernel_size, 3, 4))
    expected = np.zeros((2, height, width, 4))
    for image_index, channel, filter_index in np.ndindex(2, 3, 4):
        expected[image_index, ..., filter_index] += ndimage.correlate(
            images[image_index, ..., channel], kernel[..., channel, filter_index], mode="constant"
        )
    tensors = (ops.cast(array.astype("float32"), dtype) for array in (images, kernel))
    actual = to_numpy(ops.cast(convolve_spectral(*tensors), "float32"))
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
