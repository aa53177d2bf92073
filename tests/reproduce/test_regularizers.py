"""Tests of the study that compares KF with other regularizers."""

import json
import re
import shutil
from dataclasses import asdict, replace

from reproduce import compare_regularizers, measure_damping
from reproduce.common.damping import read_distance_measurements
from reproduce.common.hardware import Hardware
from reproduce.common.provenance import RESULTS
from reproduce.common.results import StoredRun, read_run
from reproduce.regularizers.experiment import RegularizerExperiment
from reproduce.regularizers.methods import (
    CONVOLUTIONAL,
    DENSE,
    DROPOUT,
    LEARNED_KERNEL,
    SMOOTHING,
    StudyConfiguration,
    make_kf_method,
)
from reproduce.regularizers.study import Study, combine_kf_with_best_baseline
from reproduce.regularizers.tasks import PRESETS, load_splits

import keras
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.support import FIXTURES, to_numpy

(SMOKE_TASK,) = PRESETS["smoke"]
TASKS = {task.name: task for task in PRESETS["cpu"]}


def make_experiment(task, method, data_directory=None):
    configuration = StudyConfiguration.from_task(task, method)
    return RegularizerExperiment(configuration, Hardware(), data_directory)


@pytest.mark.parametrize("task_name", ["cnn-mnist", "mlp-kin40k"])
def test_load_splits_returns_disjoint_rows(task_name, real_data):
    task = TASKS[task_name]
    splits = load_splits(task, str(real_data))
    row_counts = [len(split.inputs) for split in splits]
    assert row_counts[:2] == [task.train_size, task.validation_size]
    assert len({row.tobytes() for split in splits for row in split.inputs}) == sum(row_counts)


@pytest.mark.parametrize("task_name", ["mlp-phoneme", "mlp-pol"])
@pytest.mark.parametrize(
    "method",
    [make_kf_method(DENSE, baseline=DROPOUT), LEARNED_KERNEL],
    ids=["mlp", "learned_kernel"],
)
def test_tabular_experiment_outperforms_constant_predictor(task_name, method, real_data):
    task = replace(TASKS[task_name], train_size=600, epochs=8)
    scores = make_experiment(task, method, str(real_data)).run(0, None)["scores"]
    constant_predictor_error = 100 if task.is_regression else 29
    assert 1 < scores["error"] < 0.9 * constant_predictor_error
    assert scores["error"] != scores["validation_error"]


@pytest.mark.parametrize(
    ("network", "configured_layer", "expected_name"),
    [
        ("small cnn", CONVOLUTIONAL, "layer6"),
        ("small cnn", DENSE, "relu8"),
        ("flat cnn", CONVOLUTIONAL, "pooled"),
        ("flat cnn", DENSE, "hidden"),
    ],
)
def test_experiment_regularizes_configured_layer(network, configured_layer, expected_name):
    task = replace(SMOKE_TASK, network=network)
    model = make_experiment(task, make_kf_method(configured_layer)).method_runner.model
    assert [kf_layer.layer.name for kf_layer in model.kf_layers] == [expected_name]


def test_best_baseline_uses_validation_error_and_requires_all_seeds():
    def make_runs(**scores):
        return {0: StoredRun(None, 0, {"scores": scores})}

    stored_runs = {
        StudyConfiguration.from_task(SMOKE_TASK, SMOOTHING): make_runs(error=1, validation_error=4),
        StudyConfiguration.from_task(SMOKE_TASK, DROPOUT): make_runs(error=2, validation_error=3),
    }
    actual = combine_kf_with_best_baseline(SMOKE_TASK, stored_runs, seeds=[0]).method
    assert actual == make_kf_method(CONVOLUTIONAL, baseline=DROPOUT)
    assert combine_kf_with_best_baseline(SMOKE_TASK, stored_runs, seeds=[0, 1]) is None


