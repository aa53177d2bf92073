"""Agreement with independent solvers, and compliance with scikit-learn's conventions."""

import pickle

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power
from sklearn import kernel_ridge
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from kf_keras.kernel_methods import (
    Falkon,
    KernelRidge,
    LogisticFalkon,
    NystromRidge,
    RandomFeaturesRidge,
)
from kf_keras.kernels import Gaussian, Laplacian, Matern, Sinc

ESTIMATOR_CLASSES = [KernelRidge, RandomFeaturesRidge, NystromRidge, Falkon, LogisticFalkon]
KERNELS = [Gaussian(1.5), Laplacian(3.0), Matern(2.0, nu=2.5), Sinc(1.0)]


def make_dataset(n_rows, seed=0, n_features=4):
    """Return rows, two columns of noisy targets, and sample weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_features))
    y = np.stack([np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2, np.cos(x[:, 3])], axis=1)
    return x, y + 0.1 * rng.normal(size=y.shape), rng.uniform(0.1, 3, n_rows)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_estimator_passes_scikit_learn_checks(estimator_class):
    results = check_estimator(estimator_class())
    unpassed_checks = {result["check_name"] for result in results if result["status"] != "passed"}
    assert unpassed_checks <= {"check_array_api_input"}  # skipped unless SCIPY_ARRAY_API is set


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_estimator_supports_pipeline_grid_search_and_pickle(estimator_class):
    x, y, _ = make_dataset(240)
    y = y[:, 0] > 0 if estimator_class is LogisticFalkon else y[:, 0]
    parameter_name = f"{estimator_class.__name__.lower()}__kernel"
    pipeline = make_pipeline(StandardScaler(), estimator_class())
    grid = {parameter_name: [Gaussian(0.01), Gaussian(2.0)]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(x, y)
    assert search.best_params_[parameter_name] == Gaussian(2.0)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))


def test_kernel_ridge_matches_scikit_learn():
    x, y, weights = make_dataset(300)
    model = KernelRidge(Gaussian(1.5), penalty=1e-4, fit_intercept=False)
    oracle = kernel_ridge.KernelRidge(1e-4 * weights.sum(), kernel="rbf", gamma=0.5 / 1.5**2)
    actual = model.fit(x, y, weights).predict(x + 0.1)
    np.testing.assert_allclose(actual, oracle.fit(x, y, weights).predict(x + 0.1))


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_nystrom_and_falkon_match_closed_form(kernel):
    x, y, weights = make_dataset(2500)
    centers, normalized_weights = x[:60], weights[:, None] / weights.sum()
    k_nm, k_mm = kernel(x, centers, np), kernel(centers, centers, np)
    hessian = k_nm.T @ (normalized_weights * k_nm) + 1e-4 * k_mm
    expected = k_nm @ np.linalg.solve(hessian, k_nm.T @ (normalized_weights * y))
    parameters = {"centers": centers, "penalty": 1e-4, "fit_intercept": False}
    for model in NystromRidge(kernel, **parameters), Falkon(kernel, tol=1e-7, **parameters):
        np.testing.assert_allclose(model.fit(x, y, weights).predict(x), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_falkon_converges_to_direct_solution_in_float32_and_float64(seed):
    rng = np.random.default_rng(seed)
    x, y, weights = make_dataset(12_000, seed, n_features=rng.integers(4, 12))
    kernel, penalty = Gaussian(rng.uniform(1, 8)), 10 ** rng.uniform(-10, -3)
    parameters = {"n_centers": 250, "penalty": penalty, "random_state": seed}
    expected = NystromRidge(kernel, **parameters).fit(x, y, weights).predict(x)
    falkon = Falkon(kernel, **parameters).fit(x, y, weights)
    actual = falkon.predict(x)
    assert np.all(np.std(actual - expected, axis=0) < 0.1 * np.std(y - expected, axis=0))
    assert falkon.n_iter_ < 20


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_random_features_converge_to_exact_solution(kernel):
    x, y, _ = make_dataset(200)
    expected = KernelRidge(kernel, penalty=1e-2).fit(x, y).predict(x)

    def compute_approximation_error(n_features):
        model = RandomFeaturesRidge(kernel, n_features=n_features, penalty=1e-2, random_state=0)
        return np.std(model.fit(x, y).predict(x) - expected)

    assert compute_approximation_error(1500) < min(0.04, compute_approximation_error(30) / 3)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_logistic_falkon_matches_logistic_regression_on_whitened_features(n_classes):
    x, y, weights = make_dataset(1500)
    labels = np.digitize(y[:, 0], np.linspace(-1, 1, n_classes + 1)[1:-1])
    centers, gamma = x[:40], 0.5 / 1.5**2
    whitening = fractional_matrix_power(rbf_kernel(centers, gamma=gamma), -0.5)
    features = rbf_kernel(x, centers, gamma=gamma) @ whitening
    oracle = LogisticRegression(
        C=1 / (1e-5 * weights.sum()), fit_intercept=False, solver="newton-cholesky", tol=1e-12
    ).fit(features, labels, weights)
    model = LogisticFalkon(
        Gaussian(1.5), centers=centers, penalty=1e-5, fit_intercept=False, tol=1e-6
    ).fit(x, labels, weights)
    np.testing.assert_allclose(model.predict_proba(x), oracle.predict_proba(features), atol=1e-5)


@pytest.mark.parametrize("labels", [["a"] * 9 + ["b"], ["a"] * 7 + ["b", "b", "c"]])
def test_classifier_predicts_class_frequencies_far_from_training_data(labels):
    model = LogisticFalkon().fit(np.arange(10.0)[:, None], labels)
    expected = np.unique(labels, return_counts=True)[1] / 10
    np.testing.assert_allclose(model.predict_proba([[1e6]])[0], expected)


@pytest.mark.parametrize("estimator_class", [Falkon, LogisticFalkon])
def test_convergence_warning_reports_residual(estimator_class):
    x, y, _ = make_dataset(8000)
    model = estimator_class(n_centers=100, tol=1e-9, max_iter=2, random_state=0)
    with pytest.warns(ConvergenceWarning, match="after 2 iterations") as recorded_warnings:
        model.fit(x, y[:, 0] > 0)
    assert f"{model.residual_:.2g}" in str(recorded_warnings[0].message)


def test_verbose_shows_progress_bar_without_changing_seeded_fit(capsys):
    x, y, _ = make_dataset(1500)
    model = Falkon(n_centers=50, random_state=3)
    expected = model.fit(x, y).coef_
    assert capsys.readouterr().err == ""
    np.testing.assert_array_equal(clone(model).set_params(verbose=True).fit(x, y).coef_, expected)
    assert "rows" in capsys.readouterr().err
