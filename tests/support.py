"""Small models, data and processes that several test files use."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
BACKEND = keras.config.backend()
SPARSE_LOSS = "sparse_categorical_crossentropy"
# torch.compile takes a minute for each program, so only one dedicated test uses it.
JIT_COMPILE = BACKEND != "torch"
to_numpy = keras.ops.convert_to_numpy
# The warning categories that Python shows to a script's user.
fail_on_warnings = pytest.mark.filterwarnings(
    "error::UserWarning", "error::RuntimeWarning", "error::FutureWarning"
)


def require_backend(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"requires the {backend} backend")


def make_blobs(size=24, classes=3, width=5, seed=0):
    """Return points (size, width) around one random center for each class, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(size) % classes).astype("int32")
    points = rng.normal(size=(classes, width))[labels] + rng.normal(size=(size, width))
    return points.astype("float32"), labels


def build_mlp(outputs=3, activation="softmax", width=5, seed=0, **hidden_options):
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.Input((width,)),
            layers.Dense(8, "tanh", name="hidden", **hidden_options),
            layers.Dense(outputs, activation, name="head"),
        ]
    )


def compile_model(model, loss=SPARSE_LOSS, learning_rate=0.1, jit_compile="auto", **options):
    model.compile(keras.optimizers.SGD(learning_rate), loss, jit_compile=jit_compile, **options)
    return model


def build_kf_mlp(loss=SPARSE_LOSS, outputs=3, activation="softmax", jit_compile="auto", **options):
    model = kf.regularize(build_mlp(outputs, activation), "hidden", **options)
    return compile_model(model, loss, jit_compile=jit_compile)


def fit_model(model, x, y=None, **options):
    """Train without shuffling, and return the last epoch's logs."""
    history = model.fit(x, y, **{"verbose": 0, "shuffle": False} | options).history
    return {name: values[-1] for name, values in history.items()}


def flatten_weights(model):
    """Return the weights of `model` as one vector, without those of its KF layers."""
    kf_weight_names = "log_bandwidth", "first_spread"
    weights = [weight for weight in model.weights if weight.name not in kf_weight_names]
    return np.concatenate([to_numpy(weight).ravel() for weight in weights])


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process, status=0):
    output, _ = process.communicate()
    assert process.returncode == status, output
    return output


def run_python(*arguments, **environment):
    return wait_for_output(start_python(*arguments, **environment))
