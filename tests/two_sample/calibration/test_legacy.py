"""Calibration files of versions 1 and 2."""

import numpy as np
import pytest

from kf_keras.two_sample import NPLM, OutdatedCalibrationWarning
from tests.support import FIXTURES
from tests.two_sample.support import FIXTURE_ROWS

pytestmark = pytest.mark.filterwarnings("error")


def load_legacy_file(path):
    with pytest.warns(OutdatedCalibrationWarning, match="Recalibrate to enable the per-column"):
        return NPLM.load(path, FIXTURE_ROWS[:200])


def test_version_1_file_reproduces_released_result():
    result = load_legacy_file(FIXTURES / "calibration_v1.json").test(FIXTURE_ROWS[200:])
    assert result.p_value == 0.05
    np.testing.assert_allclose(result.statistics, [24.4355, 14.7719, 6.3519, 2.7756], rtol=1e-3)
    assert result.log_ratio([[999, 999]]) == 0  # Version 1 does not clip distant points.


def test_version_2_file_reproduces_released_result():
    data = np.r_[FIXTURE_ROWS[200:235], [[999, 999]] * 5]
    result = load_legacy_file(FIXTURES / "calibration_v2.json").test(data)
    np.testing.assert_allclose(result.statistics, [19.2889, 11.6351, 16.1134, 20.7243], rtol=1e-3)


def test_resaved_legacy_file_keeps_chi_square_tail(tmp_path):
    load_legacy_file(FIXTURES / "calibration_v2_tail.json").save(tmp_path / "resaved.json")
    result = load_legacy_file(tmp_path / "resaved.json").test(FIXTURE_ROWS[200:] ** 3)
    assert (result.z_score, result.statistic) == pytest.approx((5.1742, 61.4980), rel=1e-4)


def test_add_toys_rejects_legacy_calibration():
    with pytest.raises(ValueError, match="version 1 or 2 cannot be combined with more toys"):
        load_legacy_file(FIXTURES / "calibration_v2.json").add_toys(1)


@pytest.mark.parametrize("file_name", ["calibration_v1.json", "calibration_v2.json"])
def test_recalibrating_legacy_file_enables_column_tests(file_name):
    nplm = load_legacy_file(FIXTURES / file_name)
    data = np.r_[FIXTURE_ROWS[200:230], FIXTURE_ROWS[230:] * [np.nan, 1]]
    with pytest.raises(ValueError, match="missing values"):
        nplm.test(data)
    assert nplm.calibrate(size=40, n_toys=99).test(data).findings[0][:3] == (0, "missing", 10)
