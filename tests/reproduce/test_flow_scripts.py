"""The scripts that measure and plot the Kernel Flows estimators."""

import json
from dataclasses import replace

from reproduce import kernel_flows
from reproduce.kernels import flows

import numpy as np
import pytest
from sklearn import kernel_ridge

from kf_keras.data import load_table


def test_flow_makes_swiss_roll_linearly_separable(monkeypatch):
    monkeypatch.setattr(flows, "_SWISS_ROLL_TEST_POINT_COUNT", 300)
    preset = replace(flows.PRESETS["full"], roll_steps=1500)
    accuracies = flows.evaluate_swiss_roll(preset, seed=0)
    assert max(accuracies["before the flow"].values()) < 0.7
    assert min(accuracies["after the flow"].values()) >= 0.99


def test_kernel_flows_script_reports_test_error_on_real_data(tmp_path, real_data, capsys):
    kernel_flows.main(["--preset", "smoke", "--data-dir", str(real_data), "--out", str(tmp_path)])
    (run,) = json.loads((tmp_path / "kin40k_smoke.json").read_text())["runs_by_seed"]
    report = capsys.readouterr().out
    rows = np.random.default_rng(0).permutation(load_table("kin40k", real_data).values[10_000:])
    train_rows, test_rows = rows[:200], rows[300:400]  # rows[200:300] are the validation set
    target_mean = train_rows[:, -1].mean()
    assert list(run) == ["best single bandwidth", "KernelFlow, e2", "KernelFlow, rho"]
    for result in run.values():
        length_scales = np.array(result["length_scales"])
        oracle = kernel_ridge.KernelRidge(result["alpha"], kernel="rbf", gamma=0.5)
        oracle.fit(train_rows[:, :-1] / length_scales, train_rows[:, -1] - target_mean)
        predictions = oracle.predict(test_rows[:, :-1] / length_scales) + target_mean
        expected = np.mean((predictions - test_rows[:, -1]) ** 2)
        assert result["test MSE"] == pytest.approx(expected, rel=1e-4)
        assert result["test MSE"] < test_rows[:, -1].var()
        assert f"{result['test MSE']:.4f}" in report