def test_compare_regularizers_trains_reports_and_resumes(tmp_path, capsys):
    arguments = ["--preset", "smoke", "--jobs", "1", "--out", str(tmp_path)]
    compare_regularizers.main(arguments)
    (comparison,) = Study(tmp_path).comparisons.values()
    log_losses = {
        log_loss for method in comparison.runs for log_loss in comparison.scores(method, "log_loss")
    }
    assert len(log_losses) == 5 * 2  # Five methods, two seeds.
    assert "(n=2)" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert (tmp_path / "regularizers.png").exists()
    capsys.readouterr()
    compare_regularizers.main(arguments)
    assert re.findall(r"(\d+) runs to train", capsys.readouterr().out) == ["0", "0"]
    next(tmp_path.glob("*kf*seed1.json")).unlink()
    compare_regularizers.main([*arguments, "--report"])
    assert "(n=1)" in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_methods_option_selects_rows_and_rejects_unknown_title(tmp_path, monkeypatch, capsys):
    titles = []

    def record_titles(configurations, *args):
        titles.extend(configuration.title for configuration in configurations)
        return False  # As if the deadline had passed.

    monkeypatch.setattr(compare_regularizers.runner, "train_missing_runs", record_titles)
    arguments = ["--preset", "smoke", "--out", str(tmp_path), "--methods", "KF"]
    with pytest.raises(SystemExit):
        compare_regularizers.main([*arguments, "smoothing 0.1"])
    assert titles == ["smoothing 0.1", "KF"]
    with pytest.raises(SystemExit):
        compare_regularizers.main([*arguments, "mixup"])
    assert "Received: --methods ['KF', 'mixup']" in capsys.readouterr().err


def test_stored_kf_runs_have_current_loss_exactly_if_undamped():
    measurements = read_distance_measurements()
    outcomes = set()
    for path in (RESULTS / "regularizers").glob("*-kf-*-seed0.json"):
        run = read_run(path, StudyConfiguration)
        if ["revision", 1] in run.record["settings"]["method"]["loss_constants"]:
            measurement = measurements.get(path.stem.removesuffix("-seed0"))
            is_outdated = measurement is None or measurement["min_mean_distance"] < 1
            assert run.settings.title.endswith("†") == is_outdated
            outcomes.add(is_outdated)
    assert outcomes == {False, True}


@pytest.mark.usefixtures("without_grappler")
def test_measured_distance_matches_pairwise_distances_and_stops_when_damped():
    task = replace(SMOKE_TASK, network="flat cnn", train_size=20, epochs=3)  # One batch.
    experiment = make_experiment(task, make_kf_method(DENSE))
    model = experiment.method_runner.config.baseline_model
    initial_weights = experiment.method_runner.get_initial_weights(0)
    (actual,) = measure_damping.measure_distances(experiment, seed=0, max_step_count=3)
    model.set_weights(initial_weights)
    hidden_model = keras.Model(model.inputs[0], model.get_layer("hidden").output)
    features = to_numpy(hidden_model(load_splits(task, None).train.inputs))
    assert actual == pytest.approx(cdist(features, features, "sqeuclidean").mean(), rel=1e-3)
    assert actual < 1


def test_report_rejects_directory_without_runs(tmp_path):
    with pytest.raises(SystemExit, match="has no task with a seed"):
        compare_regularizers.main(["--report", "--out", str(tmp_path)])


def test_runs_of_release_0_1_1_load_losslessly_and_appear_in_report(tmp_path):
    shutil.copytree(FIXTURES / "regularizers-0.1.1", tmp_path, dirs_exist_ok=True)
    errors = []
    for path in sorted(tmp_path.glob("*-none-*.json")):
        record, run = json.loads(path.read_text()), read_run(path, StudyConfiguration)
        actual_fields = json.loads(json.dumps(asdict(run.settings.task)))
        actual_fields |= dict(actual_fields["retired"])
        expected_fields = record["settings"]["task"]
        assert all(actual_fields[name] == value for name, value in expected_fields.items() if value)
        assert run.record == record
        errors.append(record["scores"]["error"])
    compare_regularizers.main(["--report", "--out", str(tmp_path)])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert f"| noisy-labels, scored_on test (n=2) | none | {np.mean(errors):.2f} |" in report
    assert "KF on the dense layer" in report


@pytest.mark.tutorials
def test_resnet_experiment_restores_pretrained_weights_between_runs(real_data):
    sizes = {"train_size": 40, "validation_size": 100, "test_size": 100}
    task = replace(TASKS["resnet-cifar10"], epochs=1, batch_size=20, **sizes)
    experiment = make_experiment(task, make_kf_method(DENSE))
    first_loss, second_loss = (experiment.run(0, None)["scores"]["log_loss"] for _ in range(2))
    assert first_loss == pytest.approx(second_loss, rel=1e-3)
