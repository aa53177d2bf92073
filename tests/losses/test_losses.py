import numpy as np
import pytest
from keras import ops
from scipy.stats import ortho_group

import kf_keras as kf
from kf_keras import backend
from kf_keras.kernels import Gaussian, Laplacian, Matern
from kf_keras.losses import leave_one_out
from tests import oracles
from tests.support import build_mlp, compile_model, make_blobs, require_backend, to_numpy

pytestmark = pytest.mark.backends


def evaluate_with_gradient(function, x, use_jit=False):
    """Return the value of `function` at `x` as a float, and its gradient as an array."""

    def differentiate_function(x):
        return backend.compute_value_and_gradient(function, x)

    run_function = (
        backend.jit_compile(differentiate_function) if use_jit else differentiate_function
    )
    value, gradient = run_function(ops.convert_to_tensor(x))
    return float(to_numpy(value)), to_numpy(gradient)


def make_batch(seed, row_count=20, class_count=4):
    """Return features, class ids, and random halves that need not be balanced."""
    features, labels = make_blobs(row_count, class_count, seed=seed)
    return features, labels, np.random.default_rng(seed).integers(0, 2, row_count)


@pytest.mark.parametrize("use_jit", [False, True])
@pytest.mark.parametrize(("row_count", "class_count"), [(20, 4), (13, 9)])
def test_kf_error_value_and_gradient_match_oracle(row_count, class_count, use_jit):
    features, labels, halves = make_batch(1, row_count, class_count)
    value, gradient = evaluate_with_gradient(
        lambda x: kf.kf_error(x, labels, halves), features, use_jit
    )

    expected = oracles.estimate_gradient(
        lambda x: oracles.compute_classification_error(x, labels, halves), features
    )
    assert value == pytest.approx(
        oracles.compute_classification_error(features, labels, halves), rel=1e-4
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-4 * np.abs(expected).max())


def test_kf_error_bandwidth_gradient_matches_oracle():
    features, labels, halves = make_batch(2)
    _, actual = evaluate_with_gradient(
        lambda bandwidth: kf.kf_error(features, labels, halves, bandwidth), np.float32(0.8)
    )
    expected = oracles.estimate_gradient(
        lambda bandwidth: oracles.compute_classification_error(
            features, labels, halves, bandwidth=bandwidth
        ),
        0.8,
    )
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("kernel_name", "kernel"), [("laplacian", Laplacian()), ("matern", Matern())]
)
def test_kf_error_with_non_gaussian_kernel_matches_oracle(kernel_name, kernel):
    features, labels, halves = make_batch(3)
    value, gradient = evaluate_with_gradient(
        lambda x: kf.kf_error(x, labels, halves, kernel=kernel), features
    )

    def compute_expected(x):
        return oracles.compute_classification_error(x, labels, halves, kernel=kernel_name)

    assert value == pytest.approx(compute_expected(features), rel=1e-4)
    np.testing.assert_allclose(
        gradient, oracles.estimate_gradient(compute_expected, features), atol=1e-5
    )


