import keras
import numpy as np
import pytest
from sklearn.gaussian_process import kernels as sklearn_kernels

from kf_keras.kernels import Gaussian, Laplacian, Matern, Sinc

SIGMA = 1.3


def compute_sinc_product(x, z):
    return np.prod(np.sinc((x[:, None] - z[None]) / SIGMA / np.pi), axis=-1)


KERNELS_WITH_ORACLES = [
    (Gaussian(SIGMA), sklearn_kernels.RBF(SIGMA)),
    (Laplacian(SIGMA), sklearn_kernels.Matern(SIGMA, nu=0.5)),
    *[(Matern(SIGMA, nu), sklearn_kernels.Matern(SIGMA, nu=nu)) for nu in (0.5, 1.5, 2.5)],
    (Sinc(SIGMA), compute_sinc_product),
]
KERNELS = [kernel for kernel, _ in KERNELS_WITH_ORACLES]


@pytest.mark.backends
@pytest.mark.parametrize(("kernel", "oracle"), KERNELS_WITH_ORACLES, ids=list(map(repr, KERNELS)))
def test_kernel_values_match_oracle(kernel, oracle):
    x, z = np.split(np.random.default_rng(0).normal(size=(12, 5)), [7])
    expected = oracle(x, z)
    np.testing.assert_allclose(kernel(x, z, np), expected, atol=1e-12)
    tensors = [keras.ops.convert_to_tensor(points.astype("float32")) for points in (x, z)]
    actual = keras.ops.convert_to_numpy(kernel(*tensors))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("n_features", [1, 4, 12])
def test_gram_matrix_is_positive_semidefinite_with_unit_diagonal(kernel, n_features):
    x = np.random.default_rng(n_features).normal(size=(150, n_features))
    gram = kernel(x, x, np)
    np.testing.assert_allclose(np.diag(gram), 1, atol=1e-6)
    assert np.linalg.eigvalsh(gram).min() > -1e-9


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_mean_cosine_of_sampled_frequencies_approximates_kernel(kernel):
    rng = np.random.default_rng(0)
    offsets = rng.normal(size=(8, 3))
    actual = np.cos(offsets / kernel.sigma @ kernel.frequencies(rng, (3, 100_000))).mean(axis=1)
    expected = kernel(offsets, np.zeros((1, 3)), np)[:, 0]
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("sigma", [0, -1, np.inf, np.nan, [1, 0], [], [[1]]])
def test_kernel_rejects_invalid_sigma(sigma):
    with pytest.raises(ValueError, match="positive and finite"):
        Sinc(sigma)


def test_kernel_call_raises_if_sigma_is_unset():
    with pytest.raises(ValueError, match="`sigma` must be set"):
        Gaussian()(np.ones((1, 1)), np.ones((1, 1)), np)


def test_matern_rejects_unsupported_nu():
    with pytest.raises(ValueError, match="nu=2"):
        Matern(1.0, nu=2)


@pytest.mark.backends
@pytest.mark.parametrize("n_features", [2, 100])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_kernel_with_per_feature_sigma_is_accurate_far_from_origin(n_features, is_tensor):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(20, n_features)) + 9000).astype("float32")
    if n_features == 2:
        x[:8, 0] -= 7000  # Create a second cluster, thousands of kernel widths from the first.
    sigmas = rng.uniform(1, 2, n_features) * np.sqrt(n_features)
    points = keras.ops.convert_to_tensor(x) if is_tensor else x
    actual = keras.ops.convert_to_numpy(Gaussian(sigmas)(points, points))
    expected = sklearn_kernels.RBF(sigmas)(x.astype(float))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
