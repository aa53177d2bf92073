"""A model with custom training code gets the KF term once, at its full weight, or raises."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kf_keras as kf
from tests.regularization.helpers import compute_hidden_features
from tests.regularization.model_builders import CustomStepModel, build_with_custom_step
from tests.support import (
    SPARSE_LOSS,
    build_kf_mlp,
    build_mlp,
    compile_model,
    fit_model,
    flatten_weights,
    make_blobs,
    require_backend,
)

pytestmark = [pytest.mark.backends, pytest.mark.usefixtures("without_grappler")]
X, Y = make_blobs(24)
LOGITS_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def rebuild_as(model_class, model):
    """Return a Functional `model_class` with the graph of `model`."""
    return model_class(model.inputs[0], model.outputs[0])


def build_regularized_mlp(model_class):
    return compile_model(kf.regularize(rebuild_as(model_class, build_mlp())))


def assert_matches_builtin_training(model, expected_labels=Y):
    """Train `model` on `Y`, and compare it with Keras's `train_step` on `expected_labels`."""
    baseline = build_kf_mlp()
    expected_logs = fit_model(baseline, X, expected_labels, batch_size=12)
    actual_logs = fit_model(model, X, Y, batch_size=12)
    np.testing.assert_allclose(flatten_weights(model), flatten_weights(baseline), atol=1e-6)
    assert actual_logs["kf_error_hidden"] == pytest.approx(expected_logs["kf_error"], rel=1e-5)


class TaskLossModel(keras.Model):
    """Its `compute_loss` omits `self.losses`."""

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(keras.losses.get(SPARSE_LOSS)(y, y_pred))


class TotalLossModel(TaskLossModel):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + sum(self.losses)


class LayerLossModel(TaskLossModel):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + sum(self.get_layer("hidden").losses)


@pytest.mark.parametrize(
    "model_class", [TaskLossModel, TotalLossModel, LayerLossModel, CustomStepModel]
)
def test_kf_term_is_added_exactly_once(model_class):
    assert_matches_builtin_training(build_regularized_mlp(model_class))


@pytest.mark.parametrize("adds_losses", [False, True])
def test_kf_model_subclass_supports_custom_compute_loss(adds_losses, tmp_path):
    class CustomLossKFModel(kf.KFModel):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            loss = ops.mean(keras.losses.get(SPARSE_LOSS)(y, y_pred))
            return loss + sum(self.losses) if adds_losses else loss

    hidden, head = build_mlp().layers
    inner_model = keras.Sequential([keras.Input((5,)), kf.KFRegularization(hidden), head])
    model = compile_model(CustomLossKFModel(inner_model), None)
    assert_matches_builtin_training(model)
    assert model.model is inner_model
    model.save(tmp_path / "model.keras")
    custom_objects = {"CustomLossKFModel": CustomLossKFModel}
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects)
    assert isinstance(loaded, CustomLossKFModel)
    assert fit_model(loaded, X, Y) == pytest.approx(fit_model(model, X, Y))


def test_kf_model_subclass_rejects_inner_model_with_custom_compute_loss():
    class KFModelSubclass(kf.KFModel):
        pass

    inner_model = keras.Sequential([keras.Input((5,)), kf.KFRegularization(layers.Dense(3))])
    message = r"KFModelSubclass would bypass the methods \['compute_loss'\] of TaskLossModel"
    with pytest.raises(TypeError, match=message):
        fit_model(compile_model(KFModelSubclass(rebuild_as(TaskLossModel, inner_model))), X, Y)


