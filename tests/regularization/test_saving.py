"""Saving, loading and resuming a `KFModel`, including the files of releases 0.1 and 0.1.1."""

import keras
import numpy as np
import pytest

import kf_keras as kf
from tests.programs import released_files, resumable
from tests.support import (
    BACKEND,
    FIXTURES,
    SPARSE_LOSS,
    build_kf_mlp,
    build_mlp,
    fit_model,
    flatten_weights,
    make_blobs,
    run_python,
    start_python,
    to_numpy,
    wait_for_output,
)

X, Y = make_blobs()

RELOAD_PROGRAM = """
import sys, keras, numpy as np
directory = sys.argv[1]
data = np.load(f"{directory}/data.npz")
sys.modules["kf_keras"] = None  # Importing it now fails, as if it were not installed.
predictions = keras.saving.load_model(f"{directory}/stripped.keras").predict(data["x"], verbose=0)
del sys.modules["kf_keras"]
import kf_keras
model = keras.saving.load_model(f"{directory}/model.keras")
model.fit(data["x"], data["y"], epochs=2, shuffle=False, verbose=0)
np.savez(f"{directory}/results.npz", predictions, *(w.numpy() for w in model.weights))
"""


@pytest.mark.backends
def test_model_reloaded_in_new_process_resumes_exactly(tmp_path):
    model = build_kf_mlp(weight=0.5, kernel="matern", warmup=3, nugget=0.1, bandwidth=2.0, seed=5)
    fit_model(model, X, Y, epochs=2)
    model.save(tmp_path / "model.keras")
    kf.strip(model).save(tmp_path / "stripped.keras")
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    predictions = model.predict(X, verbose=0)

    run_python("-c", RELOAD_PROGRAM, tmp_path)
    fit_model(model, X, Y, epochs=2)
    expected_arrays = [predictions, *map(to_numpy, model.weights)]
    with np.load(tmp_path / "results.npz") as results:
        for actual, expected in zip(results.values(), expected_arrays, strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.backends
def test_killed_training_resumes_exactly(tmp_path):
    wait_for_output(start_python("-m", "tests.programs.resumable", tmp_path, 2), status=9)
    resumed = resumable.train(tmp_path)
    assert resumed.history.epoch == [2, 3]
    uninterrupted = resumable.train(tmp_path / "uninterrupted")
    for actual, expected in zip(resumed.variables, uninterrupted.variables, strict=True):
        np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected))


@keras.saving.register_keras_serializable(package="tests")
def double_features(features):
    return 2 * features


def test_save_preserves_pooling_function(tmp_path):
    build_kf_mlp(pooling=double_features).save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").kf_layers[0].pooling is double_features


def test_checkpoint_with_adam_state_loads_into_compiled_model_without_kf(tmp_path):
    target, source = build_mlp(seed=1), kf.regularize(build_mlp())
    for model in (target, source):
        model.compile("adam", SPARSE_LOSS)
    path = tmp_path / "checkpoint.weights.h5"
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    fit_model(source, X, Y, callbacks=[checkpoint])
    with pytest.warns(UserWarning, match="optimizer"):  # The file also has the bandwidth's moments.
        target.load_weights(path)
    np.testing.assert_array_equal(flatten_weights(target), flatten_weights(source))


def test_legacy_h5_format_is_rejected_before_training(tmp_path):
    model, path = build_kf_mlp(), tmp_path / "best.h5"
    save_functions = [
        lambda: fit_model(model, X, Y, callbacks=[keras.callbacks.ModelCheckpoint(path)]),
        lambda: model.fit(X, Y, 8, 1, 0, [keras.callbacks.ModelCheckpoint(path)]),
        lambda: model.save(path),
    ]
    for save_model in save_functions:
        with pytest.raises(ValueError, match=r"'\.keras'"):
            save_model()
    assert int(model.optimizer.iterations) == 0
    assert not path.exists()
    with pytest.raises(ValueError, match=r"'\.keras'"):
        keras.saving.save_model(model, path)


@pytest.mark.backends
@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
@pytest.mark.parametrize("name", released_files.MODEL_BUILDERS)
def test_release_0_1_1_files_load_and_resume(name, suffix, tmp_path):
    def load_model(path):
        if suffix == ".keras":
            return keras.saving.load_model(path)
        model = released_files.compile_with_adam(released_files.MODEL_BUILDERS[name]())
        model.load_weights(path)
        return model

    directory, resaved_path = FIXTURES / "release-0.1.1", tmp_path / f"resaved{suffix}"
    loaded = load_model(directory / f"{name}{suffix}")
    (loaded.save if suffix == ".keras" else loaded.save_weights)(resaved_path)
    reloaded = load_model(resaved_path)
    with np.load(directory / "expected.npz") as expected:
        for model in (loaded, reloaded):
            for actual in (model.predict(released_files.X, verbose=0), model(released_files.X)):
                np.testing.assert_allclose(to_numpy(actual), expected[f"{name}_saved"], 1e-5)
            split_count = to_numpy(model.kf_state.split_seed.state)[1]
            assert split_count == int(model.optimizer.iterations) == 3
        actual = released_files.train_and_predict(reloaded)
        if BACKEND == "tensorflow":  # The random splits differ between backends.
            np.testing.assert_allclose(actual, expected[f"{name}_resumed"], atol=2e-6)


@pytest.mark.backends
def test_release_0_1_model_loads_with_all_state():
    model = keras.saving.load_model(FIXTURES / "model-0.1.keras")
    kf_layer = model.kf_layers[0]
    with np.load(FIXTURES / "model-0.1.npz") as expected:
        actual = model.predict(expected["x"], verbose=0)
        np.testing.assert_allclose(actual, expected["y"], atol=1e-6)
        assert float(to_numpy(kf_layer.bandwidth)) == pytest.approx(expected["bandwidth"])
    assert (kf_layer.weight, kf_layer.warmup) == (0.5, 1)
    assert list(to_numpy(model.kf_state.split_seed.state)) == [5, 3]
    assert int(to_numpy(model.optimizer.iterations)) == 3
    assert fit_model(model, X, Y)["kf_error"] > 0
