"""References with uneven or negative weights."""

import warnings

from reproduce.nplm.nulls import make_normal_sampler
from reproduce.nplm.samples import sample_background
from reproduce.nplm.searches import sample_signed_weights

import numpy as np
import pytest

from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM, UnstableFitWarning
from tests.two_sample.support import (
    NORMAL_ROWS,
    NULL_DATA,
    REFERENCE,
    SIGNAL_DATA,
    assert_nominal_rejection_rate,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("weight", [50, 500])
def test_single_large_weight_preserves_level_and_power(weight):
    weights = np.r_[weight, np.ones(len(REFERENCE) - 1)]
    nplm = NPLM(random_state=0).fit(REFERENCE, weights).calibrate(size=300, n_toys=99)
    null_result, signal_result = nplm.test_many([NULL_DATA, SIGNAL_DATA])
    assert null_result.p_value > 0.05 >= signal_result.p_value


def test_negative_weights_cancel_positive_weights():
    rng = np.random.default_rng(5)
    peak_rows = rng.normal(1, 0.5, (600, 2))
    nplm = NPLM(Gaussian(1.0), n_centers=30, penalty=1e-3, random_state=0)
    nplm.fit(np.r_[NORMAL_ROWS, peak_rows, peak_rows], np.r_[np.ones(6600), -np.ones(600)])
    nplm.calibrate(size=2000, n_toys=99, null=make_normal_sampler(2))
    (peak_log_ratio,) = nplm.test(rng.normal(size=(2000, 2))).log_ratio([[1, 1]])
    assert abs(peak_log_ratio) < 0.2  # It would be -0.7 if the signs were ignored.
    signal_data = np.r_[rng.normal(size=(1700, 2)), peak_rows[:300]]
    assert nplm.test(signal_data).p_value == pytest.approx(0.01)


def test_rejection_rate_is_nominal_with_small_signed_reference():
    # With only 500 rows, the weights in some region may have a negative sum.
    warnings.simplefilter("ignore", UnstableFitWarning)
    rng, p_values = np.random.default_rng(6), []
    for _ in range(100):
        nplm = NPLM(n_centers=20, random_state=rng).fit(*sample_signed_weights(500, rng))
        nplm.calibrate(size=200, n_toys=9)
        p_values.append([nplm.test(sample_background(200, rng)).p_value])
    assert_nominal_rejection_rate(p_values, 9)
    assert np.mean(p_values) == pytest.approx(0.55, abs=0.09)
