"""Checks that Keras's private API behaves as expected, and that Keras calls each override."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

from kf_keras.keras_utils import private_api
from tests.support import (
    ROOT,
    SPARSE_LOSS,
    build_mlp,
    compile_model,
    fit_model,
    make_blobs,
    require_backend,
    to_numpy,
)

pytestmark = pytest.mark.backends
X, Y = make_blobs()


def test_only_private_api_module_uses_private_keras_names():
    module_path = ROOT / "kf_keras/keras_utils/private_api.py"
    private_names = set(re.findall(r"\.(_[a-z]\w+)", module_path.read_text())) - {"_get_epoch_logs"}
    # Include every private attribute of a model, a layer and an optimizer, even if it is unused.
    instances = compile_model(build_mlp()), layers.BatchNormalization(), keras.optimizers.Adam()
    for instance in instances:
        private_names |= {name for name in dir(instance) if re.match("_[a-z]", name)}
    private_names -= {"_trainable"}  # The backend sets this attribute on a `tf.Variable`.
    for directory in ("kf_keras", "reproduce", "benchmarks", "figures", "examples"):
        for path in set((ROOT / directory).rglob("*.py")) - {module_path}:
            source = path.read_text("utf-8")
            assert "keras.src" not in source, path
            assert not private_names & set(re.findall(r"(?<!self)\.(_[a-z]\w+)", source)), path


def test_get_keras_mask_returns_attached_mask():
    embeddings = layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    assert to_numpy(private_api.get_keras_mask(embeddings)).tolist() == [[True, False]]


def test_list_graph_calls_returns_arguments_and_outputs_in_order():
    inputs, layer = keras.Input((5,)), layers.Dropout(0.5)
    outputs = layer(inputs, training=True)
    _, call = private_api.list_graph_calls(keras.Model(inputs, outputs))
    assert call == (layer, ((inputs,), {"training": True}), [outputs])


def test_get_metric_mode_returns_direction_if_keras_defines_it():
    metrics = keras.metrics.AUC(), keras.metrics.MeanSquaredError(), keras.metrics.Sum()
    assert list(map(private_api.get_metric_mode, metrics)) == ["max", "min", None]


def test_get_metric_function_binds_arguments_of_metric():
    function = private_api.get_metric_function(keras.metrics.BinaryAccuracy(threshold=0.9))
    assert to_numpy(function(np.ones((2, 1)), np.array([[0.8], [1.0]]))).sum() == 1
    assert private_api.get_metric_function(keras.metrics.AUC()) is None


def test_move_callback_to_front_keeps_weight_swap_first():
    class MovingCallback(keras.callbacks.Callback):
        def set_params(self, params):
            private_api.move_callback_to_front(self)

    history, swap, moving = (
        keras.callbacks.History(),
        keras.callbacks.SwapEMAWeights(),
        MovingCallback(),
    )
    callback_list = keras.callbacks.CallbackList([history, swap, moving], epochs=1)
    assert callback_list.callbacks == [swap, moving, history]


def test_disable_input_conversion_preserves_call_arguments():
    class ArgumentRecorder(keras.Layer):
        def call(self, x, option):
            self.recorded_arguments = type(x), option
            return ops.zeros(1)

    layer = ArgumentRecorder()
    private_api.disable_input_conversion(layer)
    layer(X, "fast")
    assert layer.recorded_arguments == (np.ndarray, "fast")


def test_iterate_producers_follows_correct_call_of_shared_layer():
    shared_layer, inputs = layers.Dense(5), keras.Input((5,))
    shared_layer(keras.Input((5,)))
    producers = list(private_api.iterate_producers(shared_layer(layers.ReLU()(inputs))))
    assert [type(layer) for _, layer in producers] == [layers.Dense, layers.ReLU, layers.InputLayer]
    assert producers[-1][0] is inputs


def test_compile_arguments_are_available_until_reset():
    model = compile_model(build_mlp(), loss_weights=2.0)
    arguments = private_api.get_compile_arguments(model)
    assert (arguments["loss"], arguments["loss_weights"]) == (SPARSE_LOSS, 2.0)
    fit_model(model, X, Y)
    private_api.reset_compile_state(model)
    assert private_api.get_compile_arguments(model) == {}
    assert (model.metrics, model.train_function, len(model.weights)) == ([], None, 4)


def test_get_weight_decay_exclusions_returns_name_pattern():
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert re.compile("bias") in private_api.get_weight_decay_exclusions(optimizer).values()


def test_get_optimizer_config_returns_learning_rate_function_itself():
    def get_learning_rate():
        return 0.1

    optimizer = keras.optimizers.SGD(get_learning_rate, momentum=0.5)
    config = private_api.get_optimizer_config(optimizer)
    assert (config["learning_rate"], config["momentum"]) == (get_learning_rate, 0.5)
    assert optimizer.learning_rate == 0.1


def test_get_optimizer_map_returns_constructor_argument():
    optimizer_map = keras.optimizers.OptimizerMap(keras.optimizers.SGD())
    optimizer = keras.optimizers.MultiOptimizer(optimizer_map)
    assert private_api.get_optimizer_map(optimizer) is optimizer_map


def test_clone_model_calls_graph_clone_hook():
    class HookedSequential(private_api.GraphCloneMixin, keras.Sequential):
        def _clone_graph(self, clone_graph, get_layer_clone):
            return clone_graph(self), get_layer_clone(self.layers[0])

    clone, layer_clone = keras.models.clone_model(HookedSequential([layers.ReLU()]))
    assert clone.layers == [layer_clone]


def test_tracker_adds_layer_to_model():
    model, layer = keras.Model(), layers.ReLU()
    private_api.get_tracker(model).track(layer)
    assert model.layers == [layer]


@require_backend("torch")
def test_register_parameters_exposes_new_variables_to_torch():
    extra_variable = keras.Variable(1.0, name="extra")

    class ExtraVariablesLayer(keras.Layer):
        variables = property(lambda self: getattr(self, "extra_variables", []))

    layer = ExtraVariablesLayer()
    assert not list(layer.parameters())
    vars(layer)["extra_variables"] = [extra_variable]
    private_api.register_parameters(layer)
    assert list(layer.parameters()) == [extra_variable.value]


def test_is_saving_legacy_h5_detects_file_format(tmp_path):
    legacy_flags = []

    class FormatRecorder(keras.layers.Identity):
        def get_config(self):
            legacy_flags.append(private_api.is_saving_legacy_h5())
            return super().get_config()

    model = keras.Sequential([keras.Input((5,)), FormatRecorder()])
    model.save(tmp_path / "model.keras")
    model.save(tmp_path / "model.h5")
    assert (legacy_flags[0], legacy_flags[-1]) == (False, True)


@pytest.mark.parametrize("shard_size", [None, 1e-7], ids=["single_file", "sharded"])
def test_list_variable_groups_returns_paths_relative_to_layer(shard_size, tmp_path):
    actual = []

    class GroupRecorder(keras.Sequential):
        def load_own_variables(self, store):
            actual.append(private_api.list_variable_groups(store))

    inner_model = GroupRecorder([layers.Dense(4), layers.ReLU(), layers.Dense(4)])
    model = GroupRecorder([keras.Input((5,)), inner_model, layers.Dense(4)])
    path = tmp_path / f"model.weights.{'json' if shard_size else 'h5'}"
    model.save_weights(path, max_shard_size=shard_size)
    model.load_weights(path)
    inner_groups = {"layers/dense", "layers/dense_1"}
    outer_groups = {"layers/dense", *(f"layers/group_recorder/{group}" for group in inner_groups)}
    assert actual == [outer_groups, inner_groups]
    assert private_api.list_variable_groups({"0": 1.0}) == set()


def test_epoch_logs_hook_runs_before_validation():
    class RowCountModel(private_api.EpochLogsMixin):
        def call(self, x):
            return self.head(x)

        def _get_epoch_logs(self, last_logs, get_default_logs):
            return get_default_logs(last_logs) | {"row_count": float(self.metrics[0].count.numpy())}

    model = RowCountModel()
    model.head = layers.Dense(3, "softmax")
    logs = fit_model(compile_model(model), X, Y, validation_data=(X[:5], Y[:5]))
    assert logs["row_count"] == len(X)


def test_batch_norm_uses_compute_moments_override():
    class ConstantMomentsBatchNorm(private_api.CustomMomentsBatchNorm):
        def compute_moments(self, inputs):
            return ops.ones(5), 4 * ops.ones(5)

    actual = ConstantMomentsBatchNorm(epsilon=0)(X, training=True)
    np.testing.assert_allclose(to_numpy(actual), (X - 1) / 2, atol=1e-6)
