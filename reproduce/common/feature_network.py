"""A small MNIST network with 64 features, for the experiments on kernels over learned features."""

import keras
from keras import layers

import kf_keras as kf

FEATURE_LAYER_NAME = "features"


def train_feature_network(with_kf: bool, seed: int, examples: kf.data.Images) -> keras.Model:
    """Train for five epochs with Adam. If `with_kf`, add KF's defaults to the feature layer."""
    keras.utils.set_random_seed(seed)
    x, y = examples
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 5, strides=2, activation="relu"),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(64, activation="relu", name=FEATURE_LAYER_NAME),
            layers.Dense(10),
        ]
    )
    if with_kf:
        model = kf.regularize(model, FEATURE_LAYER_NAME, seed=seed)
    epochs, batch_size = 5, 100
    learning_rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(x) // batch_size)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(learning_rate), loss)
    model.fit(x, y, batch_size=batch_size, epochs=epochs, verbose=0)
    return model
