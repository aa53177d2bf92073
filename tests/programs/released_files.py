"""Writes tests/fixtures/release-0.1.1.

Run this file with that release on the PYTHONPATH, and with the output directory as its argument.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import kf_keras as kf

X = np.random.default_rng(0).normal(size=(24, 5)).astype("float32")
Y = np.arange(24) % 3


# The fixtures contain the registered name and the attribute names.
@keras.saving.register_keras_serializable(package="tests", name="Released")
class LiteralObjectiveModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = kf.KFRegularization(layers.Dense(4, "tanh"), objective="literal", weight=0.1)
        self.head = layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(self.hidden(x))


def build_nested():
    """Return a model with KF on a layer, on a nested model, and on a layer inside that."""
    stack = [layers.Dense(4, name="a"), layers.BatchNormalization(), layers.Dense(4, name="b")]
    inputs = keras.Input((5,))
    hidden = layers.Dense(4, "tanh", name="c")(keras.Sequential(stack, name="base")(inputs))
    model = keras.Model(inputs, layers.Dense(3, "softmax")(hidden))
    return kf.regularize(model, ["c", "a", "base"], [1.0, 0.5, 0.25], seed=3, warmup=1)


def build_with_non_layer_operation():
    """Return a model with KF on the result of an addition, which is not a layer."""
    inputs = keras.Input((5,))
    outputs = layers.Dense(3, "softmax")(inputs + layers.Dense(5)(inputs))
    return kf.regularize(keras.Model(inputs, outputs))


def build_subclassed():
    """Return a subclassed model that contains a `KFRegularization`."""
    model = LiteralObjectiveModel()
    model(X)
    return kf.KFModel(model)


# The keys are the stems of the fixtures' file names.
MODEL_BUILDERS = {
    "nested": build_nested,
    "bare_operation": build_with_non_layer_operation,
    "subclassed": build_subclassed,
}


def compile_with_adam(model):
    """Compile and return `model`. The optimizer is built, so that it can load saved state."""
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    return model


def get_bandwidths(model):
    return np.array([float(keras.ops.stop_gradient(layer.bandwidth)) for layer in model.kf_layers])


def train_and_predict(model):
    """Train for three steps, and return the predictions followed by the sorted bandwidths."""
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    return np.append(model.predict(X, verbose=0), np.sort(get_bandwidths(model)))


# For each network of the paper, its builder and the KF weight of each regularized layer.
PAPER_NETWORKS = {
    "cnn": (lambda: kf.networks.paper_cnn((4, 8), (16, 16)), {"layer3": 30.0, "layer6": 100.0}),
    "wrn": (
        lambda: kf.networks.wide_resnet(10, 1, input_shape=(28, 28, 1)),
        {"block1": 0.01, "block2": 0.03, "block3": 0.09, "block4": 0.27},
    ),
}


def run_paper_train_step(name):
    """Train a network of the paper for one step.

    Returns:
        The logged loss and KF error, and the update of every 20th parameter.
    """
    build_network, kf_weights = PAPER_NETWORKS[name]
    network, rng = build_network(), np.random.default_rng(0)

    def flatten_parameters():
        return np.concatenate([weight.ravel() for weight in network.get_weights()])

    for weight in network.trainable_weights:
        weight.assign((weight.name == "gamma") + rng.normal(0, 0.2, weight.shape))
    initial_parameters = flatten_parameters()
    model = kf.regularize(network, weight=kf_weights)
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    logs = model.train_on_batch(*kf.data.load("mnist_sample", "train", size=100), return_dict=True)
    update = flatten_parameters() - initial_parameters
    return np.array([logs["loss"], logs["kf_error"]]), update[::20]


def write_model_files(model, name, output_directory):
    """Train `model` and save it in both formats. Return its predictions at that point."""
    train_and_predict(model)
    model.save(output_directory / f"{name}.keras")
    model.save_weights(output_directory / f"{name}.weights.h5")
    return model.predict(X, verbose=0)


def write_fixtures(output_directory):
    expected = {}
    for name, build_model in MODEL_BUILDERS.items():
        model = compile_with_adam(build_model())
        expected[f"{name}_saved"] = write_model_files(model, name, output_directory)
        expected[f"{name}_resumed"] = train_and_predict(model)
    for name in PAPER_NETWORKS:
        expected[f"{name}_logs"], expected[f"{name}_moved"] = run_paper_train_step(name)
    np.savez(output_directory / "expected.npz", **expected)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
