"""Models of each supported type. A builder returns a compiled model, inputs and labels."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from tests.support import BACKEND, SPARSE_LOSS, build_mlp, compile_model, make_blobs

X, Y = make_blobs(24)
RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 255, (24, 12, 12, 3)).astype("float32")
TOKENS = RNG.integers(1, 20, (24, 7)) * (np.arange(7) < RNG.integers(2, 8, (24, 1)))
TEXTS = np.array(["good", "bad", "good bad"])[Y].tolist()
register_serializable = keras.saving.register_keras_serializable(package="tests")


def build_sequential():
    return compile_model(build_mlp(kernel_regularizer="l2", activity_regularizer="l2")), X, Y


def build_sequential_without_input():
    stack = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dense(3, "softmax")]
    return compile_model(keras.Sequential(stack)), X, Y


def build_multi_input_multi_output():
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
    concatenated = layers.Concatenate()(list(inputs.values()))
    hidden = concatenated + layers.Dense(5, "tanh")(concatenated)
    outputs = {"label": layers.Dense(3, "softmax")(hidden), "size": layers.Dense(1)(hidden)}
    model = compile_model(keras.Model(inputs, outputs), {"label": SPARSE_LOSS, "size": "mse"})
    return model, {"a": X[:, :2], "b": X[:, 2:]}, {"label": Y, "size": X[:, :1]}


def build_with_partly_frozen_base():
    base = keras.Sequential([keras.Input((5,)), layers.Dense(8), layers.Dense(8, "tanh")])
    base.layers[0].trainable = False
    inputs = keras.Input((5,))
    outputs = layers.Dense(3, "softmax")(layers.Dropout(0.2)(base(inputs, training=False)))
    return compile_model(keras.Model(inputs, outputs)), X, Y


def build_masked_rnn():
    embedding = layers.Embedding(20, 8, "he_normal", mask_zero=True)
    stack = [embedding, layers.GRU(8), layers.Dense(3, "softmax")]
    return compile_model(keras.Sequential([keras.Input((7,), dtype="int32"), *stack])), TOKENS, Y


@register_serializable
class DenseBlock(keras.Layer):
    def build(self, input_shape):
        self.hidden, self.head = layers.Dense(8, "tanh"), layers.Dense(3, "softmax")
        self.hidden.build(input_shape)
        self.head.build((None, 8))

    def call(self, x):
        return self.head(self.hidden(x))


def build_with_subclassed_layer():
    return compile_model(keras.Sequential([keras.Input((5,)), DenseBlock()])), X, Y


@register_serializable
class SubclassedModel(keras.Model):
    """Has the attributes `seed` and `model`, whose names a wrapper might also use."""

    def __init__(self, seed=7, **kwargs):
        super().__init__(**kwargs)
        self.seed, self.model = seed, layers.Dense(8)
        self.dropout, self.head = layers.Dropout(0.1, seed=seed), layers.Dense(3)

    def call(self, x, training=None):
        hidden = ops.tanh(self.model(self.dropout(x, training=training)))
        return ops.softmax(self.head(self.dropout(hidden, training=training)))


def build_subclassed():
    return compile_model(SubclassedModel()), X, Y


@register_serializable
class DeferredLayersModel(keras.Model):
    """Creates its layers in `build`."""

    def build(self, input_shape):
        self.block = DenseBlock()
        self.block.build(input_shape)

    def call(self, x):
        return self.block(x)


def build_with_deferred_layers():
    return compile_model(DeferredLayersModel()), X, Y


@register_serializable
class CustomLossAndPredictModel(SubclassedModel):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.mean((ops.one_hot(y, 3) - y_pred) ** 2)  # This omits `self.losses`.

    def predict(self, x, **kwargs):
        return 100 * super().predict(x / 2, **kwargs)


def build_with_custom_loss_and_predict():
    return compile_model(CustomLossAndPredictModel(), None), X, Y


@register_serializable
class CustomStepModel(keras.Model):
    """A Functional subclass with a backend-specific `train_step`, as in Keras's guides."""

    def train_step(self, *args):
        x, y = args[-1]
        if BACKEND == "jax":
            return self.run_jax_step(args[0], x, y)
        if BACKEND == "torch":
            self.zero_grad()
            loss = self.compute_total_loss(y, self(x, training=True), self.losses)
            loss.backward()
            gradients = [weight.value.grad for weight in self.trainable_weights]
            loss = loss.detach()
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = self.compute_total_loss(y, self(x, training=True), self.losses)
            gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss}

    def compute_total_loss(self, y, predictions, losses):
        return ops.mean(keras.losses.get(SPARSE_LOSS)(y, predictions)) + sum(losses)

    def run_jax_step(self, state, x, y):
        import jax

        trainable_values, non_trainable_values, optimizer_values, metric_values = state

        def compute_loss_and_updates(trainable_values):
            predictions, updated_values, losses = self.stateless_call(
                trainable_values, non_trainable_values, x, training=True, return_losses=True
            )
            return self.compute_total_loss(y, predictions, losses), updated_values

        compute_gradients = jax.value_and_grad(compute_loss_and_updates, has_aux=True)
        (loss, updated_values), gradients = compute_gradients(trainable_values)
        trainable_values, optimizer_values = self.optimizer.stateless_apply(
            optimizer_values, gradients, trainable_values
        )
        return {"loss": loss}, (trainable_values, updated_values, optimizer_values, metric_values)


def build_with_custom_step(model_class=CustomStepModel):
    inputs = keras.Input((5,))
    outputs = layers.Dense(3, "softmax")(layers.Dense(8, "tanh")(inputs))
    return compile_model(model_class(inputs, outputs)), X, Y


def build_distiller():
    distillation_loss = keras.distillation.LogitsDistillation()
    teacher, student = build_mlp(3, None, seed=1), build_mlp(3, None)
    model = keras.distillation.Distiller(teacher, student, distillation_loss)
    return compile_model(model, keras.losses.SparseCategoricalCrossentropy(from_logits=True)), X, Y


def build_with_lora():
    model = build_mlp()
    model.get_layer("hidden").enable_lora(2)
    return compile_model(model), X, Y


def import_keras_hub():
    """Import KerasHub, or skip the test if it is missing or incompatible with this Keras."""
    return pytest.importorskip("keras_hub", exc_type=ImportError)


def build_hub_image_classifier():
    keras_hub = import_keras_hub()
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    model = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)
    return compile_model(model, "auto"), IMAGES, Y


def build_hub_text_classifier(use_lora=True):
    hub_models = import_keras_hub().models
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    tokenizer = hub_models.DistilBertTokenizer(vocabulary)
    preprocessor = hub_models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=4)
    backbone = hub_models.DistilBertBackbone(7, 1, 2, 8, 8, max_sequence_length=4)
    if use_lora:
        backbone.enable_lora(2)
    model = hub_models.DistilBertTextClassifier(backbone, 3, preprocessor)
    # The initial features are so small that the KF gradient would be damped.
    model.pooled_dense.kernel.assign(100 * model.pooled_dense.kernel)
    return compile_model(model, "auto"), TEXTS, Y


MODEL_BUILDERS = [
    build_sequential,
    build_sequential_without_input,
    build_multi_input_multi_output,
    build_with_partly_frozen_base,
    build_masked_rnn,
    build_with_subclassed_layer,
    build_subclassed,
    build_with_deferred_layers,
    build_with_custom_loss_and_predict,
    build_with_custom_step,
    build_distiller,
    build_with_lora,
    pytest.param(build_hub_image_classifier, marks=pytest.mark.hub),
    pytest.param(build_hub_text_classifier, marks=pytest.mark.hub),
]
