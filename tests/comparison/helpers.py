"""Models and data for the tests of `compare`."""

import keras
import numpy as np

from kf_keras.comparison.metrics import resolve_metric
from kf_keras.comparison.scores import ValidationSet


def build_identity_model(shape, loss, **compile_options):
    """Return a model that predicts its inputs. It runs eagerly, which avoids tracing."""
    model = keras.Sequential([keras.Input(shape), keras.layers.Identity()])
    model.compile("sgd", loss, run_eagerly=True, **compile_options)
    return model


def score_model(model, data, metric=None, batch_size=150, **options):
    """Return the `Scores` of `model`, including the `metric` argument of `compare`."""
    validation_set = ValidationSet(data, batch_size, **options)
    if metric is not None:
        batch = next(validation_set.iterate_predictions(model))
        metric = resolve_metric(metric, validation_set.list_compiled_metrics(model), batch, [])
    return validation_set.score(model, metric)


def score_outputs(outputs, y, loss, weights=None, **options):
    """Return the scores by name of a model that predicts `outputs` and is compiled with `loss`."""
    model = build_identity_model(outputs.shape[1:], loss)
    return score_model(model, (outputs, y, weights), **options).values


def build_logistic_model(learning_rate=0.3, bias=0.0, **compile_options):
    """Return a logistic regression on 2 inputs. With a learning rate of 0, it is constant."""
    initializers = {
        "kernel_initializer": "zeros",
        "bias_initializer": keras.initializers.Constant(bias),
    }
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid", **initializers)])
    model.compile(keras.optimizers.SGD(learning_rate), "binary_crossentropy", **compile_options)
    return model


def make_imbalanced_data(row_count=1200):
    """Return inputs (n, 2) and binary labels, of which about 5% are 1."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 2)).astype("float32")
    return x, (x[:, 0] + rng.normal(size=row_count) > 2.3).astype(int)
