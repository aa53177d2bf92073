"""The public interface of NPLM: detection, equivalent inputs and argument validation."""

import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_limits

from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM, UnstableFitWarning
from tests.two_sample.support import COLUMN_NAMES, NULL_DATA, REFERENCE, SIGNAL_DATA

pytestmark = pytest.mark.filterwarnings("error")


def test_nplm_detects_and_locates_peak(shape_nplm):
    null_result, signal_result = shape_nplm.test_many([NULL_DATA, SIGNAL_DATA])
    assert null_result.p_value > 0.01 > signal_result.p_value
    assert np.mean(np.argsort(signal_result.scores)[-30:] < 40) > 0.7
    peak_score, background_score = signal_result.log_ratio([[1200, 0.01], [0, 0]])
    assert peak_score > 1 > background_score
    assert signal_result.statistic == pytest.approx(shape_nplm.test(SIGNAL_DATA).statistic)


@pytest.mark.parametrize("value", [-999, 1e4, np.finfo(float).max])
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one_column", "all_columns"])
@pytest.mark.parametrize("null", ["resample", "permutation"])
def test_nplm_detects_few_extreme_outliers(value, columns, null):
    rng = np.random.default_rng(0)
    rows = np.maximum(rng.normal(np.linspace(-2, 1, 12), size=(1700, 12)), 0)
    rows[:12, columns] = value
    nplm = NPLM(random_state=0).fit(rows[200:]).calibrate(size=200, n_toys=49, null=null)
    result = nplm.test(rows[:200])
    assert result.empirical_p_value == 1 / 50
    assert set(np.argsort(result.scores)[-12:]) == set(range(12))


def test_count_test_detects_excess_rows():
    nplm = NPLM(random_state=0).fit(REFERENCE).calibrate(expected=200, n_toys=50)
    assert nplm.test(NULL_DATA).p_value < 0.02 < nplm.test(NULL_DATA[:200]).p_value


def test_shape_test_rejects_uncalibrated_size(shape_nplm):
    with pytest.raises(ValueError, match=r"300 rows.*calibrate\(size=200\)"):
        shape_nplm.test(NULL_DATA[:200])


@pytest.mark.parametrize(
    "null",
    ["resample", lambda size, rng: REFERENCE.sample(size, random_state=rng)],
    ids=["resample", "generator"],
)
def test_empty_sample_is_deficit_unless_expected_count_is_small(null):
    nplm = NPLM(random_state=0).fit(REFERENCE[:500])
    result = nplm.calibrate(expected=20, n_toys=300, null=null).test(NULL_DATA[:0])
    assert 4 < result.z_score < stats.norm.isf(np.exp(-20))
    assert str(result.findings[0]) == "the count: 0 rows, 20.0 expected"
    assert nplm.calibrate(expected=0.5, n_toys=50, null=null).test([]).p_value > 0.2


def test_count_test_supports_expected_count_below_one():
    nplm = NPLM(random_state=0).fit(REFERENCE[:200]).calibrate(expected=0.5, n_toys=30)
    assert nplm.test(NULL_DATA[:20]).p_value < 0.05


def test_per_feature_bandwidths_equal_rescaled_inputs():
    def compute_statistic(kernel, scale):
        nplm = NPLM(kernel, random_state=0).fit(REFERENCE[:900] / scale)
        return nplm.calibrate(size=300, n_toys=1).test(SIGNAL_DATA / scale).statistic

    expected = compute_statistic(Gaussian(1.0), [900, 0.02])
    assert compute_statistic(Gaussian([900, 0.02]), 1) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "transform_table",
    [
        lambda table: table * [1e-9, 1e9] + [1.0, -1e10],
        lambda table: table.to_numpy(),
        lambda table: table.assign(constant=0.1),
    ],
    ids=["units", "array", "constant_column"],
)
def test_equivalent_inputs_give_equal_statistics(shape_nplm, transform_table):
    nplm = NPLM(random_state=0).fit(transform_table(REFERENCE)).calibrate(size=300, n_toys=1)
    actual = nplm.test(transform_table(SIGNAL_DATA)).statistics
    np.testing.assert_allclose(actual, shape_nplm.test(SIGNAL_DATA).statistics, rtol=1e-3)


def test_reordered_columns_are_matched_by_name(shape_nplm):
    actual = shape_nplm.test(SIGNAL_DATA[COLUMN_NAMES[::-1]]).statistic
    assert actual == pytest.approx(shape_nplm.test(SIGNAL_DATA).statistic)


def test_toys_do_not_depend_on_thread_count_or_memory_budget(shape_nplm):
    with threadpool_limits(3):
        nplm = NPLM(random_state=0, memory_gb=0.01).fit(REFERENCE).calibrate(size=300, n_toys=10)
    np.testing.assert_allclose(nplm.null_.statistics, shape_nplm.null_.statistics[:10], rtol=1e-4)


