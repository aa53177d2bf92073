"""Tests of the benchmarks of the kernel methods, with the smoke preset."""

from benchmarks import kernel_gpu, kernel_peers, kernel_scale

import pytest

from tests.smoke_preset import run_smoke_preset


def test_kernel_peers_reports_falkon_as_accurate(tmp_path):
    result = run_smoke_preset(kernel_peers, tmp_path)["peers_small"]
    assert result["solvers"]["Falkon"]["accurate"]


def test_kernel_scale_error_is_independent_of_memory_budget(tmp_path):
    result = run_smoke_preset(kernel_scale, tmp_path)["scale"]
    expected = result["streamed"][-1]["test_mse"]
    assert result["default_budget"]["test_mse"] == pytest.approx(expected, rel=0.01)


@pytest.mark.backends
def test_kernel_gpu_fits_with_all_centers(tmp_path):
    result = run_smoke_preset(kernel_gpu, tmp_path)["gpu"]
    assert result["centers_kept"] == result["n_centers"]
    assert result["test_mse"] < 0.4  # The variance of the targets exceeds 0.6.
