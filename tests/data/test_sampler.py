"""Balanced batches, as indices, as a `PyDataset` and as a `tf.data.Dataset`."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

import kf_keras as kf
from kf_keras.data import BalancedBatches, balanced_dataset, balanced_indices
from tests.support import build_mlp, compile_model, fit_model, require_backend


def draw_labels_and_batch_size(seed):
    """Return shuffled labels with a random number of classes of random sizes, and a batch size."""
    rng = np.random.default_rng(seed)
    class_sizes = rng.geometric(rng.uniform(0.02, 0.5), rng.integers(1, 200))
    labels = rng.permutation(np.repeat(np.arange(len(class_sizes)), class_sizes))
    return labels, int(rng.integers(1, min(len(labels), 130) + 1))


@pytest.mark.parametrize("seed", range(20))
def test_default_epoch_consists_of_unique_rows_in_same_class_pairs(seed):
    labels, batch_size = draw_labels_and_batch_size(seed)
    indices = balanced_indices(labels, batch_size, seed=seed)
    assert len(np.unique(indices)) == indices.size == len(labels) // batch_size * batch_size
    unpaired_count = sum(np.sum(np.bincount(batch) % 2) for batch in labels[indices])
    odd_class_count = np.sum(np.bincount(labels[indices].ravel()) % 2)
    assert unpaired_count <= odd_class_count + batch_size % 2 * len(indices)
    for batch in balanced_indices(labels, batch_size, 50, seed):
        assert len(set(batch)) == batch_size


def test_rows_have_equal_inclusion_probability():
    labels = np.array([0] * 8 + [1])
    inclusion_counts = np.bincount(balanced_indices(labels, 4, steps=2000).ravel())
    np.testing.assert_allclose(inclusion_counts / 1000, 8 / 9, atol=0.04)


@pytest.mark.parametrize(("equal_classes", "expected"), [(False, 0.02), (True, 0.5)])
def test_mean_prediction_matches_positive_fraction_of_batches(equal_classes, expected):
    x, y = np.random.default_rng(0).normal(size=(2000, 5)), np.arange(2000) < 40
    model = compile_model(
        kf.regularize(build_mlp(1, "sigmoid")), "binary_crossentropy", learning_rate=0.5
    )
    logs = fit_model(model, BalancedBatches(x, y, 20, equal_classes=equal_classes), epochs=3)
    assert model.predict(x, 2000, verbose=0).mean() == pytest.approx(expected, rel=0.35)
    assert logs["kf_scored"] == 1


def test_batches_preserve_mean_of_multilabel_and_real_targets():
    rng = np.random.default_rng(0)
    for y in ((rng.random((400, 4)) < 0.3) * 1.0, rng.normal(size=400)):
        examples = tf.data.Dataset.from_tensor_slices((y, y))
        for batches in (BalancedBatches(y, y, 40), balanced_dataset(examples, 40)):
            actual = np.concatenate([labels for _, labels in batches])
            np.testing.assert_allclose(actual.mean(axis=0), y.mean(axis=0))


def make_inputs(input_type, labels):
    """Return inputs that encode `labels` (0 to 3), and the layers that map them to one-hot rows."""
    one_hot, strings = np.eye(4, dtype="float32")[labels], np.array(list("abcd"))[labels]
    string_inputs = {
        "objects": strings.astype(object),
        "strings": strings,
        "list": strings.tolist(),
        "series": pd.Series(strings),
    }
    if input_type in string_inputs:
        lookup = layers.StringLookup(vocabulary=list("abcd"), num_oov_indices=0)
        input_layers = [keras.Input((1,), dtype="string"), lookup, layers.CategoryEncoding(4)]
        return string_inputs[input_type], input_layers
    if input_type == "ragged":
        input_layers = [
            keras.Input((None, 4), ragged=True),
            layers.Lambda(lambda inputs: tf.reduce_sum(inputs, 1), (4,)),
        ]
        return tf.RaggedTensor.from_tensor(one_hot[:, None]), input_layers
    numeric_inputs = {
        "coo": scipy.sparse.coo_matrix(one_hot),
        "sparse tensor": tf.sparse.from_dense(one_hot),
        "tensor": tf.constant(one_hot),
        "frame": pd.DataFrame(one_hot).astype({0: bool}),
    }
    is_sparse = input_type in ("coo", "sparse tensor")
    return numeric_inputs[input_type], [keras.Input((4,), sparse=is_sparse)]


@require_backend("tensorflow")
@pytest.mark.parametrize(
    "input_type",
    ["objects", "strings", "list", "series", "ragged", "coo", "sparse tensor", "tensor", "frame"],
)
def test_batches_align_inputs_with_labels_for_each_input_type(input_type):
    y = np.arange(16) % 4
    x, input_layers = make_inputs(input_type, y)
    head = layers.Dense(4, "softmax", kernel_initializer="identity")
    model = compile_model(keras.Sequential([*input_layers, head]), metrics=["accuracy"])
    assert fit_model(model, BalancedBatches(x, pd.Series(y), 8))["accuracy"] == 1
    if input_type in ("objects", "ragged", "sparse tensor"):
        examples = tf.data.Dataset.from_tensor_slices((x, y))
        compile_model(model, metrics=["accuracy"])
        assert fit_model(model, balanced_dataset(examples, 8))["accuracy"] == 1


def test_equal_class_batches_partition_balanced_data():
    labels = np.arange(1000) % 10
    indices = balanced_indices(labels, 100, equal_classes=True)
    assert sorted(indices.ravel()) == list(range(1000))
    assert all(list(np.bincount(batch)) == [10] * 10 for batch in labels[indices])


@pytest.mark.parametrize("seed", range(20))
def test_equal_class_batches_have_even_class_counts_and_no_duplicates(seed):
    labels, batch_size = draw_labels_and_batch_size(seed)
    class_sizes = np.bincount(labels)
    for batch in balanced_indices(labels, batch_size, 15, seed, equal_classes=True):
        assert len(set(batch)) == batch_size
        class_counts = np.bincount(labels[batch], minlength=len(class_sizes))
        unexhausted_counts = class_counts[class_counts < class_sizes]
        assert np.sum(unexhausted_counts % 2) <= 1
        assert class_counts.max() - unexhausted_counts.min(initial=batch_size) <= 2


def test_equal_class_batches_sample_pairs_uniformly_from_many_classes():
    labels = np.arange(4000) % 200
    batch_labels = labels[balanced_indices(labels, 32, steps=2000, equal_classes=True)]
    assert set(np.unique(batch_labels[0], return_counts=True)[1]) == {2}
    np.testing.assert_allclose(np.bincount(batch_labels.ravel()), 320, rtol=0.35)


def test_balanced_indices_are_independent_of_label_encoding():
    labels = np.arange(60) % 3
    expected = balanced_indices(labels, 12)
    encodings = (labels[:, None], labels * 1.0, np.eye(3)[labels], np.array(list("abc"))[labels])
    for encoded_labels in encodings:
        np.testing.assert_array_equal(balanced_indices(encoded_labels, 12), expected)


def test_balanced_batches_are_aligned_seeded_and_resampled_each_epoch():
    x = np.arange(60)
    batches, same_seed_batches = (
        BalancedBatches({"x": x}, x % 3, 12, sample_weight=x / 2, seed=1) for _ in range(2)
    )
    inputs, labels, weights = batches[0]
    np.testing.assert_array_equal([labels, weights], [inputs["x"] % 3, inputs["x"] / 2])
    np.testing.assert_array_equal(batches.batch_indices, same_seed_batches.batch_indices)
    batches.on_epoch_end()
    assert len(batches) == 5
    assert np.any(batches.batch_indices != same_seed_batches.batch_indices)


def test_balanced_dataset_is_balanced_and_resampled_each_epoch():
    x = np.arange(205)
    examples = tf.data.Dataset.from_tensor_slices((x, x % 10 // 9))  # class 1 is rare
    dataset = balanced_dataset(examples, 8, window=100, equal_classes=True)
    first_epoch, second_epoch = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert len(first_epoch) == len(dataset) == 25
    assert all(len(set(inputs)) == 8 and labels.sum() == 4 for inputs, labels in first_epoch[:-1])
    assert all(np.array_equal(labels, inputs % 10 // 9) for inputs, labels in first_epoch)
    assert np.any(first_epoch[0][0] != second_epoch[0][0])


@pytest.mark.parametrize(
    ("make_batches", "message"),
    [
        (lambda: balanced_indices(np.arange(5), 6), "no duplicate rows"),
        (lambda: balanced_indices(np.linspace(0, 1, 9), 4, equal_classes=True), "one class"),
        (lambda: balanced_indices(np.ones((9, 2)), 4, equal_classes=True), "one class"),
        (lambda: balanced_indices(np.ones((9, 2, 2)), 4), "one class"),
        (lambda: BalancedBatches(np.ones(9), np.ones(8), 4), "same number of rows"),
        (
            lambda: BalancedBatches(np.ones(8), (np.ones(8), np.ones(8)), 4),
            "`classes` must specify",
        ),
    ],
)
def test_samplers_reject_invalid_arguments(make_batches, message):
    with pytest.raises(ValueError, match=message):
        make_batches()
