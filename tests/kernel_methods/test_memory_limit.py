"""The estimators stay within `memory_gb`, or raise an error that states the required memory."""

import numpy as np
import pytest

from kf_keras.kernel_methods import Falkon, KernelRidge, LogisticFalkon, RandomFeaturesRidge
from tests.kernel_methods.memory import measure_peak_gb

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KernelRidge(memory_gb=1), r"14,000 rows needs 1\.6\d+ GB.*Use Falkon"),
        (Falkon(n_centers=12_000), r"12,000 centers.*needs 3\.6\d+ GB.*Lower `n_centers`"),
        (RandomFeaturesRidge(n_features=10**6), "Lower `n_features`"),
    ],
)
def test_fit_above_memory_limit_raises_with_required_size(model, message):
    x = np.random.default_rng(0).normal(size=(14_000, 8))
    with pytest.raises(MemoryError, match=message):
        model.fit(x, x[:, 0])


def test_streamed_fit_of_memory_mapped_file_stays_within_limit_and_matches_cached_fit(tmp_path):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(60_000, 100)).astype("float32")  # 24 MB, and K_nm is 48 MB
    y = x[:, 0] + rng.normal(size=len(x))
    np.save(tmp_path / "x.npy", x)
    parameters = {"n_centers": 200, "tol": 1e-3, "random_state": 0}
    streamed = Falkon(memory_gb=0.015, **parameters)
    assert measure_peak_gb(streamed.fit, np.load(tmp_path / "x.npy", "r"), y) < 0.015
    assert streamed.dtype_ == np.float32
    cached = Falkon(streamed.kernel_, penalty=streamed.penalty_, **parameters).fit(x, y)
    np.testing.assert_allclose(streamed.predict(x[:500]), cached.predict(x[:500]), atol=0.01)


def test_memory_stays_within_limit_with_many_classes():
    rng = np.random.default_rng(0)
    y = np.arange(20_000) % 500
    x = rng.normal(size=(500, 8))[y] + 0.1 * rng.normal(size=(len(y), 8))
    model = LogisticFalkon(n_centers=30, memory_gb=0.06, tol=0.9, random_state=0)
    with pytest.raises(MemoryError, match="Fit fewer rows"):
        model.fit(x, y)
    assert measure_peak_gb(model.fit, x[:1100], y[:1100]) < 0.06
    assert measure_peak_gb(model.predict, x) < 0.06  # the scores of all rows would take 0.08 GB
    np.testing.assert_array_equal(model.predict(x), model.predict_proba(x).argmax(axis=1))


def test_memory_stays_within_limit_with_many_features():
    x = np.random.default_rng(0).standard_normal((600, 20_000), np.float32)
    model = Falkon(n_centers=100, memory_gb=0.1, random_state=0)
    assert measure_peak_gb(model.fit, x, x[:, 0]) < 0.1
    assert measure_peak_gb(model.predict, x) < 0.1


def test_memory_stays_within_limit_with_many_outputs():
    x = np.random.default_rng(0).normal(size=(1000, 5))
    y = np.sin(x @ x[:500].T / 5)
    assert measure_peak_gb(Falkon(n_centers=100, memory_gb=0.04).fit, x, y) < 0.04
