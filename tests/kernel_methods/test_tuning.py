"""The automatic selection of the bandwidth and the penalty."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from kf_keras.kernel_methods import Falkon, KernelFlow, KernelRidge, LogisticFalkon, tuning
from kf_keras.kernels import Gaussian, Matern

pytestmark = pytest.mark.filterwarnings("error")


def compute_targets(x):
    return np.sin(x[:, 0]) + x[:, 1]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_leave_one_out_error_matches_explicit_refits(is_weighted):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(25, 2)), rng.normal(size=(25, 2)), rng.uniform(0.2, 2, 25)
    weights = weights / weights.mean() if is_weighted else np.ones(25)
    gram, errors = np.exp(-cdist(x, x, "sqeuclidean") / 2), []
    for index in range(25):
        mask = np.arange(25) != index
        coefficients = np.linalg.solve(gram[mask][:, mask] + np.diag(0.3 / weights[mask]), y[mask])
        errors.append(weights[index] * (gram[index, mask] @ coefficients - y[index]) ** 2)
    sample = tuning._TuningSample(x, y, weights, np.zeros(2), 25, np.array([0.3]))
    assert sample.evaluate_kernel(Gaussian(1.0)).error == pytest.approx(np.mean(errors), rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("estimator_class", [Falkon, LogisticFalkon])
def test_score_is_invariant_to_units_and_row_order(estimator_class, seed):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(size=(2600, 3)), rng.random(2600) < 0.1]
    x[::4, :3] *= 0.01  # A strided sample could consist of only these rows.
    y = compute_targets(x) + x[:, 3] + 0.3 * rng.normal(size=len(x))
    y = y > 0.3 if estimator_class is LogisticFalkon else y
    weights = rng.uniform(0.5, 1.5, 600)

    def compute_score(x, training_rows=slice(600), weight_scale=1.0):
        model = estimator_class(n_centers=150, random_state=0)
        model.fit(x[training_rows], y[training_rows], weight_scale * weights[training_rows])
        return model.score(x[600:], y[600:])

    expected = compute_score(x)
    assert expected > 0.83
    assert compute_score(x, weight_scale=1000) == pytest.approx(expected, abs=1e-3)
    rescaled_x = x * 10.0 ** rng.integers(-6, 7, 4) + 50
    assert compute_score(rescaled_x) == pytest.approx(expected, abs=0.015)
    assert compute_score(x, y[:600].argsort()) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("cluster_fraction", [0.6, 0.8])
def test_bandwidth_covers_rows_outside_dense_cluster(cluster_fraction):
    rng = np.random.default_rng(0)
    x, test_x = rng.normal(size=(2, 1200, 3))
    x[rng.random(len(x)) < cluster_fraction] *= 0.01
    y, test_y = compute_targets(x), compute_targets(test_x)
    for model in Falkon(n_centers=300, random_state=0), KernelFlow(n_steps=2, batch_size=64):
        assert model.fit(x, y).score(test_x, test_y) > 0.8
    model = LogisticFalkon(n_centers=300, random_state=0).fit(x, y > 0)
    assert model.score(test_x, test_y > 0) > 0.88


def test_defaults_are_accurate_on_columns_with_different_units():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    linear_score = cross_val_score(LinearRegression(), x, y).mean()
    assert cross_val_score(KernelRidge(), x, y).mean() > linear_score
    x, y = load_wine(return_X_y=True)
    assert cross_val_score(LogisticFalkon(random_state=0), x, y).mean() > 0.96


def test_pixel_columns_get_scalar_bandwidth():
    x, y = load_digits(return_X_y=True)
    model = LogisticFalkon(random_state=0).fit(x[:900:3], y[:900:3])
    assert isinstance(model.kernel_.sigma, float)
    baseline = SVC().fit(x[:900:3], y[:900:3])
    assert model.score(x[900:], y[900:]) > baseline.score(x[900:], y[900:]) - 0.01


def test_kernel_uses_rare_indicator_and_ignores_constant_column():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(500, 2)), 1e-3 * (np.arange(500) < 2), np.full(500, 5)]
    model = KernelRidge().fit(x, compute_targets(x) + 3000 * x[:, 2])
    np.testing.assert_allclose(model.predict(x[:2]), compute_targets(x[:2]) + 3, atol=0.3)
    np.testing.assert_allclose(model.predict(x + np.array([0, 0, 0, 1e6])), model.predict(x))


@pytest.mark.parametrize(("n_features", "frequency"), [(1, 60), (2, 20)])
def test_tuning_fits_high_frequency_targets(n_features, frequency):
    x, test_x = np.random.default_rng(0).uniform(-1, 1, (2, 1000, n_features))
    model = KernelRidge().fit(x, np.sin(frequency * x).prod(axis=1))
    assert model.score(test_x, np.sin(frequency * test_x).prod(axis=1)) > 0.8


def test_tuning_selects_only_unspecified_hyperparameter():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(300, 2)), rng.normal(size=300)
    low_noise_model, high_noise_model = (
        KernelRidge(Matern(2.0)).fit(x, compute_targets(x) + noise_scale * noise)
        for noise_scale in (0.01, 1)
    )
    assert low_noise_model.kernel_ == high_noise_model.kernel_ == Matern(2.0)
    assert high_noise_model.penalty_ > 30 * low_noise_model.penalty_
    low_frequency_model, high_frequency_model = (
        KernelRidge(penalty=1e-4).fit(x[:, :1], np.sin(frequency * x[:, 0]))
        for frequency in (1, 10)
    )
    assert low_frequency_model.penalty_ == high_frequency_model.penalty_ == 1e-4
    assert low_frequency_model.kernel_.sigma > 3 * high_frequency_model.kernel_.sigma


@pytest.mark.parametrize("kernel", [None, Matern(nu=2.5)])
def test_grid_search_sets_sigma_without_mutating_kernel(kernel):
    x = np.random.default_rng(0).normal(size=(200, 3))
    grid = {"falkon__kernel__sigma": [0.01, 2.0, (2.0, 4.0, 1e3)]}
    pipeline = make_pipeline(Falkon(kernel, penalty=1e-6))
    best_model = GridSearchCV(pipeline, grid, cv=2).fit(x, compute_targets(x)).best_estimator_[0]
    expected = Matern((2, 4, 1000), nu=2.5) if kernel else Gaussian((2, 4, 1000))
    assert best_model.kernel_ == expected
    assert pipeline[0].kernel is kernel


def test_sigma_of_wrong_length_raises():
    x = np.random.default_rng(0).normal(size=(200, 3))
    with pytest.raises(ValueError, match=r"each of the 3 features. Received: 2 widths"):
        Falkon(Gaussian([1, 2])).fit(x, compute_targets(x))
