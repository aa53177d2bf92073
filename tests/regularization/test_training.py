"""Training steps compared with the NumPy oracles, for each option of the KF layer."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kf_keras as kf
from kf_keras.losses.split import draw_split
from tests import oracles
from tests.regularization.helpers import (
    compute_first_step_error,
    compute_hidden_features,
    draw_first_split,
)
from tests.support import (
    JIT_COMPILE,
    SPARSE_LOSS,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    require_backend,
    to_numpy,
)


@pytest.mark.backends
@pytest.mark.parametrize("row_count", [24, 23])
def test_train_step_matches_oracle_gradient(row_count):
    x, y = make_blobs(row_count)
    baseline, model = compile_model(build_mlp()), build_kf_mlp(weight=2.0)
    kernel, bias = baseline.get_layer("hidden").get_weights()
    baseline_logs, logs = fit_model(baseline, x, y), fit_model(model, x, y)
    halves = draw_first_split(y)

    def compute_error(kernel):
        return oracles.compute_classification_error(np.tanh(x @ kernel + bias), y, halves)

    baseline_kernel = to_numpy(baseline.get_layer("hidden").kernel)
    actual = baseline_kernel - to_numpy(model.get_layer("hidden").kernel)
    expected = 0.1 * 2.0 * oracles.estimate_gradient(compute_error, kernel)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    logged_errors = [logs["kf_error"], logs["kf_error_hidden"]]
    assert logged_errors == pytest.approx([compute_error(kernel)] * 2, rel=1e-4)
    assert logs["loss"] == pytest.approx(baseline_logs["loss"], rel=1e-6)


@pytest.mark.backends
def test_layers_with_different_widths_and_options_get_separate_terms():
    x, y = make_blobs()
    layer_options = [{"bandwidth": 0.5}, {"nugget": 0.1}, {"kernel": "matern"}]
    kf_layers = [
        kf.KFRegularization(layers.Dense(4 + 2 * index, name=f"dense{index}"), **options)
        for index, options in enumerate(layer_options)
    ]
    original = keras.Sequential([keras.Input((5,)), *kf_layers, layers.Dense(3, "softmax")])
    expected, features = {}, x
    for index, (layer, options) in enumerate(zip(kf_layers, layer_options, strict=True)):
        features = to_numpy(layer(features))
        expected[f"kf_error_dense{index}"] = compute_first_step_error(features, y, **options)
    expected["kf_error"] = np.mean(list(expected.values()))

    logs = fit_model(compile_model(kf.KFModel(original)), x, y)
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.backends
def test_zero_weight_matches_training_without_kf():
    def train_weights_and_loss(wrap_layer):
        keras.utils.set_random_seed(0)
        dense = layers.Dense(8, "relu", activity_regularizer="l2", kernel_regularizer="l1")
        hidden = wrap_layer(dense)
        model = keras.Sequential([keras.Input((5,)), hidden, layers.Dropout(0.2), layers.Dense(3)])
        model = kf.KFModel(model) if isinstance(hidden, kf.KFRegularization) else model
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        loss = fit_model(model, *make_blobs(50), batch_size=16, epochs=2, shuffle=True)["loss"]
        return np.append(flatten_weights(model), loss)

    actual = train_weights_and_loss(lambda layer: kf.KFRegularization(layer, weight=0))
    expected = train_weights_and_loss(lambda layer: layer)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("kernel_stddev", "input_scale"), [(0.01, 1.0), (None, 1e-3)])
def test_kf_does_not_increase_test_error_with_small_weights_or_inputs(kernel_stddev, input_scale):
    images, labels = kf.data.load("mnist_sample", "train", size=5000)
    x = images.reshape(-1, 784) * np.float32(input_scale / 255)

    def make_initializer():
        if kernel_stddev is None:
            return "glorot_uniform"
        return keras.initializers.RandomNormal(0, kernel_stddev)

    def measure_test_error(seed, has_kf):
        keras.utils.set_random_seed(seed)
        stack = [
            layers.Dense(units, activation, kernel_initializer=make_initializer())
            for units, activation in [(64, "relu"), (32, "relu"), (10, "softmax")]
        ]
        model = keras.Sequential([keras.Input((784,)), *stack])
        model = kf.regularize(model) if has_kf else model
        model.compile("adam", SPARSE_LOSS, steps_per_execution=20)
        fit_model(model, x[:4000], labels[:4000], batch_size=50, epochs=12)
        return np.mean(model.predict(x[4000:], 1000, verbose=0).argmax(1) != labels[4000:])

    # Rounding alone changes one run's error by 1 to 2 percentage points, so average three seeds.
    differences = [
        measure_test_error(seed, has_kf=True) - measure_test_error(seed, has_kf=False)
        for seed in range(3)
    ]
    assert np.mean(differences) <= 0.01


def test_split_changes_each_step_and_is_determined_by_seed():
    x, y = make_blobs()

    def collect_errors(seed):
        model = compile_model(kf.regularize(build_mlp(), "hidden", seed=seed), learning_rate=0.0)
        return model.fit(x, y, epochs=4, shuffle=False, verbose=0).history["kf_error"]

    errors = collect_errors(0)
    assert len(set(errors)) == 4
    assert collect_errors(0) == errors != collect_errors(1)


@pytest.mark.backends
def test_steps_per_execution_does_not_change_jit_compiled_training():
    x, y = make_blobs(70)
    baseline, model = (
        compile_model(
            kf.regularize(build_mlp(), "hidden"), jit_compile=JIT_COMPILE, steps_per_execution=steps
        )
        for steps in (1, 3)
    )
    expected_logs = fit_model(baseline, x, y, batch_size=16)
    actual_logs = fit_model(model, x, y, batch_size=16)
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(baseline), atol=1e-5)
    assert actual_logs == pytest.approx(expected_logs, rel=1e-4)


@pytest.mark.backends
@require_backend("torch")
def test_torch_compile_matches_eager_training():
    import torch

    eager_model, compiled_model = build_kf_mlp(), build_kf_mlp(jit_compile=True)
    fit_model(eager_model, *make_blobs(), epochs=2)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # Inductor needs a C++ compiler.
        fit_model(compiled_model, *make_blobs(), epochs=2)
    expected = flatten_weights(eager_model)
    np.testing.assert_allclose(flatten_weights(compiled_model), expected, atol=1e-5)


def test_rho_objective_averages_both_halves():
    x, y = make_blobs()
    model = build_kf_mlp(objective="rho")
    gram = oracles.compute_gram(compute_hidden_features(model, x)) + 1e-2 * np.eye(24)
    halves, targets = draw_first_split(y), np.eye(3)[y] - 1 / 3
    expected = np.mean([oracles.compute_rho(gram, targets, halves == half) for half in (0, 1)])
    assert fit_model(model, x, y)["kf_error"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.backends
def test_literal_objective_keeps_gamma_of_first_batch():
    x, y = make_blobs()
    model = kf.regularize(build_mlp(), "hidden", objective="literal")
    compile_model(model, learning_rate=0.0)
    gamma = 1.5 / oracles.compute_squared_distances(compute_hidden_features(model, x)).mean()
    seed_generator = keras.random.SeedGenerator(0)
    for inputs in (x, x / 2):
        gram = np.exp(
            -gamma * oracles.compute_squared_distances(compute_hidden_features(model, inputs))
        )
        subset_mask = to_numpy(kf.balanced_halves(y, seed_generator)) == 0
        expected = oracles.compute_e2(gram, np.eye(3)[y], subset_mask, nugget=1e-2)
        assert fit_model(model, inputs, y)["kf_error"] == pytest.approx(expected, rel=1e-3)


def test_warmup_disables_kf_term_in_initial_steps():
    x, y = make_blobs()
    baseline, model = compile_model(build_mlp()), build_kf_mlp(warmup=2)
    max_differences = []
    for _ in range(3):
        baseline.train_on_batch(x, y)
        model.train_on_batch(x, y)
        max_differences.append(np.abs(flatten_weights(model) - flatten_weights(baseline)).max())
    assert max(max_differences[:2]) < 1e-7 < 1e-4 < max_differences[2]


def test_bandwidth_is_clipped_if_learned_and_constant_otherwise():
    learned_model = compile_model(kf.regularize(build_mlp(), "hidden"), learning_rate=1e3)
    fixed_model = build_kf_mlp(learn_bandwidth=False, bandwidth=20.0)
    for model in (learned_model, fixed_model):
        fit_model(model, *make_blobs())
    assert round(float(learned_model.kf_layers[0].bandwidth), 4) in (0.3, 10.0)
    assert float(fixed_model.kf_layers[0].bandwidth) == 20.0
    assert len(fixed_model.weights) == 4


@pytest.mark.parametrize(
    ("pooling", "pool_with_numpy"),
    [
        ("average", lambda outputs: outputs.mean(axis=1)),
        ("flatten", lambda outputs: outputs.reshape(len(outputs), -1)),
        (lambda outputs: ops.max(outputs, axis=1), lambda outputs: outputs.max(axis=1)),
    ],
    ids=["average", "flatten", "callable"],
)
def test_pooling_matches_oracle(pooling, pool_with_numpy):
    x, y = make_blobs(width=12)
    x = x.reshape(24, 4, 3)
    original = keras.Sequential(
        [keras.Input((4, 3)), layers.Conv1D(5, 2, name="conv"), layers.Flatten(), layers.Dense(3)]
    )
    expected = compute_first_step_error(pool_with_numpy(to_numpy(original.layers[0](x))), y)
    logs = fit_model(compile_model(kf.regularize(original, "conv", pooling=pooling)), x, y)
    assert logs["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_pooling_uses_model_data_format_if_layer_has_none():
    x, y = make_blobs(width=12)
    x = x.reshape(24, 3, 4)
    pooling = layers.GlobalMaxPooling1D(data_format="channels_first")
    stack = [layers.Dense(4), layers.ReLU(name="relu"), pooling, layers.Dense(3)]
    original = keras.Sequential([keras.Input((3, 4)), *stack])
    features = np.maximum(to_numpy(stack[0](x)), 0).mean(axis=2)
    logs = fit_model(compile_model(kf.regularize(original, "relu")), x, y)
    assert logs["kf_error"] == pytest.approx(compute_first_step_error(features, y), rel=1e-4)


@pytest.mark.backends
def test_average_pooling_excludes_masked_positions():
    _, y = make_blobs()
    tokens = np.random.default_rng(0).integers(1, 9, (24, 6)) * (np.arange(6) <= y[:, None] + 1)
    embedding = layers.Embedding(9, 4, mask_zero=True, name="embedding")
    stack = [embedding, layers.GlobalAveragePooling1D(), layers.Dense(3)]
    original = keras.Sequential([keras.Input((6,), dtype="int32"), *stack])
    embedding_matrix = embedding.get_weights()[0]
    features = np.array([embedding_matrix[row[row > 0]].mean(axis=0) for row in tokens])
    actual = kf.features.feature_model(original, ["embedding"]).predict(tokens, verbose=0)
    np.testing.assert_allclose(actual["embedding"], features, atol=1e-7)
    logs = fit_model(compile_model(kf.regularize(original, "embedding")), tokens, y)
    assert logs["kf_error"] == pytest.approx(compute_first_step_error(features, y), rel=1e-4)


@pytest.mark.backends
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_padding_does_not_change_recurrent_layer_error():
    _, y = make_blobs()
    tokens = np.random.default_rng(0).integers(1, 9, (24, 3))
    original = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.GRU(4, return_sequences=True, name="gru"),
            layers.GlobalMaxPooling1D(),
            layers.Dense(3, "softmax"),
        ]
    )

    def measure_error(x):
        model = compile_model(kf.regularize(original, "gru"), learning_rate=0.0)
        return fit_model(model, x, y)["kf_error"]

    expected = measure_error(tokens)
    assert measure_error(np.pad(tokens, [(0, 0), (0, 4)])) == pytest.approx(expected, rel=1e-4)


def test_shared_layer_adds_one_term_per_call():
    x, y = make_blobs()
    inputs, shared_layer = keras.Input((5,)), kf.KFRegularization(layers.Dense(5, "tanh"))
    original = keras.Model(inputs, layers.Dense(3, "softmax")(shared_layer(shared_layer(inputs))))
    call_outputs = [to_numpy(shared_layer(x)), to_numpy(shared_layer(shared_layer(x)))]
    expected = np.mean([compute_first_step_error(features, y) for features in call_outputs])
    logs = fit_model(compile_model(kf.KFModel(original)), x, y)
    assert logs["kf_error"] == pytest.approx(expected, rel=1e-4)


def test_large_batch_error_is_mean_over_groups():
    x, y = make_blobs(1200)
    model = build_kf_mlp()
    features = compute_hidden_features(model, x)
    split = draw_split(1200, ops.convert_to_tensor(y), keras.random.SeedGenerator(0))
    first_half, second_half = slice(150), slice(150, 300)
    errors = []
    for group_indices in to_numpy(split.indices):
        gram, targets = oracles.compute_gram(features[group_indices]), np.eye(3)[y[group_indices]]
        targets -= targets.mean(axis=0)
        for query, support in [(first_half, second_half), (second_half, first_half)]:
            matrix = gram[support, support] + 1e-2 * np.eye(150)
            predictions = gram[query, support] @ np.linalg.solve(matrix, targets[support])
            errors.append(((predictions - targets[query]) ** 2).sum(axis=1).mean())
    logs = fit_model(model, x, y, batch_size=1200)
    assert logs["kf_error"] == pytest.approx(np.mean(errors), rel=1e-3)
