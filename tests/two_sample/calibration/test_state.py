"""Ranges of sample sizes, and the merging of calibration jobs."""

import pickle

import numpy as np
import pytest
from scipy import stats

from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM, Rate
from tests.two_sample.support import NORMAL_ROWS, NUISANCES

pytestmark = pytest.mark.filterwarnings("error")


def test_interpolated_null_matches_null_calibrated_at_same_size():
    def fit_nplm():
        return NPLM(Gaussian(1.0), n_centers=30, penalty=1e-3, random_state=0).fit(NORMAL_ROWS)

    actual = fit_nplm().calibrate(size=(50, 500), n_toys=400).test(NORMAL_ROWS[:160]).null
    expected = fit_nplm().calibrate(size=160, n_toys=400, seed=1).null_
    assert stats.ks_2samp(actual.statistics[:, 0], expected.statistics[:, 0]).pvalue > 0.01
    assert stats.ks_2samp(actual.scans[:, 0], expected.scans[:, 0]).pvalue > 0.01


def test_expected_range_accepts_count_for_each_sample():
    nplm = NPLM(n_centers=30, random_state=0).fit(NORMAL_ROWS[500:])
    nplm.calibrate(expected=(50, 500), n_toys=49)
    null_result, deficit_result = nplm.test_many([NORMAL_ROWS[:100]] * 2, expected=[100, 200])
    assert null_result.p_value > 0.1
    assert deficit_result.findings[0][1:4] == ("the count", 100, 200)
    with pytest.raises(ValueError, match=r"50 to 500 expected events.*expected=600"):
        nplm.test(NORMAL_ROWS[:100], expected=600)


def calibrate_job(seed, random_state=0, size=(50, 100), nuisances=NUISANCES):
    nplm = NPLM(n_centers=20, random_state=random_state).fit(NORMAL_ROWS, None, nuisances)
    return nplm.calibrate(size=size, n_toys=10, seed=seed)


def test_size_range_rejects_larger_sample():
    with pytest.raises(ValueError, match="50 to 100 rows, and `data` has 101"):
        calibrate_job(1).test(NORMAL_ROWS[:101])


def test_merge_and_add_toys_accumulate_distinct_toys_that_can_be_saved(tmp_path):
    calibrate_job(2).save(tmp_path / "second.json")
    merged_nplm = calibrate_job(1).merge(tmp_path / "second.json", calibrate_job(3))
    extended_nplm = calibrate_job(1).add_toys(10, seed=2)
    np.testing.assert_array_equal(merged_nplm.null_.statistics[:20], extended_nplm.null_.statistics)

    merged_nplm.add_toys(5).merge(extended_nplm.add_toys(7, seed=4)).save(tmp_path / "all.json")
    assert len(np.unique(merged_nplm.null_.statistics[:, 0])) == len(merged_nplm.null_.scans) == 42
    loaded_nplm = NPLM.load(tmp_path / "all.json", NORMAL_ROWS, None, NUISANCES)
    data = 1.5 * NORMAL_ROWS[:70]
    for restored_nplm in loaded_nplm, pickle.loads(pickle.dumps(merged_nplm)):
        assert repr(restored_nplm.test(data)) == repr(merged_nplm.test(data))
    with pytest.raises(ValueError, match="the same nuisances"):
        NPLM.load(tmp_path / "all.json", NORMAL_ROWS, None, NUISANCES | {"rate": Rate(0.2)})


@pytest.mark.parametrize(
    ("job_settings", "message"),
    [
        ({"seed": 1}, "same toys.*distinct `seed`"),
        ({"seed": 2, "random_state": 1}, "different centers"),
        ({"seed": 2, "size": 50}, "differ in their sizes: 50 to 100 and 50"),
        ({"seed": 2, "nuisances": None}, "different references, weights or nuisances"),
    ],
    ids=["same_seed", "different_centers", "different_sizes", "different_nuisances"],
)
def test_merge_rejects_incompatible_job(job_settings, message):
    with pytest.raises(ValueError, match=message):
        calibrate_job(1).merge(calibrate_job(**job_settings))
