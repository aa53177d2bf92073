"""The estimate of the autocorrelation time."""

from reproduce.nplm.nulls import make_autoregressive_sampler

import numpy as np
import pytest

from kf_keras.two_sample.reference.serial_dependence import SerialDependence

pytestmark = pytest.mark.filterwarnings("error")


def test_mixture_ordered_by_component_is_sorted_but_not_autocorrelated():
    rng = np.random.default_rng(0)
    for _ in range(5):
        sizes = rng.multinomial(10_000, rng.dirichlet(np.ones(32)))
        means, log_variances = (
            np.repeat(rng.normal(size=(32, 5)), sizes, axis=0) for _ in range(2)
        )
        actual = SerialDependence.from_rows(rng.normal(means, np.exp(log_variances / 2)))
        assert actual == SerialDependence(autocorrelation_time=1, is_sorted=True)


@pytest.mark.parametrize("correlation", [0.3, 0.9])
def test_autocorrelation_time_matches_autoregressive_process(correlation):
    rows = make_autoregressive_sampler(correlation, 1)(100_000, np.random.default_rng(0))
    actual = SerialDependence.from_rows(rows).autocorrelation_time
    assert actual == pytest.approx((1 + correlation) / (1 - correlation), rel=0.15)
