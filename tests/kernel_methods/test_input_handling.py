"""Badly scaled or degenerate data is fitted accurately, and invalid input raises an error."""

import functools

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

from kf_keras.kernel_methods import (
    Falkon,
    KernelRidge,
    LogisticFalkon,
    NystromRidge,
    RandomFeaturesRidge,
)
from kf_keras.kernels import Gaussian

pytestmark = pytest.mark.filterwarnings("error")

rng = np.random.default_rng(0)
X = rng.integers(-200, 200, size=(14_000, 8)).astype(float)
Y = np.sin(X[:, 0] / 100) + X[:, 1] * X[:, 2] / 3e4 + 0.2 * rng.normal(size=len(X))
TEST_ROWS = slice(12_000, None)

# Each estimator's factory and number of training rows. With 12,000 rows, Falkon uses float32.
MODELS = {
    "exact": (KernelRidge, 400),
    "random_features": (lambda: RandomFeaturesRidge(n_features=200, random_state=0), 2000),
    "nystrom": (lambda: NystromRidge(n_centers=200, random_state=0), 2000),
    "falkon": (lambda: Falkon(n_centers=200, random_state=0), 12_000),
    "logistic": (lambda: LogisticFalkon(n_centers=200, random_state=0), 12_000),
}
INPUT_TRANSFORMS = {
    "shifted": lambda x: x / 100 + 1e4,
    "shifted_float32": lambda x: (x / 100 + 1e4).astype("float32"),
    "small_scale": lambda x: x * 1e-30,
    "integer": lambda x: x.astype("int16"),
    "constant_columns": lambda x: np.c_[x, np.full((len(x), 2), 1e4)],
    "data_frame": lambda x: pd.DataFrame(x, columns=list("abcdefgh")),
}


def compute_test_error(model_name, x, target_scale=1.0, target_shift=0.0):
    """Return the classifier's error rate, or a regressor's mean squared error in units of `Y`."""
    make_estimator, n_rows = MODELS[model_name]
    if model_name == "logistic":
        classifier = make_estimator().fit(x[:n_rows], Y[:n_rows] > 0)
        return 1 - classifier.score(x[TEST_ROWS], Y[TEST_ROWS] > 0)
    regressor = make_estimator().fit(x[:n_rows], Y[:n_rows] * target_scale + target_shift)
    predictions = (regressor.predict(x[TEST_ROWS]) - target_shift) / target_scale
    return np.mean((predictions - Y[TEST_ROWS]) ** 2)


@functools.cache
def compute_baseline_error(model_name):
    return compute_test_error(model_name, X)


@pytest.mark.parametrize("model_name", MODELS)
@pytest.mark.parametrize("transform_name", INPUT_TRANSFORMS)
def test_error_is_invariant_to_input_transform(model_name, transform_name):
    # With additional columns, the random features are a different sample.
    is_resampled = (model_name, transform_name) == ("random_features", "constant_columns")
    actual = compute_test_error(model_name, INPUT_TRANSFORMS[transform_name](X))
    expected = compute_baseline_error(model_name)
    assert actual == pytest.approx(expected, rel=0.25 if is_resampled else 0.02)


@pytest.mark.parametrize("model_name", [name for name in MODELS if name != "logistic"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1, 1e4), (1e-60, 0), (1e60, 0)])
def test_error_is_invariant_to_target_scale_and_shift(model_name, scale, shift):
    actual = compute_test_error(model_name, X, scale, shift)
    assert actual == pytest.approx(compute_baseline_error(model_name), rel=1e-3)


@pytest.mark.parametrize("estimator_class", [NystromRidge, Falkon])
def test_duplicate_rows_with_excess_centers_match_exact_fit(estimator_class):
    x, y = X[:150], Y[:150]
    expected = KernelRidge(Gaussian(300.0), penalty=1e-4).fit(x, y).predict(X[-50:])
    model = estimator_class(Gaussian(300.0), n_centers=10_000_000, penalty=1e-4)
    model.fit(np.tile(x, (3, 1)), np.tile(y, 3))
    assert len(model.centers_) == 150
    np.testing.assert_allclose(model.predict(X[-50:]), expected, atol=1e-6)


@pytest.mark.parametrize("model_name", ["falkon", "exact"])
def test_single_outlier_row_does_not_change_error(model_name):
    x = X.copy()
    x[0] = 1e12
    actual = compute_test_error(model_name, x)
    assert actual == pytest.approx(compute_baseline_error(model_name), rel=0.02)


@pytest.mark.parametrize(
    "estimator_class", [KernelRidge, RandomFeaturesRidge, NystromRidge, Falkon]
)
def test_regressor_predicts_mean_for_constant_rows_or_targets(estimator_class):
    model = estimator_class().fit(np.ones((9, 2)), np.arange(9))
    assert model.predict([[1, 1]]) == pytest.approx(4)
    model = estimator_class().fit(X[:9], np.full(9, 7))
    assert model.predict(X[-1:]) == pytest.approx(7)


def test_predictions_do_not_depend_on_thread_count():
    x = np.tile(X, (4, 1))
    model = Falkon(n_centers=200, random_state=0).fit(X, Y)
    with threadpool_limits(1):
        expected = model.predict(x)
    with threadpool_limits(3):
        np.testing.assert_allclose(model.predict(x), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"penalty": 0}, "`penalty` must be positive"),
        ({"n_centers": 2.5}, "`n_centers` must be a positive integer"),
        ({"tol": -1}, "`tol` must be positive"),
        ({"kernel": "rbf"}, "must come from kf_keras.kernels"),
        ({"engine": "gpu"}, "`engine` must be"),
        ({"centers": X[:5, :3]}, "must have the 8 features"),
        ({"centers": X[:5], "n_centers": 5}, "not both"),
        ({"kernel": Gaussian(0.1), "engine": "keras"}, "too far for float32"),
    ],
)
def test_invalid_parameter_raises_descriptive_error(parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Falkon(**parameters).fit(X[:50], Y[:50])


@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        ([[np.nan], [1]], [0, 1], None, "X contains NaN"),
        ([[0], [1]], [0, np.inf], None, "y contains infinity"),
        ([0, 1], [0, 1], None, "Expected 2D array"),
        ([[0], [1]], [0, 1, 1], None, "inconsistent numbers of samples"),
        ([[0], [1]], [0, 1], [1, -1], "must not be negative"),
    ],
)
def test_invalid_data_raises_descriptive_error(x, y, weights, message):
    with pytest.raises(ValueError, match=message):
        Falkon().fit(x, y, weights)
