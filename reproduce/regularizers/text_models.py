"""The networks of the text tasks. Each takes token indices, and outputs logits."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops


class _PositionEmbedding(layers.Layer):
    """Adds a trainable vector for each position to a sequence (batch, length, width)."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.embeddings = self.add_weight(shape=input_shape[1:], initializer="uniform")

    def call(self, inputs: Any) -> Any:
        return ops.add(inputs, self.embeddings)


def _build_embedding_average(train_inputs: np.ndarray, class_count: int) -> keras.Model:
    tokens = keras.Input(train_inputs.shape[1:], dtype="int32")
    x = layers.Embedding(int(train_inputs.max()) + 1, 128, mask_zero=True)(tokens)
    return keras.Model(tokens, layers.Dense(class_count)(layers.GlobalAveragePooling1D()(x)))


def _build_transformer(train_inputs: np.ndarray, class_count: int) -> keras.Model:
    """Build one post-norm encoder block of width 64, followed by the average over the positions.

    The attention masks the padding. The average includes it, because `MultiHeadAttention` removes
    the Keras mask from its input, which is the residual branch.
    """
    tokens = keras.Input(train_inputs.shape[1:], dtype="int32")
    x = layers.Embedding(int(train_inputs.max()) + 1, 64, mask_zero=True)(tokens)
    x = _PositionEmbedding()(x)
    x = layers.LayerNormalization()(layers.add([x, layers.MultiHeadAttention(2, 32)(x, x)]))
    feed_forward_output = layers.Dense(64)(layers.Dense(128, "relu")(x))
    x = layers.LayerNormalization()(layers.add([x, feed_forward_output]))
    return keras.Model(tokens, layers.Dense(class_count)(layers.GlobalAveragePooling1D()(x)))


def _build_tagger(train_inputs: np.ndarray, class_count: int) -> keras.Model:
    """Build two convolutions over the concatenated embeddings of each word's three inputs."""
    tokens = keras.Input(train_inputs.shape[1:], dtype="int32")
    embeddings = [
        layers.Embedding(int(max_index) + 1, 32)(tokens[:, :, feature_index])
        for feature_index, max_index in enumerate(train_inputs.max(axis=(0, 1)))
    ]
    x = layers.concatenate(embeddings)
    for _ in range(2):
        x = layers.Conv1D(96, 3, padding="same", activation="relu")(x)
    return keras.Model(tokens, layers.Dense(class_count)(x))


TEXT_NETWORK_BUILDERS: dict[str, Callable[[np.ndarray, int], keras.Model]] = {
    "embedding average": _build_embedding_average,
    "transformer": _build_transformer,
    "tagger": _build_tagger,
}
"""Each function takes the training inputs, which determine the vocabulary, and the class count."""
