"""The networks of the tasks, with their optimizers and losses."""

import functools
from collections.abc import Callable
from typing import Any

from reproduce.common.hardware import Hardware
from reproduce.common.schedules import make_optimizer
from reproduce.regularizers.methods import CONVOLUTIONAL, DENSE, FLATTENED
from reproduce.regularizers.tasks import LabeledSplit, Task
from reproduce.regularizers.text_models import TEXT_NETWORK_BUILDERS

import keras
from keras import layers

from kf_keras import networks

_RESNET_PRESET = "hf://timm/resnet18.a1_in1k"
LAYER_NAMES = {DENSE: "relu8", CONVOLUTIONAL: "pooled", FLATTENED: "flattened"}
"""The Keras name of each layer, in the network where it is not the default of `regularize`."""


def _build_mlp(
    input_shape: Any, output_count: int, dropout_rate: float, hardware: Hardware
) -> keras.Model:
    x = inputs = keras.Input(input_shape)
    for _ in range(2):
        x = layers.Dense(256, "relu")(x)
        x = layers.Dropout(dropout_rate)(x) if dropout_rate else x
    return keras.Model(inputs, layers.Dense(output_count)(x))


def _build_paper_cnn(
    filter_count: int, input_shape: Any, output_count: int, dropout_rate: float, hardware: Hardware
) -> keras.Model:
    """Build the paper's CNN, scaled to `filter_count` filters in its first block."""
    return networks.paper_cnn(
        (filter_count, 2 * filter_count),
        (8 * filter_count, 2 * filter_count),
        dropout={7: dropout_rate, 8: dropout_rate} if dropout_rate else None,
        tuned=hardware.has_gpu,
        fused=hardware.uses_fused_ops,
        input_shape=input_shape,
        classes=output_count,
    )


def _build_flatten_cnn(
    input_shape: Any, output_count: int, dropout_rate: float, hardware: Hardware
) -> keras.Model:
    """Build a CNN with two convolutions, followed by `Flatten` and one hidden dense layer."""
    images = keras.Input(input_shape)
    x = layers.MaxPooling2D()(layers.Conv2D(32, 3, activation="relu")(images / 255))
    x = layers.MaxPooling2D(name="pooled")(layers.Conv2D(64, 3, activation="relu")(x))
    x = layers.Dense(128, "relu", name="hidden")(layers.Flatten(name="flattened")(x))
    x = layers.Dropout(dropout_rate)(x) if dropout_rate else x
    return keras.Model(images, layers.Dense(output_count)(x))


@functools.cache
def _load_pretrained_resnet() -> Any:
    """Load the classifier whose backbone all models share. Each run restores its weights."""
    import keras_hub

    classifier = keras_hub.models.ImageClassifier.from_preset(_RESNET_PRESET, num_classes=1)
    classifier.preprocessor.image_size = (64, 64)
    return classifier


def _build_resnet(
    input_shape: Any, output_count: int, dropout_rate: float, hardware: Hardware
) -> keras.Model:
    pretrained = _load_pretrained_resnet()
    return type(pretrained)(
        pretrained.backbone, output_count, pretrained.preprocessor, dropout=dropout_rate
    )


NETWORK_BUILDERS: dict[str, Callable[[Any, int, float, Hardware], keras.Model]] = {
    "mlp": _build_mlp,
    "cnn": functools.partial(_build_paper_cnn, 32),
    "small cnn": functools.partial(_build_paper_cnn, 4),
    "flat cnn": _build_flatten_cnn,
    "resnet": _build_resnet,
}


def build_compiled_model(
    task: Task,
    train_split: LabeledSplit,
    hardware: Hardware,
    dropout: float = 0.0,
    smoothing: float = 0.0,
) -> keras.Model:
    """Build and compile the network of a task, without KF.

    The names of the last two parameters are the values of `Regularizer.rival`.

    Args:
        task: Provides the network and the length of the learning rate schedule.
        train_split: Determines the input shape and the number of outputs.
        hardware: Selects the layer implementations of the paper's CNN.
        dropout: The dropout rate. The text networks have no dropout.
        smoothing: The label smoothing factor.

    Returns:
        A model that outputs logits, or one real value for regression.
    """
    inputs, output_count = train_split.inputs, train_split.targets.shape[-1]
    if task.is_text:
        model = TEXT_NETWORK_BUILDERS[task.network](inputs, output_count)
    else:
        model = NETWORK_BUILDERS[task.network](inputs.shape[1:], output_count, dropout, hardware)
    step_count = task.epochs * task.train_size // task.batch_size
    optimizer = (
        make_optimizer("cosine", step_count)
        if task.is_paper_cnn
        else keras.optimizers.Adam(task.learning_rate)
    )
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=smoothing)
    model.compile(optimizer, "mse" if task.is_regression else loss, metrics=[])
    return model
