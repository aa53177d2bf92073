"""The table scripts, end to end at smoke size."""

import csv
from dataclasses import replace

from reproduce import table2_mnist, table4_wrn
from reproduce.common.hardware import Hardware, detect_hardware
from reproduce.common.results import read_runs_by_settings
from reproduce.paper import table2, table4
from reproduce.paper.models import build_model
from reproduce.paper.settings import Settings
from reproduce.paper.training import PaperExperiment

import keras
import numpy as np
import pytest

from kf_keras import data
from kf_keras.features import feature_model
from tests.support import BACKEND, flatten_weights, require_backend, run_python, to_numpy

SMOKE_OPTIONS = ["--preset", "smoke", "--jobs", "1"]


def read_csv_records(path):
    with path.open(encoding="utf-8") as file:
        return {(row["method"], row["column"]): row for row in csv.DictReader(file)}


def test_table_2_trains_reports_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("KF_KERAS_DATA", raising=False)
    options = ["--methods", "do25", "kf36", "--columns", "augmented"]
    command = [*SMOKE_OPTIONS, *options, "--out", str(tmp_path)]
    table2_mnist.main([*command, "--runs", "2"])
    stdout = capsys.readouterr().out
    assert "small-scale" in stdout
    assert "table2_mnist.py --preset paper" in stdout
    assert "a step takes" in stdout

    runs = [
        run for runs in read_runs_by_settings(tmp_path, Settings).values() for run in runs.values()
    ]
    errors = [run.scores["test_error"] for run in runs if run.settings.method.name == "kf36"]
    records = read_csv_records(tmp_path / "table2.csv")
    record = records["BN+KF 3,6", "Data augmented"]
    assert (float(record["mean"]), record["runs"]) == (pytest.approx(np.mean(errors)), "2")
    assert record["paper"] == "0.276 ± 0.027"
    assert records["BN+KF 3,6", "QMNIST"]["mean"] == ""
    assert "downloads nothing" in (tmp_path / "table2.md").read_text()
    for run in runs:
        assert {f"{name}_error" for name in data.CORRUPTIONS} <= run.scores.keys()
        for name in ("train_error", "test_error", "layer3_kf_error", "layer6_distance_ratio"):
            assert len(run.record["curves"][name]) == 2

    table2_mnist.main(command)
    assert "0 runs to train" in capsys.readouterr().out
    assert not list(tmp_path.glob("*.npz"))


def test_table_2_runs_on_real_mnist(real_data, tmp_path):
    options = ["--methods", "kf6", "--columns", "original", "--rate", "code", "--train-size", "300"]
    table2_mnist.main(
        [*SMOKE_OPTIONS, *options, "--data-dir", str(real_data), "--out", str(tmp_path)]
    )
    (settings,) = read_runs_by_settings(tmp_path, Settings)
    assert (settings.dataset, settings.train_size, settings.schedule) == ("mnist", 300, "code")


def test_validation_uses_rows_after_training_set(real_data, tmp_path):
    options = ["--train-size", "250", "--epochs", "1", "--runs", "1", "--validation"]
    arguments = table2_mnist.make_argument_parser().parse_args(["--preset", "fast", *options])
    (settings,) = table2_mnist.make_configurations(arguments)
    experiment = PaperExperiment(
        replace(settings, train_size=250, test_size=100), detect_hardware(250), None
    )
    assert len(experiment.run(0, tmp_path / "checkpoint.npz")["curves"]["test_error"]) == 2
    assert (settings.method.name, settings.augment) == ("kf6", True)
    images = data.load("mnist", "train", size=350).images
    np.testing.assert_array_equal(experiment.test_sets["test"].images, images[250:])


def test_table_4_runs_on_real_data(real_data, tmp_path):
    table4_wrn.main([*SMOKE_OPTIONS, "--methods", "do-kf", "--out", str(tmp_path)])
    records = read_csv_records(tmp_path / "table4.csv")
    runs = {
        settings.dataset: seeds[0]
        for settings, seeds in read_runs_by_settings(tmp_path, Settings).items()
    }
    for column, name in zip(
        ("Fashion-MNIST", "CIFAR-10", "CIFAR-100"), table4.DATASETS, strict=True
    ):
        assert float(records["BN+DO+KF", column]["median"]) == runs[name].scores["test_error"]
    assert "200 of 50,000 cifar100" in records["BN", "CIFAR-10"]["recipe"]


def test_wide_resnet_learns_fashion_mnist(real_data, tmp_path):
    settings = table4.make_configuration(
        replace(table4.PRESETS["smoke"], epochs=8), "kf", "fashion_mnist"
    )
    settings = replace(settings, train_size=300, batch_size=20)
    record = PaperExperiment(settings, detect_hardware(20), None).run(0, tmp_path / "run")
    assert record["scores"]["test_error"] < 70