def test_unstable_fit_warns_and_is_not_significant():
    rng = np.random.default_rng(0)
    nplm = NPLM(Gaussian(1.0), n_centers=30, penalty=1e-12, newton_steps=8, random_state=0)
    nplm.fit(rng.normal(size=(300, 2)))
    with pytest.warns(UnstableFitWarning, match=r"of 20 toys had an unstable fit"):
        nplm.calibrate(size=50, n_toys=20)
    with pytest.warns(UnstableFitWarning, match="samples had an unstable fit"):
        results = nplm.test_many(rng.normal(size=(20, 50, 2)))
    unstable_results = [result for result in results if not result.is_stable]
    assert unstable_results
    assert all("unstable" in repr(result) for result in unstable_results)
    assert np.median([result.p_value for result in unstable_results]) > 0.3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (NULL_DATA.where(NULL_DATA > 0, np.inf), "infinite values"),
        (NULL_DATA[:0], "`data` is empty"),
        ([], "`data` is empty"),
        (NULL_DATA.rename(columns={"energy": "e"}), "reference's columns"),
        (np.zeros((300, 3)), "reference's 2 features"),
    ],
    ids=["infinite", "empty_frame", "empty_list", "wrong_names", "wrong_column_count"],
)
def test_invalid_data_raises(shape_nplm, data, message):
    with pytest.raises(ValueError, match=message):
        shape_nplm.test(data)


def fit_small_nplm(**settings):
    return NPLM(n_centers=20, **settings).fit(REFERENCE[:200])


def generate_300_rows(size, rng):
    return NULL_DATA


@pytest.mark.parametrize(
    ("call_nplm", "message"),
    [
        (
            lambda: NPLM().fit(NULL_DATA, np.ma.masked_less(np.arange(300), 1)),
            "weights contains NaN",
        ),
        (lambda: NPLM().fit(NULL_DATA, np.ones((300, 2))), "one weight for each of the 300 rows"),
        (lambda: NPLM().fit(NULL_DATA, NULL_DATA.index % 9 == 0).calibrate(size=20), "too small"),
        (
            lambda: NPLM().fit(NULL_DATA, 1e-9 + (NULL_DATA.index < 30)).calibrate(size=90),
            "too uneven",
        ),
        (lambda: NPLM(Gaussian([1, 2])).fit(NULL_DATA.assign(energy="a")), "requires a numeric"),
        (lambda: NPLM().calibrate(size=5), r"Call `fit\(reference\)` first"),
        (lambda: fit_small_nplm().test(NULL_DATA), "not calibrated yet"),
        (
            lambda: fit_small_nplm().calibrate(size=5, n_toys=1).fit(NULL_DATA).test(NULL_DATA[:5]),
            "not calibrated yet",
        ),
        (lambda: NPLM().fit(NULL_DATA[:5]), "at least 20 rows"),
        (lambda: NPLM().fit(NULL_DATA, -np.ones(300)), "`weights` must have a positive sum"),
        (lambda: NPLM().fit(NULL_DATA, np.resize([1, -1], 300)), "positive sum"),
        (lambda: NPLM(n_centers=200).fit(NULL_DATA), "at most half"),
        (lambda: NPLM([]).fit(NULL_DATA), "`kernel` must come from"),
        (lambda: fit_small_nplm(newton_steps=0), "`newton_steps` must be a positive integer"),
        (lambda: fit_small_nplm().calibrate(), "either `size`"),
        (lambda: fit_small_nplm().calibrate(size=(9, 3)), r"\(minimum, maximum\)"),
        (lambda: fit_small_nplm().calibrate(size=5, null="bootstrap"), "`null` must be"),
        (lambda: fit_small_nplm().calibrate(size=100), "too small to resample.* 100 events"),
        (lambda: fit_small_nplm().calibrate(size=300, null=generate_300_rows), "too small for 300"),
        (lambda: fit_small_nplm().calibrate(size=5, null=generate_300_rows), "return n=5 rows"),
        (lambda: fit_small_nplm().calibrate(expected=5, null="permutation"), "fixed row count"),
    ],
)
def test_invalid_call_raises(call_nplm, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call_nplm()


def test_float32_storage_is_not_a_change_but_rounding_is():
    rng = np.random.default_rng(0)
    nplm = NPLM(random_state=0, n_centers=20).fit(rng.normal(1000, 5, size=(8000, 2)))
    data = rng.normal(1000, 5, size=(2000, 2))
    nplm.calibrate(size=2000, n_toys=100)
    stored_data = data.astype(np.float32)
    assert len(np.unique(stored_data[:, 0])) < 1997
    assert nplm.test(stored_data).p_value > 0.05
    assert nplm.test(stored_data.round(2)).p_value < 0.01
