"""Stratified split of a batch into halves, with static shapes and no transfer to the host."""

from typing import NamedTuple

import keras
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.losses.labels import compute_class_ids

MAX_UNGROUPED_BATCH_SIZE = 1024
"""A solve takes cubic time, so a larger batch is split into groups of at most half this size."""

# The classes share this many random sort keys, so the cost does not grow with the class count.
_CLASS_KEY_COUNT = 256


class Split(NamedTuple):
    """The assignment of a batch's rows to g groups, each of two consecutive halves of m slots.

    Attributes:
        indices: The index of the batch row in each slot, of shape (g, 2m).
        active: A mask of shape (g, 2m) that is 0.0 for padding and excluded rows, and else 1.0.
        slots: For each batch row, the index (n,) of its slot among the flattened `indices`.
    """

    indices: Tensor
    active: Tensor
    slots: Tensor


def draw_split(
    batch_size: Tensor,
    class_ids: Tensor | None,
    seed: int | keras.random.SeedGenerator,
    included_mask: Tensor | None = None,
    group_count: int | None = None,
) -> Split:
    """Draw a random split of a batch into halves that divide each class evenly.

    Args:
        batch_size: The number of rows, n.
        class_ids: Integers of shape (n,), or `None` for an unstratified split.
        seed: An integer, or a generator for a different split at each call.
        included_mask: Booleans of shape (n,). Rows where it is false are inactive.
        group_count: The number of groups. By default, `MAX_UNGROUPED_BATCH_SIZE` determines it.

    Returns:
        The split.
    """
    return split_batch(draw_noise(batch_size, seed), class_ids, included_mask, group_count)


def draw_noise(batch_size: Tensor, seed: int | keras.random.SeedGenerator) -> Tensor:
    """Draw the random sort keys of a split.

    Call this outside XLA-compiled code, because XLA uses different random number generators.

    Args:
        batch_size: The number of rows, n.
        seed: An integer, or a generator for different keys at each call.

    Returns:
        A uniform float32 vector that holds the keys of the classes, followed by n keys of rows.
    """
    return keras.random.uniform((_CLASS_KEY_COUNT + batch_size,), dtype="float32", seed=seed)


def split_batch(
    noise: Tensor, class_ids: Tensor | None, included_mask: Tensor | None, group_count: int | None
) -> Split:
    """Split a batch into halves that divide each class evenly, as a function of `noise`.

    The rows are sorted by class, with the classes and the rows of each class in random order, and
    assigned round-robin. The extra rows of odd-sized classes therefore alternate between the
    halves, without a bias toward any class.

    Args:
        noise: The result of `draw_noise` for n rows.
        class_ids: Integers of shape (n,), or `None` for an unstratified split.
        included_mask: Booleans of shape (n,), or `None` to include all rows. Rows where it is false
            are assigned last, and are inactive.
        group_count: The number of groups, or `None` to derive it from `MAX_UNGROUPED_BATCH_SIZE`.

    Returns:
        The split.
    """
    batch_size = ops.shape(noise)[0] - _CLASS_KEY_COUNT
    sort_keys = [noise[_CLASS_KEY_COUNT:]]
    if class_ids is not None:
        sort_keys += [class_ids, backend.take_rows(noise, class_ids % _CLASS_KEY_COUNT)]
    if included_mask is not None:
        sort_keys[-1] = ops.where(included_mask, sort_keys[-1], 1.0)  # The noise is less than 1.
    sorted_indices = backend.lexsort(sort_keys)

    if group_count is None:
        size_ratio = (batch_size + MAX_UNGROUPED_BATCH_SIZE - 1) // MAX_UNGROUPED_BATCH_SIZE
        # This gives 1, 4, 6, 8, ... without branching on a traced batch size.
        group_count = 2 * size_ratio - 1 // size_ratio
    half_size = (batch_size + 2 * group_count - 1) // (2 * group_count)
    # Matrix rows of 256 or 512 floats map to the same cache sets, which doubles the time of a
    # factorization, so add 8 slots to a multiple of 256.
    half_size += 8 * ((256 - half_size % 256) // 256)
    # Adjacent sorted rows go to the two halves of one group, so a class of two rows is scored.
    ranks = ops.arange(half_size * group_count * 2, dtype="int32")
    ranks = ops.reshape(ranks, (half_size, group_count, 2))
    ranks = ops.reshape(ops.transpose(ranks, (1, 2, 0)), (group_count, 2 * half_size))
    active_count = (
        batch_size if included_mask is None else ops.sum(ops.cast(included_mask, "int32"))
    )
    row_ranks = ops.cast(backend.lexsort([sorted_indices]), "int32")
    row_halves = row_ranks % (2 * group_count)
    return Split(
        backend.take_rows(sorted_indices, ranks % batch_size),
        ops.cast(ranks < active_count, "float32"),
        row_halves * half_size + row_ranks // (2 * group_count),
    )


def balanced_halves(labels: Tensor, seed: int | keras.random.SeedGenerator) -> Tensor:
    """Draw the `halves` argument of `kf_error`, so that each class is divided evenly.

    Args:
        labels: Class ids of shape (n,) or (n, 1), or one-hot or soft labels of shape (n, k).
        seed: An integer, or a generator for a different split at each call.

    Returns:
        An int32 tensor of shape (n,) with the half of each row, 0 or 1.

    Raises:
        ValueError: If a class id is not an integer.

    Example:
        >>> import kf_keras as kf
        >>> halves = kf.balanced_halves([0, 0, 1, 1, 2, 2], seed=0)
        >>> int(sum(halves))
        3
    """
    class_ids = compute_class_ids(labels)[0]
    batch_size = ops.shape(class_ids)[0]
    indices, active, _ = draw_split(batch_size, class_ids, seed, group_count=1)
    second_half = slice(ops.shape(indices)[1] // 2, None)
    halves = ops.segment_sum(active[0, second_half], indices[0, second_half], batch_size)
    return ops.cast(halves, "int32")
