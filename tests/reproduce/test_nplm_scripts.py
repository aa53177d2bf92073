"""Tests of the NPLM scripts with the smoke preset, and of their samplers and baselines."""

from reproduce import nplm_1d, nplm_calibration, nplm_dimuon, nplm_power
from reproduce.nplm import baselines
from reproduce.nplm.drifts import DriftSampler
from reproduce.nplm.nulls import NullScenario, compute_allowed_rejection_counts
from reproduce.nplm.samples import SIGNALS, compute_dimuon_mass, load_dimuon_events, load_raw_tables

import numpy as np
import pytest
from scipy import integrate, stats

from kf_keras.kernels import Gaussian
from tests.smoke_preset import run_smoke_preset


@pytest.fixture
def tied_samples():
    """A reference and a sample, each of shape (700, 2), with ties from rounding."""
    return np.random.default_rng(0).exponential([1, 1.2], (2, 700, 2)).round(2)


def compute_mmd_from_gram_matrices(kernel, x, y):
    return kernel(x, x, np).mean() + kernel(y, y, np).mean() - 2 * kernel(x, y, np).mean()


def test_nplm_1d_writes_results_and_figure(tmp_path):
    results = run_smoke_preset(nplm_1d, tmp_path)
    assert 5 < results["1d_benchmark"]["null"]["dof"] < 15
    assert list(results["1d_significance"]["median_z"]) == list(SIGNALS)
    assert (tmp_path / "nplm-1d.png").exists()


def test_non_resonant_signal_matches_published_density():
    def compute_cdf(x):
        return integrate.quad(lambda u: 256 * u**2 * np.exp(-8 * u), 0, x)[0]

    sample = SIGNALS["non-resonant"].sample_rows(300, np.random.default_rng(0))[:, 0]
    assert stats.kstest(sample, np.vectorize(compute_cdf)).pvalue > 0.01


def test_nplm_calibration_records_each_scenario(tmp_path):
    results = run_smoke_preset(nplm_calibration, tmp_path)
    for part in ("tails", "calibration"):
        null_types = [scenario["null"] for scenario in results[part]["checks"]]
        assert null_types == ["generator", "permutation"]


def test_allowed_rejection_counts_widen_with_shared_calibration():
    independent = NullScenario("1D", "permutation", 0, 0, repeats=100, samples=10, n_toys=99)
    lower, upper = compute_allowed_rejection_counts(independent, 0.05, 0.01)
    assert (lower, upper) == stats.binom.interval(0.99, 1000, 0.05)
    shared = independent._replace(null="resample", repeats=5, samples=200)
    shared_lower, shared_upper = compute_allowed_rejection_counts(shared, 0.05, 0.01)
    assert shared_lower < lower < upper < shared_upper


def test_nplm_calibration_counts_p_values_below_each_threshold(tmp_path, monkeypatch):
    z_scores = [0.0, 1.0, 2.0, 3.2, 3.7, 4.5]  # Both repeats of the smoke preset return these.
    monkeypatch.setattr(nplm_calibration, "simulate_p_values", lambda *_: stats.norm.sf(z_scores))
    results = run_smoke_preset(nplm_calibration, tmp_path)
    tails, rates = results["tails"]["checks"][0], results["calibration"]["checks"][0]
    assert tails["beyond"] == {"3.0": 6, "3.5": 4, "4.0": 2}
    assert tails["largest_z"] == pytest.approx(4.5)
    assert (rates["0.05"]["rate"], rates["0.01"]["rate"]) == (8 / 12, 6 / 12)
    assert not rates["0.05"]["agrees"]


def test_nplm_power_detects_bulk_signal(tmp_path):
    power = run_smoke_preset(nplm_power, tmp_path)["power"]["power"]
    assert power["1D: bulk"]["NPLM"] == 1


def test_squared_mmd_matches_gram_matrices():
    reference, sample = np.random.default_rng(0).random((2, 30, 2))
    kernel = Gaussian(0.5)
    (actual,) = baselines.compute_squared_mmd(kernel, reference, [sample])
    expected = compute_mmd_from_gram_matrices(kernel, reference, sample)
    assert actual == pytest.approx(expected, abs=1e-6)


