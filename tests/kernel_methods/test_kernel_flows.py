"""`KernelFlow` and `NonparametricKernelFlow`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from sklearn import kernel_ridge
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from kf_keras.kernel_methods import (
    Falkon,
    KernelFlow,
    KernelRidge,
    NonparametricKernelFlow,
    kernel_flow,
)
from kf_keras.kernels import Gaussian, Laplacian, Matern, Sinc

FLOW_CLASSES = [KernelFlow, NonparametricKernelFlow]
# Reference implementations of the kernels, for rows that are already divided by the bandwidth.
GRAM_FUNCTIONS = {
    Gaussian(1.5): lambda x, z: np.exp(-cdist(x, z, "sqeuclidean") / 2),
    Laplacian(1.5): lambda x, z: np.exp(-cdist(x, z)),
    Matern(1.5): lambda x, z: (1 + 3**0.5 * cdist(x, z)) * np.exp(-(3**0.5) * cdist(x, z)),
    Sinc(1.5): lambda x, z: np.sinc((x[:, None] - z) / np.pi).prod(axis=-1),
}


def make_dataset(seed=0, n_rows=64):
    """Return three features, and targets that depend strongly, weakly and not at all on them."""
    x = np.random.default_rng(seed).normal(size=(n_rows, 3))
    return x, np.sin(2 * x[:, 0]) + 0.5 * x[:, 1]


def compute_paper_loss(loss_name, gram, y, nugget):
    """Compute equation 1.2 ("rho") or 1.3 ("e2"), with the batch's first half as the subset."""
    half_size, regularized_gram = len(y) // 2, gram + nugget * np.eye(len(y))
    coefficients = np.linalg.solve(regularized_gram[:half_size, :half_size], y[:half_size])
    if loss_name == "rho":
        return 1 - y[:half_size] @ coefficients / (y @ np.linalg.solve(regularized_gram, y))
    return np.sum((y - gram[:, :half_size] @ coefficients) ** 2)


def make_flow(flow_class, **parameters):
    """Create a seeded flow with few steps and a small batch, unless `parameters` override them."""
    return flow_class(**{"n_steps": 10, "batch_size": 64, "random_state": 0} | parameters)


@pytest.mark.parametrize(
    ("kernel", "loss"),
    [pytest.param(Gaussian(1.5), loss, marks=pytest.mark.backends) for loss in ("rho", "e2")]
    + [(kernel, "rho") for kernel in list(GRAM_FUNCTIONS)[1:]],
)
def test_step_follows_interpolated_gradient_of_paper_loss(kernel, loss):
    x, y = make_dataset()
    flow = make_flow(NonparametricKernelFlow, kernel=kernel, loss=loss, n_steps=1, batch_size=16)
    flow.fit(x, y)
    batch_indices = cdist(flow.centers_[0], x).argmin(axis=1)
    batch, targets = x[batch_indices] / 1.5, ((y - y.mean()) / y.std())[batch_indices]
    compute_gram = GRAM_FUNCTIONS[kernel]

    def compute_loss(flat_points):
        points = flat_points.reshape(-1, 3)
        return compute_paper_loss(loss, compute_gram(points, points), targets, flow.nugget)

    gradient = approx_fprime(batch.ravel(), compute_loss).reshape(-1, 3)
    coefficients = np.linalg.solve(compute_gram(batch, batch) + flow.nugget * np.eye(16), -gradient)
    vector_field = compute_gram(x / 1.5, batch) @ coefficients
    max_norm = np.linalg.norm(vector_field[batch_indices], axis=1).max()
    expected = vector_field * 1.5 * flow.step_size / max_norm
    assert flow.loss_curve_[0] == pytest.approx(compute_loss(batch), rel=2e-3)
    np.testing.assert_allclose(flow.transform(x) - x, expected, atol=1e-3)


@pytest.mark.parametrize("loss", ["rho", "e2", "loo"])
def test_length_scales_rank_features_and_outperform_scalar_bandwidth(loss):
    (x, y), (test_x, test_y) = make_dataset(n_rows=200), make_dataset(seed=1, n_rows=500)
    flow = make_flow(KernelFlow, loss=loss, n_steps=100).fit(x, y)
    strong_scale, weak_scale, irrelevant_scale = flow.length_scales_
    assert 2 * strong_scale < weak_scale < irrelevant_scale
    assert flow.loss_curve_[-20:].mean() < flow.loss_curve_[:5].mean()
    baseline_scores = [
        KernelRidge(Gaussian(sigma), penalty=5e-5).fit(x, y).score(test_x, test_y)
        for sigma in np.geomspace(0.5, 4, 10)
    ]
    assert flow.score(test_x, test_y) > max(baseline_scores)


