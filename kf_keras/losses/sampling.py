"""Draws a fixed number of positions from a batch, without sorting the positions."""

import keras
from keras import ops

from kf_keras.backend import Tensor


def draw_positions(
    included_mask: Tensor, sample_size: int, seed: int | keras.random.SeedGenerator
) -> tuple[Tensor, Tensor]:
    """Draw distinct included positions, each with the same probability.

    The included positions are rotated by a random offset and divided into `sample_size` equal
    ranges, and one is drawn from each range. The sample thus covers the rows of a batch evenly.

    Args:
        included_mask: Booleans of shape (position_count,).
        sample_size: The number of positions to draw, s.
        seed: An integer, or a generator for a different sample at each call.

    Returns:
        Ascending int32 indices (s,), and booleans (s,) that are true for the drawn ones. If fewer
        than s positions are included, all of them are drawn, and the other indices are padding.
    """
    cumulative_counts = ops.cumsum(ops.cast(included_mask, "int32"), dtype="int32")
    included_count = cumulative_counts[-1]
    rank_count = ops.maximum(included_count, sample_size)
    # This is steps * rank_count // sample_size, without an overflow of int32.
    steps = ops.arange(sample_size + 1, dtype="int32")
    bounds = steps * (rank_count // sample_size) + steps * (rank_count % sample_size) // sample_size
    range_sizes = ops.concatenate([bounds[1:] - bounds[:-1], rank_count[None]])
    noise = keras.random.uniform((sample_size + 1,), dtype="float32", seed=seed)
    offsets = ops.cast(noise * ops.cast(range_sizes, "float32"), "int32") % range_sizes
    ranks = ops.sort((bounds[:-1] + offsets[:-1] + offsets[-1]) % rank_count)
    indices = ops.cast(ops.searchsorted(cumulative_counts, ranks, side="right"), "int32")
    return ops.minimum(indices, ops.shape(included_mask)[0] - 1), ranks < included_count
