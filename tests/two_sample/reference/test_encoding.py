"""The clipped encoder and its nearest-center searches."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kf_keras.two_sample import NPLM
from kf_keras.two_sample.reference.encoding import ClippedEncoder

pytestmark = pytest.mark.filterwarnings("error")


def test_encoder_clips_distance_to_nearest_center():
    rng = np.random.default_rng(0)
    centers, rows, scale = rng.normal(size=(30, 3)), rng.standard_cauchy((500, 3)), rng.random(3)
    encoder = ClippedEncoder(lambda rows: rows / scale, centers * scale, max_center_distance=2.0)
    unclipped_points, actual = rows / scale, encoder(rows)
    distances = cdist(unclipped_points, centers).min(axis=1)
    assert 0.1 < np.mean(distances > 2) < 0.9
    np.testing.assert_array_equal(actual[distances <= 2], unclipped_points[distances <= 2])
    np.testing.assert_allclose(cdist(actual, centers).min(axis=1), distances.clip(max=2))


@pytest.mark.parametrize("n_columns", [3, 12])
@pytest.mark.parametrize("shift_scale", [0.0, 0.03, 1.0])
def test_updated_center_distances_match_full_search(n_columns, shift_scale):
    rng = np.random.default_rng(0)
    nplm = NPLM(n_centers=50, random_state=0).fit(rng.normal(size=(1000, n_columns)))
    reference = nplm._reference
    source_indices = rng.integers(reference.pool_size, size=400)
    rows = reference.pool_rows[source_indices] + shift_scale * rng.normal(size=(400, n_columns))
    expected = cdist(reference.encoder(rows), reference.encoder.centers).min(axis=1)
    np.testing.assert_allclose(reference.encode_rows(rows, source_indices).values[:, -1], expected)
