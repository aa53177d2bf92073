"""The density ratio fit, compared with a dense Newton solver that shares nothing between fits."""

import numpy as np
import pytest
from scipy.special import expit

from kf_keras.kernels import Gaussian, Laplacian
from kf_keras.two_sample import NPLM


def compute_dense_statistic(
    kernel, centers, reference, weights, data, expected, penalty, newton_steps
):
    """Return t, and f at each row of `data`, after `steps` dense Newton steps from f = 0."""
    rows = np.vstack([reference, data])
    is_data = np.arange(len(rows)) >= len(reference)
    row_weights = np.r_[weights * expected / weights.sum(), np.ones(len(data))]
    kernel_matrix, gram_matrix = kernel(rows, centers, np), kernel(centers, centers, np)
    coefficients = np.zeros(len(centers))
    for _ in range(newton_steps):
        probabilities = expit(kernel_matrix @ coefficients)
        residuals = row_weights * (probabilities - is_data)
        curvatures = (row_weights * probabilities * (1 - probabilities))[:, None]
        gradient = kernel_matrix.T @ residuals / len(rows) + penalty * gram_matrix @ coefficients
        hessian = kernel_matrix.T @ (curvatures * kernel_matrix) / len(rows) + penalty * gram_matrix
        coefficients -= np.linalg.solve(hessian, gradient)
    log_ratios = kernel_matrix @ coefficients
    reference_term = row_weights[~is_data] @ np.expm1(log_ratios[~is_data])
    return 2 * (log_ratios[is_data].sum() - reference_term), log_ratios[is_data]


@pytest.mark.parametrize("null_type", ["generator", "resample"])
@pytest.mark.parametrize("newton_steps", [1, 2, 6])
@pytest.mark.parametrize("kernel", [Gaussian(1.0), Laplacian(2.0)], ids=repr)
def test_statistic_and_scores_match_dense_solver(kernel, newton_steps, null_type):
    rng = np.random.default_rng(newton_steps)
    reference, weights = rng.normal(size=(3000, 3)), rng.uniform(0.5, 2, 3000)
    data = rng.normal(0.2, size=(230, 3))
    nplm = NPLM(kernel, n_centers=40, penalty=1e-4, newton_steps=newton_steps, random_state=0)
    null = null_type if null_type == "resample" else lambda size, rng: rng.normal(size=(size, 3))
    result = nplm.fit(reference, weights).calibrate(expected=200, n_toys=2, null=null).test(data)

    pool_mask = ~np.isin(reference[:, 0], nplm.centers_[:, 0])
    pool, weights = reference[pool_mask], weights[pool_mask]
    excluded_indices = nplm._calibration.excluded_indices
    assert len(excluded_indices) == (276 if null_type == "resample" else 0)  # 200 + 5√200 + 5
    inclusion_probabilities = len(excluded_indices) * weights / weights.sum()
    weights = np.delete(weights / (1 - inclusion_probabilities), excluded_indices)
    pool = np.delete(pool, excluded_indices, axis=0)
    expected_statistic, expected_scores = compute_dense_statistic(
        kernel, nplm.centers_, pool, weights, data, 200, 1e-4, newton_steps
    )
    assert result.statistic == pytest.approx(expected_statistic, rel=1e-3)
    np.testing.assert_allclose(result.scores, expected_scores, atol=2e-3)


def test_resampled_toy_is_tested_against_remaining_rows():
    reference, kernel = np.random.default_rng(0).normal(size=(500, 2)), Gaussian(0.7)
    nplm = NPLM(kernel, n_centers=20, penalty=1e-4, random_state=0).fit(reference)
    (actual,) = nplm.calibrate(size=100, n_toys=1).null_.statistics[0]

    pool = reference[~np.isin(reference[:, 0], nplm.centers_[:, 0])]
    rng = np.random.default_rng(nplm._seed)
    # The first draw selects the rows that tests of real data exclude.
    _, toy_indices = (rng.choice(480, 100, replace=False) for _ in range(2))
    toy, remaining_rows = pool[toy_indices], np.delete(pool, toy_indices, axis=0)
    expected, _ = compute_dense_statistic(
        kernel, nplm.centers_, remaining_rows, np.ones(380), toy, 100, 1e-4, 1
    )
    assert actual == pytest.approx(expected, rel=1e-3)


def test_published_settings_reproduce_published_degrees_of_freedom():
    def sample_background(size, rng):
        return rng.exponential(1 / 8, size)

    nplm = NPLM(Gaussian(0.3), n_centers=3000, penalty=1e-10, random_state=0)
    nplm.fit(sample_background(200_000, np.random.default_rng(0)))
    (fit,) = nplm.calibrate(expected=2000, n_toys=300, null=sample_background).null_.chi2
    assert fit.dof == pytest.approx(9.58, abs=1.0)
