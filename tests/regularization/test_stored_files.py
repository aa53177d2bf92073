"""Keras files of release 0.6.0 load completely, and unread KF state in a file is an error."""

import shutil

import h5py
import joblib
import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf
from tests.programs.released_files import X, compile_with_adam, get_bandwidths, train_and_predict
from tests.programs.stored_models import KF_MODEL_BUILDERS
from tests.renamed_package import run_with_renamed_package
from tests.support import BACKEND, FIXTURES, to_numpy

FIXTURE_DIRECTORY = FIXTURES / "release-0.6.0"
EXPECTED = dict(np.load(FIXTURE_DIRECTORY / "model_outputs.npz"))

# A module of the package is the first to import Keras here. test_saving.py has the other order.
LOAD_PROGRAM = f"""
import kf_keras.losses
import keras, numpy as np, kf_keras as kf

expected = np.load({str(FIXTURE_DIRECTORY / "model_outputs.npz")!r})
def load_model(name):
    return keras.saving.load_model({str(FIXTURE_DIRECTORY)!r} + f"/{{name}}.keras")

for name in ("to_keras", "network_layers"):
    outputs = keras.ops.convert_to_numpy(load_model(name)(expected[f"{{name}}_inputs"]))
    np.testing.assert_allclose(outputs, expected[f"{{name}}_saved"], atol=1e-5)
models = {{"nested": load_model("nested")}}
keras.saving.register_keras_serializable("tests")(type("WrapperSubclass", (kf.KFModel,), {{}}))
for name, model in (models | {{"wrapper_subclass": load_model("wrapper_subclass")}}).items():
    assert type(model.kf_layers[0]).__qualname__ == "AttachedKFLayer_renamed"
    assert keras.ops.convert_to_numpy(model.kf_state_renamed.split_seed_renamed.state)[1] == 3
    bandwidths = [keras.ops.convert_to_numpy(layer.bandwidth) for layer in model.kf_layers]
    np.testing.assert_allclose(bandwidths, expected[f"{{name}}_bandwidths"], rtol=1e-6)
"""


