"""Duplicate and autocorrelated rows are corrected for, and discrete or sorted rows are not."""

from reproduce.nplm.nulls import (
    make_autoregressive_sampler,
    make_normal_sampler,
    sample_sorted_counts,
)

import numpy as np
import pytest

from kf_keras.two_sample import NPLM

pytestmark = pytest.mark.filterwarnings("error")

sample_normal, sample_series = make_normal_sampler(2), make_autoregressive_sampler(0.9, 2)


def sample_duplicates(size, rng, n_features=2):
    return rng.normal(size=(size // 5, n_features))[rng.integers(size // 5, size=size)]


def sample_stochastic_volatility(size, rng):
    return sample_normal(size, rng) * np.exp(make_autoregressive_sampler(0.95, 1)(size, rng))


def sample_noisy_series(size, rng):
    return make_autoregressive_sampler(0.97, 2)(size, rng) + 2 * sample_normal(size, rng)


# The samplers of the reference and of the data.
DEPENDENT_SAMPLERS = {
    "stochastic_volatility": (sample_stochastic_volatility, sample_stochastic_volatility),
    "noisy_series": (sample_noisy_series, sample_noisy_series),
    "series": (sample_series, sample_series),
    "weak_series": (make_autoregressive_sampler(0.4, 2),) * 2,
    "series_in_data": (sample_normal, sample_series),
    "duplicates_in_reference": (sample_duplicates, sample_normal),
    "duplicates_in_single_column": (
        lambda size, rng: sample_duplicates(size, rng, 1),
        make_normal_sampler(1),
    ),
    "duplicates_in_data": (sample_normal, sample_duplicates),
    "duplicates_in_both": (sample_duplicates, sample_duplicates),
}


@pytest.mark.parametrize("case", DEPENDENT_SAMPLERS)
def test_dependent_rows_are_not_significant_unless_shifted(case):
    sample_reference, sample_data = DEPENDENT_SAMPLERS[case]
    rng, z_scores = np.random.default_rng(0), []
    for _ in range(4):
        nplm = NPLM(n_centers=60, random_state=0).fit(sample_reference(4000, rng))
        nplm.calibrate(size=200, n_toys=100)
        results = nplm.test_many(sample_data(200, rng) for _ in range(15))
        z_scores += [result.z_score for result in results]
    assert np.median(z_scores) < 0.7
    assert max(z_scores) < 3.2
    assert nplm.test(sample_data(200, rng) + 20).p_value < 0.01


@pytest.mark.parametrize("case", ["series", "duplicates_in_reference"])
def test_permutation_null_corrects_dependence_unless_independent(case):
    rng, (sample_reference, sample_data) = np.random.default_rng(0), DEPENDENT_SAMPLERS[case]
    reference, samples = sample_reference(3000, rng), [sample_data(200, rng) for _ in range(5)]

    def compute_median_p_value(**settings):
        nplm = NPLM(n_centers=60, random_state=0, **settings).fit(reference)
        nplm.calibrate(size=200, n_toys=39, null="permutation")
        return np.median([result.p_value for result in nplm.test_many(samples)])

    assert compute_median_p_value(independent=True) <= 0.05 < compute_median_p_value()


def test_stuck_rows_are_significant_but_bootstrap_of_reference_is_not():
    rng = np.random.default_rng(0)
    reference, rows = sample_normal(2000, rng), sample_normal(200, rng)
    nplm = NPLM(random_state=0).fit(reference).calibrate(size=200, n_toys=100)
    bootstrap_results = nplm.test_many(rng.choice(reference, (10, 200)))
    assert min(result.p_value for result in bootstrap_results) > 0.01
    rows[50:62] = rows[50]
    for data in rows, np.full((200, 2), np.nan), np.repeat(rows[:4], 50, axis=0):
        assert nplm.test(rng.permutation(data)).z_score > 4


def test_block_sampling_is_reported_and_restored_by_load(tmp_path):
    rng = np.random.default_rng(0)
    reference, data = sample_series(3000, rng), sample_series(100, rng) + 3
    nplm = NPLM(random_state=0).fit(reference).calibrate(expected=100, n_toys=100)
    nplm.save(tmp_path / "null.json")
    expected = repr(nplm.test(data))
    assert "in blocks" in expected
    assert repr(NPLM.load(tmp_path / "null.json", reference).test(data)) == expected


@pytest.mark.parametrize(
    ("reference", "weights", "message"),
    [
        (np.random.default_rng(0).normal(size=3000).cumsum(), None, "has only . independent"),
        (
            sample_series(3000, np.random.default_rng(0)),
            np.linspace(1, 2, 3000),
            "cannot have weights",
        ),
    ],
    ids=["random_walk", "weighted_series"],
)
def test_calibrate_rejects_series_that_cannot_be_block_sampled(reference, weights, message):
    with pytest.raises(ValueError, match=f"is autocorrelated.*{message}.*independent=True"):
        NPLM(random_state=0).fit(reference, weights).calibrate(size=100)


def sample_grouped_rows(size, rng):
    """Draw ten consecutive classes, without a column that holds the class label."""
    class_means = np.random.default_rng(0).normal(size=(10, 3))
    return np.repeat(class_means, size // 10, 0) + make_normal_sampler(3)(size, rng)


def sample_rows_sorted_by_sum(size, rng):
    rows = sample_normal(size, rng)
    return rows[rows.sum(axis=1).argsort()]


def sample_zero_inflated_rows(size, rng):
    return sample_normal(size, rng) * (rng.random((size, 1)) < 0.4)


def sample_discrete_rows(size, rng, support_shape=(300, 2)):
    return rng.choice(np.random.default_rng(0).normal(size=support_shape), size)


INDEPENDENT_SAMPLERS = {
    "sorted_counts": sample_sorted_counts,
    "sorted_column": lambda size, rng: np.sort(rng.normal(size=(size, 1)), axis=0),
    "integer_column": lambda size, rng: rng.integers(500, size=(size, 1)),
    "discrete_column": lambda size, rng: sample_discrete_rows(size, rng)[:, :1],
    "few_distinct_rows": lambda size, rng: sample_discrete_rows(size, rng, (20, 3)),
    "grouped": sample_grouped_rows,
    "sorted_by_sum": sample_rows_sorted_by_sum,
    "zero_inflated": sample_zero_inflated_rows,
    "discrete_rows": sample_discrete_rows,
}


@pytest.mark.parametrize("case", INDEPENDENT_SAMPLERS)
def test_dependence_checks_do_not_change_p_values_of_independent_rows(case):
    rng, sample_rows = np.random.default_rng(1), INDEPENDENT_SAMPLERS[case]
    reference, samples = sample_rows(2000, rng), [sample_rows(200, rng) for _ in range(20)]

    def compute_p_values(independent):
        nplm = NPLM(n_centers=40, independent=independent, random_state=0).fit(reference)
        return [result.p_value for result in nplm.calibrate(size=200, n_toys=50).test_many(samples)]

    actual = compute_p_values(independent=False)
    assert actual == compute_p_values(independent=True)
    assert np.median(actual) > 0.15
