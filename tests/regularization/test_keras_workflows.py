"""A `KFModel` supports the standard workflows of a Keras model."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import kf_keras as kf
from examples import custom_loop
from kf_keras.data.sampler import IndexedBatches
from tests.support import (
    SPARSE_LOSS,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    require_backend,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("without_grappler")

X, Y = make_blobs(48)


@pytest.mark.backends
def test_evaluate_and_predict_match_original_model():
    original = compile_model(build_mlp(kernel_regularizer="l2"), metrics=["accuracy"])
    model = compile_model(kf.regularize(original), learning_rate=0.0, metrics=["accuracy"])
    logs = fit_model(model, X, Y, validation_data=(X, Y), batch_size=20)

    assert logs["loss"] == pytest.approx(logs["val_loss"], rel=1e-6)
    assert sorted(name for name in logs if "val_" in name) == ["val_accuracy", "val_loss"]
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(original.evaluate(X, Y, verbose=0))
    assert len(model.test_on_batch(X, Y)) == 2
    np.testing.assert_array_equal(model.predict(X, verbose=0), original.predict(X, verbose=0))


def test_summary_matches_original_model(capsys):
    original = build_mlp()
    model = kf.regularize(original, verbose=False)
    model.summary()
    actual = capsys.readouterr().out
    original.summary()
    expected = capsys.readouterr().out
    assert actual.split("Total")[0] == expected.split("Total")[0]
    assert model.layers == original.layers
    assert (model.input_shape, model.output_shape) == ((None, 5), (None, 3))


def test_get_layer_finds_wrapped_layer():
    hidden = layers.Dense(4, name="hidden")
    model = kf.KFModel(keras.Sequential([keras.Input((5,)), kf.KFRegularization(hidden)]))
    assert model.get_layer("hidden") is hidden
    assert model.get_layer(index=0).name == "kf_hidden"


@pytest.mark.parametrize("model_type", ["sequential", "functional"])
@pytest.mark.parametrize("uses_wrapper", [False, True])
def test_feature_extractor_connects_before_and_after_strip(model_type, uses_wrapper):
    second_layer = layers.Dense(4, name="second")
    first_layer = layers.Dense(8, name="first")
    stack = [first_layer, kf.KFRegularization(second_layer) if uses_wrapper else second_layer]
    original = keras.Sequential([keras.Input((5,)), *stack, layers.Dense(3)])
    if model_type == "functional":
        original = keras.Model(original.inputs[0], original.outputs[0])
    model = kf.KFModel(original) if uses_wrapper else kf.regularize(original)
    expected_outputs = to_numpy(second_layer(first_layer(X))), original.predict(X, verbose=0)
    for variant in (original, model, kf.strip(model)):
        extractor = keras.Model(variant.inputs[0], [second_layer.output, variant.outputs[0]])
        for actual, expected in zip(extractor(X), expected_outputs, strict=True):
            np.testing.assert_allclose(to_numpy(actual), expected, atol=1e-6)


@require_backend("tensorflow")
def test_grad_cam_matches_original_model():
    import tensorflow as tf

    stack = [layers.Conv2D(4, 3, name="conv"), layers.GlobalMaxPooling2D(), layers.Dense(3)]
    original = keras.Sequential([keras.Input((6, 6, 1)), *stack])
    images = np.random.default_rng(0).normal(size=(2, 6, 6, 1)).astype("float32")

    def compute_feature_map_gradient(model):
        outputs = [model.get_layer("conv").output, model.outputs[0]]
        extractor = keras.Model(model.inputs[0], outputs)
        with tf.GradientTape() as tape:
            feature_maps, logits = extractor(images)
            score = logits[:, 0]
        return tape.gradient(score, feature_maps).numpy()

    expected = compute_feature_map_gradient(original)
    assert np.any(expected != 0)
    actual = compute_feature_map_gradient(kf.regularize(original, "conv"))
    np.testing.assert_array_equal(actual, expected)


class DeferredKFLayerModel(keras.Model):
    """Creates its KF layer in `build`."""

    def build(self, input_shape):
        self.hidden = kf.KFRegularization(layers.Dense(8, "tanh", name="hidden"))
        self.head = layers.Dense(3, "softmax")
        self.hidden.build(input_shape)
        self.head.build((None, 8))

    def call(self, x):
        return self.head(self.hidden(x))


@pytest.mark.backends
@pytest.mark.parametrize("model_type", ["subclassed", "sequential"])
def test_model_built_by_fit_trains_and_reloads(model_type, tmp_path):
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8, "tanh", name="hidden"), layers.Dense(3, "softmax")]
    if model_type == "subclassed":
        model = kf.KFModel(DeferredKFLayerModel())
    else:
        model = kf.regularize(keras.Sequential(stack))
    compile_model(model, learning_rate=0.1)
    errors = model.fit(X, Y, batch_size=48, epochs=40, verbose=0).history["kf_error_hidden"]
    assert np.mean(errors[-5:]) < np.mean(errors[:5])

    model.save(tmp_path / "model.keras")
    custom_objects = {"DeferredKFLayerModel": DeferredKFLayerModel}
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects)
    assert fit_model(loaded, X, Y) == pytest.approx(fit_model(model, X, Y))


def test_arrays_and_datasets_train_to_same_weights():
    tf = pytest.importorskip("tensorflow")

    def train_weights(*data, **options):
        keras.utils.set_random_seed(0)
        inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
        hidden = layers.Dense(8, "tanh")(layers.Concatenate()(list(inputs.values())))
        model = kf.regularize(keras.Model(inputs, layers.Dense(3, "softmax")(hidden)))
        fit_model(compile_model(model), *data, **options)
        return flatten_weights(model)

    x = {"a": X[:, :2], "b": X[:, 2:]}
    expected = train_weights(x, Y, batch_size=16)
    tf_dataset = tf.data.Dataset.from_tensor_slices((x, Y)).batch(16)
    py_dataset = IndexedBatches((x, Y), np.arange(48).reshape(3, 16))
    for dataset in (tf_dataset, py_dataset):
        np.testing.assert_allclose(train_weights(dataset), expected, atol=1e-6)


@pytest.mark.backends
def test_gradient_accumulation_averages_kf_gradients():
    def build_model(optimizer, skipped_split_count=0):
        model = kf.regularize(build_mlp(), "hidden")
        model.compile(optimizer, SPARSE_LOSS)
        for _ in range(skipped_split_count):
            model.kf_state.split_seed.next()
        return model

    accumulating_model = build_model(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    fit_model(accumulating_model, X, Y, batch_size=24)
    single_step_models = [build_model(keras.optimizers.SGD(0.1), count) for count in (0, 1)]
    for model, rows in zip(single_step_models, (slice(24), slice(24, 48)), strict=True):
        fit_model(model, X[rows], Y[rows])
    expected = np.mean([flatten_weights(model) for model in single_step_models], axis=0)
    np.testing.assert_allclose(flatten_weights(accumulating_model), expected, atol=1e-6)


def test_fit_supports_checkpoint_early_stopping_and_tensorboard(tmp_path):
    model = build_kf_mlp()
    builtin_callbacks = [
        callbacks.ModelCheckpoint(
            tmp_path / "best.keras", "kf_error", mode="min", save_best_only=True
        ),
        callbacks.EarlyStopping(min_delta=10, patience=1, restore_best_weights=True),
        callbacks.TensorBoard(tmp_path / "logs", histogram_freq=1),
    ]
    history = model.fit(
        X, Y, epochs=9, validation_split=0.25, callbacks=builtin_callbacks, verbose=0
    ).history
    assert len(history["loss"]) == 2
    assert model.evaluate(X[36:], Y[36:], verbose=0) == pytest.approx(history["val_loss"][0])
    assert isinstance(keras.saving.load_model(tmp_path / "best.keras"), kf.KFModel)
    assert b"epoch_kf_error" in next((tmp_path / "logs" / "train").glob("events*")).read_bytes()


@require_backend("tensorflow")
def test_exported_model_serves_same_predictions(tmp_path):
    import tensorflow as tf

    model = build_kf_mlp()
    model.export(tmp_path / "saved_model", verbose=False)
    saved_model = tf.saved_model.load(tmp_path / "saved_model")
    np.testing.assert_allclose(saved_model.serve(X), model.predict(X, verbose=0), rtol=1e-6)


@pytest.mark.backends
def test_custom_loop_example_matches_fit():
    baseline, model = build_kf_mlp(), kf.regularize(build_mlp(), "hidden")
    fit_model(baseline, X, Y, batch_size=16)
    batches = zip(np.split(X, 3), np.split(Y, 3), strict=True)
    train_model = custom_loop.TRAIN_FUNCTIONS[keras.config.backend()]
    train_model(model, keras.optimizers.SGD(0.1), batches)
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(baseline), atol=1e-6)
