"""Incorrect usage raises or warns, and training stays finite on degenerate batches."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf
from kf_keras import backend
from kf_keras.kernels import Gaussian, Sinc
from tests.regularization import model_builders
from tests.support import (
    JIT_COMPILE,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    require_backend,
    to_numpy,
)

pytestmark = pytest.mark.backends
X, Y = make_blobs(24)


def build_fine_tuning_model(**call_kwargs):
    """Return a base model with a KF layer, and a classifier that calls it with `call_kwargs`."""
    keras.utils.set_random_seed(0)
    base = keras.Sequential([keras.Input((5,)), kf.KFRegularization(layers.Dense(8, "tanh"))])
    inputs = keras.Input((5,))
    return base, keras.Model(inputs, layers.Dense(3, "softmax")(base(inputs, **call_kwargs)))


@pytest.mark.parametrize("call_kwargs", [{}, {"training": False}])
def test_kf_layer_without_kf_model_raises_in_fit_but_not_in_inference(call_kwargs):
    _, model = build_fine_tuning_model(**call_kwargs)
    compile_model(model).evaluate(X, Y, verbose=0)
    np.testing.assert_allclose(to_numpy(model(X, training=True)), model.predict(X, verbose=0), 1e-5)
    with pytest.raises(RuntimeError, match="KFModel"):
        fit_model(model, X, Y)


@pytest.mark.parametrize("call_kwargs", [{}, {"training": False}])
def test_kf_model_nested_in_keras_model_raises_unless_frozen(call_kwargs):
    def build_models():
        base, inputs = kf.regularize(build_mlp()), keras.Input((5,))
        return base, keras.Model(inputs, layers.Dense(3, "softmax")(base(inputs, **call_kwargs)))

    with pytest.raises(RuntimeError, match="outermost"):
        fit_model(compile_model(build_models()[1]), X, Y)
    base, outer_model = build_models()
    assert fit_model(compile_model(kf.KFModel(outer_model)), X, Y)["kf_error_hidden"] > 0
    base.trainable = False
    assert "kf_error" not in fit_model(compile_model(outer_model), X, Y)


def test_guard_raises_for_training_gradient_regardless_of_function_name():
    _, wrapped_layer_model = build_fine_tuning_model(training=False)
    x = keras.ops.convert_to_tensor(X)

    def run_saliency_train_step(model):
        return backend.compute_value_and_gradient(lambda x: model(x)[0, 0], x)[1]

    def compute_gradient(model):
        return backend.compute_value_and_gradient(lambda x: model(x, training=True)[0, 0], x)

    for model in (build_kf_mlp(), wrapped_layer_model):
        assert np.abs(to_numpy(run_saliency_train_step(model))[0]).min() > 0
    for model in (
        build_kf_mlp(),
        kf.KFModel(wrapped_layer_model),
        kf.regularize(model_builders.DeferredLayersModel()),
    ):
        model(X)
        with pytest.raises(RuntimeError, match="kf_step"):
            compute_gradient(model)


def test_base_called_with_training_false_is_regularized():
    models = [
        kf.KFModel(build_fine_tuning_model(**call_kwargs)[1])
        for call_kwargs in ({}, {"training": False})
    ]
    for model in models:
        fit_model(compile_model(model), X, Y)
    np.testing.assert_array_equal(*map(flatten_weights, models))


def test_frozen_base_warns_once_and_trains_after_unfreezing():
    base, original = build_fine_tuning_model(training=False)
    base.trainable = False
    model = compile_model(kf.KFModel(original))
    with pytest.warns(UserWarning, match="nothing to train") as records:
        fit_model(model, X, Y, batch_size=10, epochs=2)
    assert sum("nothing to train" in str(record.message) for record in records) == 1

    base.trainable = True
    model = compile_model(kf.KFModel(original), learning_rate=0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        errors = model.fit(X, Y, epochs=20, verbose=0).history["kf_error"]
    assert np.mean(errors[-3:]) < 0.7 * np.mean(errors[:3])


def test_kf_model_rejects_model_without_kf_layer():
    with pytest.raises(ValueError, match="has no KF layer"):
        kf.KFModel(build_mlp())


class WrapperBypassingModel(keras.Model):
    """Calls the wrapped layer instead of its `KFRegularization`."""

    def __init__(self):
        super().__init__()
        self.wrapper, self.head = kf.KFRegularization(layers.Dense(4)), layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(self.wrapper.layer(x))


def test_fit_raises_if_kf_layer_is_never_called():
    with pytest.raises(ValueError, match="None of the KF layers"):
        fit_model(compile_model(kf.KFModel(WrapperBypassingModel())), X, Y)


def test_fit_raises_if_named_layer_is_never_called():
    model = model_builders.SubclassedModel()
    model.unused = layers.Dense(2, name="unused")
    model.unused.build((None, 2))
    with pytest.raises(ValueError, match=r"\['kf_unused'\] ran"):
        fit_model(compile_model(kf.regularize(model, [model.model.name, "unused"])), X, Y)


@require_backend("torch")
def test_regularize_rejects_torch_module_and_links_to_docs():
    import torch

    with pytest.raises(TypeError, match=r"kf_error.*docs/own-training\.md"):
        kf.regularize(torch.nn.Sequential(torch.nn.Linear(2, 2)))


def test_failed_fit_preserves_weights():
    model = build_kf_mlp(lambda y, predictions: predictions[:, 0])
    with pytest.raises(ValueError, match="as `targets`"):
        fit_model(model, X, X[:, :3])
    np.testing.assert_array_equal(flatten_weights(model), flatten_weights(build_mlp()))
    assert fit_model(model, X, Y)["kf_error"] > 0


def test_train_step_rejects_different_feature_and_label_row_counts():
    class ElementwiseModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = layers.Dense(4, name="encoder"), layers.Dense(3, "softmax")

        def call(self, x):
            encodings = self.encoder(keras.ops.reshape(x, (-1, 1)))
            return self.head(keras.ops.reshape(encodings, (-1, 20)))

    with pytest.raises(ValueError, match="120 rows for 24 labels"):
        compile_model(kf.regularize(ElementwiseModel(), "encoder")).train_on_batch(X, Y)


def test_unknown_layer_name_error_suggests_similar_names():
    with pytest.raises(ValueError, match=r"no layer named 'hiden'. Closest matches: \['hidden'"):
        kf.regularize(build_mlp(), "hiden")


def test_fit_rejects_missing_labels():
    with pytest.raises(ValueError, match="KF needs labels"):
        fit_model(compile_model(kf.regularize(build_mlp(activity_regularizer="l2")), None), X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weight", -1),
        ("weight", float("nan")),
        ("nugget", -1e-3),
        ("bandwidth", 50),
        ("warmup", -1),
        ("kernel", "sinc"),
        ("kernel", Gaussian(2.0)),
        ("kernel", Sinc()),
        ("weight", lambda step: 1.0),
        ("pooling", "sum"),
        ("objective", "l1"),
    ],
)
def test_invalid_option_error_names_parameter(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must"):
        kf.KFRegularization(layers.Dense(3), **{name: value})


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian"])
def test_training_stays_finite_on_degenerate_batches(kernel):
    model = build_kf_mlp(outputs=24, jit_compile=JIT_COMPILE, kernel=kernel)
    batches = {
        "one class": (X, np.zeros_like(Y)),
        "all classes differ": (X, np.arange(24, dtype="int32")),
        "duplicate rows": (X[np.arange(24) % 4], Y),
        "constant features": (np.zeros_like(X), Y),
        "one row": (X[:1], Y[:1]),
    }
    for name, batch in batches.items():
        logs = fit_model(model, *batch)
        assert np.isfinite([*flatten_weights(model), *logs.values()]).all(), name
        assert logs["kf_failures"] == 0, name


@pytest.mark.parametrize(("bias", "activation"), [(1e4, None), (-1e4, "relu")])
def test_training_stays_finite_on_large_or_zero_features(bias, activation):
    hidden = layers.Dense(8, activation, bias_initializer=keras.initializers.Constant(bias))
    original = keras.Sequential([keras.Input((5,)), hidden, layers.Dense(3, "softmax")])
    model = compile_model(kf.regularize(original), learning_rate=1e-6, jit_compile=JIT_COMPILE)
    logs = fit_model(model, X * 0.01, Y, epochs=2)
    assert np.isfinite([*flatten_weights(model), logs["kf_error"]]).all()


def test_low_scored_fraction_warns_once_and_suggests_balanced_batches():
    with pytest.warns(UserWarning, match="BalancedBatches") as records:
        logs = fit_model(build_kf_mlp(outputs=24), X, np.arange(24), epochs=3)
    assert sum("scored only" in str(record.message) for record in records) == 1
    assert logs["kf_scored"] == 0


@pytest.mark.parametrize("compute_dtype", ["float16", "bfloat16"])
def test_mixed_precision_computes_kf_term_in_float32(compute_dtype):
    keras.config.set_dtype_policy(f"mixed_{compute_dtype}")
    try:
        original = build_mlp()
    finally:
        keras.config.set_dtype_policy("float32")
    model = compile_model(kf.regularize(original, "hidden"), jit_compile=JIT_COMPILE)
    uses_loss_scaling = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert uses_loss_scaling == (compute_dtype == "float16")
    wrapper_output = kf.KFRegularization(original.layers[0])(X)
    assert keras.backend.standardize_dtype(wrapper_output.dtype) == compute_dtype
    with model.kf_step(Y):
        model(X, training=True)
        assert [keras.backend.standardize_dtype(loss.dtype) for loss in model.losses] == ["float32"]
    errors = model.fit(X, Y, epochs=30, verbose=0).history["kf_error"]
    assert np.isfinite(flatten_weights(model)).all()
    assert np.mean(errors[-5:]) < np.mean(errors[:5])


def test_failed_factorization_is_counted_and_does_not_affect_weights():
    duplicate_rows = X[np.arange(24) % 2]
    baseline = compile_model(build_mlp())
    model = build_kf_mlp(nugget=0.0, jit_compile=JIT_COMPILE)
    fit_model(baseline, duplicate_rows, Y, batch_size=12)
    assert fit_model(model, duplicate_rows, Y, batch_size=12)["kf_failures"] == 2
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(baseline), atol=1e-6)


def test_nan_input_propagates_to_logs():
    x = X.copy()
    x[3, 0] = np.nan
    logs = fit_model(build_kf_mlp(jit_compile=JIT_COMPILE), x, Y)
    assert np.isnan([logs["loss"], logs["kf_error"]]).all()
