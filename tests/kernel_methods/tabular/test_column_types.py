"""The estimators on timestamps, records, formatted text and columns that they cannot use."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

from kf_keras.kernel_methods import KFClassifier, KFRegressor, load_estimator

TRAIN, TEST = slice(450), slice(450, None)


@pytest.fixture(scope="module")
def orders():
    """A table of text columns, a target that depends on each informative one, and their model."""
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2022") + pd.to_timedelta(rng.integers(9e7, size=600), "s")
    sizes, codes = rng.uniform(0, 3, 600).round(4), rng.choice(["01", "02", "10"], 600)
    table = pd.DataFrame(
        {
            "time": times.astype(str),
            "size": ["?", *map(str, sizes[1:])],
            "code": codes,
            "id": [f"order-{index}" for index in range(600)],
            "note": pd.array([None] * 599 + ["a"], "string"),
            "unit": "kg",
        }
    )
    effects = [
        2.0 * (times.day_of_week >= 5),
        1.3 * np.sin(2 * np.pi * (times.hour + times.minute / 60) / 24),
        1.3 * np.cos(2 * np.pi * times.day_of_year / 365),
        sizes,
        2.0 * (codes == "01"),
    ]
    target = np.sum(effects, axis=0)
    return table, target, KFRegressor(random_state=0).fit(table[TRAIN], target[TRAIN])


def test_weekday_hour_season_and_text_numbers_are_used(orders):
    table, target, model = orders
    # Each of the five effects has more than 15% of the variance.
    assert model.score(table[TEST], target[TEST]) > 0.95
    assert model.feature_importances_["time"] > 0.5
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert (model.n_features_in_, list(model.feature_names_in_)) == (6, list(table))
    assert "time (weekday)" in [
        label.get_text() for label in model.plot().axes[0].get_yticklabels()
    ]


def test_types_and_unused_columns_are_listed(orders):
    _, _, model = orders
    expected_types = ["timestamp", "number", "category", "text", "empty", "category"]
    assert list(model.column_types_.values()) == expected_types
    assert list(model.unused_columns_) == ["id", "note", "unit"]


def test_records_and_reparsed_table_give_same_predictions(orders):
    table, _, model = orders
    batch = table[-5:].assign(extra=[[1]] * 5)
    expected = model.predict(table[-5:])
    reparsed_batch = pd.read_csv(io.StringIO(batch.to_csv()), parse_dates=["time"])
    for variant in batch, batch.to_dict("records"), reparsed_batch:
        np.testing.assert_allclose(model.predict(variant), expected)
    for row in batch.drop(columns="extra").iloc[0], batch.to_dict("records")[0]:
        np.testing.assert_allclose(model.predict(row), expected[:1])
    with pytest.raises(ValueError, match="must have the training table's columns"):
        model.predict(batch.drop(columns="size"))


def test_saved_and_exported_models_keep_schema(orders, tmp_path):
    table, _, model = orders
    expected = model.predict(table[TEST])
    model.save(tmp_path / "model.npz")
    for copy in load_estimator(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert copy.column_types_ == model.column_types_
        np.testing.assert_array_equal(copy.predict(table[TEST]), expected)
    actual = model.to_keras().predict_on_batch(model.as_numbers(table[TEST]))
    np.testing.assert_allclose(actual[:, 0], expected, atol=2e-3)


def test_classifier_keeps_text_labels_and_rejects_category_codes():
    table = {"code": ["01", "02", "03"] * 10, "x": np.arange(30.0)}
    model = KFClassifier(n_steps=5, random_state=0).fit(table, ["NA", "None", "1,234"] * 10)
    assert model.predict({"code": 1, "x": 3}).tolist() == ["NA"]
    with pytest.raises(ValueError, match=r"'code' of `X` must hold category labels"):
        model.predict(model.as_numbers(table))
