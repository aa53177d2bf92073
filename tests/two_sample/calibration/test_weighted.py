"""Tests of weighted data, which draw their own toys."""

import warnings

from reproduce.nplm.samples import sample_background
from reproduce.nplm.searches import make_prescaled_sampler

import numpy as np
import pytest

from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM, UnstableFitWarning
from tests.two_sample.support import NULL_DATA, assert_nominal_rejection_rate

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "size_argument", [{"expected": 300}, {"size": (50, 300)}], ids=["count", "shape"]
)
def test_weighted_data_has_nominal_rejection_rate_and_wrong_weights_are_detected(size_argument):
    rng, p_values = np.random.default_rng(7), []
    sample_weighted_rows = make_prescaled_sampler(sample_background, lambda rows: rows[:, 0] < 0.15)
    for _ in range(60):
        nplm = NPLM(n_centers=20, random_state=rng).fit(sample_background(1500, rng))
        nplm.calibrate(**size_argument, n_toys=9)
        p_values.append([nplm.test(*sample_weighted_rows(300, rng)).p_value])
    assert_nominal_rejection_rate(p_values, 9)
    assert np.mean(p_values) == pytest.approx(0.55, abs=0.12)
    rows, weights = sample_weighted_rows(300, rng)
    assert nplm.add_toys(90).test(rows, np.ones_like(weights)).p_value <= 0.01


def test_negative_data_weights_raise(shape_nplm):
    with pytest.raises(ValueError, match="must not be negative"):
        shape_nplm.test(NULL_DATA, NULL_DATA["energy"])


def run_weighted_test(penalty):
    """Return the result and the warnings of a weighted test against a small signed reference."""
    rng = np.random.default_rng(0)
    nplm = NPLM(Gaussian(1.0), n_centers=100, penalty=penalty, random_state=0)
    nplm.fit(rng.normal(size=(300, 2)), np.resize([1, 1, 1, -1.5], 300))
    with warnings.catch_warnings(action="ignore", category=UnstableFitWarning):
        nplm.calibrate(size=50, n_toys=3)
    with warnings.catch_warnings(action="always", record=True) as records:
        return nplm.test(rng.normal(size=(50, 2)), np.linspace(0.8, 1.2, 50)), records


def test_unstable_fit_of_weighted_data_warns():
    result, records = run_weighted_test(penalty=1e-12)
    assert not result.is_stable
    (record,) = (record for record in records if "toys" not in str(record.message))
    assert record.category is UnstableFitWarning
    assert "1 of 1 samples had an unstable fit" in str(record.message)
    assert record.filename == __file__


def test_stable_fit_of_weighted_data_does_not_warn():
    result, records = run_weighted_test(penalty=1e-3)
    assert result.is_stable
    assert not records
