"""`compare` trains each method as a manual `fit` would, with paired weights and batches."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kf_keras as kf
from kf_keras.comparison.runner import ExperimentConfig, MethodRunner
from kf_keras.comparison.scores import ValidationSet
from kf_keras.comparison.validation_data import split_arrays
from tests.comparison.helpers import build_logistic_model, make_imbalanced_data
from tests.support import SPARSE_LOSS, compile_model, flatten_weights, make_blobs, require_backend

pytestmark = pytest.mark.usefixtures("without_grappler")

X, Y = make_blobs(96)
DATA = {"x": X[:64], "y": Y[:64], "validation_data": (X[64:], Y[64:])}
ZERO_WEIGHT_SETTINGS = {"zero_weight": {"weight": 0.0}}


def build_model(*hidden_layers, learning_rate=0.01):
    hidden_layers = hidden_layers or [
        layers.Dense(8, "tanh"),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
    ]
    model = keras.Sequential([*hidden_layers, layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.Adam(learning_rate), SPARSE_LOSS)
    return model


def run_comparison(build=build_model, **options):
    defaults = DATA | {"seeds": 2, "settings": ZERO_WEIGHT_SETTINGS, "verbose": False}
    return kf.compare(build, **defaults | options)


@pytest.mark.backends
def test_seed_pairs_weights_batches_and_dropout_independently_of_run_order(capsys):
    def build_with_shifted_seeds():
        layers.Dropout(0.1)  # consumes a seed, so the initializers get different ones
        return build_model()

    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=0, min_delta=0.05, factor=0.5)]
    result = run_comparison(
        settings=ZERO_WEIGHT_SETTINGS | {"KF": {"weight": 5.0}},
        rivals={"shifted": build_with_shifted_seeds},
        seeds=[3, 4],
        callbacks=callbacks,
        epochs=3,
        batch_size=16,
        metric="log_loss",
        verbose=True,
    )
    baseline_scores = result.scores("plain")
    for name in ("zero_weight", "shifted"):
        np.testing.assert_allclose(result.scores(name), baseline_scores, 1e-4)
    assert abs(baseline_scores[0] - baseline_scores[1]) > 1e-3
    assert abs(result.scores("KF") - baseline_scores).min() > 1e-3
    assert capsys.readouterr().out == f"{result}\n"
    reversed_result = run_comparison(seeds=[4, 3], callbacks=callbacks, epochs=3, batch_size=16)
    actual = reversed_result.scores("plain", "log_loss")
    np.testing.assert_allclose(actual, baseline_scores[::-1], 1e-4)


@pytest.mark.backends
def test_run_matches_manual_fit_and_traces_each_method_once():
    events = []

    class CallRecordingDense(layers.Dense):
        def call(self, inputs):
            events.append("call")
            return super().call(inputs)

    def evaluate_model(model):
        events.append("score")
        return {"loss": model.evaluate(*DATA["validation_data"], verbose=0)}

    options = {"epochs": 2, "shuffle": False, "batch_size": 16}
    result = run_comparison(
        lambda: build_model(CallRecordingDense(8)), seeds=3, score=evaluate_model, **options
    )
    # The first three scores are of the untrained baseline and of the first seed's two runs.
    score_indices = [index for index, event in enumerate(events) if event == "score"]
    events_after_tracing = events[score_indices[3] :]
    keras.utils.set_random_seed(2)
    model = build_model(layers.Dense(8))
    model.fit(X[:64], Y[:64], verbose=0, **options)
    assert result.scores("plain")[2] == pytest.approx(evaluate_model(model)["loss"], rel=1e-4)
    if keras.config.backend() != "torch":  # torch runs eagerly
        # The remaining calls build the model that supplies the last seed's initial weights.
        assert events_after_tracing.count("call") <= 3


@pytest.mark.backends
def test_method_with_extra_random_draws_gets_same_batches():
    def build_with_negligible_dropout():
        return build_model(layers.Dense(8, "tanh"), layers.Dropout(1e-9))

    result = run_comparison(
        lambda: build_model(layers.Dense(8, "tanh")),
        settings={},
        rivals={"dropout": build_with_negligible_dropout},
        epochs=3,
        batch_size=16,
    )
    np.testing.assert_allclose(*(result.scores(name, "log_loss") for name in result.runs), 1e-4)


def test_shared_layer_is_restored_after_each_run():
    shared_layer = layers.Dense(8, "tanh")
    shared_layer.build((None, 5))
    initial_weights = flatten_weights(shared_layer)
    result = run_comparison(
        lambda: build_model(shared_layer),
        rivals={"deeper": lambda: build_model(shared_layer, layers.Dense(9))},
    )
    np.testing.assert_array_equal(flatten_weights(shared_layer), initial_weights)
    assert result.difference("zero_weight", "log_loss").mean == pytest.approx(0, abs=1e-5)
    assert abs(result.difference("deeper", "log_loss").mean) > 1e-3


@pytest.mark.parametrize("weight_source", ["initializer", "pretrained"])
def test_method_with_different_initialization_keeps_its_initial_weights(weight_source):
    def build_with_large_kernel():
        if weight_source == "initializer":
            initializer = keras.initializers.RandomNormal(7, 0.1)
            return build_model(layers.Dense(8, kernel_initializer=initializer))
        layer = layers.Dense(8)
        layer.build((None, 5))
        layer.kernel.assign(np.full((5, 8), 7.0))
        return build_model(layer)

    result = run_comparison(
        lambda: build_model(layers.Dense(8)),
        settings={},
        rivals={"large_kernel": build_with_large_kernel},
        score=lambda model: {"mean": model.get_weights()[0].mean()},
    )
    np.testing.assert_allclose(result.scores("plain"), 0, atol=0.3)
    np.testing.assert_allclose(result.scores("large_kernel"), 7, rtol=0, atol=0.3)


def test_baseline_weights_are_probed_once_for_all_other_methods():
    baseline_models = []

    def build_baseline():
        baseline_models.append(build_model(keras.Input((5,)), layers.Dense(8)))
        return baseline_models[-1]

    config = ExperimentConfig(build_baseline, X, Y, ValidationSet((X, Y)))
    for _ in range(2):
        MethodRunner(config, lambda: build_model(keras.Input((5,)), layers.Dense(8)))
    assert len(baseline_models) == 3  # the model that is trained, and one for each probe seed


def test_kf_is_recommended_when_only_kf_trains_features():
    def build_with_stopped_gradient():
        model = build_model(
            layers.Dense(8), layers.Lambda(keras.ops.stop_gradient), learning_rate=0.05
        )
        model.layers[0].name = "features"
        return model

    rng = np.random.default_rng(0)
    y = rng.integers(3, size=900)
    x = np.c_[3 * np.eye(3)[y], np.zeros((900, 40))] + rng.normal(size=(900, 43))
    data = {"x": x[:600], "y": y[:600], "validation_data": (x[600:], y[600:])}
    settings = {"KF": {"layers": "features"}, "zero_weight": {"layers": "features", "weight": 0}}
    result = run_comparison(
        build_with_stopped_gradient, **data, settings=settings, seeds=5, epochs=2
    )
    assert result.recommended == "KF"


@require_backend("tensorflow")
@pytest.mark.parametrize("input_type", ["function", "balanced_batches", "data_frames"])
def test_batches_are_paired_for_non_array_inputs(input_type):
    import tensorflow as tf

    def make_dataset(seed):
        return tf.data.Dataset.from_tensor_slices((X[:64], Y[:64])).shuffle(64).batch(16)

    validation_dataset = tf.data.Dataset.from_tensor_slices(DATA["validation_data"]).batch(20)
    batches = kf.data.BalancedBatches(X[:64], Y[:64], 16)
    frames = [pd.DataFrame(X), pd.Series(Y)]
    data = {
        "function": {"x": make_dataset, "y": None, "validation_data": validation_dataset},
        "balanced_batches": {"x": batches, "y": None, "validation_data": batches},
        "data_frames": {"x": frames[0], "y": frames[1], "validation_data": frames},
    }[input_type]
    result = run_comparison(**data, epochs=2, metric="log_loss")
    np.testing.assert_allclose(result.scores("zero_weight"), result.scores("plain"), 1e-4)
    assert result.recommended is None


def test_compare_supports_selected_output_and_unserializable_schedule():
    class HalvingSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 * 0.5 ** keras.ops.cast(step, "float32")

    def build_two_output_model():
        inputs = keras.Input((5,))
        features = layers.Dense(8, "tanh")(inputs)
        outputs = {"size": layers.Dense(1)(features), "label": layers.Dense(3, "softmax")(features)}
        model = keras.Model(inputs, outputs)
        losses = {"size": "mse", "label": SPARSE_LOSS}
        model.compile(keras.optimizers.SGD(HalvingSchedule()), losses)
        return model

    y = {"size": X[:, 0], "label": Y}
    result = run_comparison(build_two_output_model, x=X, y=y, validation_data=(X, y), output="size")
    assert result.metric == "mse"
    np.testing.assert_allclose(result.scores("zero_weight"), result.scores("plain"), 1e-4)


def test_tagger_with_weight_schedule_is_scored_without_padding():
    def build_tagger():
        return build_model(keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True))

    tokens = np.random.default_rng(0).integers(9, size=(32, 6))
    # The two copies differ only in the tags of the padding.
    tags = [np.where(tokens > 0, tokens % 3, padding_tag) for padding_tag in (0, 1)]
    schedule = keras.optimizers.schedules.CosineDecay(5.0, 4)

    def score_copies(model):
        return {
            str(index): validation_set.score(model).values["log_loss"]
            for index, validation_set in enumerate(validation_sets)
        }

    validation_sets = [ValidationSet((tokens, copy_tags)) for copy_tags in tags]
    data = {"x": tokens, "y": tags[0], "validation_data": (tokens, tags[1])}
    settings = {"KF": {"weight": schedule}}
    result = run_comparison(
        build_tagger, **data, settings=settings, batch_size=8, score=score_copies
    )
    np.testing.assert_array_equal(result.scores("KF", "0"), result.scores("KF", "1"))
    assert abs(result.scores("KF") - result.scores("plain")).min() > 1e-5


def compare_with_constant_classifier(x, y, **options):
    """Compare a logistic regression with a model that predicts 0.007 for every row."""
    rivals = {"constant": lambda: build_logistic_model(learning_rate=0.0, bias=-5.0)}
    defaults = {"settings": {}, "seeds": 2, "batch_size": 40, "verbose": False}
    return kf.compare(
        build_logistic_model, x, y, rivals=rivals, shuffle=False, **defaults | options
    )


@pytest.mark.parametrize("weighting", ["class_weight", "sample_weight", "held_out", "equal"])
def test_constant_classifier_is_worse_unless_validation_weights_are_equal(weighting):
    x, y = make_imbalanced_data()
    weights, validation_data = np.where(y, 20.0, 1.0), (x[400:], y[400:])
    options = {"class_weight": {0: 1, 1: 20}, "validation_data": validation_data}
    if weighting == "sample_weight":
        options = {"sample_weight": weights[:400], "validation_data": validation_data}
    elif weighting == "equal":
        options["validation_data"] = (*validation_data, np.ones(800))
        weights = np.ones(1200)
    if weighting == "held_out":
        result = compare_with_constant_classifier(
            x, y, sample_weight=weights, validation_split=2 / 3
        )
    else:
        result = compare_with_constant_classifier(x[:400], y[:400], **options)
    expected_error = 100 * np.average(y[400:], weights=weights[400:])
    np.testing.assert_allclose(result.scores("constant"), expected_error)
    assert result.get_verdict("constant") == ("better" if weighting == "equal" else "worse")
    assert ("weight each class" in str(result)) == weighting.endswith("_weight")


def test_auc_is_maximized_on_held_out_rows():
    result = compare_with_constant_classifier(*make_imbalanced_data(), metric="auc")
    assert result.scores("constant").tolist() == [0.5, 0.5]
    assert result.scores("plain").min() > 0.75
    assert (result.recommended, result.get_verdict("constant")) == (None, "worse")
    assert "240 rows that were held out" in str(result)


def test_soft_targets_are_not_thresholded():
    x = make_imbalanced_data()[0]
    result = compare_with_constant_classifier(x, 0.25 + 0.15 * np.tanh(x[:, :1]))
    assert (result.metric, result.get_verdict("constant")) == ("log_loss", "worse")


def test_mode_applies_to_custom_score():
    result = compare_with_constant_classifier(
        *make_imbalanced_data(), score=lambda model: {"bias": model.get_weights()[1][0]}, mode="max"
    )
    assert result.get_verdict("constant") == "worse"


def test_default_split_is_stratified_and_keeps_rows_aligned():
    row_indices, y = np.arange(200), np.arange(200) // 190
    training, validation = split_arrays({"index": row_indices}, y, row_indices / 2, None)
    assert np.bincount(validation[1]).tolist() == [38, 2]
    assert sorted([*training[0]["index"], *validation[0]["index"]]) == row_indices.tolist()
    for x, labels, weights in (training, validation):
        np.testing.assert_array_equal([labels, weights], [x["index"] // 190, x["index"] / 2])


class FailOnTrainBegin(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        raise AssertionError("Training started before the arguments were rejected.")


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"build": build_model()}, "must be a function"),
        (lambda: {"build": functools.cache(build_model)}, "a new model at each call"),
        (lambda: {"build": lambda: keras.Sequential([layers.Dense(3)])}, "compiled"),
        (lambda: {"build": lambda: compile_model(kf.regularize(build_model()))}, "without KF"),
        (lambda: {"seeds": 1}, "two or more"),
        (lambda: {"seeds": [1, 1]}, "distinct integers"),
        (lambda: {"settings": {"weight": 2.0}}, "must map method names"),
        (lambda: {"settings": {"KF": {"weight": -1}}}, "`weight` must be"),
        (lambda: {"rivals": {"plain": build_model}}, "other than 'plain'"),
        (lambda: {"metric": "acuracy"}, "must be one of .*log_loss"),
        (lambda: {"metric": lambda y, outputs: outputs[:, 0]}, "Pass `mode='max'`"),
        (lambda: {"metric": "auc"}, "must accept the labels"),
        (lambda: {"mode": "up"}, "`mode` must be"),
        (lambda: {"sample_weight": np.arange(64.0)}, "must be .x, y, weights."),
        (lambda: {"x": lambda seed: (X, Y), "validation_data": None}, "is required unless"),
        (lambda: {"score": lambda model: 0.5}, "dict of names"),
        (lambda: {"x": iter([(X, Y)]), "y": None}, "an iterator"),
        (lambda: {"validation_data": (X, Y[:5])}, "equal, nonzero row counts"),
        (lambda: {"validation_data": (X, Y + 1)}, "classes from 1 to 3"),
        (lambda: {"validation_data": (X * np.nan, Y)}, "NaN"),
        (lambda: {"callbacks": [keras.callbacks.ModelCheckpoint("a.keras")]}, "overwrite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_arguments_raise_before_training(make_options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_comparison(**{"callbacks": [FailOnTrainBegin()]} | make_options())


def test_diverged_baseline_raises_floating_point_error():
    with pytest.raises(FloatingPointError, match="NaN with seed 0"):
        run_comparison(lambda: build_model(layers.Dense(8)), x=X[:64] * np.nan)