def test_missing_data_file_exits_without_fallback(tmp_path):
    with pytest.raises(SystemExit, match="train-images-idx3-ubyte is missing"):
        table2_mnist.main(["--data-dir", str(tmp_path), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [
        ["--runs", "0"],
        ["--shard", "2/2"],
        ["--train-size", "50"],
        ["--test-size", "2001"],
        ["--methods", "kf7"],
        ["--minutes", "nan"],
    ],
)
def test_invalid_option_is_rejected(options, capsys):
    with pytest.raises(SystemExit):
        table2_mnist.main([*SMOKE_OPTIONS, *options])
    assert options[0] in capsys.readouterr().err


@pytest.mark.backends
def test_batch_norm_statistics_exclude_dropout(tmp_path):
    settings = replace(table2.PRESETS["smoke"], batch_size=20, train_size=400)
    experiment = PaperExperiment(
        table2.make_configuration(settings, "do40", augment=False), detect_hardware(20), None
    )
    experiment.run(0, tmp_path / "checkpoint.npz")

    convolution = experiment.model.get_layer("conv4")
    batch_norm = experiment.model.layers[experiment.model.layers.index(convolution) + 1]
    outputs = feature_model(experiment.model, ["conv4"]).predict(experiment.train.images, verbose=0)
    mean, variance = map(to_numpy, (batch_norm.moving_mean, batch_norm.moving_variance))
    assert np.all(np.abs(mean - outputs["conv4"].mean(axis=0)) < 0.1 * np.sqrt(variance))


class SimulatedInterruption(Exception):
    pass


@pytest.mark.backends
def test_interrupted_run_resumes_exactly_after_another_seed(tmp_path):
    settings = table2.make_configuration(
        replace(table2.PRESETS["smoke"], epochs=3), "kf6", augment=True
    )
    if BACKEND != "torch":  # there, Keras's Dropout uses torch's global generator
        settings = replace(settings, method=replace(settings.method, dropout=((8, 0.2),)))
    experiment = PaperExperiment(settings, detect_hardware(100), None)
    expected_curves = experiment.run(1, tmp_path / "complete.npz")["curves"]
    expected_weights = flatten_weights(experiment.model)
    epochs = []

    def interrupt_second_epoch(epoch, logs):
        epochs.append(epoch)
        if len(epochs) == 2:
            raise SimulatedInterruption

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt_second_epoch)]
    with pytest.raises(SimulatedInterruption):
        experiment.run(1, tmp_path / "interrupted.npz", callbacks)
    assert experiment.run(2, tmp_path / "other.npz")["curves"] != expected_curves
    assert experiment.run(1, tmp_path / "interrupted.npz", callbacks)["curves"] == expected_curves
    assert len(epochs) == 4
    np.testing.assert_array_equal(flatten_weights(experiment.model), expected_weights)


@pytest.mark.backends
@require_backend("jax")
def test_jax_run_does_not_import_tensorflow(tmp_path):
    program = (
        "import sys, runpy; sys.modules['tensorflow'] = sys.modules['tensorflow_datasets'] = None;"
        "runpy.run_path('reproduce/table2_mnist.py', run_name='__main__')"
    )
    options = ["--methods", "kf6", "--columns", "augmented", "--out", tmp_path]
    assert "(n=1)" in run_python("-c", program, *SMOKE_OPTIONS, *options)


def test_paper_presets_match_published_settings():
    mnist = table2.make_configuration(table2.PRESETS["paper"], "kf6", augment=False)
    assert (mnist.steps, mnist.method.kf_weights) == (12_000, (("layer6", 100.0),))
    quick = table2.make_configuration(table2.PRESETS["quick"], "kf6", augment=False)
    assert quick.method.kf_weights == (("layer6", 1.0),)
    cifar = table4.make_configuration(table4.PRESETS["paper"], "kf", "cifar100")
    assert (cifar.steps, cifar.balanced, cifar.method.bandwidth) == (100_000, False, 3.5)


@pytest.mark.parametrize("table", [table2, table4], ids=["table2", "table4"])
def test_cpu_presets_keep_published_method_settings(table):
    column = False if table is table2 else "cifar100"
    for method in table.METHODS:
        actual, expected = (
            table.make_configuration(table.PRESETS[name], method, column)
            for name in ("cpu", "paper")
        )
        assert (actual.method, actual.schedule) == (expected.method, expected.schedule)


@pytest.mark.parametrize("table", [table2, table4], ids=["table2", "table4"])
def test_initial_weights_depend_only_on_seed(table):
    images, column = data.load("mnist_sample", "train", size=10).images, table is table4
    configurations = [
        table.make_configuration(table.PRESETS["smoke"], name, column and "mnist")
        for name in table.METHODS
    ]
    expected, *actual_weights = (
        flatten_weights(build_model(settings, Hardware(), images, seed=3))
        for settings in configurations
    )
    for weights in actual_weights:
        np.testing.assert_array_equal(weights, expected)
    assert np.any(
        flatten_weights(build_model(configurations[0], Hardware(), images, seed=4)) != expected
    )


def test_reduced_evaluation_does_not_change_training(tmp_path):
    settings = table2.make_configuration(
        replace(table2.PRESETS["smoke"], epochs=5), "kf6", augment=False
    )
    dense, sparse = (
        PaperExperiment(replace(settings, preset=preset), detect_hardware(100), None).run(
            0, tmp_path / preset
        )
        for preset in ("smoke", "cpu")
    )
    assert sparse["curves"]["epoch"] == [1, 2, 4, 5]
    for name, curve in sparse["curves"].items():
        assert curve == pytest.approx(
            [dense["curves"][name][epoch] for epoch in (1, 2, 4, 5)], rel=1e-4
        )


@require_backend("tensorflow")
def test_single_gpu_settings_train_under_xla(monkeypatch, tmp_path):
    """With a GPU, Keras enables XLA automatically."""
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda self: True)
    settings = table2.make_configuration(
        replace(table2.PRESETS["smoke"], train_size=200), "kf36", augment=True
    )
    experiment = PaperExperiment(
        replace(settings, precision="mixed_bfloat16"), Hardware(has_gpu=True), None
    )
    record = experiment.run(0, tmp_path / "checkpoint.npz")
    assert (experiment.model.jit_compile, record["execution"]["steps_per_execution"]) == (True, 2)
    assert (int(experiment.model.optimizer.iterations), record["scores"]["kf_failures"]) == (2, 0)


@pytest.mark.commands
@require_backend("tensorflow")
def test_paper_presets_run_from_download_to_table(qmnist_labels):
    assert "2 passed" in run_python("-m", "pytest", "-q", "tests/programs/paper_run.py")
