"""Small networks with Keras's default initialization, and data that needs no download."""

from collections.abc import Callable
from typing import NamedTuple

from reproduce.regularizers.text_models import TEXT_NETWORK_BUILDERS

import keras
import numpy as np
from keras import layers

import kf_keras as kf

_VOCABULARY_SIZE, _SEQUENCE_LENGTH, _CLASS_COUNT = 5000, 32, 10

type Arrays = tuple[np.ndarray, np.ndarray]


class Architecture(NamedTuple):
    """A network that outputs logits, and its data.

    Attributes:
        build_model: Takes the inputs, and returns an uncompiled model.
        load_data: Takes a row count, and returns the inputs and their class ids.
    """

    build_model: Callable[[np.ndarray], keras.Model]
    load_data: Callable[[int], Arrays]


def _load_digits(row_count: int) -> Arrays:
    images, digits = kf.data.load("mnist_sample", "train", size=row_count)
    return images / np.float32(255), digits


def _load_digit_masks(row_count: int) -> Arrays:
    """Return digit images, and masks that hold the digit in its pixels and 10 elsewhere."""
    images, digits = _load_digits(row_count)
    return images, np.where(images[..., 0] > 0.25, digits[:, None, None], _CLASS_COUNT)


def _draw_tokens(row_count: int) -> np.ndarray:
    """Draw token indices (row_count, length) with the Zipf distribution of words."""
    ranks = np.random.default_rng(0).zipf(1.2, (row_count, _SEQUENCE_LENGTH))
    return (1 + ranks % (_VOCABULARY_SIZE - 1)).astype("int32")


def _make_documents(row_count: int) -> Arrays:
    """Return token sequences in which every eighth token is a keyword of the class."""
    tokens, classes = _draw_tokens(row_count), np.arange(row_count) % _CLASS_COUNT
    tokens[:, ::8] = 100 + 5 * classes[:, None] + tokens[:, ::8] % 5
    return tokens, classes


def _make_tagged_sentences(row_count: int) -> Arrays:
    """Return three indices for each word, and a tag that depends on the word and the one before."""
    words = _draw_tokens(row_count)
    tags = (words + np.roll(words, 1, axis=1) % 2) % _CLASS_COUNT
    return np.stack([words, words % 500, words % 8], axis=-1), tags


def _make_classifier_builder(
    make_layers: Callable[[], list[keras.Layer]],
) -> Callable[[np.ndarray], keras.Model]:
    """Return a builder of a Sequential model that has the layers, followed by a Dense head."""
    return lambda x: keras.Sequential(
        [keras.Input(x.shape[1:], dtype=x.dtype.name), *make_layers(), layers.Dense(_CLASS_COUNT)]
    )


def _make_cnn_layers(has_batch_norm: bool) -> list[keras.Layer]:
    stack = []
    for filter_count in (16, 32, 64):
        stack.append(layers.Conv2D(filter_count, 3, strides=2, padding="same"))
        stack += [layers.BatchNormalization(), layers.ReLU()] if has_batch_norm else [layers.ReLU()]
    return [*stack, layers.GlobalAveragePooling2D()]


def _make_embedding() -> keras.Layer:
    return layers.Embedding(_VOCABULARY_SIZE, 32)


def _build_attention_network(x: np.ndarray) -> keras.Model:
    """Build one self-attention layer. Without layer normalization, its features are small."""
    tokens = keras.Input(x.shape[1:], dtype="int32")
    embeddings = _make_embedding()(tokens)
    features = layers.MultiHeadAttention(2, 16)(embeddings, embeddings)
    return keras.Model(
        tokens, layers.Dense(_CLASS_COUNT)(layers.GlobalAveragePooling1D()(features))
    )


def _build_unet(x: np.ndarray) -> keras.Model:
    """Build a U-Net with two downsampling stages, and two convolutions at each resolution."""

    def apply_convolutions(features: keras.KerasTensor, filter_count: int) -> keras.KerasTensor:
        for _ in range(2):
            features = layers.Conv2D(filter_count, 3, padding="same", activation="relu")(features)
        return features

    features = images = keras.Input(x.shape[1:])
    skip_connections = []
    for filter_count in (8, 16):
        skip_connections.append(apply_convolutions(features, filter_count))
        features = layers.MaxPooling2D()(skip_connections[-1])
    features = apply_convolutions(features, 32)
    for filter_count in (16, 8):
        features = layers.concatenate([layers.UpSampling2D()(features), skip_connections.pop()])
        features = apply_convolutions(features, filter_count)
    return keras.Model(images, layers.Conv2D(_CLASS_COUNT + 1, 1)(features))


ARCHITECTURES = {
    "MLP": Architecture(
        _make_classifier_builder(lambda: [layers.Flatten(), layers.Dense(256, "relu")]),
        _load_digits,
    ),
    "CNN": Architecture(_make_classifier_builder(lambda: _make_cnn_layers(False)), _load_digits),
    "CNN with batch normalization": Architecture(
        _make_classifier_builder(lambda: _make_cnn_layers(True)), _load_digits
    ),
    "Embedding average": Architecture(
        _make_classifier_builder(lambda: [_make_embedding(), layers.GlobalAveragePooling1D()]),
        _make_documents,
    ),
    "GRU": Architecture(
        _make_classifier_builder(lambda: [_make_embedding(), layers.GRU(32)]), _make_documents
    ),
    "Bidirectional LSTM": Architecture(
        _make_classifier_builder(
            lambda: [_make_embedding(), layers.Bidirectional(layers.LSTM(32))]
        ),
        _make_documents,
    ),
    "Self-attention": Architecture(_build_attention_network, _make_documents),
    "Transformer": Architecture(
        lambda x: TEXT_NETWORK_BUILDERS["transformer"](x, _CLASS_COUNT), _make_documents
    ),
    "Tagger": Architecture(
        lambda x: TEXT_NETWORK_BUILDERS["tagger"](x, _CLASS_COUNT), _make_tagged_sentences
    ),
    "U-Net": Architecture(_build_unet, _load_digit_masks),
}
