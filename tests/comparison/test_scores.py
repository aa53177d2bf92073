"""The default scores of `compare`, checked against scikit-learn."""

import keras
import numpy as np
import pytest
from keras import losses
from scipy.special import expit, softmax
from sklearn import metrics

from tests.comparison.helpers import build_identity_model, score_model, score_outputs

RNG = np.random.default_rng(0)
LABELS, WEIGHTS = RNG.integers(4, size=300), RNG.random(300)
LOGITS = (RNG.normal(size=(300, 4)) + np.eye(4)[LABELS]).astype("float32")


@pytest.mark.backends
@pytest.mark.parametrize(
    ("outputs", "y", "loss"),
    [
        (LOGITS, LABELS, losses.SparseCategoricalCrossentropy(from_logits=True)),
        (softmax(LOGITS, 1), LABELS[:, None], "sparse_categorical_crossentropy"),
        (softmax(LOGITS, 1), np.eye(4)[LABELS], losses.CategoricalCrossentropy(True, 0.3)),
    ],
    ids=["logits", "probabilities", "label_smoothing"],
)
def test_classification_scores_are_independent_of_output_format_and_loss(outputs, y, loss):
    probabilities = softmax(LOGITS.astype(float), axis=1)
    confidence, predictions = probabilities.max(axis=1), probabilities.argmax(axis=1)
    is_correct = predictions == LABELS
    bin_masks = [
        (index / 15 < confidence) & (confidence <= (index + 1) / 15) for index in range(15)
    ]
    bin_errors = [abs(WEIGHTS[mask] @ (confidence[mask] - is_correct[mask])) for mask in bin_masks]
    expected = {
        "error": 100 * metrics.zero_one_loss(LABELS, predictions, sample_weight=WEIGHTS),
        "log_loss": metrics.log_loss(LABELS, probabilities, sample_weight=WEIGHTS),
        "calibration": 100 * sum(bin_errors) / WEIGHTS.sum(),
    }
    assert score_outputs(outputs, y, loss, WEIGHTS) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("label_count", [1, 4])
@pytest.mark.parametrize("from_logits", [False, True])
def test_binary_and_multilabel_scores_respect_from_logits(label_count, from_logits):
    # These logits are between 0 and 1, so only the loss distinguishes them from probabilities.
    logits, y = expit(LOGITS[:, :label_count]), np.eye(4)[LABELS][:, :label_count]
    outputs = logits if from_logits else expit(logits)
    actual = score_outputs(outputs, y, losses.BinaryCrossentropy(from_logits))
    assert actual["error"] == pytest.approx(100 * np.mean(y == 0))
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(y.ravel(), expit(logits).ravel()))


def test_regression_scores_match_sklearn():
    outputs, y = LOGITS[:, :1], LOGITS[:, 1]
    expected = [metrics.mean_squared_error(y, outputs), metrics.mean_absolute_error(y, outputs)]
    assert list(score_outputs(outputs, y, "huber").values()) == pytest.approx(expected, rel=1e-5)


def test_scores_exclude_rows_of_ignored_class():
    loss, keep_mask = losses.SparseCategoricalCrossentropy(True, ignore_class=-1), LABELS > 0
    actual = score_outputs(LOGITS, np.where(keep_mask, LABELS, -1), loss)
    assert actual == pytest.approx(score_outputs(LOGITS[keep_mask], LABELS[keep_mask], loss))


def test_class_weight_applies_unless_validation_data_has_weights():
    loss, class_weight = losses.SparseCategoricalCrossentropy(True), {1: 9.0, "3": 0.5}
    weights = np.array([1, 9, 1, 0.5])[LABELS]
    expected = 100 * metrics.zero_one_loss(LABELS, LOGITS.argmax(axis=1), sample_weight=weights)
    actual = score_outputs(LOGITS, LABELS, loss, class_weight=class_weight)
    assert actual["error"] == pytest.approx(expected)
    actual = score_outputs(LOGITS, LABELS, loss, WEIGHTS, class_weight=class_weight)
    assert actual == score_outputs(LOGITS, LABELS, loss, WEIGHTS)


@pytest.mark.parametrize("task", ["binary", "multilabel", "categorical"])
def test_soft_targets_score_as_weighted_hard_labels(task):
    if task == "categorical":
        outputs, y = softmax(LOGITS, 1), RNG.dirichlet(np.ones(4), size=300)
        probabilities, class_weights, loss = outputs, y, "categorical_crossentropy"
    else:
        outputs = expit(LOGITS[:, : 1 if task == "binary" else 4])
        y, loss = RNG.random(outputs.shape), "binary_crossentropy"
        probabilities, class_weights = (np.c_[1 - p.ravel(), p.ravel()] for p in (outputs, y))
    # Each row is repeated for each class, with that class's probability as its weight.
    row_count, class_count = probabilities.shape
    labels, weights = np.tile(np.arange(class_count), row_count), class_weights.ravel()
    probabilities = np.repeat(probabilities, class_count, axis=0)
    actual = score_outputs(outputs, y, loss)
    assert next(iter(actual)) == "log_loss"
    assert actual["log_loss"] == pytest.approx(
        metrics.log_loss(labels, probabilities, sample_weight=weights), rel=1e-5
    )
    expected = score_outputs(probabilities, labels, "sparse_categorical_crossentropy", weights)
    assert next(iter(expected)) == "error"
    assert actual == pytest.approx(expected, rel=1e-4)


