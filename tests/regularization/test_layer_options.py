"""Weight schedules, kernel objects, and KF layers for several outputs."""

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import schedules

import kf_keras as kf
from kf_keras.kernels import Laplacian, Matern, RadialKernel
from tests.regularization.helpers import compute_first_step_error, compute_hidden_features
from tests.support import (
    SPARSE_LOSS,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("without_grappler")
X, Y = make_blobs()
TWO_OUTPUT_LABELS = {"size": X[:, 0], "label": Y}


def compute_terms(model, y=Y):
    with model.kf_step(y):
        model(X)
        return [float(to_numpy(term)) for term in model.losses]


def test_schedule_sets_weight_of_each_step():
    constant_model = build_kf_mlp()
    model = build_kf_mlp(weight=schedules.PolynomialDecay(3.0, 2, 1.0), warmup=1)
    ratios = [compute_terms(model)[0] / compute_terms(constant_model)[0] for _ in range(4)]
    assert ratios == pytest.approx([0, 2, 1, 1])


class InterruptionCallback(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


@pytest.mark.backends
def test_schedule_resumes_from_each_file_format(tmp_path):
    def build_model():
        return build_kf_mlp(weight=schedules.PiecewiseConstantDecay([0, 1], [0.1, 5.0, 0.0]))

    def make_backup_callback():
        return keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))

    model = build_model()
    with pytest.raises(InterruptedError):
        fit_model(model, X, Y, epochs=2, callbacks=[make_backup_callback(), InterruptionCallback()])
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    fit_model(model, X, Y)
    expected_weights = flatten_weights(model)

    restored_model = build_model()
    fit_model(restored_model, X, Y, epochs=2, callbacks=[make_backup_callback()])
    np.testing.assert_allclose(flatten_weights(restored_model), expected_weights, atol=1e-6)
    loaded_model = build_model()
    loaded_model.load_weights(tmp_path / "model.weights.h5")
    for resumed_model in (loaded_model, keras.saving.load_model(tmp_path / "model.keras")):
        fit_model(resumed_model, X, Y)
        np.testing.assert_allclose(flatten_weights(resumed_model), expected_weights, atol=1e-6)
    assert fit_model(model, X, Y)["kf_gradient_ratio"] == 0


class ExponentialKernel(RadialKernel):
    def profile(self, squared, xp=None):
        return Laplacian().profile(squared, xp)


@pytest.mark.parametrize("kernel", [Matern(nu=0.5), ExponentialKernel()], ids=repr)
def test_any_radial_kernel_matches_oracle(kernel):
    model = build_kf_mlp(kernel=kernel)
    expected = compute_first_step_error(compute_hidden_features(model, X), Y, kernel="laplacian")
    assert compute_terms(model) == pytest.approx([expected], rel=1e-3)


def test_wrapper_config_keeps_kernel_schedule_and_output():
    options = {"kernel": Matern(nu=0.5), "output": "label"}
    layer = kf.KFRegularization(layers.Dense(3), schedules.CosineDecay(2.0, 10), **options)
    loaded = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    assert loaded.options.items() >= options.items()
    assert loaded.weight.get_config() == layer.weight.get_config()


def build_two_head_model(is_trunk_shared=False):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((5,))
    size_features = layers.Dense(8, "tanh", name="first")(inputs)
    label_features = size_features if is_trunk_shared else layers.Dense(6, name="second")(inputs)
    outputs = {
        "size": layers.Dense(1, name="size")(size_features),
        "label": layers.Dense(3, "softmax", name="label")(label_features),
    }
    return keras.Model(inputs, outputs)


def compile_two_head_model(model):
    return compile_model(model, {"size": "mse", "label": SPARSE_LOSS})


@pytest.mark.parametrize(
    ("is_trunk_shared", "options"),
    [
        (False, {"output": ["size", "label"]}),
        (False, {"layers": ["first", "second"], "output": ["size", "label"]}),
        (True, {"output": ["size", "label"], "targets": {"size": "regression"}}),
    ],
)
def test_each_output_gets_its_own_term(is_trunk_shared, options):
    def compute_model_terms(**options):
        model = kf.regularize(build_two_head_model(is_trunk_shared), **options)
        return compute_terms(compile_two_head_model(model), TWO_OUTPUT_LABELS)

    expected = compute_model_terms(output="size") + compute_model_terms(output="label")
    assert compute_model_terms(**options) == pytest.approx(expected, rel=1e-5)


@pytest.mark.backends
def test_model_with_kf_on_two_outputs_trains_and_reloads(tmp_path):
    model = kf.regularize(build_two_head_model(is_trunk_shared=True), output=["size", "label"])
    compile_two_head_model(model).save(tmp_path / "model.keras")
    logs = fit_model(model, X, TWO_OUTPUT_LABELS)
    for prefix in ("kf_error", "kf_gradient_ratio"):
        assert logs[f"{prefix}_first_size"] > 0 < logs[f"{prefix}_first_label"]
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert fit_model(loaded_model, X, TWO_OUTPUT_LABELS) == pytest.approx(logs)


@pytest.mark.parametrize("output", [["size"], ["size", "label", "size"], []])
def test_output_list_must_have_one_entry_for_each_layer(output):
    with pytest.raises(ValueError, match="`output` must"):
        kf.regularize(build_two_head_model(), ["first", "second"], output=output)


def test_train_on_batch_returns_values_of_metrics_names():
    model = compile_model(kf.regularize(build_mlp()), learning_rate=0.0, metrics=["accuracy"])
    values = model.train_on_batch(X, Y)
    logs = model.train_on_batch(X, Y, return_dict=True)
    assert len(values) == len(model.metrics_names)
    assert values == pytest.approx([logs["loss"], logs["accuracy"]])
    assert logs["kf_error"] > 0
