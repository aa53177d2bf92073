"""The architectures of the paper's networks, and the equivalence of their optimized variants."""

import keras
import numpy as np
import pytest
from keras import layers

import kf_keras as kf
from kf_keras.networks import paper_cnn, wide_resnet
from tests.support import compile_model, fit_model, to_numpy

LOGITS_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def get_output_shapes(model, *layer_names):
    return [model.get_layer(name).output.shape[1:] for name in layer_names]


def make_noise_images(image_count, image_size):
    return np.random.default_rng(0).uniform(0, 255, (image_count, image_size, image_size, 1))


def test_paper_cnn_shapes_match_table_1():
    model = paper_cnn()
    assert get_output_shapes(model, "conv1", "conv2", "conv3", "layer3") == [
        (size, size, 150) for size in (26, 24, 24, 12)
    ]
    assert get_output_shapes(model, "conv4", "conv5", "conv6", "pool6") == [
        (size, size, 300) for size in (10, 8, 8, 4)
    ]
    dense_shapes = get_output_shapes(model, "layer6", "dense1", "dense2", "logits")
    assert dense_shapes == [(300,), (1200,), (300,), (10,)]
    kernel_sizes = [model.get_layer(f"conv{number}").kernel_size[0] for number in range(1, 7)]
    assert kernel_sizes == [3, 3, 5] * 2


@pytest.mark.parametrize(("depth", "width"), [(16, 8), (22, 1)])
def test_wide_resnet_shapes_match_table_3(depth, width):
    model = wide_resnet(depth, width)
    expected = {
        "block1": (32, 32, 16),
        "block2": (32, 32, 16 * width),
        "block3": (16, 16, 32 * width),
        "pool4": (8, 8, 64 * width),
        "block4": (64 * width,),
        "dense": (64 * width,),
        "logits": (10,),
    }
    assert get_output_shapes(model, *expected) == list(expected.values())
    assert sum(isinstance(layer, layers.Add) for layer in model.layers) == (depth - 4) // 2


def test_wide_resnet_rejects_invalid_depth():
    with pytest.raises(ValueError, match="depth=15"):
        wide_resnet(15)


@pytest.mark.backends
def test_tuned_cnn_matches_default_cnn_after_training():
    # The constant background of a real digit would put many activations within rounding error of a
    # non-differentiable point, so use noise.
    images, labels = make_noise_images(40, 28), np.arange(40) % 4

    def train_weights(is_tuned):
        keras.utils.set_random_seed(0)
        model = paper_cnn((5, 7), (9, 6), tuned=is_tuned)
        kf_model = compile_model(kf.regularize(model, ["layer3", "layer6"]), LOGITS_LOSS, 0.01)
        fit_model(kf_model, images, labels, batch_size=20)
        return [to_numpy(weight).copy() for weight in model.trainable_weights]

    for expected, actual in zip(train_weights(False), train_weights(True), strict=True):
        unpadded_region = tuple(map(slice, expected.shape))
        np.testing.assert_allclose(actual[unpadded_region], expected, atol=1e-4)
        actual[unpadded_region] = 0
        assert not actual.any()


def test_tuned_wide_resnet_matches_default_after_reloading(tmp_path):
    images = make_noise_images(4, 14)
    default_model = wide_resnet(10, 1, input_shape=(14, 14, 1))
    tuned_model = wide_resnet(10, 1, input_shape=(14, 14, 1), tuned=True)
    tuned_model.set_weights(default_model.get_weights())
    tuned_model.save(tmp_path / "wrn.keras")
    loaded_model = keras.saving.load_model(tmp_path / "wrn.keras")
    actual, expected = loaded_model(images, training=True), default_model(images, training=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.backends
@pytest.mark.parametrize(
    "build_network",
    [
        lambda is_fused: paper_cnn((12, 32), (9, 6), fused=is_fused),
        lambda is_fused: wide_resnet(10, 1, input_shape=(28, 28, 1), fused=is_fused),
    ],
    ids=["cnn", "wrn"],
)
def test_fused_network_matches_default_after_training_and_reloading(build_network, tmp_path):
    images, labels = make_noise_images(8, 28), np.arange(8) % 4
    default_model, fused_model = build_network(is_fused=False), build_network(is_fused=True)
    fused_model.set_weights(default_model.get_weights())
    for model in (default_model, fused_model):
        fit_model(compile_model(model, LOGITS_LOSS, 0.01), images, labels, batch_size=8)
    for actual, expected in zip(
        fused_model.get_weights(), default_model.get_weights(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    fused_model.save(tmp_path / "fused.keras")
    loaded_model = keras.saving.load_model(tmp_path / "fused.keras")
    actual, expected = (model.predict(images, verbose=0) for model in (loaded_model, default_model))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
