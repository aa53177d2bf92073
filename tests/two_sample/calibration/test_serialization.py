"""Saving and loading calibration files of versions 3 and 4, and errors for invalid files."""

import json

import numpy as np
import pytest

from kf_keras.kernels import Gaussian, Matern
from kf_keras.two_sample import NPLM, Moved, Rate
from tests.support import FIXTURES
from tests.two_sample.support import FIXTURE_ROWS, NULL_DATA, REFERENCE

pytestmark = pytest.mark.filterwarnings("error")

VERSION_1_PATH = FIXTURES / "calibration_v1.json"


@pytest.mark.parametrize(
    "null",
    ["resample", "permutation", lambda size, rng: REFERENCE[:size]],
    ids=["resample", "permutation", "generator"],
)
def test_loaded_calibration_reproduces_result(null, tmp_path):
    nplm = NPLM([Matern(), Gaussian(5.0)], n_centers=30).fit(REFERENCE)
    nplm.calibrate(size=300, n_toys=5, null=null).save(tmp_path / "null.json")
    data = NULL_DATA.mask(NULL_DATA > 2000, 1e9)  # These outliers are clipped by the encoder.
    expected, actual = nplm.test(data), NPLM.load(tmp_path / "null.json", REFERENCE).test(data)
    np.testing.assert_allclose(actual.statistics, expected.statistics)
    np.testing.assert_allclose(actual.null.statistics, expected.null.statistics)
    assert repr(actual) == repr(expected)


def test_version_3_file_reproduces_released_result():
    def make_table(rows):
        scores, values = rows.T
        return {
            "x": np.where(values < 0.1, np.nan, values),
            "kind": np.where(scores < 0.3, "a", "b"),
        }

    nplm = NPLM.load(FIXTURES / "calibration_v3.json", make_table(FIXTURE_ROWS[40:]))
    result = nplm.test(make_table(FIXTURE_ROWS[:40] ** 3))
    assert (result.z_score, result.statistic) == pytest.approx((4.6660, 71.4801), rel=1e-4)
    assert result.findings[0][:3] == ("kind", "= 'a'", 34)


def test_version_4_file_reproduces_released_result():
    rows, weights = FIXTURE_ROWS[40:], np.resize([1, 1, 1, -0.5], 200)
    nuisances = {"scale": Moved(0.9 * rows, 1.1 * rows), "rate": Rate(0.1)}
    nplm = NPLM.load(FIXTURES / "calibration_v4.json", rows, weights, nuisances)
    result = nplm.test(FIXTURE_ROWS[:30] ** 2, expected=22)
    actual = result.z_score, result.statistic, result.pulls["scale"].value
    assert actual == pytest.approx((1.64485, 72.0402, -0.48921), rel=1e-4)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:300], "Cannot parse the calibration file .*bad.json"),
        (lambda text: "[1, 2]", "Cannot parse the calibration file .*bad.json"),
        (lambda text: text.replace("Gaussian", "eval"), "Cannot parse the calibration .*bad.json"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "format version 99"),
    ],
    ids=["truncated", "wrong_json_type", "unknown_kernel", "newer_version"],
)
def test_load_rejects_invalid_file(corrupt_text, message, tmp_path):
    (tmp_path / "bad.json").write_text(corrupt_text(VERSION_1_PATH.read_text()))
    with pytest.raises(ValueError, match=message):
        NPLM.load(tmp_path / "bad.json", FIXTURE_ROWS[:200])


def test_load_rejects_different_reference():
    with pytest.raises(ValueError, match="another reference"):
        NPLM.load(VERSION_1_PATH, FIXTURE_ROWS[1:201])
