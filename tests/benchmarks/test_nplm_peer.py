"""Tests of the NPLM timing benchmark, with the smoke preset."""

from benchmarks import nplm_peer

import numpy as np
import pytest

from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM
from tests.smoke_preset import run_smoke_preset
from tests.two_sample.statistics.test_density_ratio import compute_dense_statistic


def test_nplm_peer_statistic_matches_one_newton_step(tmp_path):
    rng = np.random.default_rng(0)
    reference, sample = rng.normal(size=(6000, 5)), rng.normal(size=(rng.poisson(2000), 5))
    kernel = Gaussian(4.3)
    centers = NPLM(kernel, n_centers=50, random_state=0).fit(reference).centers_
    non_center_rows = reference[~np.isin(reference[:, 0], centers[:, 0])]
    weights = np.ones(len(non_center_rows))
    expected, _ = compute_dense_statistic(
        kernel, centers, non_center_rows, weights, sample, 2000, 1e-6, newton_steps=1
    )
    actual = run_smoke_preset(nplm_peer, tmp_path)["peer_5d"]["t"]
    assert actual == pytest.approx(expected, rel=0.01)