def test_interpolated_1d_mmd_approximates_gram_matrices(tied_samples):
    reference, sample = tied_samples[0, :, :1], tied_samples[1, :, 1:]
    kernel = Gaussian(0.3)
    (actual,) = baselines.compute_squared_mmd(kernel, reference, [sample])
    expected = compute_mmd_from_gram_matrices(kernel, reference, sample)
    assert actual == pytest.approx(expected, rel=0.02)


def test_max_ks_distance_matches_scipy(tied_samples):
    reference, sample = tied_samples
    (actual,) = baselines.compute_max_ks_distance(reference, sample[None])
    expected = stats.ks_2samp(reference, sample, axis=0).statistic.max()
    assert actual == pytest.approx(expected)


def test_scan_statistic_matches_poisson_tail(tied_samples):
    reference = tied_samples[0, :, :1]
    # The reference has no negative values, so the expected count is clipped to 0.05 there.
    sample = np.r_[reference[10:], np.full((10, 1), -1.0)]
    (actual,) = baselines.compute_scan_statistic(reference, sample[None])
    assert actual == pytest.approx(-stats.poisson.logsf(9, 0.05))


def test_drifts_modify_stated_fraction_and_preserve_shape(real_data):
    rng = np.random.default_rng(0)
    generators = DriftSampler(load_raw_tables(real_data)["CMS muons"], size=200).generators
    assert np.sum(generators["1.5% are -999"](rng) == -999) == 3
    assert np.isnan(generators["2% go missing"](rng)).sum() == 4
    charges = generators["1.5% in a new category"](rng)[:, [3, 9]]
    assert np.sum(charges == 0) == 3  # The original charges are all ±1.
    assert {generate_sample(rng).shape for generate_sample in generators.values()} == {(200, 12)}


def test_dimuon_mass_of_cms_events_has_median_at_z_peak(real_data):
    masses = compute_dimuon_mass(load_dimuon_events(real_data))
    assert np.median(masses) == pytest.approx(90.3, abs=0.5)


def test_nplm_dimuon_detects_resonance_in_cms_events(tmp_path, real_data):
    result = run_smoke_preset(nplm_dimuon, tmp_path, "--parts", "study")["dimuon_study"]
    assert result["results"]["injected at 200 GeV"]["share_at_lower_bound"] == 1


def test_injected_events_have_requested_mass():
    rng = np.random.default_rng(0)
    events = rng.uniform([20, 20, -1, -1, 2], [50, 50, 1, 1, 4], (2000, 5))
    masses = compute_dimuon_mass(nplm_dimuon.sample_with_resonance(events, 400, rng))
    assert np.mean(masses[masses > 300]) == pytest.approx(400, rel=0.02)


@pytest.fixture
def file_options(tmp_path):
    """Options for a reference file and a data file of one distribution, in reverse column order."""
    events = np.random.default_rng(0).normal([0, 10, 20, 30, 40], size=(1100, 5))
    np.savetxt(tmp_path / "reference.csv", events[:1000], delimiter=",", header="a,b,c,d,e")
    np.savetxt(tmp_path / "data.txt", events[1000:, ::-1], header="e d c b a")
    return "--reference", tmp_path / "reference.csv", "--data", tmp_path / "data.txt"


def test_nplm_dimuon_aligns_user_columns_by_name(tmp_path, file_options):
    results = run_smoke_preset(nplm_dimuon, tmp_path, *file_options, "--expected", 100)
    assert results["own_dimuon"]["z_score"] < 1.3
    shape_only_result = run_smoke_preset(nplm_dimuon, tmp_path, *file_options)["own_dimuon"]
    assert shape_only_result["size"] == 100
    assert shape_only_result["z_score"] < 1.3


def test_nplm_dimuon_rejects_wrong_column_count(tmp_path, file_options):
    with pytest.raises(SystemExit, match=r"susy requires 8 columns.*Received: 5 columns"):
        run_smoke_preset(nplm_dimuon, tmp_path, *file_options, "--table", "susy")
