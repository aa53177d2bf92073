"""NPLM with nuisances: pulls, false positive rates, power, plots and validation."""

import pickle

from reproduce.nplm.nulls import make_normal_sampler

import numpy as np
import pytest
from matplotlib.figure import Figure

from kf_keras.two_sample import NPLM, Moved, Rate, Reweighted, VariationWarning
from tests.two_sample.support import NORMAL_ROWS, NUISANCES, assert_nominal_rejection_rate

pytestmark = pytest.mark.filterwarnings("error")


def generate_rows(size, rng, nuisance_values):
    means = [0.2 * nuisance_values["shift"], 0.15 * nuisance_values["tilt"]]
    return rng.normal(means, size=(size, 2))


def draw_sample(rng, rate=0.0, shift=0.0, tilt=0.0):
    """Draw a sample of Poisson size at the given values of `NUISANCES`."""
    return generate_rows(rng.poisson(500 * 1.1**rate), rng, {"shift": shift, "tilt": tilt})


@pytest.fixture(scope="module")
def nplm():
    nplm = NPLM(random_state=0).fit(NORMAL_ROWS, None, NUISANCES)
    return nplm.calibrate(expected=500, n_toys=299)


def test_pulls_match_gaussian_posterior(nplm):
    rng = np.random.default_rng(1)
    results = nplm.test_many(draw_sample(rng, 1, -1.5, 1) for _ in range(60))
    information = 500 * np.array([np.log(1.1), 0.2, 0.15]) ** 2
    pulls = np.array([list(result.pulls.values()) for result in results])
    expected = np.array([1, -1.5, 1]) * information / (1 + information)
    np.testing.assert_allclose(pulls[:, :, 0].mean(axis=0), expected, atol=0.2)
    np.testing.assert_allclose(pulls[:, :, 1].mean(axis=0), (1 + information) ** -0.5, rtol=0.15)
    assert "pulls: rate +" in repr(results[0])


@pytest.mark.parametrize("null", ["resample", generate_rows], ids=["resample", "generator"])
def test_rejection_rate_is_nominal_with_random_nuisance_values(null):
    rng = np.random.default_rng(2)
    nplm = NPLM(n_centers=60, random_state=0).fit(NORMAL_ROWS, None, NUISANCES)
    nplm.calibrate(expected=500, n_toys=399, null=null)
    results = nplm.test_many(draw_sample(rng, *rng.normal(size=3)) for _ in range(400))
    assert_nominal_rejection_rate([[result.p_value for result in results]], 399)


def test_nplm_detects_peak_and_extreme_nuisance_values(nplm):
    rng = np.random.default_rng(3)
    result = nplm.test(np.r_[draw_sample(rng, shift=1), rng.normal([0, 1.5], [1, 0.02], (30, 2))])
    assert result.p_value < 0.005 and result.moved == [1]
    assert nplm.test(draw_sample(rng, shift=7)).moved[0] == 0
    assert nplm.test(draw_sample(rng, rate=-8)).findings[0].where == "the count"


def test_result_with_nuisances_computes_findings_after_unpickling(nplm):
    expected = nplm.test(draw_sample(np.random.default_rng(3), shift=7))
    actual = pickle.loads(pickle.dumps(expected))
    assert actual.findings
    assert actual.findings == expected.findings


def test_ratio_plot_uses_fitted_reference_and_shows_error_band(nplm):
    result = nplm.test(draw_sample(np.random.default_rng(4), rate=1, shift=2))
    axes = result.plot_ratio(0, np.linspace(-1.5, 2, 6), Figure().subplots())
    observed_ratios = axes.containers[0].lines[0].get_ydata()
    upper_band, _, lower_band = axes.patches[1].get_data()
    np.testing.assert_allclose(observed_ratios, 1, atol=0.3)
    assert np.all((upper_band - 1 > 0.03) & (upper_band - 1 < 0.15))
    assert np.allclose(upper_band + lower_band, 2)


def test_one_sided_variation_emits_variation_warning():
    levels = np.random.default_rng(0).integers(5, size=(3000, 1)) + 0.01 * NORMAL_ROWS[:3000, :1]
    nuisances = {"model": Reweighted(*[np.where(levels < 0.5, 2.0, 1.0)] * 2)}
    with pytest.warns(VariationWarning, match=r"cannot model the nuisance 'model'.*column 0"):
        NPLM(random_state=0).fit(levels, None, nuisances).calibrate(size=500, n_toys=5)


@pytest.mark.parametrize(
    ("nuisance", "message"),
    [
        (Moved(NORMAL_ROWS[1:], NORMAL_ROWS), "'energy' must have the reference's 6,000 rows"),
        (Reweighted(np.ones(5), np.ones(5)), "one weight for each of the 6,000 rows"),
        (Reweighted(NORMAL_ROWS[:, 0], NORMAL_ROWS[:, 0]), "changes the sign"),
        (Moved(NORMAL_ROWS, NORMAL_ROWS * [1, np.nan]), "missing values in column 1"),
        (Rate(-1), "must be positive"),
        (0.05, "Rate, Moved or Reweighted"),
    ],
)
def test_fit_rejects_invalid_nuisance(nuisance, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NPLM(n_centers=20).fit(NORMAL_ROWS, None, {"energy": nuisance})


@pytest.mark.parametrize(
    ("null", "message"),
    [(make_normal_sampler(2), r"\(n, rng, values\)"), ("permutation", "or nuisances")],
    ids=["two_argument_generator", "permutation"],
)
def test_calibrate_rejects_null_without_nuisance_support(null, message):
    nplm = NPLM(n_centers=20).fit(NORMAL_ROWS, None, NUISANCES)
    with pytest.raises((ValueError, TypeError), match=message):
        nplm.calibrate(size=9, null=null)
