"""Under the null hypothesis, p-values are uniform for each type of null."""

from reproduce.nplm.nulls import sample_mixed_columns, sample_sorted_counts

import numpy as np
import pytest
from scipy import stats

from kf_keras.two_sample import NPLM
from tests.two_sample.support import assert_nominal_rejection_rate


def sample_exponential(size, rng):
    return rng.exponential(size=(size, 1))


def sample_relu_features(size, rng):
    """Draw 64 rectified features, some of which are nearly always 0."""
    return np.maximum(rng.normal(np.linspace(-3, 1, 64), size=(size, 64)), 0)


def sample_cauchy(size, rng):
    """Draw rows with tails so heavy that the encoder clips some of them."""
    return rng.standard_cauchy((size, 2))


@pytest.mark.parametrize(
    ("sample_rows", "scenario", "is_poisson"),
    [
        (sample_exponential, "generator", True),
        (sample_exponential, "resample", True),
        (sample_exponential, "weighted_reference", False),
        (sample_cauchy, "generator", False),
        (sample_cauchy, "resample", False),
        (sample_mixed_columns, "resample", False),
        (sample_sorted_counts, "resample", True),
        (sample_relu_features, "resample", False),
        (sample_relu_features, "permutation", False),
    ],
)
def test_rejection_rate_is_nominal_under_null(sample_rows, scenario, is_poisson):
    n_samples = 4 if scenario == "permutation" else 10
    null = {"generator": sample_rows, "weighted_reference": "resample"}.get(scenario, scenario)
    rng, p_values = np.random.default_rng(0), []
    for _ in range(80):
        reference, weights = sample_rows(300, rng), None
        if scenario == "weighted_reference":
            reference = 1.5 * reference
            weights = np.exp(-reference[:, 0] / 3)
        nplm = NPLM(n_centers=25, random_state=rng).fit(reference, weights)
        nplm.calibrate(**{"expected" if is_poisson else "size": 40}, n_toys=9, null=null)
        sizes = rng.poisson(40, n_samples) if is_poisson else [40] * n_samples
        results = nplm.test_many(sample_rows(size, rng) for size in sizes)
        p_values.append([result.p_value for result in results])
    assert_nominal_rejection_rate(p_values, n_toys=9)  # 47 to 121 rejections of 800 samples.
    assert stats.ttest_1samp(np.mean(p_values, axis=1), 0.55).pvalue > 1e-3
