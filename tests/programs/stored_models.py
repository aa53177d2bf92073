"""Writes the Keras files of tests/fixtures/release-0.6.0.

Run this file with that release on the PYTHONPATH, and with the output directory as its argument,
once on each Keras backend.
"""

import sys
from pathlib import Path

import joblib
import keras
import numpy as np
from keras import layers

import kf_keras as kf
from kf_keras import kernel_methods
from kf_keras.bridge import kernel_classifier
from kf_keras.kernels import Gaussian, Matern
from kf_keras.networks import fused, spectral, tuned
from tests.programs.released_files import (
    MODEL_BUILDERS,
    X,
    Y,
    compile_with_adam,
    get_bandwidths,
    train_and_predict,
    write_model_files,
)

IMAGES = np.random.RandomState(0).uniform(size=(2, 8, 8, 1)).astype("float32")


@keras.saving.register_keras_serializable(package="tests")
class WrapperSubclass(kf.KFModel):
    pass


def build_with_literal_objective():
    """Return a model whose KF layer has both variables, `log_bandwidth` and `first_spread`."""
    stack = [keras.Input((5,)), layers.Dense(4, "tanh", name="hidden"), layers.Dense(3, "softmax")]
    return kf.regularize(keras.Sequential(stack), "hidden", 0.1, objective="literal")


def build_wrapper_subclass():
    """Return a `KFModel` subclass around a regularized model and a `KFRegularization`."""
    base = keras.Sequential([keras.Input((5,)), layers.Dense(4, "tanh", name="hidden")])
    inputs = keras.Input((5,))
    hidden = kf.KFRegularization(layers.Dense(4, "tanh"))(kf.regularize(base, "hidden")(inputs))
    return WrapperSubclass(keras.Model(inputs, layers.Dense(3, "softmax")(hidden)))


KF_MODEL_BUILDERS = MODEL_BUILDERS | {
    "literal": build_with_literal_objective,
    "wrapper_subclass": build_wrapper_subclass,
}


def build_inference_models():
    """Return models with all other registered classes, as (model, inputs) by name."""
    options = {"penalty": 1e-2, "random_state": 0}
    estimators = [
        kernel_methods.LogisticFalkon(Matern(2.0), n_centers=8, **options).fit(X, Y),
        kernel_methods.RandomFeaturesRidge(Gaussian(2.0), n_features=8, **options).fit(X, X[:, 0]),
    ]
    inputs = keras.Input((5,))
    outputs = layers.Concatenate()(
        [kernel_methods.as_layer(estimator)(inputs) for estimator in estimators]
    )
    network_layers = [
        keras.Input(IMAGES.shape[1:]),
        kf.data.MnistAugmentation(seed=0),
        kf.data.ShiftAndFlip(seed=0),
        tuned.PatchConvolution(2, 3, kernel_initializer=tuned.PaddedGlorot(1, 2, seed=0)),
        tuned.GlobalBatchNorm(),
        spectral.SpectralConvolution(2, 3),
        fused.FusedBatchNorm(),
        tuned.FusedMaxPooling(),
        fused.FusedDropout(0.5),
    ]
    classifier = kernel_methods.KFClassifier(n_steps=5, n_centers=4, random_state=0).fit(
        X[:, :2], Y
    )
    return {
        "as_layer": (keras.Model(inputs, outputs), X),
        "to_keras": (classifier.to_keras(), X[:, :2]),
        "network_layers": (keras.Sequential(network_layers), IMAGES),
    }


def write_fixtures(output_directory):
    keras.utils.set_random_seed(0)
    expected = {}
    for name, build_model in KF_MODEL_BUILDERS.items():
        model = compile_with_adam(build_model())
        expected[f"{name}_saved"] = write_model_files(model, name, output_directory)
        expected[f"{name}_bandwidths"] = get_bandwidths(model)
        expected[f"{name}_resumed"] = train_and_predict(model)
    for name, (model, inputs) in build_inference_models().items():
        model.save(output_directory / f"{name}.keras")
        expected |= {f"{name}_inputs": inputs, f"{name}_saved": model.predict(inputs, verbose=0)}

    estimator = kernel_methods.LogisticFalkon(n_centers=8, penalty=1e-2, random_state=0)
    pipeline = kernel_classifier(build_with_literal_objective(), X, Y, estimator=estimator)
    joblib.dump(pipeline, output_directory / "kernel_classifier.joblib", compress=3)
    expected["kernel_classifier_saved"] = pipeline.predict_proba(X)
    np.savez_compressed(output_directory / "model_outputs.npz", **expected)


def write_backend_fixture(output_directory):
    """Write one trained model, for the other backends to load."""
    model, stem = (
        compile_with_adam(build_with_literal_objective()),
        f"literal_{keras.config.backend()}",
    )
    train_and_predict(model)
    model.save(output_directory / f"{stem}.keras")
    outputs = {"predictions": model.predict(X, verbose=0), "bandwidths": get_bandwidths(model)}
    np.savez(output_directory / f"{stem}.npz", **outputs)


if __name__ == "__main__":
    if keras.config.backend() == "tensorflow":
        write_fixtures(Path(sys.argv[1]))
    else:
        write_backend_fixture(Path(sys.argv[1]))
