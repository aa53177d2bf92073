"""The supported formats of labels and sample weights."""

import keras
import numpy as np
import pytest
from keras import layers, losses

import kf_keras as kf
from kf_keras.losses.split import draw_split
from kf_keras.regularization.targets import infer_target_type
from tests import oracles
from tests.regularization.helpers import (
    compute_first_step_error,
    compute_hidden_features,
    draw_first_split,
)
from tests.support import (
    SPARSE_LOSS,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("without_grappler")

X, Y = make_blobs(24)


def draw_first_unstratified_split(row_count):
    """Return each row's half in the first step, for targets without classes."""
    indices = to_numpy(draw_split(row_count, None, keras.random.SeedGenerator(0)).indices)[0]
    return np.isin(np.arange(row_count), indices[row_count // 2 :])


@pytest.mark.backends
def test_equivalent_label_formats_train_to_same_weights():
    def train_weights(loss, labels):
        model = build_kf_mlp(loss)
        fit_model(model, X, labels, batch_size=12)
        return flatten_weights(model)

    expected = train_weights(SPARSE_LOSS, Y)
    for loss, labels in [
        (SPARSE_LOSS, Y[:, None].astype("uint8")),
        (losses.SparseCategoricalCrossentropy(), Y.astype("float64")),
        ("categorical_crossentropy", np.eye(3, dtype="int64")[Y]),
    ]:
        np.testing.assert_allclose(train_weights(loss, labels), expected, atol=1e-6)


def test_absent_classes_do_not_change_error():
    class_ids = np.array([19_999, 7, 300])[Y]
    model = build_kf_mlp(outputs=20_000)
    features = compute_hidden_features(model, X)
    expected = oracles.compute_classification_error(features, Y, draw_first_split(class_ids))
    assert fit_model(model, X, class_ids)["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_class_ids_may_exceed_width_of_embedding_output():
    model = build_kf_mlp("circle", outputs=2, activation=None)
    expected = compute_first_step_error(compute_hidden_features(model, X), Y + 2)
    assert fit_model(model, X, Y + 2)["kf_error"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [("binary_crossentropy", Y == 0), ("hinge", np.where(Y == 0, 1.0, -1.0)[:, None])],
)
def test_binary_labels_are_treated_as_two_classes(loss, labels):
    model, classes = build_kf_mlp(loss, 1, "sigmoid"), (Y == 0).astype(int)
    expected = compute_first_step_error(compute_hidden_features(model, X), classes)
    assert fit_model(model, X, labels)["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_soft_labels_are_split_by_most_probable_class():
    soft_labels = 0.7 * np.eye(3)[Y] + 0.3 * np.eye(3)[np.roll(Y, 1)]
    model = build_kf_mlp("categorical_crossentropy")
    features = compute_hidden_features(model, X)
    expected = oracles.compute_kf_error(features, soft_labels, draw_first_split(Y), Y)
    assert fit_model(model, X, soft_labels)["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_multilabel_targets_are_split_without_stratification():
    labels = (X[:, :3] > 0).astype("float32")
    model = build_kf_mlp("binary_crossentropy", 3, "sigmoid")
    features = compute_hidden_features(model, X)
    expected = oracles.compute_kf_error(features, labels, draw_first_unstratified_split(24))
    assert fit_model(model, X, labels)["kf_error"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.backends
def test_regression_targets_are_standardized():
    targets = 500 * X[:, :2] + 1e4
    model = build_kf_mlp("mse", 2, None)
    scaled_targets = targets / np.sqrt(targets.var(axis=0, dtype="float64").sum())
    features = compute_hidden_features(model, X)
    expected = oracles.compute_kf_error(features, scaled_targets, draw_first_unstratified_split(24))
    assert fit_model(model, X, targets)["kf_error"] == pytest.approx(expected, rel=1e-4)


def measure_update_ratio(loss, target_scale, loss_weight=None):
    """Return the norm of the hidden kernel's update from KF, divided by that from `loss`."""
    updates = []
    for weight in (0.0, 1.0):
        hidden, head = layers.Dense(8, "tanh", name="hidden"), layers.Dense(1)
        rescaling = layers.Rescaling(target_scale)
        original = keras.Sequential([keras.Input((5,)), hidden, head, rescaling])
        original.set_weights(build_mlp(1).get_weights())
        loss_scale = keras.losses.get(loss)(target_scale * np.ones((1, 1)), np.zeros((1, 1)))
        learning_rate = 0.1 / float(to_numpy(loss_scale).sum()) / (loss_weight or 1)
        model = kf.regularize(original, "hidden", weight, targets="regression")
        compile_model(model, loss, learning_rate, loss_weights=loss_weight)
        initial_kernel = hidden.get_weights()[0]
        fit_model(model, X, target_scale * (X[:, 0] + X[:, 1] ** 2))
        updates.append(hidden.get_weights()[0] - initial_kernel)
    task_update, total_update = updates
    return np.linalg.norm(total_update - task_update) / np.linalg.norm(task_update)


@pytest.mark.backends
@pytest.mark.parametrize(
    "make_loss",
    [
        lambda scale: "mse",
        lambda scale: losses.MeanAbsoluteError(),
        lambda scale: losses.Huber(scale),
    ],
    ids=["mse", "mae", "huber"],
)
def test_kf_to_task_update_ratio_is_invariant_to_target_scale(make_loss):
    ratios = [measure_update_ratio(make_loss(scale), scale) for scale in (1.0, 1e5, 1e-3)]
    assert ratios[0] > 0.1
    assert ratios[1:] == pytest.approx([ratios[0]] * 2, rel=1e-3)


def test_kf_to_task_update_ratio_accounts_for_loss_weights_and_fixed_huber_delta():
    expected = measure_update_ratio("mse", 1.0)
    assert measure_update_ratio("mse", 1e5, 1e-10) == pytest.approx(expected, rel=1e-3)
    for scale, limiting_loss in [(1e5, "mae"), (1e-3, "mse")]:
        expected = measure_update_ratio(limiting_loss, 1.0)
        assert measure_update_ratio("huber", scale) == pytest.approx(expected, rel=1e-2)


def test_kf_term_for_mse_equals_error_times_target_variance():
    keep_mask = np.arange(24) % 4 > 0
    targets = np.where(keep_mask, 30 * X[:, 0], -999.0)
    model = build_kf_mlp("mse", 1, None)
    with model.kf_step(targets, keep_mask * 1.0):
        model(X)
        (term,) = model.losses
    error = model.kf_logs.compute_epoch_logs([])["kf_error"]
    assert float(term) == pytest.approx(error * targets[keep_mask].var(), rel=1e-4)


@pytest.mark.parametrize("argument_name", ["sample_weight", "class_weight"])
def test_error_is_weighted_mean_over_scored_rows(argument_name):
    class_weights = np.array([1.0, 3.0, 0.5])
    model = build_kf_mlp()
    features = compute_hidden_features(model, X)
    expected = compute_first_step_error(features, Y, weights=class_weights[Y])
    arguments = {"sample_weight": class_weights[Y], "class_weight": dict(enumerate(class_weights))}
    logs = fit_model(model, X, Y, **{argument_name: arguments[argument_name]})
    assert logs["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_uniform_sample_weight_scales_kf_and_task_loss_equally():
    baseline = build_kf_mlp()
    model = compile_model(kf.regularize(build_mlp(), "hidden"), learning_rate=100.0)
    fit_model(baseline, X, Y)
    fit_model(model, X, Y, sample_weight=np.full(24, 1e-3))
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(baseline), atol=1e-5)


@pytest.mark.parametrize(
    "exclusion_method", ["zero_weight", "ignore_class", "custom_loss", "one_hot"]
)
def test_excluded_rows_do_not_affect_error(exclusion_method):
    keep_mask = np.arange(24) % 4 > 0
    x = np.where(keep_mask[:, None], X, 1e3)
    if exclusion_method == "zero_weight":
        model, labels, options = build_kf_mlp(), Y, {"sample_weight": keep_mask * 1.0}
    elif exclusion_method == "one_hot":
        model = build_kf_mlp("categorical_crossentropy")
        labels, options = np.eye(3)[Y] * keep_mask[:, None], {}
    else:
        ignored_class = -1 if exclusion_method == "custom_loss" else 255
        loss = losses.SparseCategoricalCrossentropy(ignore_class=ignored_class)
        model = build_kf_mlp((lambda *tensors: loss(*tensors)) if ignored_class < 0 else loss)
        labels, options = np.where(keep_mask, Y, ignored_class), {}
    classes, mask_tensor = map(keras.ops.convert_to_tensor, (Y, keep_mask))
    split = draw_split(24, classes, keras.random.SeedGenerator(0), mask_tensor)
    halves = np.isin(np.arange(24), to_numpy(split.indices)[0, 12:21])
    features = compute_hidden_features(model, X)
    expected = oracles.compute_classification_error(
        features[keep_mask], Y[keep_mask], halves[keep_mask]
    )
    assert fit_model(model, x, labels, **options)["kf_error"] == pytest.approx(expected, rel=1e-4)


def build_two_output_model(container_type):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((5,))
    hidden = layers.Dense(8, "tanh", name="hidden")(inputs)
    outputs = {
        "size": layers.Dense(1, name="size")(hidden),
        "label": layers.Dense(3, "softmax", name="label")(hidden),
    }
    return keras.Model(inputs, outputs if container_type is dict else list(outputs.values()))


@pytest.mark.parametrize(
    ("output_container", "label_container", "output"),
    [(dict, dict, "label"), (list, dict, "label"), (list, list, 1)],
)
def test_output_argument_selects_targets(output_container, label_container, output):
    model = kf.regularize(build_two_output_model(output_container), output=output)
    y, loss = {"size": X[:, 0], "label": Y}, {"size": "mse", "label": SPARSE_LOSS}
    if label_container is list:
        y, loss = list(y.values()), list(loss.values())
    expected = compute_first_step_error(compute_hidden_features(model, X), Y)
    logs = fit_model(compile_model(model, loss), X, y)
    assert logs["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_multi_output_model_requires_output_argument():
    model = kf.regularize(build_two_output_model(list), "hidden")
    compile_model(model, ["mse", SPARSE_LOSS])
    with pytest.raises(ValueError, match=r"Pass one of \['size', 'label'\] as `output`"):
        fit_model(model, X, [X[:, 0], Y])


class CrossentropySubclass(losses.CategoricalCrossentropy):
    pass


@pytest.mark.parametrize(
    ("loss", "shape", "expected"),
    [
        ("mae", (4,), "regression"),
        (losses.Huber(), (4, 3), "regression"),
        (losses.mean_squared_error, (4,), "regression"),
        ("kl_divergence", (4, 3), "probabilities"),
        (CrossentropySubclass(), (4, 3), "probabilities"),
        ("categorical_hinge", (4, 3), "probabilities"),
        (losses.BinaryFocalCrossentropy(), (4,), "binary"),
        (lambda y, predictions: predictions, (4,), "classes"),
    ],
)
def test_target_type_is_inferred_from_loss(loss, shape, expected):
    assert infer_target_type(loss, np.zeros(shape, "int32"), output_width=3) == expected


def test_custom_loss_requires_targets_argument():
    def compute_custom_loss(y, predictions):
        return keras.ops.mean((y - predictions) ** 2)

    with pytest.raises(ValueError, match="as `targets`"):
        fit_model(build_kf_mlp(compute_custom_loss, 2, None), X, X[:, :2])
    model = build_kf_mlp(compute_custom_loss, 2, None, targets="regression")
    actual = fit_model(model, X, X[:, :2])["kf_error"]
    assert actual == fit_model(build_kf_mlp("mse", 2, None), X, X[:, :2])["kf_error"]
