"""Batches that consist of same-class pairs of rows, and contain no duplicate rows."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kf_keras.data.indexing import gather_tf_rows, make_indexable, select_rows


def balanced_indices(
    labels: np.ndarray,
    batch_size: int,
    steps: int | None = None,
    seed: int | Sequence[int] = 0,
    *,
    equal_classes: bool = False,
) -> np.ndarray:
    """Sample the row indices of batches that consist of same-class pairs.

    An epoch is a random permutation of such pairs. It uses each row at most once, so it preserves
    the class proportions. Real-valued and multi-label targets have no classes, and are only
    shuffled.

    Args:
        labels: Class indices (n,) or (n, 1), or one-hot or soft labels (n, k).
        batch_size: The number of rows in a batch, at most n.
        steps: The number of batches. By default, one epoch: `n // batch_size`.
        seed: The random seed.
        equal_classes: Whether each batch has the same even number of rows of each class, as in the
            paper. A class with fewer rows contributes all of them, and pairs from random classes
            fill the remainder. This oversamples rare classes, so the model learns to predict them
            more often.

    Returns:
        An integer array (steps, batch_size). No index occurs twice in a batch.

    Raises:
        ValueError: `batch_size` is out of range, `labels` has another rank, or `equal_classes` is
            set and `labels` has no classes.
    """
    class_ids = _encode_classes(labels, requires_classes=equal_classes)
    if not 1 <= batch_size <= len(class_ids):
        raise ValueError(
            f"`batch_size` must be from 1 to the row count, {len(class_ids)}, because a batch has "
            f"no duplicate rows. Received: batch_size={batch_size}"
        )
    rng, steps_per_epoch = np.random.default_rng(seed), len(class_ids) // batch_size
    steps = steps_per_epoch if steps is None else steps
    if equal_classes:
        indices = _sample_equal_class_batches(class_ids, batch_size, steps, rng)
    else:
        epochs = [
            _sample_paired_epoch(class_ids, batch_size, rng)
            for _ in range(0, max(steps, 1), steps_per_epoch)
        ]
        indices = np.concatenate(epochs)[: steps * batch_size]
    return rng.permuted(indices.reshape(steps, batch_size), axis=1)


def _encode_classes(labels: np.ndarray, requires_classes: bool) -> np.ndarray:
    """Return the class of each row as a consecutive integer from 0, with shape (n,).

    Labels without classes raise `ValueError` if `requires_classes`, and otherwise all get class 0.
    """
    labels = np.asarray(labels.toarray() if hasattr(labels, "toarray") else labels)
    if labels.ndim == 2 and labels.shape[1] > 1:
        has_classes = np.allclose(labels.sum(axis=1), 1, atol=1e-2)
        row_labels = labels.argmax(axis=1)
    else:
        has_classes = labels.dtype.kind != "f" or not np.any(labels % 1 != 0)
        row_labels = labels.ravel()
    if labels.ndim not in (1, 2) or (requires_classes and not has_classes):
        raise ValueError(
            "Balanced batches require one class for each row, as integers or one-hot labels. "
            f"Received: {labels.dtype} labels of shape {labels.shape}"
        )
    unique_labels = np.unique(row_labels if has_classes else row_labels[:1])
    # NumPy's stable sort takes linear time for integers of up to 16 bits.
    dtype = np.min_scalar_type(len(unique_labels))
    if not has_classes:
        return np.zeros(len(row_labels), dtype)
    return np.searchsorted(unique_labels, row_labels).astype(dtype)


def _sort_by_class(indices: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    return indices[np.argsort(class_ids[indices], kind="stable")]


def _sample_paired_epoch(
    class_ids: np.ndarray, batch_size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return one epoch's row indices, where entries 2i and 2i + 1 share a class if possible."""
    row_count = len(class_ids) // batch_size * batch_size
    shuffled_indices = rng.permutation(len(class_ids))[:row_count]
    sorted_indices = _sort_by_class(shuffled_indices, class_ids)
    class_sizes = np.bincount(class_ids[shuffled_indices])
    # The last row of each class of odd size is paired with such a row of another class.
    unpaired_positions = np.cumsum(class_sizes)[class_sizes % 2 == 1] - 1
    paired_indices = np.delete(sorted_indices, unpaired_positions)
    indices = np.concatenate([paired_indices, rng.permutation(sorted_indices[unpaired_positions])])
    pair_count = row_count // 2
    pairs, remainder = np.split(indices, [2 * pair_count])
    return np.concatenate([pairs.reshape(-1, 2)[rng.permutation(pair_count)].ravel(), remainder])


