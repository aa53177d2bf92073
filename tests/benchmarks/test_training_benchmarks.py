"""Tests of the training benchmarks. None of them depends on elapsed time."""

from benchmarks import cpu_training, entry_points, kf_effect, timing, workloads
from benchmarks.architectures import ARCHITECTURES
from reproduce.pages.training_speed import RATIO_TITLES

import pytest

from kf_keras.networks import paper_cnn
from tests.smoke_preset import run_smoke_preset
from tests.support import fail_on_warnings, require_backend


@require_backend("tensorflow")
@fail_on_warnings
def test_cpu_training_records_documented_ratios(tmp_path):
    record = run_smoke_preset(cpu_training, tmp_path)["cpu_training_tensorflow"]
    expected = {"mlp_256_at_32_kf / mlp_256_at_32", *RATIO_TITLES["cpu_training_tensorflow"]}
    assert record["ratios"].keys() == expected


@pytest.mark.parametrize("name", ["CNN", "Self-attention", "GRU"])
def test_kf_changes_first_update_of_networks_with_small_features(name, without_grappler):
    effect = kf_effect.measure_effect(ARCHITECTURES[name], step_count=2)
    assert effect["mean_squared_distance"] < 0.1
    assert effect["update_change"] > 0.05
    assert effect["gradient_ratio"] == pytest.approx(1, abs=1e-3)


@pytest.mark.backends
@require_backend("torch")
def test_torch_baseline_matches_kernel_sizes_of_paper_cnn():
    parameters = workloads.build_torch_cnn((150, 300, 1200, 300)).parameters()
    actual = [parameter.numel() for parameter in parameters if parameter.ndim > 1]
    expected = [weight.numpy().size for weight in paper_cnn().weights if weight.name == "kernel"]
    assert actual == expected


@require_backend("tensorflow")
def test_entry_points_records_step_and_call_times(tmp_path):
    record = run_smoke_preset(entry_points, tmp_path)["entry_points_tensorflow"]
    assert [step["batch"] for step in record["steps"]] == [32]
    assert "load mnist_sample" in record["seconds"]


@pytest.mark.backends
@require_backend("jax")
def test_gpu_profile_derives_lower_bound_from_flop_count(tmp_path, monkeypatch):
    from benchmarks import gpu_profile

    # The number of output positions and of kernel entries in the layers of Table 1.
    layer_sizes = [
        (26**2, 9 * 150),
        (24**2, 9 * 150**2),
        (24**2, 25 * 150**2),
        (10**2, 9 * 150 * 300),
        (8**2, 9 * 300**2),
        (8**2, 25 * 300**2),
        (1, 2 * 300 * 1200 + 300 * 10),
    ]
    expected_flops = 600 * sum(positions * entries for positions, entries in layer_sizes)
    assert gpu_profile.count_step_flops(paper_cnn(), 100) == expected_flops

    # Simulate a throughput of 1 GFLOP/s on the 256 x 256 matrix product.
    monkeypatch.setattr(timing, "time_call", lambda function: (function(), 2 * 256**3 / 1e9))
    actual_us = run_smoke_preset(gpu_profile, tmp_path)["gpu_profile"]["floor_us"]
    expected_us = gpu_profile.count_step_flops(paper_cnn((4, 8), (16, 16)), 100) / 1e3
    assert actual_us == pytest.approx(expected_us, rel=0.01)