def test_kf_uses_labels_passed_to_super_train_step():
    class RelabelingModel(keras.Model):
        def train_step(self, *args):
            x, y = args[-1]
            return super().train_step(*args[:-1], (x, y // 2))

    assert_matches_builtin_training(build_regularized_mlp(RelabelingModel), Y // 2)


def test_compute_loss_rejects_new_labels_after_terms_are_computed():
    class LateRelabelingModel(CustomStepModel):
        def compute_total_loss(self, y, predictions, losses):
            return self.compute_loss(y=y // 2, y_pred=predictions)

    with pytest.raises(ValueError, match="kf_step"):
        fit_model(build_regularized_mlp(LateRelabelingModel), X, Y)


def test_fit_raises_if_train_step_omits_kf_terms():
    class TaskLossStepModel(CustomStepModel):
        def compute_total_loss(self, y, predictions, losses):
            return super().compute_total_loss(y, predictions, [])

    with pytest.raises(ValueError, match=r"`train_step` of TaskLossStepModel omits the KF terms"):
        fit_model(kf.regularize(build_with_custom_step(TaskLossStepModel)[0]), X, Y)


class ModelWithoutCall(keras.Model):
    """Calls its layers in `train_step`, and has a custom `compile` and optimizer attribute."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = build_mlp().layers
        self.built = True

    def compile(self, custom_optimizer):
        super().compile(loss=SPARSE_LOSS)
        self.custom_optimizer = custom_optimizer

    def train_step(self, data):
        import tensorflow as tf

        x, y = data[0], data[1] // 2
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self.head(self.hidden(x)))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.custom_optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss}


@require_backend("tensorflow")
def test_kf_uses_compute_loss_labels_if_step_calls_layers_directly():
    original = ModelWithoutCall()
    original.compile(keras.optimizers.SGD(0.1))
    assert_matches_builtin_training(kf.regularize(original, "hidden"), Y // 2)
    assert int(original.custom_optimizer.iterations) == 0
    with pytest.raises(ValueError, match="pass `layers` to `regularize`"):
        fit_model(kf.regularize(original), X, Y)


@require_backend("tensorflow")
def test_kf_uses_forward_pass_that_produced_y_pred():
    import tensorflow as tf

    class MultiPassModel(keras.Model):
        @tf.function
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                predictions = self(x, training=True)
                unlabeled_predictions = self(x[::-1], training=True)
                loss = self.compute_loss(x, y, predictions) + 0 * ops.sum(unlabeled_predictions)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"loss": loss, "mean_prediction": ops.mean(self(x, training=False))}

    model = build_regularized_mlp(MultiPassModel)
    assert_matches_builtin_training(model)
    model.make_train_function(force=True)
    assert fit_model(model, X, Y, batch_size=12)["kf_error"] > 0


@pytest.mark.parametrize("has_kf", [False, True])
def test_feature_model_applies_only_input_processing_of_predict(has_kf):
    class CustomPredictModel(keras.Model):
        def predict(self, x, **kwargs):
            return super().predict(x / 2, **kwargs).argmax(axis=1)

    model = rebuild_as(CustomPredictModel, build_mlp())
    extractor = kf.features.feature_model(kf.regularize(model) if has_kf else model, ["hidden"])
    actual = extractor.predict(X, verbose=0)["hidden"]
    np.testing.assert_allclose(actual, compute_hidden_features(model, X / 2), atol=1e-6)


def test_frozen_regularized_base_trains_after_unfreezing():
    base, inputs = kf.regularize(build_mlp()), keras.Input((5,))
    base.trainable = False
    outputs = layers.Dense(3, "softmax")(base(inputs, training=False))
    model = kf.KFModel(keras.Model(inputs, outputs))
    with pytest.warns(UserWarning, match="nothing to train"):
        fit_model(compile_model(model), X, Y)
    base.trainable = True
    fit_model(compile_model(model, lambda y, predictions: 0 * predictions[:, 0]), X, Y)
    assert np.abs(flatten_weights(base) - flatten_weights(build_mlp())).max() > 1e-3


@pytest.mark.parametrize("distills_features", [False, True])
def test_distiller_regularizes_student_and_not_teacher(distills_features):
    def train_student_weights(wrap_student, wrap_distiller):
        loss = keras.distillation.LogitsDistillation()
        if distills_features:
            layer_names = {"teacher_layer_name": "hidden", "student_layer_name": "hidden"}
            loss = keras.distillation.FeatureDistillation(**layer_names)
        teacher = kf.regularize(build_mlp(3, None, seed=1))
        distiller = keras.distillation.Distiller(teacher, wrap_student(build_mlp(3, None)), loss)
        fit_model(compile_model(wrap_distiller(distiller), LOGITS_LOSS), X, Y, batch_size=12)
        np.testing.assert_array_equal(flatten_weights(teacher), flatten_weights(build_mlp(seed=1)))
        return flatten_weights(distiller.student)

    def keep_model(model):
        return model

    expected = train_student_weights(kf.regularize, kf.KFModel)
    actual = train_student_weights(keep_model, kf.regularize)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert np.abs(expected - train_student_weights(keep_model, keep_model)).max() > 1e-3
    with pytest.raises(RuntimeError, match=r"KFModel\(model\)` of the outermost"):
        train_student_weights(kf.regularize, keep_model)
