"""Keras metrics as scores of `compare`, checked against scikit-learn."""

import keras
import numpy as np
import pytest
from keras import losses, ops
from scipy.special import expit
from sklearn import metrics

from kf_keras.comparison import metrics as metrics_module
from kf_keras.comparison.scores import ValidationSet
from tests.comparison.helpers import build_identity_model, score_model, score_outputs

RNG = np.random.default_rng(0)
LABELS, WEIGHTS = RNG.integers(2, size=400), RNG.random(400)
LOGITS = (RNG.normal(size=400) + LABELS - 0.5).astype("float32")[:, None]
PROBABILITIES = expit(LOGITS)


@pytest.mark.backends
@pytest.mark.parametrize(
    ("metric", "oracle", "predictions"),
    [
        ("auc", metrics.roc_auc_score, LOGITS),
        ("accuracy", metrics.accuracy_score, LOGITS > 0),
        ("recall", metrics.recall_score, LOGITS > 0),
        ("mse", metrics.mean_squared_error, PROBABILITIES),
    ],
    ids=["auc", "accuracy", "recall", "mse"],
)
def test_named_metric_receives_probabilities_and_weights(metric, oracle, predictions):
    loss = losses.BinaryCrossentropy(from_logits=True)
    actual = score_outputs(LOGITS, LABELS, loss, WEIGHTS, metric=metric, batch_size=200)[metric]
    assert actual == pytest.approx(oracle(LABELS, predictions, sample_weight=WEIGHTS), abs=5e-4)


@pytest.mark.parametrize("expects_logits", [False, True])
def test_outputs_are_converted_to_format_of_baseline(expects_logits):
    metric = keras.metrics.BinaryCrossentropy(from_logits=expects_logits)
    outputs = PROBABILITIES if expects_logits else LOGITS
    model = build_identity_model((1,), losses.BinaryCrossentropy(not expects_logits))
    keras_metric = metrics_module.KerasMetric("entropy", metric, expects_logits)
    actual = ValidationSet((outputs, LABELS), 400).score(model, keras_metric).values["entropy"]
    assert actual == pytest.approx(metrics.log_loss(LABELS, PROBABILITIES), rel=1e-4)


def test_compiled_metric_is_found_despite_automatic_name_suffix():
    precision = [keras.metrics.Precision(thresholds=0.8) for _ in range(2)][1]
    model = build_identity_model((1,), "binary_crossentropy", metrics=[precision])
    actual = score_model(model, (PROBABILITIES, LABELS), "precision").values["precision"]
    assert actual == pytest.approx(metrics.precision_score(LABELS, PROBABILITIES > 0.8))


def test_compiled_metric_belongs_to_selected_output():
    inputs = keras.Input((1,))
    model = keras.Model(inputs, {name: keras.layers.Identity()(inputs) for name in "ab"})
    thresholds = {"a": 0.2, "b": 0.7}
    compiled_metrics = {
        name: [keras.metrics.Recall(threshold, name="hit_rate")]
        for name, threshold in thresholds.items()
    }
    model.compile("sgd", "binary_crossentropy", metrics=compiled_metrics, run_eagerly=True)
    data = PROBABILITIES, {"a": LABELS, "b": LABELS}
    actual = score_model(model, data, "hit_rate", output="b").values["hit_rate"]
    assert actual == pytest.approx(metrics.recall_score(LABELS, PROBABILITIES > 0.7))


def test_jackknife_matches_binomial_error_for_rows_sorted_by_class(monkeypatch):
    monkeypatch.setattr(metrics_module, "_MAX_BUFFERED_VALUES", 200)
    model, order = (
        build_identity_model((1,), "binary_crossentropy"),
        np.argsort(LABELS, stable=True),
    )
    scores = score_model(model, (PROBABILITIES[order], LABELS[order]), "recall")
    recall, pseudovalues = scores.values["recall"], scores.row_values["recall"]
    assert recall == pytest.approx(metrics.recall_score(LABELS, LOGITS > 0))
    binomial_error = (recall * (1 - recall) / LABELS.sum()) ** 0.5
    standard_error = pseudovalues.std(ddof=1) / len(pseudovalues) ** 0.5
    assert standard_error == pytest.approx(binomial_error, rel=0.35)


class MaxError(keras.metrics.Metric):
    """A metric whose state is not a sum over rows, and that ignores `sample_weight`."""

    def __init__(self):
        super().__init__(name="max_error")
        self.maximum = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.maximum.assign(ops.maximum(self.maximum, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.maximum


def test_metric_with_non_additive_state_has_value_but_no_sampling_variance():
    scores = score_model(build_identity_model((1,), "mse"), (LOGITS, WEIGHTS), MaxError())
    assert scores.values["max_error"] == pytest.approx(metrics.max_error(WEIGHTS, LOGITS))
    assert "max_error" not in scores.row_values


@pytest.mark.parametrize("axes", [(3,), (1, 2, 3), None], ids=["pixel", "image", "batch"])
def test_function_receives_images_and_may_reduce_any_axes(axes):
    def overlap(y_true, y_pred):
        assert len(y_pred.shape) == 4
        return ops.mean(y_true * y_pred, axis=axes)

    outputs, y = PROBABILITIES.reshape(20, 5, 4, 1), LABELS.reshape(20, 5, 4).astype(float)
    weights = None if axes is None else WEIGHTS[:20]
    actual = score_outputs(outputs, y, "binary_crossentropy", weights, metric=overlap, batch_size=8)
    expected = np.average((y * outputs[..., 0]).mean(axis=(1, 2)), weights=weights)
    assert actual["overlap"] == pytest.approx(expected, rel=1e-5)


def test_metric_replaces_default_scores_that_do_not_apply():
    def mean_error(y_true, y_pred):
        return ops.abs(y_true - y_pred[:, 0])

    mean_and_variance = np.c_[LOGITS, PROBABILITIES]
    actual = score_outputs(mean_and_variance, WEIGHTS, "mse", metric=mean_error)
    assert actual == pytest.approx({"mean_error": metrics.mean_absolute_error(WEIGHTS, LOGITS)})


def test_metric_with_several_values_raises():
    with pytest.raises(ValueError, match="one number as its result"):
        metric = keras.metrics.Recall([0.3, 0.6])
        score_outputs(PROBABILITIES, LABELS, "binary_crossentropy", metric=metric)
