"""`tf.data` datasets without autotuning. Only TensorFlow is supported.

On one core, closing an autotuned iterator blocks until the autotuner's sleep ends, and that sleep
keeps doubling. Keras autotunes every dataset that it creates, so a `fit` or `predict` call that
needs 5.2 s takes 10.2 s.
"""

from typing import Any

import keras

from kf_keras.backend.config import NAME

if NAME == "tensorflow":
    import tensorflow as tf


def make_untuned_dataset(arrays: Any, batch_size: int) -> Any:
    """Create a dataset of consecutive batches, with autotuning disabled.

    Args:
        arrays: A nested structure of arrays of shape (n, ...).
        batch_size: The number of rows in each batch. The last batch may be smaller.

    Returns:
        A `tf.data.Dataset`, whose batch dimension is static if `batch_size` divides n.
    """
    is_divisible = len(keras.tree.flatten(arrays)[0]) % batch_size == 0
    dataset = tf.data.Dataset.from_tensor_slices(arrays)
    return _disable_autotuning(dataset.batch(batch_size, drop_remainder=is_divisible))


def make_untuned_stream(batches: keras.utils.PyDataset) -> Any:
    """Create a dataset of batches that are generated on demand, with autotuning disabled.

    Args:
        batches: A sequence of batches that all have the shapes of the first.

    Returns:
        A `tf.data.Dataset` of `len(batches)` elements.
    """
    signature = keras.tree.map_structure(
        lambda array: tf.TensorSpec(array.shape, array.dtype), batches[0]
    )
    dataset = tf.data.Dataset.from_generator(
        lambda: map(batches.__getitem__, range(len(batches))), output_signature=signature
    )
    return _disable_autotuning(dataset.apply(tf.data.experimental.assert_cardinality(len(batches))))


def _disable_autotuning(dataset: Any) -> Any:
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
