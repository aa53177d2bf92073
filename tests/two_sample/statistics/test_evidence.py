"""The deviances of counts."""

import numpy as np
import pytest
from scipy import stats

from kf_keras.two_sample.statistics.evidence import compute_binomial_deviance

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("data_count", "reference_count"), [(4, 0), (12, 21), (60, 400), (0, 150), (300, 3500)]
)
def test_binomial_deviance_approximates_exact_tail(data_count, reference_count):
    binomial = stats.binom(data_count + reference_count, 0.1)
    expected = stats.norm.isf(min(binomial.sf(data_count - 1), binomial.cdf(data_count)))
    actual = np.sqrt(compute_binomial_deviance(data_count, reference_count, 0.1))
    assert actual == pytest.approx(expected, abs=0.3)
