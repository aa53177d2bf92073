"""`regularize` and `strip` on existing models."""

import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf
from kf_keras.keras_utils.layer_tree import list_all_layers
from tests.regularization.helpers import build_nested_model
from tests.support import (
    BACKEND,
    SPARSE_LOSS,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    require_backend,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("without_grappler")

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 255, (6, 32, 32, 3)).astype("float32")
TOKENS = RNG.integers(1, 20, (6, 7)) * (np.arange(7) < RNG.integers(2, 8, (6, 1)))
LABELS = np.arange(6) % 3


def build_application(name):
    return getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=3)


def build_lstm():
    return keras.Sequential(
        [
            keras.Input((7,), dtype="int32"),
            layers.Embedding(20, 8, mask_zero=True),
            layers.LSTM(8, return_sequences=True, name="a"),
            layers.LSTM(8, name="b"),
            layers.Dense(3, "softmax"),
        ]
    )


def build_transformer():
    tokens = keras.Input((7,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True)(tokens)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4, name="attention")(query=x, value=x)])
    x = layers.LayerNormalization(name="norm")(layers.Add()([x, layers.Dense(8, "gelu")(x)]))
    return keras.Model(tokens, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


def build_tabular_model():
    normalization = layers.Normalization()
    normalization.adapt(make_blobs(6)[0])
    return keras.Sequential(
        [keras.Input((5,)), normalization, layers.Dense(8), layers.Dense(3, "softmax")]
    )


@pytest.mark.parametrize(
    ("build_model", "x", "layer_names"),
    [
        pytest.param(
            lambda: build_application("ResNet50"),
            IMAGES,
            ["conv4_block6_out", "avg_pool"],
            id="ResNet50",
        ),
        pytest.param(
            lambda: build_application("EfficientNetB0"), IMAGES, None, id="EfficientNetB0"
        ),
        pytest.param(build_lstm, TOKENS, ["a", "b"], id="LSTM", marks=pytest.mark.backends),
        pytest.param(
            build_transformer,
            TOKENS,
            ["attention", "norm"],
            id="Transformer",
            marks=pytest.mark.backends,
        ),
        pytest.param(build_tabular_model, make_blobs(6)[0], None, id="tabular"),
    ],
)
def test_regularized_model_trains_reloads_and_strips(build_model, x, layer_names, tmp_path):
    original = build_model()
    initial_weights = flatten_weights(original)
    model = kf.regularize(original, layer_names)
    compile_model(model, learning_rate=1e-4, run_eagerly=x is IMAGES)
    assert 0 < fit_model(model, x, LABELS)["kf_error"] < 10
    assert np.any(flatten_weights(original) != initial_weights)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    stripped = kf.strip(loaded)
    for layer in [stripped, *list_all_layers(stripped)]:
        assert type(layer).__module__.startswith("keras.")
    expected = to_numpy(model(x))
    for variant in (original, loaded, stripped):
        np.testing.assert_allclose(to_numpy(variant(x)), expected, atol=1e-6)


def test_nested_layers_get_separate_weights_and_are_stripped():
    original = build_nested_model()
    model = kf.regularize(original, ["base/inner", "base"], weight=[0.1, 2.0])
    actual = {kf_layer.layer.name: kf_layer.weight for kf_layer in model.kf_layers}
    assert actual == {"inner": 0.1, "base": 2.0}
    assert [layer.name for layer in list_all_layers(kf.strip(model)) if "kf_" in layer.name] == []
    assert original.get_layer("base").layers[0].name == "inner"


def test_unfreezing_original_base_unfreezes_regularized_model():
    original = build_nested_model()
    original.get_layer("base").trainable = False
    model = kf.regularize(original)
    initial_trainable_count = len(model.trainable_weights)
    original.get_layer("base").trainable = True
    assert len(model.trainable_weights) == initial_trainable_count + 2


def test_strip_preserves_sparse_and_trainable_flags():
    stack = [layers.Dense(8), kf.KFRegularization(layers.Dense(8)), layers.Dense(8)]
    base = keras.Sequential([keras.Input((6,)), *stack], name="base")
    base.trainable = False
    stack[2].trainable = True
    is_sparse = BACKEND == "tensorflow"
    original = keras.Sequential([keras.Input((6,), sparse=is_sparse), base, layers.Dense(3)])
    for model in (kf.KFModel(original), kf.regularize(kf.strip(original))):
        for variant in (model, kf.strip(model)):
            base = variant.get_layer("base")
            trainable_flags = [layer.trainable for layer in (base, *base.layers)]
            assert trainable_flags == [False, False, False, True]
            assert variant.inputs[0].sparse == is_sparse


def test_model_copies_do_not_share_mutable_state():
    original = build_mlp()
    model = kf.regularize(original)
    model.custom_attribute = "value"
    stripped = kf.strip(model)
    stripped.pop()
    stripped.add(layers.Dense(7))
    assert [variant.output_shape[1] for variant in (original, model, stripped)] == [3, 3, 7]
    assert len(original.layers) == len(model.layers) == 2
    assert stripped.custom_attribute == "value"
    assert not hasattr(original, "custom_attribute")
    assert not original.compiled


def test_message_says_that_only_returned_model_has_kf(capsys):
    original = build_mlp()
    kf.regularize(original)
    assert capsys.readouterr().out == (
        "The returned model has KF on the output of 'hidden'. The original model has no KF.\n"
    )
    kf.regularize(original, verbose=False)
    kf.regularize(SingleLayerModel(original))  # Its layer is printed only if the result is called.
    assert capsys.readouterr().out == ""


@require_backend("tensorflow")
def test_forward_hook_captures_quantized_lora_output():
    original = build_mlp()
    original.get_layer("hidden").enable_lora(2)
    original.get_layer("hidden").quantize("int8")
    assert fit_model(compile_model(kf.regularize(original)), *make_blobs())["kf_error"] > 0


@pytest.mark.backends
@require_backend("jax")
def test_rematerialization_does_not_change_trained_weights():
    with keras.RematScope("full"):
        base = keras.Sequential([layers.Dense(8, "tanh", name="hidden")])
        head = layers.Dense(3, "softmax")
        rematerialized = keras.Sequential([keras.Input((5,)), base, head])
    rematerialized.set_weights(build_mlp().get_weights())
    models = [compile_model(kf.regularize(original)) for original in (rematerialized, build_mlp())]
    for model in models:
        fit_model(model, *make_blobs())
    np.testing.assert_allclose(*map(flatten_weights, models), atol=1e-6)


def test_regularize_preserves_custom_loss_and_metrics_of_loaded_model(tmp_path):
    def compute_custom_loss(y, probabilities):
        return keras.losses.get(SPARSE_LOSS)(y, probabilities)

    path = tmp_path / "original.keras"
    compile_model(build_mlp(), compute_custom_loss, metrics=["accuracy"]).save(path)
    original = keras.saving.load_model(path, {"compute_custom_loss": compute_custom_loss})
    model = kf.regularize(original)
    assert {"accuracy", "kf_error"} <= fit_model(model, *make_blobs()).keys()
    assert model.optimizer is not original.optimizer


def test_regularized_output_layer_keeps_name_as_loss_key():
    inputs = keras.Input((5,))
    outputs = [
        layers.Dense(3, "softmax", name="label")(inputs),
        layers.Dense(1, name="size")(inputs),
    ]
    model = kf.regularize(keras.Model(inputs, outputs), "label", output="label")
    compile_model(model, {"label": SPARSE_LOSS, "size": "mse"})
    x, y = make_blobs()
    logs = fit_model(model, x, {"label": y, "size": x[:, 0]})
    assert {"label_loss", "kf_error_label"} <= logs.keys()


class SingleLayerModel(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.inner_layer = layer

    def call(self, x):
        return self.inner_layer(x)


def call_regularized_subclass(layer_name):
    return kf.regularize(SingleLayerModel(layers.Dense(3)), layer_name)(make_blobs()[0])


@pytest.mark.parametrize(
    ("call_api", "message"),
    [
        (lambda: call_regularized_subclass(None), "no hidden layer"),
        (lambda: call_regularized_subclass("missing"), "no layer named"),
        (lambda: kf.regularize(build_lstm(), "lstm_cell"), "2 layers named"),
        (
            lambda: kf.regularize(build_lstm(), "a/lstm_cell"),
            "each time step. Select the enclosing layer 'a'",
        ),
        (lambda: kf.regularize(build_nested_model(), []), "at least one"),
        (lambda: kf.strip(SingleLayerModel(kf.KFRegularization(layers.Dense(3)))), "export"),
        (lambda: kf.regularize(kf.regularize(build_mlp())), "already has KF layers"),
        (lambda: kf.regularize(build_mlp(), ["hidden", "head"], [1.0]), "one for each"),
        (lambda: kf.regularize(build_mlp(), ["hidden", "hidden"]), "without duplicates"),
        (lambda: kf.regularize(keras.Sequential([layers.Dense(3)])), "no hidden layer"),
    ],
)
def test_regularize_and_strip_reject_invalid_arguments(call_api, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call_api()
