import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import kf_keras as kf
from kf_keras import backend
from kf_keras.bridge import LayerFeatures, as_layer, detect_drift, kernel_classifier
from kf_keras.kernel_methods import (
    Falkon,
    KernelRidge,
    LogisticFalkon,
    NonparametricKernelFlow,
    NystromRidge,
    RandomFeaturesRidge,
)
from kf_keras.kernels import Gaussian, Laplacian, Matern, Sinc

X = np.random.default_rng(0).normal(size=(900, 4)).astype("float32")
Y = np.digitize(np.hypot(X[:, 0], X[:, 1]), [0.9, 1.5])


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    hidden_layer = keras.layers.Dense(24, "relu", name="hidden")
    kf_layer = kf.KFRegularization(hidden_layer, bandwidth=2.0, kernel="matern52")
    model = kf.KFModel(keras.Sequential([keras.Input((4,)), kf_layer, keras.layers.Dense(3)]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.02), loss)
    model.fit(X[:600], Y[:600], batch_size=100, epochs=4, verbose=0)
    return model


def compute_hidden_features(model, x):
    weights, bias = model.get_layer("hidden").get_weights()
    return np.maximum(x @ weights + bias, 0)


@pytest.mark.backends
def test_kernel_classifier_uses_learned_kernel(model):
    classifier = kernel_classifier(model, X[:600], Y[:600])
    assert classifier.score(X[600:], Y[600:]) > 0.85

    features = compute_hidden_features(model, X[:600])
    mean_squared_distance = np.mean(np.sum((features[:, None] - features[None]) ** 2, axis=-1))
    bandwidth = float(keras.ops.convert_to_numpy(model.kf_layers[0].bandwidth))
    assert bandwidth != 2.0
    kernel = classifier[-1].kernel_
    assert (type(kernel), kernel.nu) == (Matern, 2.5)
    assert 1 / (2 * kernel.sigma**2) == pytest.approx(bandwidth / mean_squared_distance, rel=1e-4)


def test_kernel_classifier_is_independent_of_label_format_and_layer_alias(model):
    estimator = LogisticFalkon(n_centers=50, random_state=0)
    expected, *other_coefficients = (
        kernel_classifier(model, X, labels, name, estimator=estimator)[-1].coef_
        for labels, name in [(Y, None), (Y[:, None], "hidden"), (np.eye(3)[Y], "kf_hidden")]
    )
    for actual in other_coefficients:
        np.testing.assert_allclose(actual, expected)
    assert estimator.kernel is None


def test_regression_pipeline_on_stripped_model_supports_pickle_and_clone(model):
    stripped_model, features = kf.strip(model), compute_hidden_features(model, X)
    pipeline = kernel_classifier(stripped_model, X, X[:, 0], "hidden", estimator=Ridge())
    expected = Ridge().fit(features, X[:, 0]).predict(features)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(pipeline)).predict(X), expected, atol=1e-4)
    assert clone(pipeline)[0].model is stripped_model


def test_bridge_functions_reject_invalid_arguments(model):
    with pytest.raises(ValueError, match=r"no KF layer.*hidden"):
        LayerFeatures(kf.strip(model)).transform(X)
    with pytest.raises(ValueError, match="one class for each row"):
        kernel_classifier(model, X, np.ones((len(X), 3)))
    with pytest.raises(ValueError, match="constant"):
        kernel_classifier(model, np.zeros_like(X), Y)
    with pytest.raises(NotFittedError):
        as_layer(Falkon())
    with pytest.raises(TypeError, match="Received: Ridge"):
        as_layer(Ridge())
    with pytest.raises(TypeError, match="Received: NonparametricKernelFlow"):
        as_layer(NonparametricKernelFlow(n_steps=1).fit(X, Y))


def test_detect_drift_accepts_null_data_and_locates_shifted_rows(model):
    rng = np.random.default_rng(1)
    p_values = []
    # Use the median of three tests, because one null sample can have a small p-value by chance.
    for _ in range(3):
        reference, data = np.split(rng.normal(size=(1800, 4)).astype("float32"), [1500])
        p_values.append(detect_drift(model, reference, data, n_toys=39).p_value)
    assert np.median(p_values) > 0.05
    data[:40] = 0.1 * data[:40] + [1.2, -1.2, 0, 0]
    result = detect_drift(model, reference, data, n_toys=100)
    assert result.p_value < 0.01
    assert np.mean(np.argsort(result.scores)[-30:] < 40) > 0.7


