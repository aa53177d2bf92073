"""The task's gradient bounds KF's while the features are small, and their ratio is logged."""

import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf
from tests import oracles
from tests.regularization.helpers import draw_first_split
from tests.regularization.model_builders import CustomStepModel
from tests.support import SPARSE_LOSS, fit_model, make_blobs

pytestmark = pytest.mark.backends
X, Y = make_blobs()


def build_scaled_mlp(feature_scale, model_class=keras.Model, wrap_layer=lambda layer: layer):
    """Build a linear classifier whose hidden features have about the size `feature_scale`."""
    keras.utils.set_random_seed(0)
    inputs, hidden = keras.Input((5,)), layers.Dense(4, use_bias=False, name="hidden")
    head = layers.Dense(3, "softmax", use_bias=False, name="head")
    model = model_class(inputs, head(wrap_layer(hidden)(inputs)))
    hidden.set_weights([feature_scale * hidden.get_weights()[0]])
    return model


def compute_expected_step(feature_scale, weight=1.0):
    """Return the gradient of the hidden kernel, the factor of KF's part, and the logged ratio."""
    hidden_kernel, head_kernel = build_scaled_mlp(feature_scale).get_weights()
    features, halves = X.astype("float64") @ hidden_kernel, draw_first_split(Y)
    exponentials = np.exp(features @ head_kernel)
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
    task_gradient = (probabilities - np.eye(3)[Y]) @ head_kernel.T / len(Y)
    kf_gradient = weight * oracles.estimate_gradient(
        lambda features: oracles.compute_classification_error(features, Y, halves),
        features,
        step_size=1e-6 * feature_scale,
    )
    factor = oracles.compute_bound_factor(features, task_gradient, kf_gradient)
    ratio = factor * np.linalg.norm(kf_gradient) / np.linalg.norm(task_gradient)
    return X.T @ (task_gradient + factor * kf_gradient), factor, ratio


def assert_step_matches_oracle(model, feature_scale, weight=1.0, optimizer=None, **options):
    """Train `model` until its first update, and return the oracle's factor and ratio."""
    expected_gradient, factor, ratio = compute_expected_step(feature_scale, weight)
    model.compile(optimizer or keras.optimizers.SGD(1.0), SPARSE_LOSS, **options)
    initial_kernel = model.get_layer("hidden").get_weights()[0]
    logs = fit_model(model, X, Y)
    actual_gradient = initial_kernel - model.get_layer("hidden").get_weights()[0]
    tolerance = 1e-3 * np.abs(expected_gradient).max()
    np.testing.assert_allclose(actual_gradient, expected_gradient, atol=tolerance)
    assert logs["kf_gradient_ratio"] == pytest.approx(ratio, rel=1e-3)
    return factor, ratio


@pytest.mark.parametrize(
    ("feature_scale", "weight", "is_factor_1", "is_ratio_1"),
    [
        (1e-4, 1.0, False, True),
        (0.2, 1.0, False, False),
        (0.01, 1e-4, True, False),
        (1.0, 5.0, True, False),
    ],
    ids=["bounded_by_task", "damped_by_mean_distance", "smaller_than_task", "large_features"],
)
def test_kf_gradient_matches_oracle(feature_scale, weight, is_factor_1, is_ratio_1):
    model = kf.regularize(build_scaled_mlp(feature_scale), "hidden", weight)
    features = X @ model.get_layer("hidden").get_weights()[0]
    factor, ratio = assert_step_matches_oracle(model, feature_scale, weight)
    assert (factor == 1, ratio == pytest.approx(1)) == (is_factor_1, is_ratio_1)
    statistics = model.kf_logs.read_statistics()
    mean_distance = oracles.compute_squared_distances(features).mean()
    assert statistics.mean_distance_total == pytest.approx([mean_distance], rel=1e-4)
    assert statistics.bounded_count == [mean_distance < 1]


def test_bound_applies_to_wrapped_layer_under_loss_scaling():
    model = kf.KFModel(build_scaled_mlp(0.01, wrap_layer=kf.KFRegularization))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0))
    assert_step_matches_oracle(model, 0.01, optimizer=optimizer)


def test_bound_applies_to_custom_train_step_and_eager_execution():
    model = kf.regularize(build_scaled_mlp(0.01, CustomStepModel), "hidden")
    assert_step_matches_oracle(model, 0.01, run_eagerly=True)


def test_bound_applies_to_each_accumulated_gradient():
    def train_kernel(learning_rate, **options):
        model = kf.regularize(build_scaled_mlp(0.01), "hidden", learn_bandwidth=False)
        model.compile(keras.optimizers.SGD(learning_rate, **options), SPARSE_LOSS)
        initial_kernel = model.get_weights()[0]
        assert fit_model(model, X, Y, batch_size=12)["kf_gradient_ratio"] == pytest.approx(1)
        return model.get_weights()[0] - initial_kernel

    # At this learning rate, two steps are almost equal to one step on the sum of their gradients.
    expected = train_kernel(1e-5)
    actual = train_kernel(2e-5, gradient_accumulation_steps=2)
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


def test_fork_preserves_mask_and_logits_of_regularized_layers():
    tokens = np.random.default_rng(0).integers(1, 9, (24, 6)) * (np.arange(6) <= Y[:, None] + 1)

    def compute_loss(layer_names):
        keras.utils.set_random_seed(0)
        encoder = keras.Sequential([layers.Embedding(9, 4, mask_zero=True)], name="encoder")
        stack = [encoder, layers.GlobalAveragePooling1D(), layers.Rescaling(2000.0)]
        model = keras.Sequential(
            [keras.Input((6,)), *stack, layers.Dense(3, "softmax", name="head")]
        )
        model = kf.regularize(model, layer_names) if layer_names else model
        model.compile("sgd", SPARSE_LOSS)
        return fit_model(model, tokens, Y)["loss"]

    assert compute_loss(["encoder", "head"]) == pytest.approx(compute_loss([]), rel=1e-6)
