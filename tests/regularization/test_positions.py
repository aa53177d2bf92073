"""Targets for each token, pixel or time step."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import kf_keras as kf
from kf_keras.regularization.positions import SAMPLED_POSITION_COUNT
from tests.support import (
    JIT_COMPILE,
    SPARSE_LOSS,
    compile_model,
    fit_model,
    flatten_weights,
    require_backend,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("without_grappler")
RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(2, 7, 8)
TOKEN_MASK = np.arange(6) < LENGTHS[:, None]
TOKENS = (RNG.integers(1, 9, (8, 6)) * TOKEN_MASK).astype("int32")
TAGS = RNG.integers(0, 3, (8, 6)).astype("int32")
IMAGES = RNG.normal(size=(2, 8, 8, 2)).astype("float32")
SEGMENTS = RNG.integers(0, 3, (2, 8, 8)).astype("int32")


def build_tagger(mask_zero=False, length=6):
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(9, 4, "random_normal", mask_zero=mask_zero)
    stack = [embedding, layers.Dense(4, "tanh", name="hidden"), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((length,), dtype="int32"), *stack])


def build_unet(width=3, activation="softmax"):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((8, 8, 2))
    skip = layers.Conv2D(3, 3, padding="same", name="skip")(inputs)
    coarse = layers.Conv2D(4, 3, 2, padding="same", name="coarse")(skip)
    hidden = layers.Concatenate(name="hidden")([layers.UpSampling2D()(coarse), skip])
    return keras.Model(inputs, layers.Conv2D(width, 1, activation=activation)(hidden))


def compute_features(model, name, x):
    return to_numpy(keras.Model(model.inputs[0], model.get_layer(name).output)(x))


def compute_row_term(rows, y, loss=SPARSE_LOSS, width=3):
    """Return the first KF term of an MLP whose features are `rows`, padded as a sample is."""
    padding = SAMPLED_POSITION_COUNT - len(rows)
    rows, y = (np.concatenate([array, array[:1].repeat(padding, 0)]) for array in (rows, y))
    stack = [keras.Input(rows.shape[1:]), layers.Identity(name="rows"), layers.Dense(width)]
    model = compile_model(kf.regularize(keras.Sequential(stack), "rows"), loss)
    return compute_term(model, rows, y, 1.0 * (np.arange(len(rows)) < len(rows) - padding))


def compute_term(model, x, y, sample_weight=None):
    with model.kf_step(y, sample_weight):
        model(x)
        (term,) = model.losses
    assert to_numpy(term) > 0
    return float(to_numpy(term))


@pytest.mark.parametrize("method", ["mask", "ignore_class", "negative_id", "large_id"])
def test_tagger_term_equals_that_of_included_tokens_as_rows(method):
    original = build_tagger(mask_zero=method == "mask")
    rows = compute_features(original, "hidden", TOKENS)[TOKEN_MASK]
    loss, padding_tag = SPARSE_LOSS, {"negative_id": -1, "large_id": 255}.get(method, 2)
    tags = TAGS % 2
    if method == "ignore_class":
        loss = losses.SparseCategoricalCrossentropy(ignore_class=2)
    model = compile_model(kf.regularize(original), loss)
    actual = compute_term(model, TOKENS, np.where(TOKEN_MASK, tags, padding_tag))
    assert actual == pytest.approx(compute_row_term(rows, tags[TOKEN_MASK]), rel=1e-4)


@pytest.mark.parametrize("has_sample_weight", [False, True])
def test_zero_weight_tokens_are_excluded_and_scale_term_like_task_loss(has_sample_weight):
    rows = compute_features(build_tagger(), "hidden", TOKENS)[TOKEN_MASK]
    model = compile_model(kf.regularize(build_tagger()), "categorical_crossentropy")
    one_hot_tags = np.eye(3)[TAGS] * (1 if has_sample_weight else TOKEN_MASK[..., None])
    actual = compute_term(model, TOKENS, one_hot_tags, TOKEN_MASK if has_sample_weight else None)
    expected = TOKEN_MASK.mean() * compute_row_term(rows, TAGS[TOKEN_MASK])
    assert actual == pytest.approx(expected, rel=1e-4)


def test_gradient_ratio_does_not_grow_with_position_count():
    def compute_gradient_ratio(length):
        rng = np.random.default_rng(0)
        x, y = rng.normal(size=(8, length, 4)), rng.integers(0, 3, (8, length))
        keras.utils.set_random_seed(0)
        stack = [keras.Input((length, 4)), layers.Dense(4), layers.Dense(3, "softmax")]
        model = compile_model(kf.regularize(keras.Sequential(stack)), learning_rate=0.0)
        history = model.fit(x, y, epochs=5, verbose=0).history
        return np.mean(history["kf_gradient_ratio"])

    # Without a correction, 64 times the positions would give 8 times the ratio.
    assert compute_gradient_ratio(1024) == pytest.approx(compute_gradient_ratio(16), rel=0.4)


@pytest.mark.parametrize(
    ("loss", "width", "y"),
    [
        (SPARSE_LOSS, 3, SEGMENTS[..., None]),
        ("binary_crossentropy", 1, SEGMENTS > 0),
        ("binary_crossentropy", 2, IMAGES > 0),
        ("mse", 2, IMAGES),
    ],
    ids=["classes", "binary", "multilabel", "regression"],
)
def test_coarse_feature_map_uses_label_at_center_of_each_cell(loss, width, y):
    original = build_unet(width, "sigmoid")
    rows = compute_features(original, "coarse", IMAGES).reshape(32, 4)
    expected = compute_row_term(rows, y[:, 1::2, 1::2].reshape(32, -1), loss, width)
    model = compile_model(kf.regularize(original, "coarse"), loss)
    assert compute_term(model, IMAGES, y) == pytest.approx(expected, rel=1e-4)


def test_output_without_channel_axis_has_same_term():
    def compute_model_term(output_shape):
        unet = build_unet(1, "sigmoid")
        original = keras.Model(unet.input, layers.Reshape(output_shape)(unet.output))
        model = compile_model(kf.regularize(original), "binary_crossentropy")
        return compute_term(model, IMAGES, (SEGMENTS > 0).reshape(2, *output_shape))

    assert compute_model_term((8, 8)) == compute_model_term((8, 8, 1))


@pytest.mark.parametrize(
    ("loss", "y"),
    [(losses.SparseCategoricalCrossentropy(axis=1), SEGMENTS), ("mse", np.eye(3)[SEGMENTS])],
    ids=["classes", "regression"],
)
def test_channels_first_model_has_same_term_as_channels_last(loss, y):
    def compute_model_term(data_format, loss, x, y):
        stack = [layers.AveragePooling2D(1, data_format=data_format, name="hidden")]
        stack += [layers.UpSampling2D(1, data_format=data_format)]
        original = keras.Sequential([keras.Input(x.shape[1:]), *stack])
        return compute_term(compile_model(kf.regularize(original, "hidden"), loss), x, y)

    x = np.concatenate([IMAGES, IMAGES[..., :1] ** 2], axis=-1)
    expected = compute_model_term("channels_last", "mse" if y.ndim == 4 else SPARSE_LOSS, x, y)
    x, y = (np.moveaxis(array, -1, 1) if array.ndim == 4 else array for array in (x, y))
    assert compute_model_term("channels_first", loss, x, y) == pytest.approx(expected, rel=1e-4)


@pytest.mark.backends
def test_tagger_update_equals_that_of_mlp_on_tokens():
    tagger = compile_model(kf.regularize(build_tagger(mask_zero=True)))
    tagger_logs = fit_model(tagger, TOKENS, TAGS)
    embedding, *dense_layers = build_tagger().layers
    stack = [keras.Input((1,), dtype="int32"), embedding, layers.Flatten(), *dense_layers]
    loss = losses.SparseCategoricalCrossentropy(ignore_class=-1)
    mlp = compile_model(kf.regularize(keras.Sequential(stack)), loss)
    padding = 0, SAMPLED_POSITION_COUNT - TOKEN_MASK.sum()
    tokens, tags = np.pad(TOKENS[TOKEN_MASK], padding), np.pad(TAGS[TOKEN_MASK] + 1, padding) - 1
    mlp_logs = fit_model(mlp, tokens[:, None], tags, batch_size=SAMPLED_POSITION_COUNT)
    assert tagger_logs == pytest.approx(mlp_logs, rel=1e-3)
    np.testing.assert_allclose(flatten_weights(tagger), flatten_weights(mlp), atol=1e-5)


def test_unet_samples_fixed_number_of_pixels_and_learns():
    x = np.random.default_rng(0).normal(size=(16, 8, 8, 2)).astype("float32")
    y = (x > 0).sum(axis=-1)
    model = compile_model(kf.regularize(build_unet()), learning_rate=0.3, jit_compile=JIT_COMPILE)
    errors = model.fit(x, y, batch_size=8, epochs=10, verbose=0).history["kf_error"]
    assert errors[-1] < 0.8 * errors[0]
    assert model.kf_logs.read_statistics().row_count == [2 * SAMPLED_POSITION_COUNT]


@pytest.mark.parametrize("layer_name", [None, "history"])
def test_multi_step_forecast_is_one_flattened_target(layer_name):
    x, y = (np.random.default_rng(0).normal(size=(24, steps, 2)) for steps in (5, 3))

    def compute_forecast_term(y):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(4, name="history"), layers.Flatten(), layers.Dense(6)]
        original = keras.Sequential([keras.Input((5, 2)), *stack, layers.Reshape(y.shape[1:])])
        return compute_term(compile_model(kf.regularize(original, layer_name), "mse"), x, y)

    assert compute_forecast_term(y) == pytest.approx(compute_forecast_term(y.reshape(24, 6)))


@pytest.mark.parametrize(
    ("hidden", "options"),
    [
        (lambda: layers.Conv1D(4, 2, name="hidden"), {}),
        (lambda: layers.UpSampling1D(name="hidden"), {}),
        (lambda: layers.GlobalAveragePooling1D(name="hidden"), {}),
        (lambda: layers.Dense(4, name="hidden"), {"pooling": "flatten"}),
    ],
    ids=["cropped", "finer", "pooled", "flattened"],
)
def test_labels_that_cannot_be_aligned_raise(hidden, options):
    stack = [layers.Embedding(9, 4), hidden(), layers.Flatten(), layers.Dense(18)]
    original = keras.Sequential([keras.Input((6,)), *stack, layers.Reshape((6, 3))])
    model = compile_model(kf.regularize(original, "hidden", **options))
    with pytest.raises(ValueError, match=r"cannot align .* 'hidden'.*y\.shape=\(8, 6\)"):
        compute_term(model, TOKENS, TAGS)


@require_backend("tensorflow")
def test_dynamic_lengths_are_aligned_and_checked_at_run_time():
    import tensorflow as tf

    def compute_dynamic_term(x, y):
        model = compile_model(kf.regularize(build_tagger(length=None)))

        @tf.function(input_signature=[tf.TensorSpec((None, None), "int32")] * 2, autograph=False)
        def call_model(x, y):
            with model.kf_step(y):
                model(x)
                return ops.sum(model.losses)

        return float(call_model(x, y))

    expected = compute_term(compile_model(kf.regularize(build_tagger())), TOKENS, TAGS)
    assert compute_dynamic_term(TOKENS, TAGS) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot align"):
        compute_dynamic_term(TOKENS[:, :5], TAGS)