def _sample_equal_class_batches(
    class_ids: np.ndarray, batch_size: int, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the row indices (steps * batch_size,) of batches with `equal_classes=True`."""
    class_sizes = np.bincount(class_ids)
    slot_classes = _assign_classes_to_slots(class_sizes, batch_size, steps, rng).ravel()
    # The slots of a class cycle through its shuffled rows, so a batch has no duplicates.
    sorted_indices = _sort_by_class(rng.permutation(len(class_ids)), class_ids)
    ranks_in_class = np.empty_like(slot_classes)
    slot_order = np.argsort(slot_classes.astype(class_ids.dtype), kind="stable")
    ranks_in_class[slot_order] = _concatenate_ranges(np.bincount(slot_classes))
    class_starts = np.cumsum(class_sizes) - class_sizes
    return sorted_indices[class_starts[slot_classes] + ranks_in_class % class_sizes[slot_classes]]


def _concatenate_ranges(lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(length)` for all `lengths`: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _assign_classes_to_slots(
    class_sizes: np.ndarray, batch_size: int, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the class of each slot of each batch, with shape (steps, batch_size).

    Each class gets the largest even quota that fits in a batch, limited by its size. Pairs from
    random classes that exceed the quota fill the remaining slots.
    """
    quota = batch_size // len(class_sizes) // 2 * 2
    while quota < class_sizes.max() and np.minimum(class_sizes, quota + 2).sum() <= batch_size:
        quota += 2
    fixed_classes = np.repeat(np.arange(len(class_sizes)), np.minimum(class_sizes, quota))
    slot_classes = np.empty((steps, batch_size), np.int64)
    slot_classes[:, : len(fixed_classes)] = fixed_classes
    if free_slot_count := batch_size - len(fixed_classes):
        large_classes = np.flatnonzero(class_sizes > quota)
        draw_count = min(free_slot_count, len(large_classes))
        for batch in slot_classes:
            drawn_classes = rng.choice(large_classes, draw_count, replace=False)
            repeats = np.minimum(class_sizes[drawn_classes] - quota, 2)
            batch[len(fixed_classes) :] = np.repeat(drawn_classes, repeats)[:free_slot_count]
    return slot_classes


class IndexedBatches(keras.utils.PyDataset):
    """A dataset of batches that are given by row indices.

    Args:
        arrays: A tuple (x, y) or (x, y, sample_weight), in the types that `select_rows` supports.
        batch_indices: The row indices of the batches, (steps, batch_size).
        **kwargs: Arguments of `keras.utils.PyDataset`.
    """

    def __init__(self, arrays: Any, batch_indices: np.ndarray, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.arrays, self.batch_indices = arrays, batch_indices

    def __len__(self) -> int:
        return len(self.batch_indices)

    def __getitem__(self, index: int) -> Any:
        return select_rows(self.arrays, self.batch_indices[index])


class BalancedBatches(IndexedBatches):
    """A dataset for `fit` whose batches `balanced_indices` resamples in each epoch.

    Args:
        x: Inputs with n rows, as `fit` accepts them: arrays, data frames, tensors, sparse matrices
            or strings, alone or in a dict, list or tuple.
        y: Labels with n rows, in the same types.
        batch_size: The number of rows in a batch. An epoch has `n // batch_size` batches.
        sample_weight: Row weights (n,), which are included in each batch.
        classes: The labels to balance, (n,) or (n, k). Required if `y` has several outputs.
        equal_classes: See `balanced_indices`.
        seed: The random seed of all epochs.
        **kwargs: Arguments of `keras.utils.PyDataset`.

    Raises:
        ValueError: The arrays have different row counts, `y` has several outputs and `classes` is
            `None`, or `balanced_indices` rejects the labels or `batch_size`.

    Example:
        >>> import kf_keras as kf
        >>> x, y = kf.data.load("mnist_sample", "train", size=1000)
        >>> batches = kf.data.BalancedBatches(x, y, batch_size=100)  # for `model.fit(batches)`
        >>> len(batches)
        10
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        batch_size: int = 32,
        *,
        sample_weight: Any = None,
        classes: np.ndarray | None = None,
        equal_classes: bool = False,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        arrays = make_indexable(keras.utils.pack_x_y_sample_weight(x, y, sample_weight))
        labels = _get_single_output(arrays[1]) if classes is None else classes
        self.classes = _encode_classes(labels, requires_classes=equal_classes)
        row_counts = {array.shape[0] for array in tree.flatten((arrays, self.classes))}
        if len(row_counts) > 1:
            raise ValueError(
                "`x`, `y`, `sample_weight` and `classes` must have the same number of rows. "
                f"Received: row counts {sorted(row_counts)}"
            )
        self.batch_size, self.equal_classes, self.seed = batch_size, equal_classes, seed
        self.epoch = 0
        super().__init__(arrays, self._sample_indices(), **kwargs)

    def _sample_indices(self) -> np.ndarray:
        seed = (self.seed, self.epoch)
        return balanced_indices(
            self.classes, self.batch_size, seed=seed, equal_classes=self.equal_classes
        )

    def on_epoch_end(self) -> None:
        self.epoch += 1
        self.batch_indices = self._sample_indices()


def _get_single_output(y: Any) -> Any:
    """Return the only array in the label structure `y`, or raise `ValueError` if it has several."""
    labels, *other_labels = tree.flatten(y)
    if other_labels:
        raise ValueError(
            "`classes` must specify the labels to balance if `y` has several outputs. "
            f"Received: {1 + len(other_labels)} outputs and classes=None"
        )
    return labels


def balanced_dataset(
    dataset: Any,
    batch_size: int,
    *,
    window: int | None = None,
    classes: Any = None,
    equal_classes: bool = False,
    seed: int = 0,
) -> Any:
    """Group the examples of a `tf.data.Dataset` into balanced batches.

    Batches are balanced within consecutive windows of rows, so shuffle a sorted dataset first.

    Args:
        dataset: An unbatched `tf.data.Dataset` of (x, y) or (x, y, sample_weight).
        batch_size: The number of rows in a batch. A final window with fewer rows becomes one
            smaller batch.
        window: The number of rows held in memory, by default `32 * batch_size`. A window should
            contain at least two rows of each class.
        classes: A function from y to the labels to balance. Required if y has several outputs.
        equal_classes: See `balanced_indices`.
        seed: The random seed of all epochs.

    Returns:
        A `tf.data.Dataset` of batches with the structure of `dataset`, resampled in each epoch.

    Raises:
        ValueError: `batch_size` is not from 1 to `window`, `dataset` has no labels, or y has
            several outputs and `classes` is `None`.
    """
    import tensorflow as tf  # imported late, since other backends do not need it

    window = window or 32 * batch_size
    if not 1 <= batch_size <= window:
        raise ValueError(
            f"`batch_size` must be from 1 to window={window}. Received: batch_size={batch_size}"
        )
    if not isinstance(dataset.element_spec, tuple) or len(dataset.element_spec) < 2:
        raise ValueError(
            f"`dataset` must yield (x, y). Received: element_spec={dataset.element_spec}"
        )

    def sample_indices(labels: np.ndarray, window_seed: int) -> np.ndarray:
        size, unsigned_seed = min(batch_size, len(labels)), int(window_seed) % 2**63
        return balanced_indices(labels, size, seed=unsigned_seed, equal_classes=equal_classes)

    def batch_window(examples: Any, window_seed: Any) -> Any:
        labels = (classes or _get_single_output)(examples[1])
        batch_indices = tf.ensure_shape(
            tf.numpy_function(sample_indices, [labels, window_seed], "int64"), (None, None)
        )

        def gather_batch(indices: Any) -> Any:
            return tf.nest.map_structure(lambda tensor: gather_tf_rows(tensor, indices), examples)

        return tf.data.Dataset.from_tensor_slices(batch_indices).map(gather_batch)

    window_seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    batches = tf.data.Dataset.zip(dataset.batch(window), window_seeds).flat_map(batch_window)
    if (row_count := int(dataset.cardinality())) > 0:
        window_count, remainder = divmod(row_count, window)
        final_window_steps = max(remainder // batch_size, 1) if remainder else 0
        steps = window_count * (window // batch_size) + final_window_steps
        batches = batches.apply(tf.data.experimental.assert_cardinality(steps))
    return batches.prefetch(tf.data.AUTOTUNE)