def test_scalar_length_scale_minimizes_mean_loss():
    x, y = make_dataset()
    rng, targets = np.random.default_rng(0), (y - y.mean()) / y.std()
    orders = [rng.permutation(len(x)) for _ in range(100)]

    def compute_mean_loss(sigma):
        gram = GRAM_FUNCTIONS[Gaussian(1.5)](x / sigma, x / sigma)
        return np.mean(
            [
                compute_paper_loss("e2", gram[order][:, order], targets[order], 1e-2)
                for order in orders
            ]
        )

    expected = min(np.geomspace(0.5, 4, 20), key=compute_mean_loss)
    flow = make_flow(KernelFlow, kernel=Gaussian(0.4), per_feature=False, n_steps=200).fit(x, y)
    assert np.ptp(flow.length_scales_) == 0
    assert flow.length_scales_[0] == pytest.approx(expected, rel=0.15)


def test_predictions_match_kernel_ridge_on_transformed_rows():
    (x, y), (test_x, _) = make_dataset(), make_dataset(seed=1)
    y = np.column_stack([y, 100 * x[:, 2]])
    flow = make_flow(KernelFlow).fit(x, y)
    oracle = kernel_ridge.KernelRidge(alpha=flow.nugget, kernel="rbf", gamma=0.5)
    oracle.fit(flow.transform(x), y - y.mean(axis=0))
    expected = oracle.predict(flow.transform(test_x)) + y.mean(axis=0)
    np.testing.assert_allclose(flow.predict(test_x), expected, atol=1e-6)


def test_flow_fits_clone_of_custom_regressor():
    x, y = make_dataset(n_rows=200)
    regressor = Falkon(n_centers=50, random_state=0)
    flow = make_flow(KernelFlow, regressor=regressor).fit(x, y)
    assert flow.regressor_.n_centers == 50
    assert regressor.kernel is None
    assert flow.score(x, y) > 0.9


def test_default_regressor_is_falkon_above_row_limit(monkeypatch):
    x, y = make_dataset(n_rows=200)
    monkeypatch.setattr(kernel_flow, "_MAX_EXACT_ROWS", 100)
    flow = make_flow(KernelFlow).fit(x, y)
    assert isinstance(flow.regressor_, Falkon)
    assert flow.score(x, y) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_flows_are_equivariant_to_scale_and_shift(seed):
    x, y = make_dataset(seed)
    scales = 10 ** np.random.default_rng(seed).uniform(-6, 6, 3)
    expected = make_flow(KernelFlow).fit(x, y).length_scales_
    flow = make_flow(KernelFlow).fit((x + 1e6) * scales, (y + 1e3) * scales[0])
    np.testing.assert_allclose(flow.length_scales_ / scales, expected, rtol=1e-3)
    flow = make_flow(NonparametricKernelFlow)
    actual = flow.fit_transform((x + 1e6) * scales[0], (y + 1e3) * scales[1]) / scales[0] - 1e6
    np.testing.assert_allclose(actual, flow.fit_transform(x, y), atol=1e-3)


def test_deformation_does_not_depend_on_label_encoding():
    x, y = make_dataset()
    class_indices = np.digitize(y, [-0.5, 0.5])
    flow = make_flow(NonparametricKernelFlow)
    expected = flow.fit_transform(x, class_indices)
    names = pd.Series(["cat", "ant", "bee"])[class_indices]
    for labels in (names, names.astype("category"), 7.0 * class_indices, class_indices[:, None]):
        np.testing.assert_allclose(flow.fit_transform(x, labels), expected, atol=1e-4)
    continuous_result = flow.set_params(target_type="continuous").fit_transform(x, class_indices)
    assert np.abs(continuous_result - expected).max() > 0.01


