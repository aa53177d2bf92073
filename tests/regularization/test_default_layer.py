"""The layer that `regularize` selects when `layers` is not given."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf
from tests.regularization.helpers import build_nested_model
from tests.regularization.model_builders import DenseBlock
from tests.support import compile_model, fit_model, make_blobs

pytestmark = pytest.mark.usefixtures("without_grappler")


def list_regularized_names(model):
    return [kf_layer.layer.name for kf_layer in model.kf_layers]


def make_cnn_layers(
    is_frozen=False,
    has_hidden_dense=True,
    pooling_class=layers.GlobalAveragePooling2D,
    has_convolutions=True,
):
    stack = []
    if has_convolutions:
        stack += [layers.Conv2D(2, 3, trainable=not is_frozen), layers.Conv2D(2, 1)]
    stack += [pooling_class(name="pooled"), layers.BatchNormalization(name="normalized")]
    if has_hidden_dense:
        stack += [layers.Dense(4), layers.ReLU(name="hidden")]
    return [*stack, layers.Dropout(0.1), layers.Dense(3)]


class SubclassedSequential(keras.Model):
    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def test_default_layer_is_last_dense_input_before_dropout():
    assert list_regularized_names(kf.regularize(build_nested_model())) == ["activation"]


@pytest.mark.parametrize("model_class", [keras.Sequential, SubclassedSequential])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "pooled"),
        ({"is_frozen": True}, "hidden"),
        ({"has_convolutions": False}, "hidden"),
        ({"pooling_class": layers.Flatten}, "hidden"),
        ({"has_hidden_dense": False}, "normalized"),
    ],
)
def test_default_layer_is_global_pooling_only_for_trainable_cnn(model_class, options, expected):
    model = kf.regularize(model_class(make_cnn_layers(**options)))
    model(np.zeros((2, 4, 4, 1), "float32"))
    assert list_regularized_names(model) == [expected]


def test_default_layer_is_not_pooling_of_single_branch():
    image, table = keras.Input((4, 4, 1)), keras.Input((2,))
    pooled = layers.GlobalAveragePooling2D()(layers.Conv2D(2, 3)(image))
    hidden = layers.Dense(4, name="hidden")(layers.Concatenate()([pooled, table]))
    model = kf.regularize(keras.Model([image, table], layers.Dense(3)(hidden)))
    assert list_regularized_names(model) == ["hidden"]


def test_loaded_model_keeps_layer_selected_before_unfreezing(tmp_path):
    stack = [keras.Input((4, 4, 1)), *make_cnn_layers(is_frozen=True)]
    model = kf.regularize(keras.Sequential(stack))
    model.trainable = True
    model.save(tmp_path / "model.keras")
    assert list_regularized_names(keras.saving.load_model(tmp_path / "model.keras")) == ["hidden"]


def test_default_features_can_be_output_of_non_layer_operation():
    inputs = keras.Input((5,))
    outputs = layers.Dense(3, "softmax")(inputs + layers.Dense(5)(inputs))
    model = compile_model(kf.regularize(keras.Model(inputs, outputs)))
    assert fit_model(model, *make_blobs())["kf_error"] > 0


# The rank of the input without its batch axis, and a function that creates the layers of the head.
HEADS = {
    "token_dense": (2, lambda: [layers.SpatialDropout1D(0.1), layers.Dense(3), layers.Softmax()]),
    "token_einsum": (2, lambda: [layers.EinsumDense("abc,cd->abd", (None, 3))]),
    "time_distributed": (
        2,
        lambda: map(layers.TimeDistributed, [layers.Dropout(0.1), layers.Dense(3), layers.ReLU()]),
    ),
    "time_distributed_model": (
        2,
        lambda: [layers.TimeDistributed(keras.Sequential([layers.Dense(4), layers.Dense(3)]))],
    ),
    "conv_1d": (2, lambda: [layers.Conv1D(3, 1)]),
    "conv_3d": (4, lambda: [layers.Conv3D(3, 1)]),
    "separable": (3, lambda: [layers.SeparableConv2D(3, 3)]),
    "transposed": (3, lambda: [layers.Conv2DTranspose(3, 2, 2)]),
    "padded": (3, lambda: [layers.ZeroPadding2D(), layers.Conv2D(3, 3)]),
    "resized": (3, lambda: [layers.Conv2D(3, 1), layers.Resizing(8, 8), layers.Softmax()]),
    "reshaped": (3, lambda: [layers.Conv2D(3, 1), layers.Reshape((16, 3))]),
    "pooled": (3, lambda: [layers.Conv2D(3, 1), layers.ReLU(), layers.GlobalAveragePooling2D()]),
}


@pytest.mark.parametrize("model_class", [keras.Sequential, SubclassedSequential])
@pytest.mark.parametrize("head_name", HEADS)
def test_default_layer_provides_input_of_head(model_class, head_name):
    rank, make_head = HEADS[head_name]
    stack = [layers.Dense(2), layers.Dense(2), layers.ReLU(name="hidden"), *make_head()]
    model = kf.regularize(model_class(stack))
    model(np.zeros((2, *[4] * rank), "float32"))
    assert list_regularized_names(model) == ["hidden"]


def test_default_layer_is_found_behind_skip_connection_from_input():
    images = keras.Input((4, 4, 1))
    noise = layers.Conv2D(1, 1)(layers.Conv2D(2, 1, name="hidden")(images))
    model = kf.regularize(keras.Model(images, layers.Subtract()([images, noise])))
    assert list_regularized_names(model) == ["hidden"]


@pytest.mark.parametrize("is_built", [False, True])
def test_default_layer_is_inside_custom_head_after_convolutions(is_built):
    head = DenseBlock()
    stack = [layers.Conv2D(2, 1), layers.Conv2D(2, 1), layers.Flatten(), head]
    model = kf.regularize(keras.Sequential([keras.Input((4, 4, 1))] * is_built + stack))
    model(np.zeros((2, 4, 4, 1), "float32"))
    assert model.kf_layers[0].layer is head.hidden


def test_convolutional_head_without_hidden_layer_is_rejected():
    with pytest.raises(ValueError, match="no hidden layer"):
        kf.regularize(keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(3, 1)]))


def test_classifier_with_convolutional_head_trains():
    stack = [layers.Reshape((1, 1, 5)), layers.Conv2D(8, 1), layers.Conv2D(3, 1), layers.Flatten()]
    model = kf.regularize(keras.Sequential([keras.Input((5,)), *stack, layers.Softmax()]))
    assert fit_model(compile_model(model), *make_blobs())["kf_error"] > 0


# One member of each family, with the class and the width of its default layer. The members of a
# family share the code of their head.
APPLICATIONS = {
    "ConvNeXtTiny": (layers.LayerNormalization, 768),
    "DenseNet121": (layers.GlobalAveragePooling2D, 1024),
    "EfficientNetB0": (layers.GlobalAveragePooling2D, 1280),
    "EfficientNetV2B0": (layers.GlobalAveragePooling2D, 1280),
    "InceptionResNetV2": (layers.GlobalAveragePooling2D, 1536),
    "InceptionV3": (layers.GlobalAveragePooling2D, 2048),
    "MobileNet": (layers.GlobalAveragePooling2D, 1024),
    "MobileNetV2": (layers.GlobalAveragePooling2D, 1280),
    "MobileNetV3Small": (layers.GlobalAveragePooling2D, 576),
    "NASNetMobile": (layers.GlobalAveragePooling2D, 1056),
    "ResNet50": (layers.GlobalAveragePooling2D, 2048),
    "ResNet50V2": (layers.GlobalAveragePooling2D, 2048),
    "VGG16": (layers.Dense, 4096),
    "VGG19": (layers.Dense, 4096),
    "Xception": (layers.GlobalAveragePooling2D, 2048),
}


def find_application_default_layer(name):
    """Regularize the graph of a model of `keras.applications`, without allocating its weights."""

    def find_default_layer():
        with keras.StatelessScope(initialize_variables=False):
            application = getattr(keras.applications, name)(weights=None)
            return kf.regularize(application).kf_layers[0].layer

    # Keras would initialize the variables later. Its list of them is discarded with the thread.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(find_default_layer).result()


@pytest.mark.parametrize("name", APPLICATIONS)
def test_default_layer_of_application_has_one_feature_vector_per_image(name):
    expected_class, expected_width = APPLICATIONS[name]
    layer = find_application_default_layer(name)
    assert type(layer) is expected_class
    assert layer.output.shape[1:] in [(expected_width,), (1, 1, expected_width)]


def test_every_application_family_is_tested():
    builders = {name: value for name, value in vars(keras.applications).items() if callable(value)}
    expected = {builder.__module__ for builder in builders.values()}
    assert {builders[name].__module__ for name in APPLICATIONS} == expected
