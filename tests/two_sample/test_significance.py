"""The conversion of statistics to p-values: ranks, tail extrapolation and the χ² fit."""

import numpy as np
import pytest
from scipy import stats

from kf_keras.two_sample import ChiSquareFit, Null


def make_quantiles(distribution, size=300):
    return distribution.ppf((np.arange(size) + 0.5) / size)


@pytest.mark.parametrize("n_kernels", [1, 4])
def test_exchangeable_samples_get_distinct_ranks(n_kernels):
    samples = np.random.default_rng(0).chisquare([3, 10, 30, 90][:n_kernels], (60, n_kernels))
    p_values = [
        Null(np.delete(samples, index, axis=0)).significance(samples[index]).p_value
        for index in range(60)
    ]
    np.testing.assert_allclose(np.sort(p_values), np.arange(1, 61) / 60)


def test_tail_of_best_kernel_is_used_only_beyond_all_toys():
    null = Null(np.c_[make_quantiles(stats.chi2(10)), make_quantiles(stats.chi2(100))[::-1]])
    actual = null.significance(np.array([22.0, 90.0]))
    assert actual.p_value == actual.empirical_p_value > 1 / 301
    assert actual.z_error == 0
    for observed, best_index in ([60.0, 170.0], 0), ([45.0, 230.0], 1):
        actual = null.significance(np.array(observed))
        assert (actual.best, actual.is_lower_bound) == (best_index, False)
        tail_p_value = np.exp(null.tails[best_index].log_p(observed[best_index]))
        assert actual.p_value == pytest.approx(2 * tail_p_value)
        assert 0.1 < actual.z_error < 1
    assert null.significance(np.array([5.0, 1e300])).is_lower_bound


@pytest.mark.parametrize(
    "distribution",
    [stats.chi2(1), stats.chi2(10), stats.chi2(300), stats.chi2(5, scale=4), stats.gumbel_r(20, 2)],
    ids=lambda distribution: f"{distribution.dist.name}{distribution.args}",
)
def test_extrapolated_z_score_is_conservative_and_increases_with_toy_count(distribution):
    rng, observed = np.random.default_rng(0), np.array([distribution.isf(stats.norm.sf(7))])
    z_scores = np.array(
        [
            [Null(toys[:n_toys]).significance(observed).z_score for n_toys in (300, 1000, 10_000)]
            for toys in distribution.rvs((40, 10_000, 1), random_state=rng)
        ]
    )
    medians = np.median(z_scores, axis=0)
    assert 4.5 < medians[0] < medians[1] < medians[2] < 7.1
    assert np.mean(z_scores[:, :2] > 7) < 0.05
    assert z_scores[:, 1:].min() > 5


@pytest.mark.parametrize("n_unstable", [0, 250])
def test_z_score_is_lower_bound_with_few_stable_toys(n_unstable):
    toys = np.r_[make_quantiles(stats.chi2(10), size=50), [np.nan] * n_unstable]
    actual = Null(toys[:, None]).significance(np.array([500.0]))
    assert actual.p_value == 1 / (len(toys) + 1)
    assert actual.z_score == pytest.approx(stats.norm.isf(actual.p_value))
    assert actual.is_lower_bound


def test_chi_square_fit_detects_wrong_shape_and_excess_variance():
    assert ChiSquareFit.from_toys(make_quantiles(stats.chi2(10))).passes
    assert not ChiSquareFit.from_toys(make_quantiles(stats.uniform(5, 10))).passes
    overdispersed_fit = ChiSquareFit.from_toys(make_quantiles(stats.chi2(10 / 1.3, scale=1.3)))
    assert overdispersed_fit.ks_p_value > 0.05 > overdispersed_fit.variance_p_value


def test_unstable_statistic_has_p_value_one():
    null = Null(make_quantiles(stats.chi2(10))[:, None])
    assert null.significance(np.array([np.nan])).p_value == 1
