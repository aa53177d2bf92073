"""`regularize` and `strip` give their result an optimizer with the settings of the original."""

import keras
import numpy as np
import pytest
from keras import optimizers

import kf_keras as kf
from tests.support import SPARSE_LOSS, build_mlp, flatten_weights, make_blobs


class UnserializableSchedule(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / (1 + keras.ops.cast(step, "float32"))


class ScaledSGD(optimizers.Optimizer):
    """Has arguments that its inherited `get_config` omits."""

    def __init__(self, scale, offset=0.0, learning_rate=0.1, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.scale, self.offset = scale, offset

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * self.scale * gradient + self.offset)


def make_sgd_with_exclusions(learning_rate=0.1):
    optimizer = optimizers.SGD(learning_rate, momentum=0.5, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


def make_multi_optimizer(uses_function):
    optimizer_map = optimizers.OptimizerMap(
        make_sgd_with_exclusions(), {".*head/.*": optimizers.SGD(UnserializableSchedule())}
    )
    return optimizers.MultiOptimizer(optimizer_map.__call__ if uses_function else optimizer_map)


OPTIMIZER_FACTORIES = {
    "exclusions": make_sgd_with_exclusions,
    "function": lambda: optimizers.Adam(lambda: 0.01),
    "schedule": lambda: optimizers.SGD(UnserializableSchedule()),
    "loss_scale": lambda: optimizers.LossScaleOptimizer(
        make_sgd_with_exclusions(UnserializableSchedule()), initial_scale=4.0
    ),
    "optimizer_map": lambda: make_multi_optimizer(uses_function=False),
    "optimizer_function": lambda: make_multi_optimizer(uses_function=True),
    "custom_class": lambda: ScaledSGD(2.0, offset=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZER_FACTORIES)
def test_copied_optimizer_makes_same_updates_as_original(name):
    def apply_updates(model):
        for _ in range(2):
            weights = model.trainable_weights
            gradients = [keras.ops.ones(weight.shape) for weight in weights]
            model.optimizer.apply(gradients, weights)
        return flatten_weights(model)

    original = build_mlp()
    original.compile(OPTIMIZER_FACTORIES[name](), SPARSE_LOSS)
    initial_weights = original.get_weights()
    expected = apply_updates(original)
    original_state = [variable.numpy() for variable in original.optimizer.variables]

    model = kf.regularize(original)
    for variant in (model, kf.strip(model)):
        original.set_weights(initial_weights)
        np.testing.assert_array_equal(apply_updates(variant), expected)
    actual_state = [variable.numpy() for variable in original.optimizer.variables]
    np.testing.assert_equal(actual_state, original_state)


@pytest.mark.parametrize("auto_scale_loss", [False, True])
def test_auto_scale_loss_is_preserved(auto_scale_loss):
    original = build_mlp()
    original.dtype_policy = "mixed_float16"
    original.compile("sgd", SPARSE_LOSS, auto_scale_loss=auto_scale_loss)
    model = kf.regularize(original)
    for variant in (original, model, kf.strip(model)):
        assert isinstance(variant.optimizer, optimizers.LossScaleOptimizer) == auto_scale_loss


@pytest.mark.backends
def test_model_trains_with_copied_learning_rate_function():
    original = build_mlp()
    original.compile(optimizers.Adam(lambda: 0.01), SPARSE_LOSS)
    model = kf.regularize(original)
    assert model.train_on_batch(*make_blobs(), return_dict=True)["kf_error"] > 0
    assert float(model.optimizer.learning_rate) == pytest.approx(0.01)
