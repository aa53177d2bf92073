"""Tests of the reproduction scripts for the kernel methods, with the smoke preset."""

from reproduce import kernel_bridge, kernel_theory, kernel_time

import pytest

from tests.smoke_preset import run_smoke_preset


def test_kernel_theory_shows_better_conditioning_and_decreasing_risk(tmp_path):
    result = run_smoke_preset(kernel_theory, tmp_path)["theory"]
    unpreconditioned, *preconditioned = (
        run["condition_number"] for run in result["conditioning"]["preconditioners"].values()
    )
    assert all(unpreconditioned > 10 * condition_number for condition_number in preconditioned)
    assert result["rate"]["slope"]["exact"] < 0
    assert (tmp_path / "kernel-theory.png").exists()


def test_kernel_time_falkon_error_matches_exact_solver(tmp_path):
    result = run_smoke_preset(kernel_time, tmp_path)["time"]
    assert result["Falkon"]["test_mse"] == pytest.approx(result["KernelRidge"]["test_mse"])


def test_kernel_bridge_classifies_each_input_type(tmp_path):
    errors = run_smoke_preset(kernel_bridge, tmp_path)["bridge"]["test_error_percent"]
    assert list(errors) == ["plain features", "KF features", "pixels"]
    assert all(errors_by_method["Falkon"][0] < 50 for errors_by_method in errors.values())
