"""The sample of positions is distinct, uniform, and limited to the included positions."""

import numpy as np
import pytest
from keras import ops

from kf_keras.losses.sampling import draw_positions
from tests.support import to_numpy


def draw_sample(included_mask, sample_size, seed):
    mask_tensor = ops.convert_to_tensor(included_mask)
    indices, is_drawn = map(to_numpy, draw_positions(mask_tensor, sample_size, seed))
    assert indices.shape == (sample_size,)
    assert 0 <= indices.min() <= indices.max() < len(included_mask)
    return indices[is_drawn]


@pytest.mark.backends
@pytest.mark.parametrize("included_count", [0, 1, 7, 8, 9, 23, 40])
def test_sample_has_distinct_included_positions(included_count):
    for seed in range(3):
        included_mask = np.random.default_rng(seed).permutation(40) < included_count
        indices = draw_sample(included_mask, 8, seed)
        assert len(indices) == min(included_count, 8)
        assert included_mask[indices].all()
        assert (np.diff(indices) > 0).all()


def test_included_positions_are_equally_likely():
    included_mask = np.arange(15) % 3 > 0
    samples = np.concatenate([draw_sample(included_mask, 8, seed) for seed in range(100)])
    frequencies = np.bincount(samples, minlength=15)[included_mask] / 100
    np.testing.assert_allclose(frequencies, 0.8, atol=0.12)
