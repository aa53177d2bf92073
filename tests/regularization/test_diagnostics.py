"""The `KFDiagnostics` callback."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest

import kf_keras as kf
from kf_keras.data.sampler import IndexedBatches
from tests import oracles
from tests.support import (
    BACKEND,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    to_numpy,
)

pytestmark = [pytest.mark.backends, pytest.mark.usefixtures("without_grappler")]

X, Y = make_blobs(48)


def compute_distance_ratio(features, labels):
    distances = np.sqrt(oracles.compute_squared_distances(features))
    is_same_class = labels[:, None] == labels
    within_class_distance = distances[is_same_class & ~np.eye(len(labels), dtype=bool)].mean()
    return distances[~is_same_class].mean() / within_class_distance


@pytest.mark.parametrize("has_kf", [False, True])
def test_diagnostics_match_oracle(has_kf, tmp_path):
    model = build_kf_mlp() if has_kf else compile_model(build_mlp())
    diagnostics = kf.KFDiagnostics(X, Y, None if has_kf else ["hidden"])
    fit_model(model, X, Y, epochs=2, callbacks=[diagnostics])

    features = to_numpy(model.get_layer("hidden")(X))
    expected_ratio = compute_distance_ratio(features, Y)
    expected_error = oracles.compute_classification_error(
        features, Y, to_numpy(kf.balanced_halves(Y, 0))
    )
    history = diagnostics.history["hidden"]
    assert diagnostics.epochs == [0, 1, 2]
    assert history["distance_ratio"][-1] == pytest.approx(expected_ratio, rel=1e-4)
    assert history["kf_error"][-1] == pytest.approx(expected_error, rel=1e-3)
    assert history.get("bandwidth", [None])[0] == (1.5 if has_kf else None)
    assert len(diagnostics.plot(tmp_path / "plot.png").axes) == 2 + has_kf


def test_diagnostics_do_not_change_trained_weights():
    baseline, model = build_kf_mlp(), build_kf_mlp()
    fit_model(baseline, X, Y, epochs=2)
    fit_model(model, X, Y, epochs=2, callbacks=[kf.KFDiagnostics(X, Y)])
    np.testing.assert_array_equal(flatten_weights(model), flatten_weights(baseline))


def make_dataset(dataset_type, arrays):
    """Return batches of 24 rows of `arrays`."""
    if dataset_type == "py_dataset":
        return IndexedBatches(arrays, np.arange(48).reshape(2, 24))
    if dataset_type == "tf_data":
        return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(arrays).batch(24)
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(list(zip(*arrays, strict=True)), batch_size=24)


@pytest.mark.parametrize(
    "dataset_type", ["py_dataset", "torch_loader" if BACKEND == "torch" else "tf_data"]
)
def test_dataset_gives_same_history_as_arrays(dataset_type):
    callbacks = [kf.KFDiagnostics(X, Y), kf.KFDiagnostics(make_dataset(dataset_type, (X, Y)))]
    fit_model(build_kf_mlp(), X, Y, callbacks=callbacks)
    for quantity, expected in callbacks[0].history["hidden"].items():
        assert callbacks[1].history["hidden"][quantity] == pytest.approx(expected, rel=1e-4)


def test_preceding_callbacks_receive_logs_and_results_pickle(tmp_path):
    model, diagnostics, key = build_kf_mlp(), kf.KFDiagnostics(X, Y), "holdout_kf_error_hidden"
    callbacks = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.EarlyStopping(key, min_delta=10, patience=1, mode="min"),
        diagnostics,
    ]
    logs = model.fit(X, Y, epochs=5, callbacks=callbacks, verbose=0).history
    history = diagnostics.history["hidden"]
    assert diagnostics.epochs == [0, 1, 2]
    assert logs[key] == history["kf_error"][1:]
    assert logs["holdout_distance_ratio_hidden"] == history["distance_ratio"][1:]
    assert logs["bandwidth_hidden"] == history["bandwidth"][1:]
    assert list(pd.read_csv(tmp_path / "log.csv")[key]) == pytest.approx(logs[key])

    with pytest.raises(KeyError):
        diagnostics.history["unknown_layer"]
    restored_diagnostics, restored_model = pickle.loads(pickle.dumps((diagnostics, model)))
    assert restored_diagnostics.history == diagnostics.history
    np.testing.assert_array_equal(flatten_weights(restored_model), flatten_weights(model))


@pytest.mark.parametrize("has_kf", [False, True])
def test_tagger_diagnostics_match_oracle_on_unmasked_tokens(has_kf):
    rng = np.random.default_rng(0)
    tokens, tags = rng.integers(5, size=(16, 6)), rng.integers(3, size=(16, 6))
    embedding = keras.layers.Embedding(5, 4, mask_zero=True, name="hidden")
    layers = [keras.Input((6,), dtype="int32"), embedding, keras.layers.Dense(3, "softmax")]
    model = keras.Sequential(layers)
    model = compile_model(kf.regularize(model) if has_kf else model)
    diagnostics = kf.KFDiagnostics(tokens, tags, None if has_kf else "hidden")
    logs = fit_model(model, tokens, tags, callbacks=[diagnostics])
    expected = compute_distance_ratio(to_numpy(embedding(tokens))[tokens > 0], tags[tokens > 0])
    assert logs["holdout_distance_ratio_hidden"] == pytest.approx(expected, rel=1e-3)


class InfiniteBatches(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return X, Y


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda: [X], "`y` is required"),
        (lambda: [iter([(X, Y)])], "must not be an iterator"),
        (lambda: [make_dataset("py_dataset", (X,))], "without labels"),
        (lambda: [InfiniteBatches()], "must be finite"),
        (lambda: [X, Y[:5]], "same number of rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_data_raises_before_training(make_arguments, message):
    model = compile_model(build_mlp())
    with pytest.raises((TypeError, ValueError), match=message):
        fit_model(model, X, Y, callbacks=[kf.KFDiagnostics(*make_arguments(), layers="hidden")])
    assert int(model.optimizer.iterations) == 0