def test_kf_error_centers_soft_labels_and_scores_them_by_argmax():
    features, _, halves = make_batch(4)
    soft_labels = np.random.default_rng(0).dirichlet(np.ones(8), len(features))
    expected = oracles.compute_kf_error(features, soft_labels, halves, soft_labels.argmax(axis=1))
    assert float(kf.kf_error(features, soft_labels, halves)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_kf_error_is_invariant_to_translation_scaling_rotation_and_relabeling(seed):
    features, labels, halves = make_batch(seed)
    rng = np.random.default_rng(seed)
    equivalent_batches = [
        (features + 30 * rng.normal(size=5), labels, halves),
        (features * 10.0 ** rng.integers(-20, 20), labels, halves),
        (features @ ortho_group.rvs(5, random_state=seed), labels, halves),
        (features, rng.choice(20_000, 4, replace=False)[labels], halves),
        (features, np.eye(4)[labels], 1 - halves),
    ]
    expected = float(kf.kf_error(features, labels, halves))
    for batch in equivalent_batches:
        assert float(kf.kf_error(*batch)) == pytest.approx(expected, rel=1e-4)


def test_kf_error_is_accurate_for_small_variance_and_large_offset():
    features, labels, halves = make_batch(5)
    features = (1e4 + 0.01 * features).astype("float32")
    expected = oracles.compute_classification_error(features, labels, halves)
    assert float(kf.kf_error(features, labels, halves)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fill_value", [0.0, 7.0])
def test_kf_error_gradient_is_zero_for_constant_features(fill_value):
    _, labels, halves = make_batch(6)
    value, gradient = evaluate_with_gradient(
        lambda x: kf.kf_error(x, labels, halves), np.full((20, 5), fill_value, "float32")
    )
    assert 0 < value < 2
    np.testing.assert_array_equal(gradient, 0)


def test_kf_error_and_gradient_are_zero_without_scored_rows():
    features, _, halves = make_batch(7)
    value, gradient = evaluate_with_gradient(
        lambda x: kf.kf_error(x, np.arange(20), halves), features
    )
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


def test_kf_error_is_nan_for_singular_system():
    _, labels, halves = make_batch(8)
    assert np.isnan(float(kf.kf_error(np.zeros((20, 5)), labels, halves, nugget=0.0)))


@pytest.mark.parametrize("column_count", [1, 3])
@pytest.mark.parametrize(
    ("loss", "oracle"),
    [(kf.rho, oracles.compute_rho), (kf.e2, oracles.compute_e2)],
    ids=["rho", "e2"],
)
def test_rho_and_e2_match_oracle(loss, oracle, column_count):
    features, _, subset = make_batch(9, row_count=12)
    gram = oracles.compute_gram(features, bandwidth=3)
    targets = np.random.default_rng(0).normal(size=(12, column_count))
    actual = float(loss(gram, targets.squeeze(), subset))
    assert actual == pytest.approx(oracle(gram, targets, subset), rel=1e-4)


def test_invalid_tensor_values_raise_eagerly_and_give_nan_when_compiled():
    features, labels, halves = map(ops.convert_to_tensor, make_batch(0))
    real_labels = features[:, 0]
    with pytest.raises(ValueError, match="integer class ids"):
        kf.kf_error(features, real_labels, halves)
    with pytest.raises(ValueError, match="integer class ids"):
        kf.balanced_halves(real_labels, 0)
    with pytest.raises(ValueError, match="`halves` must be 0 or 1"):
        kf.kf_error(features, labels, labels)
    if backend.NAME != "torch":  # On torch, `jit_compile` returns the function unchanged.
        compute_error = backend.jit_compile(
            lambda labels, halves: kf.kf_error(features, labels, halves)
        )
        assert np.isnan(float(compute_error(real_labels, halves)))
        assert np.isnan(float(compute_error(labels, labels)))
        assert float(compute_error(ops.cast(labels, "float32"), halves)) > 0


def test_kf_error_soft_label_gradient_matches_oracle():
    features, _, halves = make_batch(4)
    soft_labels = np.random.default_rng(0).dirichlet(np.ones(3), len(features)).astype("float32")
    _, actual = evaluate_with_gradient(lambda y: kf.kf_error(features, y, halves), soft_labels)
    expected = oracles.estimate_gradient(
        lambda y: oracles.compute_kf_error(features, y, halves, soft_labels.argmax(1)), soft_labels
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_losses_reject_invalid_arguments():
    features, labels, halves = make_batch(0)
    with pytest.raises(ValueError, match="same number of rows"):
        kf.kf_error(features, labels[:-1], halves)
    with pytest.raises(ValueError, match="nugget=-1"):
        kf.kf_error(features, labels, halves, nugget=-1)
    with pytest.raises(ValueError, match="integer class ids"):
        kf.kf_error(features, labels / 10, halves)
    with pytest.raises(ValueError, match=r"`halves` must be 0 or 1.*\[-1"):
        kf.kf_error(features, labels, 2 * halves.astype(int) - 1)
    with pytest.raises(ValueError, match="`subset` must be 0 or 1"):
        kf.e2(np.eye(4), np.ones(4), [0, 1, 2, 3])
    with pytest.raises(ValueError, match="must be square"):
        kf.rho(features, labels, halves)


@require_backend("tensorflow")
def test_train_step_batches_all_layers_into_one_cholesky_solve(monkeypatch):
    import tensorflow as tf

    factor_shapes, cholesky_solve = [], tf.linalg.cholesky_solve

    def record_solve(factor, rhs):
        factor_shapes.append(factor.shape)
        return cholesky_solve(factor, rhs)

    monkeypatch.setattr(tf.linalg, "cholesky_solve", record_solve)
    model = compile_model(
        kf.regularize(build_mlp(), ["hidden", "head"]), run_eagerly=True, jit_compile=False
    )
    model.train_on_batch(*make_blobs(24))
    # The forward pass and the backward pass make one call each.
    assert factor_shapes == [(2, 1, 2, 12, 12)] * 2


# XLA fuses the operations differently at the larger size.
@pytest.mark.parametrize(("row_count", "column_count"), [(12, 1), (256, 26)])
def test_leave_one_out_matches_explicit_refitting(row_count, column_count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(row_count, 3)), rng.normal(size=(row_count, column_count))

    def compute_expected(x):
        gram, residuals = np.exp(-oracles.compute_squared_distances(x) / 2), []
        for row in range(row_count):
            train_indices = np.delete(np.arange(row_count), row)
            system = gram[train_indices][:, train_indices] + 0.1 * np.eye(row_count - 1)
            weights = np.linalg.solve(system, gram[train_indices, row])
            residuals.append(y[row] - weights @ y[train_indices])
        return np.log(np.mean(np.square(residuals)))

    def compute_actual(x):
        return leave_one_out(Gaussian().at_unit_width(x, x), y, 0.1)

    differentiate_loss = backend.jit_compile_with_cholesky(
        lambda x: backend.compute_value_and_gradient(compute_actual, x), [x.shape]
    )
    actual, gradient = map(to_numpy, differentiate_loss(backend.convert_to_float32(x)))
    expected = compute_expected(x)
    assert actual == pytest.approx(expected, abs=1e-4)
    step = 1e-4 * gradient / np.linalg.norm(gradient)
    assert np.sum(gradient * step) == pytest.approx(compute_expected(x + step) - expected, rel=0.01)
