import numpy as np
import pytest

from kf_keras.networks.fused import FusedBatchNorm, FusedDropout
from tests.support import require_backend


@pytest.mark.parametrize(("channel_count", "mean"), [(3, 2), (32, 1000)])
def test_fused_batch_norm_tracks_mean_and_biased_variance(channel_count, mean):
    images = np.random.default_rng(0).normal(mean, 3, (2, 2, 2, channel_count)).astype("float32")
    layer = FusedBatchNorm(momentum=0.5)
    layer(images, training=True)
    np.testing.assert_allclose(layer.moving_mean, images.mean((0, 1, 2)) / 2, rtol=1e-5)
    np.testing.assert_allclose(layer.moving_variance, (1 + images.var((0, 1, 2))) / 2, rtol=1e-5)


@require_backend("tensorflow")
def test_fused_dropout_applies_independent_masks_to_outputs_and_gradients():
    import tensorflow as tf

    layer, inputs = FusedDropout(0.2, seed=0), tf.ones((100, 10, 10, 10))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = layer(inputs, training=True)
    np.testing.assert_allclose(np.unique(outputs), [0, 1.25])
    np.testing.assert_array_equal(tape.gradient(outputs, inputs), outputs)
    drop_mask, next_drop_mask = outputs.numpy() == 0, layer(inputs, training=True).numpy() == 0
    assert drop_mask.mean() == pytest.approx(0.2, abs=0.005)
    for other_mask in (next_drop_mask, *(np.roll(drop_mask, 1, axis) for axis in range(4))):
        assert (drop_mask & other_mask).mean() == pytest.approx(0.2**2, abs=0.003)
    np.testing.assert_array_equal(layer(inputs), inputs)