@pytest.mark.parametrize("flow_class", FLOW_CLASSES)
def test_steps_have_no_effect_for_constant_targets(flow_class):
    x, _ = make_dataset()
    np.testing.assert_array_equal(
        make_flow(flow_class).fit_transform(x, np.full(64, 0.1)),
        make_flow(flow_class, n_steps=1).fit_transform(x, np.full(64, 0.1)),
    )


@pytest.mark.parametrize("flow_class", FLOW_CLASSES)
def test_transform_is_finite_for_degenerate_rows(flow_class):
    x, y = make_dataset()
    for rows in (
        np.ones_like(x),
        x * [1, 1, 0],
        x[:4].repeat(16, axis=0),
        np.r_[x[1:], 1e6 * x[:1]],
    ):
        assert np.isfinite(make_flow(flow_class).fit_transform(rows, y)).all()


def test_flow_in_pipeline_makes_moons_linearly_separable():
    train_set, test_set = (make_moons(200, noise=0.1, random_state=seed) for seed in (0, 1))
    pipeline = make_pipeline(make_flow(NonparametricKernelFlow, n_steps=300), LogisticRegression())
    assert LogisticRegression().fit(*train_set).score(*test_set) < 0.9
    assert pipeline.fit(*train_set).score(*test_set) > 0.97


@pytest.mark.backends
@pytest.mark.parametrize("flow_class", FLOW_CLASSES)
def test_unpickled_flow_reproduces_fit_transform(flow_class):
    x, y = make_dataset()
    flow = make_flow(flow_class)
    expected = flow.fit_transform(x, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(flow)).transform(x), expected)
    assert not np.allclose(make_flow(flow_class, random_state=1).fit_transform(x, y), expected)


@pytest.mark.parametrize("flow_class", FLOW_CLASSES)
def test_pandas_output_preserves_columns_and_index(flow_class, recwarn):
    x, y = make_dataset()
    frame = pd.DataFrame(x, columns=list("abc"), index=range(100, 164))
    flow = make_flow(flow_class).set_output(transform="pandas")
    for actual in (flow.fit_transform(frame, y), flow.transform(frame)):
        assert actual.columns.equals(frame.columns) and actual.index.equals(frame.index)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


@pytest.mark.parametrize("flow_class", FLOW_CLASSES)
def test_flow_passes_scikit_learn_checks_without_retracing(flow_class, caplog):
    results = check_estimator(flow_class(n_steps=15, batch_size=10), on_fail=None, on_skip=None)
    assert [result for result in results if result["status"] == "failed"] == []
    assert sum(result["status"] == "passed" for result in results) > 40
    assert "retracing" not in caplog.text


@pytest.mark.parametrize(
    ("flow_class", "parameter_name", "value", "error_type"),
    [
        (KernelFlow, "loss", "mse", ValueError),
        (KernelFlow, "batch_size", 1, ValueError),
        (KernelFlow, "n_steps", 0, ValueError),
        (KernelFlow, "nugget", 0, ValueError),
        (KernelFlow, "learning_rate", -1, ValueError),
        (KernelFlow, "kernel", "rbf", TypeError),
        (KernelFlow, "regressor", LogisticRegression(), TypeError),
        (NonparametricKernelFlow, "step_size", np.nan, ValueError),
        (NonparametricKernelFlow, "target_type", "labels", ValueError),
        (NonparametricKernelFlow, "n_steps", 10**9, MemoryError),
    ],
)
def test_error_names_invalid_parameter(flow_class, parameter_name, value, error_type):
    with pytest.raises(error_type, match=f"`{parameter_name}`"):
        make_flow(flow_class, **{parameter_name: value}).fit(*make_dataset())


@pytest.mark.backends
def test_singular_batch_error_names_nugget():
    with pytest.raises(ValueError, match=r"singular in float32\. Increase `nugget`"):
        make_flow(KernelFlow, nugget=1e-12).fit(np.ones((64, 3)), make_dataset()[1])


def test_kernel_flow_rejects_string_targets():
    with pytest.raises(ValueError, match=r"real numbers.*one-hot"):
        make_flow(KernelFlow).fit(make_dataset()[0], ["cat", "dog"] * 32)


def test_auto_target_type_rejects_many_distinct_integers():
    with pytest.raises(ValueError, match=r"64 distinct values.*`target_type`"):
        make_flow(NonparametricKernelFlow).fit(make_dataset()[0], np.arange(64))
