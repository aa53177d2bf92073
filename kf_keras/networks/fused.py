"""Equivalents of built-in layers that make fewer passes over memory with TensorFlow on a CPU.

Compiling the entire model with XLA would fuse these operations too, but it slows the convolutions
on a CPU. On other backends, the layers fall back to the built-in implementations.
"""

from collections.abc import Sequence

from keras import layers, ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.keras_utils.registry import register_class

if backend.NAME == "tensorflow":
    import tensorflow as tf

# From this channel count, oneDNN's float32 batch normalization takes several times as long as one
# pass over memory.
_MIN_XLA_CHANNELS = 32
_PIXEL_AXES = (0, 1, 2)


@backend.jit_compile_in_tf_graph
def _compute_moments(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance, from one pass over `images`."""
    # Shifting by an estimate of the mean prevents catastrophic cancellation in the variance.
    shift = ops.mean(images[0], (0, 1))
    shifted = images - shift
    mean = ops.mean(shifted, _PIXEL_AXES)
    return mean + shift, ops.maximum(ops.mean(shifted * shifted, _PIXEL_AXES) - mean * mean, 0.0)


@backend.jit_compile_in_tf_graph
def _apply_affine(images: Tensor, mean: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
    return (images - mean) * factor + offset


@backend.jit_compile_in_tf_graph
def _compute_batch_norm_gradients(
    upstream: Tensor, images: Tensor, mean: Tensor, inverse_std: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients with respect to the images, the scale and the offset."""
    pixel_count = ops.cast(ops.size(images) // images.shape[-1], "float32")
    grad_offset = ops.sum(upstream, _PIXEL_AXES)
    grad_scale = ops.sum(upstream * (images - mean), _PIXEL_AXES) * inverse_std
    slope = grad_scale * inverse_std / pixel_count
    projected_upstream = upstream - grad_offset / pixel_count - (images - mean) * slope
    return projected_upstream * (scale * inverse_std), grad_scale, grad_offset


def _normalize_with_xla(
    images: Tensor, scale: Tensor, offset: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalized images, and the batch's mean and biased variance."""
    inputs = images, ops.convert_to_tensor(scale), ops.convert_to_tensor(offset)
    images, scale, offset = map(ops.stop_gradient, inputs)
    mean, variance = _compute_moments(images)
    inverse_std = ops.rsqrt(variance + epsilon)
    outputs = backend.attach_gradient(
        _apply_affine(images, mean, scale * inverse_std, offset),
        inputs,
        lambda upstream, saved_tensors: _compute_batch_norm_gradients(upstream, *saved_tensors),
        (images, mean, inverse_std, scale),
    )
    return outputs, mean, variance


def _normalize_with_fused_kernel(
    images: Tensor, scale: Tensor, offset: Tensor, epsilon: float, moments: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize with TensorFlow's kernel, by `moments` or, if it is empty, by the batch's moments.

    Returns:
        The normalized images and, if `moments` is empty, the batch's mean and biased variance.
    """
    outputs, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
        images, scale, offset, *moments, epsilon=epsilon, is_training=not moments
    )
    pixel_count = tf.cast(tf.reduce_prod(tf.shape(images)[:-1]), "float32")
    return outputs, mean, unbiased_variance * (1 - 1 / pixel_count)


@register_class("FusedBatchNorm")
class FusedBatchNorm(layers.BatchNormalization):
    """Channels-last batch normalization in one kernel, or in a few XLA loops.

    XLA is used for training on float32 images with many channels. The arguments are those of
    `keras.layers.BatchNormalization`.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if backend.NAME != "tensorflow" or len(inputs.shape) != 4 or mask is not None:
            return super().call(inputs, training, mask)
        moving_moments = self.moving_mean, self.moving_variance
        is_updating = training and self.trainable
        scale = self.gamma if self.scale else ops.ones(self.moving_mean.shape, "float32")
        offset = self.beta if self.center else ops.zeros(self.moving_mean.shape, "float32")
        arguments = inputs, scale, offset, self.epsilon
        is_wide = inputs.shape[-1] >= _MIN_XLA_CHANNELS
        if is_updating and is_wide and self.compute_dtype == "float32":
            outputs, *batch_moments = _normalize_with_xla(*arguments)
        else:
            outputs, *batch_moments = _normalize_with_fused_kernel(
                *arguments, () if is_updating else moving_moments
            )
        if is_updating:
            for average, moment in zip(moving_moments, batch_moments, strict=True):
                average.assign(average * self.momentum + moment * (1 - self.momentum))
        return outputs


@backend.jit_compile
def _draw_keep_mask(inputs: Tensor, rate: float, seed: Tensor) -> Tensor:
    """Return a flat boolean mask with one entry for each element of `inputs`."""
    # Threefry is the generator that XLA vectorizes best, and only over a single axis.
    return tf.random.stateless_uniform([tf.size(inputs)], seed, alg="threefry") >= rate


@backend.jit_compile
def _apply_keep_mask(inputs: Tensor, keep_mask: Tensor, rate: float) -> Tensor:
    return tf.where(keep_mask, inputs / (1 - rate), tf.zeros_like(inputs))


@register_class("FusedDropout")
class FusedDropout(layers.Dropout):
    """Dropout compiled by XLA, which vectorizes the random number generator.

    On a CPU, the built-in layer takes as long as the convolutions. The arguments are those of
    `keras.layers.Dropout`.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if backend.NAME != "tensorflow" or not (training and self.rate) or self.noise_shape:
            return super().call(inputs, training)
        seed = tf.cast(self.seed_generator.next(), "int32")
        keep_mask = _draw_keep_mask(tf.stop_gradient(inputs), self.rate, seed)
        return _apply_keep_mask(inputs, tf.reshape(keep_mask, tf.shape(inputs)), self.rate)
