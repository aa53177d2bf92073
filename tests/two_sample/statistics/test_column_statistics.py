"""The per-column tests detect drift in every type of column, and report the column and region."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

from kf_keras.data import load_columns
from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM

pytestmark = pytest.mark.filterwarnings("error")


def sample_table(size, rng):
    return pd.DataFrame(
        {
            "income": rng.normal(3000, 1000, size),
            "outliers": np.where(rng.random(size) < 0.002, 1e3, rng.normal(0, 1e-6, size)),
            "placeholders": np.where(rng.random(size) < 0.2, -999, rng.normal(size=size)),
            "nullable": np.where(rng.random(size) < 0.1, np.nan, rng.random(size)),
            "age": rng.poisson(40, size),
            "flag": rng.random(size) < 0.002,
            "constant": 7.0,
            "city": rng.choice(["Oslo", "Rome", "$\\Bern$"], size),
            "id": [f"{key:x}" for key in rng.integers(2**60, size=size)],
        }
    )


def make_overwriter(n_rows, value):
    """Return a function that replaces the first `n_rows` values of a column with `value`."""
    return lambda column: column.where(np.arange(len(column)) >= n_rows, value)


# The column's name, the function that modifies it, and a pattern for `Finding.where`.
DRIFTS = {
    "inverted_flag": ("flag", lambda column: ~column, r"1|above|below"),
    "changed_constant": ("constant", make_overwriter(10, 7 + 1e-9), r"= 7\.000000001|above 7"),
    "new_category": ("city", make_overwriter(10, "Kyiv"), "= 'Kyiv'"),
    "more_frequent_category": ("city", make_overwriter(90, "Oslo"), "= 'Oslo'"),
    "shift_with_outliers": ("outliers", lambda column: column + 1e-6, "above|below|from"),
    "shift_with_placeholders": (
        "placeholders",
        lambda column: column.mask(column > -9, column + 1),
        ".",
    ),
    "new_placeholders": ("income", make_overwriter(10, -9999), "= -9999|below"),
    "new_missing_values": ("income", make_overwriter(10, np.nan), "missing"),
    "fewer_missing_values": (
        "nullable",
        lambda column: column.fillna(column.index.to_series() / 300),
        "m",
    ),
    "rounding": ("income", lambda column: column.round(-1), "repeats a value"),
    "stuck_value": ("income", make_overwriter(12, 3141.5), r"= 3141\.5"),
    "non_integer_values": ("age", lambda column: column + 0.5 * (column.index < 30), "new to"),
    "repeated_id": ("id", make_overwriter(10, "unknown"), "= 'unknown'"),
}


@pytest.fixture(scope="module", params=[0, 1])
def nplm(request):
    reference = sample_table(3000, np.random.default_rng(request.param))
    return NPLM(random_state=request.param).fit(reference).calibrate(size=300, n_toys=200)


@pytest.mark.parametrize("drift", DRIFTS)
def test_finding_identifies_drifted_column_and_region(nplm, drift):
    name, modify_column, where_pattern = DRIFTS[drift]
    data = sample_table(300, np.random.default_rng(5))
    data[name] = modify_column(data[name])
    result = nplm.test(data.sample(frac=1, random_state=0))
    assert result.p_value < 0.005
    assert result.moved[0] == name
    assert re.search(where_pattern, result.findings[0].where)


def test_null_samples_rarely_have_findings(nplm):
    rng = np.random.default_rng(6)
    results = nplm.test_many(sample_table(300, rng) for _ in range(60))
    assert sum(bool(result.findings) for result in results) <= 7
    assert 0.35 < np.mean([result.p_value for result in results]) < 0.65
    assert all(result.inflation == 1 for result in results)


def test_mixed_table_saves_and_plots_with_any_data_frame_library(tmp_path):
    rng = np.random.default_rng(0)
    reference, data = sample_table(600, rng), sample_table(100, rng)
    data["city"] = make_overwriter(20, "Kyiv")(data["city"])
    nplm = NPLM(random_state=0).fit(reference).calibrate(size=100, n_toys=30)
    nplm.save(tmp_path / "null.json")
    loaded_nplm = NPLM.load(tmp_path / "null.json", pl.from_pandas(reference))
    result = loaded_nplm.test(pa.table(data[data.columns[::-1]]))
    assert repr(result) == repr(nplm.test(data))
    axes = result.plot_ratio("city", ax=Figure().subplots())
    labels = [label.get_text() for label in axes.get_xticklabels()]
    assert labels == ["$\\Bern$", "Oslo", "Rome", "Kyiv"]
    result.plot_ratio("nullable", ax=axes).figure.savefig(tmp_path / "ratio.png")
    with pytest.raises(ValueError, match="another reference"):
        NPLM.load(tmp_path / "null.json", reference.replace("Oslo", "Oulu"))


def test_finding_reports_interval_and_counts_of_narrow_peak():
    def sample_spectrum(size, rng):
        return 1000 * (1 + rng.pareto(4, size))

    rng = np.random.default_rng(0)
    reference = sample_spectrum(20_000, rng)
    data = np.r_[sample_spectrum(1980, rng), rng.normal(3000, 30, 20)]
    result = NPLM(random_state=0).fit(reference).calibrate(size=2000, n_toys=200).test(data)
    assert result.z_score > 3
    finding = result.findings[0]
    low, high = finding.interval
    assert 2850 < low < 3000 < high < 3150
    assert finding.observed == np.sum((low <= data) & (data < high))
    reference_count = np.sum((low <= reference) & (reference < high))
    assert finding.expected == pytest.approx(reference_count / 10, rel=0.3)


@pytest.mark.parametrize("outlier", [[50, 50], [2, -2]], ids=["marginal", "joint"])
def test_column_tests_detect_outliers_that_explicit_bandwidth_scores_zero(outlier):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3300, 1)) + 0.1 * rng.normal(size=(3300, 2))
    rows[:10] = outlier + 0.1 * rng.normal(size=(10, 2))
    nplm = NPLM(Gaussian(0.3), random_state=0).fit(rows[300:]).calibrate(size=300, n_toys=200)
    result = nplm.test(rng.permutation(rows[:300]))
    assert result.log_ratio([outlier]) == pytest.approx(0, abs=1e-6)
    assert result.z_score > 3


@pytest.mark.parametrize("seed", range(4))
def test_z_score_is_invariant_to_units_and_row_order(seed):
    rng = np.random.default_rng(seed)
    reference, data = (sample_table(size, rng).drop(columns="id") for size in (2000, 200))
    data["income"] += 350
    numeric_names = ["income", "outliers", "placeholders", "nullable", "age", "constant"]
    units = pd.Series(10.0 ** rng.integers(-6, 7, len(numeric_names)), numeric_names)

    def compute_z_score(transform_table):
        nplm = NPLM(random_state=0).fit(transform_table(reference)).calibrate(size=200, n_toys=200)
        return nplm.test(transform_table(data)).z_score

    expected = compute_z_score(lambda table: table)
    actual = compute_z_score(lambda table: table.assign(**table[numeric_names] * units))
    assert actual == pytest.approx(expected, abs=0.1)
    for sort_keys in ["income"], ["city", "age"]:  # Sorting changes the centers and the toys.
        actual = compute_z_score(lambda table, keys=sort_keys: table.sort_values(keys))
        assert actual == pytest.approx(expected, abs=1)


def test_outlier_among_centers_does_not_mask_drift(real_data):
    muons = pd.DataFrame(load_columns("cms_zmumu")).drop(columns=["Run", "Event"])
    muons = muons.sample(frac=1, random_state=0)
    muons = pd.concat([muons[muons.dxy2 > 100], muons[muons.dxy2 <= 100]])
    candidates = (NPLM(random_state=seed).fit(muons[:1000]) for seed in range(100))
    nplm = next(candidate for candidate in candidates if candidate.centers_[:, 10].max() > 100)
    data = muons[1000:1200]
    result = nplm.calibrate(size=200, n_toys=100).test(data.assign(dxy2=data.dxy2 / 10))
    assert result.moved[0] == "dxy2"
    assert result.z_score > 5
    assert np.any(result.statistics[:2] > result.null.statistics[:, :2].max(axis=0))


@pytest.mark.parametrize(
    "column",
    [np.zeros(140), np.full(140, np.nan), np.full(140, "a"), np.arange(140) % 2 * 1e300],
    ids=["zeros", "all_missing", "one_category", "alternating_extremes"],
)
@pytest.mark.parametrize("null", ["resample", "permutation"])
def test_degenerate_column_is_not_significant(column, null):
    for size in 1, 20:
        nplm = NPLM(random_state=0).fit(column[20:]).calibrate(size=size, n_toys=100, null=null)
        assert nplm.test(column[:size]).p_value > 0.3