@pytest.mark.backends
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (KernelRidge(Laplacian()), X[:, 0]),
        (RandomFeaturesRidge(n_features=80, random_state=0), X[:, :2]),
        (NystromRidge(Sinc(0.7), n_centers=40, random_state=0), X[:, :2]),
        (LogisticFalkon(Matern(), n_centers=40, random_state=0), Y),
        (LogisticFalkon(n_centers=40, random_state=0), Y > 0),
    ],
    ids=["kernel_ridge", "random_features", "nystrom", "softmax", "binary"],
)
def test_as_layer_matches_estimator_after_reloading(estimator, y, tmp_path):
    x = X + 100
    estimator.fit(x[:600], y[:600])
    expected = getattr(estimator, "predict_proba", estimator.predict)(x[600:]).reshape(300, -1)
    keras.Sequential([keras.Input((4,)), as_layer(estimator)]).save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded_model.output_shape == (None, expected.shape[1])
    actual = keras.ops.convert_to_numpy(loaded_model(x[600:]))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.skipif(backend.NAME != "tensorflow", reason="exports a TensorFlow SavedModel")
def test_kernel_head_built_under_mixed_precision_exports_to_saved_model(model, tmp_path):
    import tensorflow as tf

    classifier = kernel_classifier(model, X, Y, estimator=LogisticFalkon(n_centers=60))
    keras.config.set_dtype_policy("mixed_float16")
    try:
        head = as_layer(classifier[-1])
    finally:
        keras.config.set_dtype_policy("float32")
    network = keras.Sequential([keras.Input((4,)), kf.strip(model).get_layer("hidden"), head])
    network.export(str(tmp_path / "saved"), verbose=False)
    loaded_model = tf.saved_model.load(str(tmp_path / "saved"))
    actual, expected = loaded_model.serve(X[:7]), classifier.predict_proba(X[:7])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.skipif(
    backend.NAME != "tensorflow", reason="requires float64, which only TensorFlow preserves"
)
def test_as_layer_warns_on_float32_error_and_is_accurate_in_float64():
    x = X[:, :1].astype(float)
    estimator = Falkon(Gaussian(2.0), penalty=1e-13, random_state=0).fit(x, np.sin(4 * x[:, 0]))
    with pytest.warns(UserWarning, match="off by up to"):
        as_layer(estimator)
    actual = as_layer(estimator, dtype="float64")(x)
    np.testing.assert_allclose(actual[:, 0], estimator.predict(x), atol=1e-3)


@pytest.mark.backends
def test_nan_input_is_rejected_despite_relu(model):
    x_with_nan = X.copy()
    x_with_nan[700, 2] = np.nan
    for call_with_nan in (
        lambda: detect_drift(model, X[:600], x_with_nan[600:]),
        lambda: detect_drift(model, x_with_nan, X[:50]),
        lambda: kernel_classifier(model, x_with_nan, Y),
    ):
        with pytest.raises(ValueError, match="inputs contain NaN"):
            call_with_nan()


@pytest.mark.backends
def test_layer_features_include_every_call_of_layer():
    sequences = X[:60].reshape(20, 3, 4)
    dense = keras.layers.Dense(5, name="shared")
    step_outputs = [keras.ops.convert_to_numpy(dense(sequences[:, step])) for step in range(3)]
    for inner_layer, expected in (
        (dense, np.mean(step_outputs, 0)),
        (keras.Sequential([dense]), np.hstack(step_outputs)),
    ):
        sequence_model = keras.Sequential(
            [keras.Input((3, 4)), keras.layers.TimeDistributed(inner_layer)]
        )
        actual = LayerFeatures(sequence_model, "shared").transform(sequences)
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    inputs = [keras.Input((4,)), keras.Input((4,))]
    siamese_model = keras.Model(inputs, dense(inputs[0]) - dense(inputs[1]))
    actual = LayerFeatures(siamese_model, "shared").transform([sequences[:, 0], sequences[:, 1]])
    np.testing.assert_allclose(np.sort(actual), np.sort(np.hstack(step_outputs[:2])), atol=1e-5)

    recurrent_model = keras.Sequential([keras.Input((3, 4)), keras.layers.GRU(2, name="encoder")])
    with pytest.raises(ValueError, match="Select the enclosing layer 'encoder'"):
        LayerFeatures(recurrent_model, "gru_cell").transform(sequences)


def test_layer_features_preserve_pandas_output_after_clone_and_pickle(model):
    transformer = LayerFeatures(kf.strip(model), "hidden").set_output(transform="pandas")
    data_frame = pd.DataFrame(X[:9], index=list("abcdefghi"))
    for instance in transformer, clone(transformer), pickle.loads(pickle.dumps(transformer)):
        actual = instance.fit_transform(data_frame)
        assert (actual.index[-1], actual.columns[-1]) == ("i", "layerfeatures23")
        np.testing.assert_allclose(actual, compute_hidden_features(model, X[:9]), atol=1e-5)
    clone(transformer).set_output(transform="default")
    assert isinstance(transformer.transform(data_frame), pd.DataFrame)
