"""`KFRegressor` and `KFClassifier`, through their public methods."""

import pickle

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import check_estimator

from kf_keras import data
from kf_keras.kernel_methods import KernelRidge, KFClassifier, KFRegressor
from kf_keras.two_sample import NPLM
from tests.kernel_methods.memory import measure_peak_gb
from tests.support import to_numpy

ESTIMATOR_CLASSES = [KFRegressor, KFClassifier]


def make_house_table(n_rows, seed=0):
    """Return a table of mixed types, and prices whose noise has a standard deviation of 0.1."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "area": rng.lognormal(4, 0.5, n_rows),
            "city": rng.choice(["Oslo", "Rome", "$Bern$"], n_rows),
            "age": np.where(rng.random(n_rows) < 0.2, np.nan, rng.integers(50, size=n_rows)),
            "noise": rng.normal(size=n_rows),
            "sold": rng.random(n_rows) < 0.5,
        }
    )
    prices = np.sin(3 * np.log(table.area)) + (table.city == "Oslo") + 0.5 * table.age.isna()
    return table, prices.to_numpy() + 0.1 * rng.normal(size=n_rows)


def make_targets(estimator_class, prices):
    return (
        prices if estimator_class is KFRegressor else np.where(prices > 0.5, "expensive", "cheap")
    )


(X, Y), (TEST_X, TEST_Y) = make_house_table(600), make_house_table(3000, seed=1)


@pytest.fixture(scope="module")
def fitted_models():
    return {
        estimator_class: estimator_class(random_state=0).fit(X, make_targets(estimator_class, Y))
        for estimator_class in ESTIMATOR_CLASSES
    }


def compute_rmse(model, x=TEST_X, y=TEST_Y):
    return np.sqrt(np.mean((model.predict(x) - y) ** 2))


@pytest.mark.backends
def test_error_on_raw_table_is_near_noise_level(fitted_models):
    assert compute_rmse(fitted_models[KFRegressor]) < 0.135
    assert fitted_models[KFClassifier].score(TEST_X, make_targets(KFClassifier, TEST_Y)) > 0.94


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_estimator_passes_scikit_learn_checks(estimator_class):
    results = check_estimator(estimator_class(n_steps=5), on_fail=None, on_skip=None)
    assert [result for result in results if result["status"] == "failed"] == []
    assert sum(result["status"] == "passed" for result in results) > 50


def test_predictions_match_kernel_ridge_on_transformed_rows(fitted_models):
    model = fitted_models[KFRegressor]
    oracle = KernelRidge(model.kernel_, penalty=model.penalty_).fit(model.transform(X), Y)
    expected = oracle.predict(model.transform(TEST_X))
    np.testing.assert_allclose(model.predict(TEST_X), expected, atol=1e-5)


def test_falkon_fit_matches_closed_form_including_held_out_rows():
    y = Y + 3 * (X.noise > 2).to_numpy()
    model = KFRegressor(n_centers=150, random_state=0).fit(X, y)
    assert len(model.coef_) <= 150
    points, centers = model.transform(X), model._basis.points
    k_nm, k_mm = model.kernel_(points, centers, np), model.kernel_(centers, centers, np)
    hessian = k_nm.T @ k_nm + len(y) * model.penalty_ * k_mm
    expected = k_nm @ np.linalg.solve(hessian, k_nm.T @ (y - y.mean())) + y.mean()
    np.testing.assert_allclose(model.predict(X), expected, atol=0.02)


@pytest.mark.parametrize("n_centers", [3000, 200], ids=["exact", "falkon"])
def test_intervals_have_requested_coverage_for_each_output(n_centers):
    x, y = make_house_table(2400, seed=2)
    model = KFRegressor(n_centers=n_centers, n_steps=100, random_state=0)
    model.fit(x, np.c_[y, 1e6 * x.noise + 1e5 * y])
    test_targets = np.c_[TEST_Y, 1e6 * TEST_X.noise + 1e5 * TEST_Y]
    for coverage in (0.5, 0.9):
        lower_bounds, upper_bounds = model.predict_interval(TEST_X, coverage)
        actual = np.mean((lower_bounds <= test_targets) & (test_targets <= upper_bounds), axis=0)
        standard_error = np.sqrt(coverage * (1 - coverage) * (1 / 400 + 1 / 3000))
        np.testing.assert_allclose(actual, coverage, atol=3 * standard_error)


@pytest.mark.parametrize("logit_scale", [0, 2])
def test_log_loss_is_near_that_of_true_probabilities(logit_scale):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 4))
    probabilities = np.exp(logit_scale * x[:, :3] + [0, -1, -3])
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    y = (rng.random((6000, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    actual = KFClassifier(random_state=0).fit(x[:1500], y[:1500]).predict_proba(x[1500:])
    assert log_loss(y[1500:], actual) < 1.06 * log_loss(y[1500:], probabilities[1500:])


def test_importances_are_normalized_and_indexed_by_column_name(fitted_models):
    importances = fitted_models[KFRegressor].feature_importances_
    assert list(importances.to_dict())[:3] == ["area", "city", "age"]
    assert importances["noise"] == importances[3] < 0.01
    assert np.sum(importances) == pytest.approx(1)


def test_plot_orders_panels_by_importance_and_escapes_labels(fitted_models, tmp_path):
    figure = fitted_models[KFRegressor].plot()
    figure.savefig(tmp_path / "importances.png")
    assert [axes.get_title() for axes in figure.axes[:3]] == ["Importance", "area", "city"]
    assert r"\$Bern\$" in [label.get_text() for label in figure.axes[2].get_yticklabels()]


def test_irrelevant_column_of_real_table_has_low_importance(real_data):
    table = pd.DataFrame(data.load_columns("adult"))[:1500]
    model = KFClassifier(random_state=0).fit(table.drop(columns="income"), table.income)
    assert model.feature_importances_["fnlwgt"] < 0.03  # the sampling weight of the survey
    assert model.feature_importances_["capital_gain"] > 0.1


def test_nplm_on_transformed_rows_detects_drift_in_relevant_column(fitted_models):
    model = fitted_models[KFRegressor]
    nplm = NPLM(standardize=False, random_state=0).fit(model.transform(TEST_X[200:]))
    nplm.calibrate(size=200, n_toys=99)
    drifted_table = TEST_X[:200].assign(area=lambda table: 1.3 * table.area)
    assert nplm.test(model.transform(drifted_table)).p_value <= 0.01


@pytest.mark.backends
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_saved_keras_model_matches_unpickled_estimator(estimator_class, fitted_models, tmp_path):
    model = fitted_models[estimator_class]
    table = TEST_X[:50].assign(city=["Lima", None, *TEST_X.city[2:50]])
    model.to_keras().save(tmp_path / "model.keras")
    actual = to_numpy(keras.saving.load_model(tmp_path / "model.keras")(model.as_numbers(table)))
    restored_model = pickle.loads(pickle.dumps(model))
    if estimator_class is KFRegressor:
        expected = restored_model.predict(table)[:, None]
    else:
        expected = restored_model.predict_proba(table)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_to_keras_rejects_column_beyond_float32_resolution():
    model = KFRegressor(n_steps=10, random_state=0).fit(X.assign(area=X.area + 1e9), Y)
    with pytest.raises(ValueError, match=r"'area' are too far from 0 for float32"):
        model.to_keras()


def test_predictions_are_invariant_to_units_order_and_frame_library(fitted_models):
    def convert_table(table):
        return pl.from_pandas(table.assign(area=1e-6 * table.area + 5, noise=1e12 * table.noise))

    order = np.random.default_rng(0).permutation(len(X))
    model = KFRegressor(random_state=0)
    model.fit(convert_table(X.iloc[order]), 1e200 * Y[order], np.full(600, 7))
    actual = model.predict(convert_table(TEST_X[TEST_X.columns[::-1]])) / 1e200
    np.testing.assert_allclose(actual, fitted_models[KFRegressor].predict(TEST_X), atol=0.01)


def test_duplicate_rows_do_not_change_intervals(fitted_models):
    model = KFRegressor(random_state=0).fit(pd.concat([X] * 3), np.tile(Y, 3))
    expected = fitted_models[KFRegressor].predict_interval(TEST_X)
    np.testing.assert_allclose(model.predict_interval(TEST_X), expected)


@pytest.mark.parametrize("noise_rate", [0, 0.2])
def test_duplicates_in_discrete_table_count_as_independent_rows(noise_rate):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(1000, 3))
    parity = x.sum(axis=1) % 2
    model = KFClassifier(random_state=0).fit(x, parity ^ (rng.random(1000) < noise_rate))
    probabilities = model.predict_proba(x)[np.arange(1000), parity]
    assert np.abs(probabilities - (1 - noise_rate)).mean() < 0.06


def test_rows_with_low_weight_have_little_effect():
    weights = np.resize([1, 1e-4], 600)
    model = KFRegressor(random_state=0).fit(X, np.where(weights < 1, 5 - Y, Y), weights)
    assert compute_rmse(model) < 0.2
    lower_bounds, upper_bounds = model.predict_interval(TEST_X)
    assert np.mean(upper_bounds - lower_bounds) < 0.7


def test_error_is_robust_to_irrelevant_columns_and_outliers():
    def corrupt_table(table, first_id):
        ids = first_id + np.arange(len(table))
        table = table.assign(
            constant=1.0,
            empty=np.nan,
            duplicate=table.area,
            row_id=ids,
            text_id=np.char.mod("id-%d", ids),
        )
        area = np.where(ids == 7, 1e30, table.area)
        return table.assign(area=area, day=pd.to_datetime(ids, unit="D"))

    model = KFRegressor(random_state=0).fit(corrupt_table(X, 0), Y)
    assert compute_rmse(model, corrupt_table(TEST_X, 600)) < 0.16
    importances = model.feature_importances_
    assert [importances[name] for name in ("constant", "empty", "text_id")] == [0, 0, 0]


def test_unseen_category_or_missing_value_gives_intermediate_prediction(fitted_models):
    model, row = fitted_models[KFRegressor], TEST_X[:1]
    predictions = {
        city: model.predict(row.assign(city=city))[0] for city in ("Rome", "Oslo", "Lima", None)
    }
    assert predictions["Lima"] == predictions[None]
    assert predictions["Rome"] - 0.1 < predictions["Lima"] < predictions["Oslo"]
    assert model.predict(row.assign(noise=np.nan)) == pytest.approx(model.predict(row), abs=0.05)


def test_regressor_fits_30_rows_and_limits_coverage():
    model = KFRegressor(random_state=0).fit(X[:30], Y[:30])
    assert compute_rmse(model) < 0.7 * TEST_Y.std()
    with pytest.raises(ValueError, match=r"held out 10 rows.*at most 0\.909"):
        model.predict_interval(X, 0.95)


def test_classifier_fits_class_with_single_row():
    labels = np.r_[["rare"], make_targets(KFClassifier, Y[1:100])]
    probabilities = KFClassifier(random_state=0).fit(X[:100], labels).predict_proba(TEST_X)
    assert probabilities.shape == (3000, 3)
    assert probabilities[:, 2].mean() < 0.05


def test_regressor_predicts_mean_for_constant_rows_or_targets():
    np.testing.assert_allclose(KFRegressor().fit(X[:50], np.full(50, 0.1)).predict(TEST_X), 0.1)
    actual = KFRegressor().fit(np.ones((50, 2)), Y[:50]).predict(np.zeros((1, 2)))
    assert actual == pytest.approx(Y[:50].mean())


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_invalid_input_raises_descriptive_error(estimator_class, fitted_models):
    y = make_targets(estimator_class, Y)
    with pytest.raises(ValueError, match="infinite values in column 'area'"):
        estimator_class().fit(X.assign(area=np.inf), y)
    with pytest.raises(ValueError, match=r"y.*NaN"):
        estimator_class().fit(X, pd.Series(y).where(np.arange(600) > 0))
    with pytest.raises(ValueError, match="the training table's columns"):
        fitted_models[estimator_class].predict(X.rename(columns={"age": "years"}))
    with pytest.raises(MemoryError, match=r"on 600 rows, 5 columns.*memory_gb=0\.001"):
        estimator_class(memory_gb=0.001).fit(X, y)


def test_fit_stays_within_memory_limit():
    x = np.random.default_rng(0).normal(size=(40_000, 20))
    model = KFRegressor(n_steps=1, n_centers=200, memory_gb=0.06).fit(x[:2000], x[:2000, 0])
    assert measure_peak_gb(model.fit, x, x[:, 0]) < 0.06  # all mapped rows would take 0.07 GB


def test_regressor_outperforms_boosted_trees_on_smooth_real_table(real_data):
    values = data.load_table("kin40k").values
    train_set = values[:1000, :-1], values[:1000, -1]
    test_set = values[1000:3000, :-1], values[1000:3000, -1]
    baseline = HistGradientBoostingRegressor(random_state=0).fit(*train_set)
    model = KFRegressor(random_state=0).fit(*train_set)
    assert compute_rmse(model, *test_set) < 0.5 * compute_rmse(baseline, *test_set)