def read_datasets(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def build_regularized_model(layer_names, **options):
    stack = [
        keras.Input((5,)),
        layers.Dense(4, name="a"),
        layers.Flatten(name="b"),
        layers.Dense(3),
    ]
    return kf.regularize(keras.Sequential(stack), layer_names, **options)


@pytest.mark.backends
@pytest.mark.parametrize("name", KF_MODEL_BUILDERS)
def test_released_model_loads_with_all_state(name, tmp_path):
    rebuilt = compile_with_adam(KF_MODEL_BUILDERS[name]())
    rebuilt.load_weights(FIXTURE_DIRECTORY / f"{name}.weights.h5")
    for model in (rebuilt, keras.saving.load_model(FIXTURE_DIRECTORY / f"{name}.keras")):
        np.testing.assert_allclose(to_numpy(model(X)), EXPECTED[f"{name}_saved"], rtol=1e-5)
        np.testing.assert_allclose(get_bandwidths(model), EXPECTED[f"{name}_bandwidths"], rtol=1e-6)
        # Saving again gives the same paths and values, including the optimizer and split state.
        model.save_weights(tmp_path / "resaved.weights.h5")
        datasets = read_datasets(tmp_path / "resaved.weights.h5")
        # That release did not record which layers KF regularizes.
        actual = {path: values for path, values in datasets.items() if "kf_targets/" not in path}
        np.testing.assert_equal(actual, read_datasets(FIXTURE_DIRECTORY / f"{name}.weights.h5"))
    # The random splits differ between backends.
    if BACKEND == "tensorflow" and name in ("literal", "wrapper_subclass"):
        actual = train_and_predict(model)
        np.testing.assert_allclose(actual, EXPECTED[f"{name}_resumed"], atol=2e-6)


@pytest.mark.backends
@pytest.mark.parametrize("name", ["as_layer", "to_keras", "network_layers"])
def test_released_inference_model_reproduces_outputs(name):
    outputs = keras.saving.load_model(FIXTURE_DIRECTORY / f"{name}.keras")(
        EXPECTED[f"{name}_inputs"]
    )
    np.testing.assert_allclose(to_numpy(outputs), EXPECTED[f"{name}_saved"], atol=1e-5)


@pytest.mark.backends
def test_released_kernel_classifier_reproduces_probabilities():
    probabilities = joblib.load(FIXTURE_DIRECTORY / "kernel_classifier.joblib").predict_proba(X)
    np.testing.assert_allclose(probabilities, EXPECTED["kernel_classifier_saved"], atol=1e-5)


@pytest.mark.backends
@pytest.mark.parametrize("source_backend", ["jax", "torch"])
def test_model_saved_on_another_backend_loads(source_backend):
    if source_backend == "torch":
        pytest.importorskip("torch")  # Keras imports the saved optimizer from its torch backend.
    model = keras.saving.load_model(FIXTURE_DIRECTORY / f"literal_{source_backend}.keras")
    with np.load(FIXTURE_DIRECTORY / f"literal_{source_backend}.npz") as expected:
        np.testing.assert_allclose(to_numpy(model(X)), expected["predictions"], rtol=1e-5)
        np.testing.assert_allclose(get_bandwidths(model), expected["bandwidths"], rtol=1e-6)
    assert to_numpy(model.kf_state.split_seed.state)[1] == to_numpy(model.optimizer.iterations) == 3


def test_models_load_after_classes_and_attributes_are_renamed(tmp_path):
    name_pattern = (
        r'(?<!")\b(AttachedKFLayer|KFState|LearnedMap|PatchConvolution'
        r'|attached_layers|kf_state|split_seed)\b(?!")'
    )
    run_with_renamed_package(LOAD_PROGRAM, name_pattern, tmp_path)


@pytest.mark.parametrize(
    ("filename", "options"),
    [("two.weights.h5", {}), ("two.weights.json", {"max_shard_size": 1e-7})],
    ids=["single_file", "sharded"],
)
def test_load_weights_rejects_extra_attached_layer(filename, options, tmp_path):
    source, path = build_regularized_model(["a", "b"]), tmp_path / filename
    source.kf_layers[0].log_bandwidth.assign(0.7)
    source.save_weights(path, **options)
    build_regularized_model(["a", "b"]).load_weights(path)

    model = build_regularized_model(["a"])
    with pytest.raises(ValueError, match=r"KF state in \['kf_state/taps/tap_1'\]"):
        model.load_weights(path)
    with pytest.warns(UserWarning, match="KF state"):
        model.load_weights(path, skip_mismatch=True)
    np.testing.assert_allclose(get_bandwidths(model), [1.5 * np.exp(0.7)], rtol=1e-6)
    with pytest.raises(ValueError, match="expected 0 variables"):
        build_regularized_model(["a", "b"], learn_bandwidth=False).load_weights(path)


def test_load_weights_rejects_extra_kf_regularization_layer(tmp_path):
    def build_model(flatten_layer):
        hidden = kf.KFRegularization(layers.Dense(4))
        stack = [keras.Input((5,)), hidden, flatten_layer, layers.Dense(3)]
        return kf.KFModel(keras.Sequential(stack))

    build_model(kf.KFRegularization(layers.Flatten())).save_weights(tmp_path / "two.weights.h5")
    with pytest.raises(ValueError, match=r"KF state in .*kf_regularization_1"):
        build_model(layers.Flatten()).load_weights(tmp_path / "two.weights.h5")


@pytest.mark.parametrize("path", ["kf_state/taps/tap", "kf_state/taps", "kf_state/vars/split_seed"])
def test_load_weights_rejects_kf_state_under_unknown_path(path, tmp_path):
    copy_path = shutil.copy(FIXTURE_DIRECTORY / "literal.weights.h5", tmp_path)
    with h5py.File(copy_path, "r+") as file:
        file.move(path, f"{path}_renamed")
    with pytest.raises(ValueError, match=r"KF state in .*_renamed|split_seed"):
        compile_with_adam(KF_MODEL_BUILDERS["literal"]()).load_weights(copy_path)


def test_load_weights_accepts_file_with_partial_kf_state(tmp_path):
    one_layer_model = build_regularized_model(["a"])
    one_layer_model.kf_layers[0].log_bandwidth.assign(0.7)
    sources = [
        (one_layer_model, [1.5 * np.exp(0.7), 1.5]),
        (build_regularized_model(["a", "b"], learn_bandwidth=False), [1.5, 1.5]),
        (kf.strip(one_layer_model), [1.5, 1.5]),
    ]
    for source, expected_bandwidths in sources:
        source.save_weights(tmp_path / "model.weights.h5")
        model = build_regularized_model(["a", "b"])
        model.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_allclose(get_bandwidths(model), expected_bandwidths, rtol=1e-6)
        np.testing.assert_array_equal(to_numpy(model(X)), to_numpy(source(X)))


@pytest.mark.backends
@pytest.mark.parametrize("layer_names", [["b", "a"], ["b"]])
def test_load_weights_rejects_bandwidth_of_other_layer(layer_names, tmp_path):
    source, path = build_regularized_model(layer_names), tmp_path / "model.weights.h5"
    source.kf_layers[0].log_bandwidth.assign(0.7)
    source.save_weights(path)
    model = build_regularized_model(["a", "b"])
    with pytest.raises(ValueError, match=r"layers\[0\] is Dense\[0\], but was saved as Flatten"):
        model.load_weights(path)
    with pytest.warns(UserWarning, match="KF state for other layers"):
        model.load_weights(path, skip_mismatch=True)
    np.testing.assert_array_equal(get_bandwidths(model), [1.5, 1.5])
    np.testing.assert_array_equal(to_numpy(model(X)), to_numpy(source(X)))


def test_load_weights_matches_layers_despite_other_names_and_added_dropout(tmp_path):
    def build_model(*extra_layers):
        stack = [keras.Input((5,)), *extra_layers, layers.Dense(4), layers.Dense(3)]
        return kf.regularize(keras.Sequential(stack))

    source, model = build_model(), build_model(layers.Dropout(0.1))
    source.kf_layers[0].log_bandwidth.assign(0.7)
    source.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(get_bandwidths(model), get_bandwidths(source))
