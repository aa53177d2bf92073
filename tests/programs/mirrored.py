"""`MirroredStrategy` tests, which need logical devices and therefore a separate process.

They use the default cross-device ops, except with `steps_per_execution` above 1.
"""

import contextlib
from dataclasses import replace

from reproduce import table2_mnist
from reproduce.common import hardware
from reproduce.common.results import read_runs_by_settings
from reproduce.paper import table2
from reproduce.paper.settings import Settings
from reproduce.paper.training import PaperExperiment

import keras
import numpy as np
import pytest
import tensorflow as tf

import kf_keras as kf
from tests.programs.logical_devices import (
    DEVICE_COUNT,
    DEVICE_NAMES,
    PRECISION,
    mock_gpu_detection,
)
from tests.support import build_mlp, compile_model, fit_model, flatten_weights, make_blobs

MIRRORED_HARDWARE = hardware.Hardware(devices=DEVICE_NAMES)
SINGLE_DEVICE_HARDWARE = hardware.Hardware()


def train_mlp(scope, row_count, layer_names, steps_per_execution=1, **hidden_options):
    """Train an MLP that is built in `scope`. Return its weights and bandwidth, and the logs."""
    with scope:
        model = kf.regularize(build_mlp(**hidden_options), layer_names)
        compile_model(model, learning_rate=0.01, steps_per_execution=steps_per_execution)
    x, y = make_blobs(row_count)
    sample_weight = (np.arange(row_count) % 5).astype("float32")
    logs = fit_model(
        model, x, y, sample_weight=sample_weight, batch_size=16, epochs=2, validation_data=(x, y)
    )
    return np.append(flatten_weights(model), model.kf_layers[0].bandwidth), logs


@pytest.mark.parametrize(
    ("layer_names", "steps_per_execution"),
    [(["hidden"], 1), (["hidden", "head"], 1), (["hidden"], 2)],
    ids=["one_layer", "two_layers", "two_steps_per_execution"],
)
def test_mirrored_training_matches_single_device(layer_names, steps_per_execution):
    scope = MIRRORED_HARDWARE.make_scope()
    if steps_per_execution > 1:  # The default ops fail here, so the docs recommend these.
        cross_device_ops = tf.distribute.ReductionToOneDevice()
        scope = tf.distribute.MirroredStrategy(DEVICE_NAMES, cross_device_ops).scope()
    actual_weights, actual_logs = train_mlp(
        scope, 64, layer_names, steps_per_execution, activity_regularizer="l2"
    )
    expected_weights, expected_logs = train_mlp(
        contextlib.nullcontext(), 64, layer_names, activity_regularizer="l2"
    )
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-5)
    assert actual_logs == pytest.approx(expected_logs, abs=1e-5)


def test_mirrored_gradient_bound_uses_norms_of_global_batch():
    def train_small_features(scope):
        initializer = keras.initializers.RandomNormal(stddev=0.01, seed=0)
        return train_mlp(scope, 32, ["hidden"], kernel_initializer=initializer)

    actual_weights, actual_logs = train_small_features(MIRRORED_HARDWARE.make_scope())
    expected_weights, expected_logs = train_small_features(contextlib.nullcontext())
    assert expected_logs["kf_gradient_ratio"] == pytest.approx(1)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-5)
    assert actual_logs == pytest.approx(expected_logs, abs=1e-4)


def test_mirrored_tagger_samples_same_tokens_as_single_device():
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 9, (32, 12))
    tokens[:6, 2:] = 0  # The replicas have different numbers of included tokens.

    def train_tagger(scope):
        keras.utils.set_random_seed(0)
        with scope:
            stack = [keras.layers.Embedding(9, 4, name="hidden"), keras.layers.Dense(3, "softmax")]
            model = compile_model(kf.regularize(keras.Sequential([keras.Input((12,)), *stack])))
        logs = fit_model(model, tokens, tokens % 3, sample_weight=1.0 * (tokens > 0))
        return flatten_weights(model), logs

    actual_weights, actual_logs = train_tagger(MIRRORED_HARDWARE.make_scope())
    expected_weights, expected_logs = train_tagger(contextlib.nullcontext())
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-5)
    assert actual_logs == pytest.approx(expected_logs, abs=1e-4)


def test_training_stays_finite_if_last_batch_leaves_replicas_empty():
    weights, logs = train_mlp(MIRRORED_HARDWARE.make_scope(), 33, ["hidden", "head"])
    assert np.isfinite([*weights, logs["kf_error"]]).all()


def train_cnn(base_hardware, output_directory):
    """Train the paper's CNN with the GPU settings. Return its weights and test log loss.

    The learning rate is the authors'. At 10 times that rate, Adam amplifies rounding errors to more
    than 1e-4 in four steps.
    """
    settings = replace(table2.PRESETS["smoke"], schedule="code", epochs=3)
    gpu_hardware = replace(base_hardware, has_gpu=True)
    experiment = PaperExperiment(
        table2.make_configuration(settings, "kf36", False), gpu_hardware, None
    )
    record = experiment.run(1, output_directory / "checkpoint.npz")
    assert record["execution"]["replicas"] == (len(gpu_hardware.devices) or 1)
    return flatten_weights(experiment.model), record["scores"]["test_log_loss"]


def test_mirrored_paper_cnn_matches_single_device(tmp_path):
    expected_weights, expected_loss = train_cnn(SINGLE_DEVICE_HARDWARE, tmp_path / "single_device")
    actual_weights, actual_loss = train_cnn(MIRRORED_HARDWARE, tmp_path / "mirrored")
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-4)
    assert actual_loss == pytest.approx(expected_loss, abs=1e-4)


def test_detect_hardware_selects_largest_device_count_that_divides_batch():
    actual = [len(hardware.detect_hardware(batch_size).devices) for batch_size in (100, 99, 50, 7)]
    assert actual == {2: [2, 0, 2, 0], 4: [4, 3, 2, 0]}[DEVICE_COUNT]


def test_table2_command_uses_all_devices_with_gpu_settings(tmp_path, capsys, monkeypatch):
    mock_gpu_detection(monkeypatch)
    options = ["--methods", "do40", "--columns", "augmented", "--test-size", "1001"]
    table2_mnist.main(["--preset", "smoke", *options, "--out", str(tmp_path)])
    assert f"Mirroring over {DEVICE_COUNT} devices" in capsys.readouterr().out
    ((settings, runs),) = read_runs_by_settings(tmp_path, Settings).items()
    assert (settings.precision, runs[0].record["execution"]["tuned_layers"]) == (PRECISION, True)


@pytest.mark.parametrize("is_regularized_in_scope", [False, True])
def test_fit_rejects_model_built_outside_strategy_scope(is_regularized_in_scope):
    original = build_mlp()
    model = None if is_regularized_in_scope else compile_model(kf.regularize(original))
    message = r"inside `with strategy.scope"
    with MIRRORED_HARDWARE.make_scope(), pytest.raises(ValueError, match=message):
        fit_model(model or compile_model(kf.regularize(original)), *make_blobs())
