"""A model and NumPy reference values that several regularization test modules use."""

import keras
import numpy as np
from keras import layers

import kf_keras as kf
from tests import oracles
from tests.support import to_numpy


def compute_hidden_features(model, x):
    """Compute the output of the layer "hidden" of `build_mlp` in NumPy."""
    kernel, bias = model.get_layer("hidden").get_weights()
    return np.tanh(x @ kernel + bias)


def draw_first_split(labels):
    """Return each row's half, 0 or 1, in the first step of a `KFModel` with the default seed."""
    return to_numpy(kf.balanced_halves(labels, keras.random.SeedGenerator(0)))


def compute_first_step_error(features, labels, **options):
    """Compute the oracle's KF error for class `labels` on the split of the first step."""
    return oracles.compute_classification_error(
        features, labels, draw_first_split(labels), **options
    )


def build_nested_model():
    """Build a Functional model of two Sequential models, with dropout before the last Dense."""
    base_layers = [
        layers.Dense(8, name="inner"),
        layers.ReLU(name="activation"),
        layers.Dropout(0.1),
    ]
    base = keras.Sequential([keras.Input((5,)), *base_layers], name="base")
    head = keras.Sequential([layers.Dropout(0.1), layers.Dense(3), layers.Softmax()], name="head")
    inputs = keras.Input((5,))
    return keras.Model(inputs, head(base(inputs)))
