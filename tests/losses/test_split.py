import keras
import numpy as np
import pytest
from keras import ops

import kf_keras as kf
from kf_keras.losses.split import draw_split
from tests.support import to_numpy

pytestmark = pytest.mark.backends


@pytest.mark.parametrize("seed", range(8))
def test_balanced_halves_divides_batch_and_classes_evenly(seed):
    rng = np.random.default_rng(seed)
    batch_size = [1, 31, 64][seed % 3]
    labels = rng.choice(rng.choice(20_000, rng.integers(1, 20)), batch_size)
    signs = 2 * to_numpy(kf.balanced_halves(labels, seed)) - 1
    assert set(signs) <= {-1, 1}
    assert abs(signs.sum()) == batch_size % 2
    for label in set(labels):
        assert abs(signs[labels == label].sum()) == np.sum(labels == label) % 2


def test_balanced_halves_draws_distinct_unbiased_splits():
    labels = np.repeat(np.arange(6), [3, 3, 5, 1, 4, 4])
    generator = keras.random.SeedGenerator(0)
    draws = np.array([to_numpy(kf.balanced_halves(labels, generator)) for _ in range(400)])
    assert len({tuple(draw) for draw in draws}) > 380
    np.testing.assert_allclose(draws.mean(axis=0), 0.5, atol=0.1)

    # Any two of the four odd-sized classes have their extra row in the same half with probability
    # 1/3.
    imbalances = np.array([(2 * draws[:, labels == label] - 1).sum(axis=1) for label in range(4)])
    same_half_rates = (imbalances[:, None] == imbalances[None]).mean(axis=2)[np.triu_indices(4, 1)]
    np.testing.assert_allclose(same_half_rates, 1 / 3, atol=0.1)


def test_draw_split_balances_only_included_rows():
    labels, included_mask = np.arange(40, dtype="int32") % 4, np.arange(40) < 24
    split = draw_split(40, ops.convert_to_tensor(labels), 0, ops.convert_to_tensor(included_mask))
    indices, active, _ = map(to_numpy, split)
    assert sorted(indices[active == 1]) == list(range(24))
    for half_labels in np.split(np.where(active == 1, labels[indices], 4), 2, axis=1):
        assert list(np.bincount(half_labels[0])[:4]) == [3] * 4


def test_draw_split_divides_large_batch_into_balanced_groups():
    labels = np.arange(2501, dtype="int32") % 10
    indices, active, _ = map(to_numpy, draw_split(2501, ops.convert_to_tensor(labels), 0))
    assert indices.shape == (6, 418)
    assert sorted(indices[active == 1]) == list(range(2501))
    for half_indices, mask in zip(indices.reshape(12, -1), active.reshape(12, -1), strict=True):
        assert np.ptp(np.bincount(labels[half_indices[mask == 1]])) <= 1


@pytest.mark.parametrize(("batch_size", "group_count"), [(1, 1), (7, 1), (23, 4), (512, 1)])
def test_each_row_has_slot_that_is_active_if_row_is_included(batch_size, group_count):
    included_mask = np.arange(batch_size) % 3 != 1
    split = draw_split(batch_size, None, 0, ops.convert_to_tensor(included_mask), group_count)
    indices, active, slots = (to_numpy(tensor).ravel() for tensor in split)
    np.testing.assert_array_equal(indices[slots], np.arange(batch_size))
    np.testing.assert_array_equal(active[slots], included_mask)
