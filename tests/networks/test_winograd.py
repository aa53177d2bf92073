import numpy as np
import pytest
from keras import ops

from kf_keras.networks.winograd import convolve_winograd
from tests.support import to_numpy


@pytest.mark.backends
@pytest.mark.parametrize(("height", "width"), [(10, 12), (3, 9), (26, 8)])
def test_winograd_convolution_matches_direct_convolution(height, width):
    rng = np.random.default_rng(0)
    images, kernel = rng.random((2, height, width, 3)), rng.normal(size=(3, 3, 3, 4))
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcij,ijcf->nhwf", windows, kernel)
    tensors = (ops.convert_to_tensor(array, "float32") for array in (images, kernel))
    actual = to_numpy(convolve_winograd(*tensors))
    assert np.linalg.norm(actual - expected) < 2e-5 * np.linalg.norm(expected)