def test_all_batches_are_logits_if_one_batch_is():
    margins, y = np.array([[0.2], [0.3], [-2.0], [3.0]], "float32"), np.array([1, 1, -1, 1])
    assert score_outputs(margins, y, "hinge", batch_size=2)["error"] == 0


@pytest.mark.backends
@pytest.mark.parametrize("exclusion", ["mask", "ignore_class", "weights", "zero_one_hot"])
def test_tagger_scores_exclude_padding(exclusion):
    tokens = RNG.integers(1, 300, size=(40, 6))
    keep_mask = np.arange(6) < RNG.integers(1, 7, size=(40, 1))
    tokens[~keep_mask] = 0
    tags, weights, loss = LABELS[tokens], None, losses.SparseCategoricalCrossentropy(True)
    if exclusion == "ignore_class":
        tags, loss = np.where(keep_mask, tags, 255), losses.SparseCategoricalCrossentropy(True, 255)
    elif exclusion == "weights":
        weights = keep_mask.astype("float32")
    elif exclusion == "zero_one_hot":
        tags, loss = np.eye(4)[tags] * keep_mask[..., None], losses.CategoricalCrossentropy(True)
    embedding = keras.layers.Embedding(300, 4, mask_zero=exclusion == "mask", weights=[LOGITS])
    model = keras.Sequential([keras.Input((6,), dtype="int32"), embedding])
    model.compile("sgd", loss)
    actual = score_model(model, (tokens, tags, weights), "accuracy", batch_size=20)
    logits, labels = LOGITS[tokens[keep_mask]], LABELS[tokens[keep_mask]]
    expected = score_outputs(logits, labels, losses.SparseCategoricalCrossentropy(True))
    expected["accuracy"] = metrics.accuracy_score(labels, logits.argmax(axis=1))
    assert actual.values == pytest.approx(expected)
    assert actual.row_values["error"].shape == (40,)


@pytest.mark.parametrize("class_axis", [1, -1])
def test_segmentation_scores_exclude_ignored_pixels(class_axis):
    logits, labels = LOGITS.reshape(25, 4, 3, 4), np.where(WEIGHTS < 0.3, 255, LABELS)
    loss = losses.SparseCategoricalCrossentropy(True, ignore_class=255, axis=class_axis)
    metric = keras.metrics.MeanIoU(4, sparse_y_pred=False, name="iou")
    outputs, y = np.moveaxis(logits, -1, class_axis), labels.reshape(25, 4, 3)
    actual = score_outputs(outputs, y, loss, WEIGHTS[:25], metric=metric, batch_size=10)
    keep_mask = labels < 255
    arguments = labels[keep_mask], LOGITS.argmax(axis=1)[keep_mask]
    weights = np.repeat(WEIGHTS[:25], 12)[keep_mask]
    expected_error = 100 * metrics.zero_one_loss(*arguments, sample_weight=weights)
    expected_iou = metrics.jaccard_score(*arguments, average="macro", sample_weight=weights)
    assert [actual["error"], actual["iou"]] == pytest.approx([expected_error, expected_iou], 1e-5)


def test_custom_loss_ignores_void_pixels_but_builtin_loss_rejects_them():
    labels, logits = np.where(WEIGHTS < 0.3, 255, LABELS), LOGITS.reshape(25, 4, 3, 4)
    actual = score_outputs(logits, labels.reshape(25, 4, 3), lambda y, outputs: outputs)
    is_wrong = LOGITS.argmax(axis=1) != LABELS
    assert actual["error"] == pytest.approx(100 * is_wrong[labels < 255].mean())
    with pytest.raises(ValueError, match="classes from 0 to 255"):
        score_outputs(logits, labels.reshape(25, 4, 3), losses.SparseCategoricalCrossentropy(True))


def test_row_values_give_sampling_variance_of_ratio_with_unequal_weights():
    model = build_identity_model((1,), "mse")
    outputs, weights = 5 + LOGITS[:, :1] / 9, WEIGHTS**3
    row_values = score_model(model, (outputs, 0 * outputs, weights)).row_values["mae"]
    samples = np.random.default_rng(1).integers(300, size=(2000, 300))
    bootstrap_means = np.average(outputs[samples, 0], axis=1, weights=weights[samples])
    assert row_values.std() / 300**0.5 == pytest.approx(bootstrap_means.std(), rel=0.1)


@pytest.mark.parametrize(
    ("outputs", "y", "weights", "message"),
    [
        (LOGITS.reshape(50, 6, 4), np.zeros((50, 5, 4)), None, "a label for each position"),
        (LOGITS.reshape(50, 6, 4), np.zeros((50, 6, 4)), np.ones((50, 5)), "weights.shape"),
        (LOGITS, np.full((300, 4), 255.0), None, "from 0 to 1"),
        (LOGITS, np.full((300, 4), np.nan), None, "NaN"),
        (LOGITS, np.ones((300, 4)), np.zeros(300), "positive weight"),
    ],
    ids=["labels", "weights", "range", "nan", "zero_weights"],
)
def test_invalid_validation_data_raises(outputs, y, weights, message):
    with pytest.raises(ValueError, match=message):
        score_outputs(outputs, y, losses.BinaryCrossentropy(True), weights)
