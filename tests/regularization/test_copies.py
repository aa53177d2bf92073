"""A copy of a model keeps its KF layers, and weight lists are the same with and without KF."""

import copy
import pickle

import keras
import numpy as np
import pytest
import sklearn.base
from keras import layers
from keras.models import clone_model

import kf_keras as kf
from tests.programs.released_files import get_bandwidths
from tests.regularization import model_builders
from tests.regularization.helpers import build_nested_model
from tests.support import (
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("without_grappler")

X, Y = make_blobs()
OPTIONS = {"weight": 0.5, "kernel": "matern", "bandwidth": 2.0}
MODEL_OPTIONS = {"targets": "classes", "seed": 5}


class UnregisteredModel(model_builders.SubclassedModel):
    pass


@model_builders.register_serializable
class CopyableWrapper(kf.KFModel):
    pass


def build_with_explicit_layer(model_class=kf.KFModel):
    inputs = keras.Input((5,))
    hidden = kf.KFRegularization(layers.Dense(8), **OPTIONS)(inputs)
    return model_class(keras.Model(inputs, layers.Dense(3, "softmax")(hidden)), **MODEL_OPTIONS)


def regularize_with_options(original, layer_names=None):
    model = kf.regularize(original, layer_names, **OPTIONS, **MODEL_OPTIONS)
    model(X)
    return model


KF_MODEL_BUILDERS = {
    "sequential": lambda: regularize_with_options(build_mlp()),
    "nested": lambda: regularize_with_options(build_nested_model(), ["base/inner", "base"]),
    "custom_layer": lambda: regularize_with_options(
        model_builders.build_with_subclassed_layer()[0]
    ),
    "functional_subclass": lambda: regularize_with_options(
        model_builders.build_with_custom_step()[0]
    ),
    "subclassed": lambda: regularize_with_options(model_builders.SubclassedModel()),
    "explicit_layer": build_with_explicit_layer,
    "wrapper_subclass": lambda: build_with_explicit_layer(CopyableWrapper),
}


def copy_through_config(model):
    model_copy = type(model).from_config(model.get_config())
    if isinstance(model, keras.Sequential):  # Keras requires this after its `from_config`.
        model_copy.build((None, 5))
    return model_copy


COPY_FUNCTIONS = {
    "clone_model": clone_model,
    "recursive_clone_model": lambda model: clone_model(model, recursive=True),
    "from_config": copy_through_config,
    "json": lambda model: keras.models.model_from_json(model.to_json()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


def describe_kf(model):
    """Return the settings of KF, and the classes and positions of the layers that it reads."""
    config = model.get_config()
    return [
        {name: config[name] for name in MODEL_OPTIONS},
        *(
            (layer.options, type(layer.site.layer), getattr(layer, "layer_path", None))
            for layer in model.kf_layers
        ),
    ]


@pytest.mark.parametrize("model_name", KF_MODEL_BUILDERS)
def test_each_copy_function_keeps_kf(model_name):
    model = compile_model(KF_MODEL_BUILDERS[model_name]())
    for name, copy_model in COPY_FUNCTIONS.items():
        model_copy = copy_model(model)
        model_copy(X)
        assert type(model_copy) is type(model), name
        assert describe_kf(model_copy) == describe_kf(model), name
        assert not {*map(id, model_copy.variables)} & {*map(id, model.variables)}, name
        if name in ("deepcopy", "pickle"):
            np.testing.assert_array_equal(flatten_weights(model_copy), flatten_weights(model))


@pytest.mark.backends
def test_clone_trains_to_same_weights_as_source():
    model = build_kf_mlp(**OPTIONS, **MODEL_OPTIONS)
    clone = clone_model(model)
    clone.set_weights(model.get_weights())
    assert fit_model(clone, X, Y) == fit_model(model, X, Y)
    np.testing.assert_array_equal(flatten_weights(clone), flatten_weights(model))


def test_clone_of_model_without_kf_has_no_kf():
    original = build_mlp()
    for source in (kf.strip(kf.regularize(original)), original):
        assert type(clone_model(source)) is keras.Sequential


@pytest.mark.parametrize(
    "build_model",
    [UnregisteredModel, lambda: keras.Sequential([layers.Dense(8), layers.Dense(3)])],
    ids=["unregistered_subclass", "sequential"],
)
def test_copy_of_unbuilt_model_keeps_kf(build_model):
    model = kf.regularize(build_model(), **OPTIONS)
    copies = clone_model(model), type(model).from_config(model.get_config())
    model(X)
    for model_copy in copies:
        model_copy(X)
        assert type(model_copy) is type(model)
        assert describe_kf(model_copy) == describe_kf(model)


def test_clone_of_outer_model_keeps_kf_of_inner_model():
    outer_model = keras.Sequential([keras.Input((5,)), kf.regularize(build_mlp())])
    for recursive in (False, True):
        clone = clone_model(kf.KFModel(outer_model), recursive=recursive)
        clone(X)
        assert clone.kf_layers[0].layer is clone.get_layer("hidden")


def test_kf_follows_its_layer_when_call_function_changes_graph():
    def prepend_dropout(layer, inputs, **kwargs):
        return layer(layers.Dropout(0.1)(inputs), **kwargs)

    model = kf.regularize(build_nested_model(), "base/inner")
    clone = clone_model(model, call_function=prepend_dropout)
    assert clone.kf_layers[0].layer is clone.get_layer("inner")
    with pytest.raises(ValueError, match="the output of 'inner', but the clone"):
        clone_model(model, call_function=lambda layer, inputs, **kwargs: layers.Dense(3)(inputs))


def test_sklearn_wrapper_and_its_clone_train_with_kf():
    model = compile_model(kf.regularize(build_mlp()), "categorical_crossentropy")
    estimator = keras.wrappers.SKLearnClassifier(model, fit_kwargs={"verbose": 0})
    assert sklearn.base.clone(estimator).fit(X, Y).history_.history["kf_error"][0] > 0


@pytest.mark.backends
@pytest.mark.parametrize("options", [{}, {"objective": "literal"}, {"learn_bandwidth": False}])
def test_weight_lists_are_exchangeable_with_model_without_kf(options):
    model = kf.regularize(build_mlp(), ["hidden", "head"], **options)
    for weight in model.kf_state.weights:
        weight.assign(0.7)
    expected_bandwidths = get_bandwidths(model)
    for source, target in [(build_mlp(seed=1), model), (model, build_mlp(seed=2))]:
        target.set_weights(source.get_weights())
        np.testing.assert_array_equal(flatten_weights(target), flatten_weights(source))
    np.testing.assert_array_equal(get_bandwidths(model), expected_bandwidths)
    assert type(pickle.loads(pickle.dumps(model.get_weights()))) is list
    with pytest.raises(ValueError, match=r"must have 4 arrays.*len\(weights\)=3"):
        model.set_weights(model.get_weights()[1:])


def test_set_weights_matches_bandwidths_by_layer():
    source = kf.regularize(build_mlp(), ["hidden", "head"])
    source.kf_layers[0].log_bandwidth.assign(0.7)
    reordered = kf.regularize(build_mlp(), ["head", "hidden"])
    reordered.set_weights(source.get_weights())
    np.testing.assert_allclose(get_bandwidths(reordered), [1.5, 1.5 * np.exp(0.7)], rtol=1e-6)

    target = kf.regularize(build_mlp(), ["hidden", "head"])
    target.set_weights([to_numpy(weight) for weight in source.weights])
    np.testing.assert_array_equal(get_bandwidths(target), get_bandwidths(source))


@pytest.mark.backends
def test_early_stopping_restores_bandwidth_with_ema_weights():
    model, epoch_weights = kf.regularize(build_mlp()), []
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), "sparse_categorical_crossentropy")

    def record_weights(epoch, logs):
        epoch_weights.append([weight.numpy() for weight in model.weights])

    callbacks = [
        keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
        keras.callbacks.LambdaCallback(on_epoch_end=record_weights),
        keras.callbacks.EarlyStopping("loss", min_delta=10, patience=1, restore_best_weights=True),
    ]
    fit_model(model, X, Y, epochs=5, callbacks=callbacks)
    best_weights, last_weights = epoch_weights
    assert best_weights[-1] != last_weights[-1]
    np.testing.assert_equal([weight.numpy() for weight in model.weights], best_weights)
