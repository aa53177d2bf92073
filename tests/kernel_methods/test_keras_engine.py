"""The Keras engine, on one device and on two logical devices, compared with the NumPy engine."""

import numpy as np
import pytest

from kf_keras import backend
from kf_keras.kernel_methods import Falkon, LogisticFalkon, NystromRidge
from kf_keras.kernels import Gaussian, Matern, Sinc
from tests.forked_scripts import run_script

pytestmark = [pytest.mark.backends, pytest.mark.filterwarnings("error::UserWarning")]

rng = np.random.default_rng(0)
X = rng.normal(size=(3001, 6)) + 1e4
Y = np.sin(X[:, :2]) + 0.2 * rng.normal(size=(len(X), 2))
WEIGHTS = rng.uniform(0, 2, len(X))


@pytest.mark.parametrize(
    ("estimator_class", "parameters"),
    [
        (NystromRidge, {"kernel": Sinc()}),
        (Falkon, {"kernel": Matern(2.5), "tol": 1e-3}),
        (Falkon, {"tol": 1e-3, "memory_gb": 0.002}),
    ],
)
def test_keras_regression_matches_numpy_engine(estimator_class, parameters):
    keras_model, numpy_model = (
        estimator_class(n_centers=80, engine=engine, random_state=0, **parameters).fit(
            X, Y, WEIGHTS
        )
        for engine in ("keras", "numpy")
    )
    assert (keras_model.engine_, keras_model.dtype_) == ("keras", np.float32)
    np.testing.assert_allclose(keras_model.predict(X), numpy_model.predict(X), atol=5e-3)


def test_keras_classification_matches_numpy_engine():
    labels = np.digitize(Y[:, 0], [-0.5, 0.5])
    keras_model, numpy_model = (
        LogisticFalkon(n_centers=80, tol=1e-3, engine=engine, random_state=0).fit(X, labels)
        for engine in ("keras", "numpy")
    )
    np.testing.assert_allclose(
        keras_model.predict_proba(X), numpy_model.predict_proba(X), atol=5e-3
    )


def test_keras_engine_warns_of_dropped_centers_and_converges():
    x, y = X[:, :2], Y[:, 0]
    model = Falkon(Gaussian(2.0), penalty=1e-10, engine="keras", random_state=0)
    with pytest.warns(UserWarning, match=r"can resolve only \d+ of the"):
        model.fit(x, y)
    direct_model = NystromRidge(Gaussian(2.0), centers=model.centers_, penalty=1e-10).fit(x, y)
    assert model.score(x, y) == pytest.approx(direct_model.score(x, y), abs=0.01)


TWO_DEVICES_PROGRAM = """
import sys
import keras, numpy as np
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope()
    def count_rows_by_device(rows):
        return {shard.device: len(shard) for shard in rows.values}
else:
    scope = keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope()
    def count_rows_by_device(rows):
        return {shard.device: len(shard.data) for shard in rows.addressable_shards}
from kf_keras.backend import get_active_devices
from kf_keras.kernel_methods import Falkon

rng = np.random.default_rng(0)
x = rng.normal(size=(12_001, 8))
y = np.sin(x[:, 0]) + 0.2 * rng.normal(size=len(x))
parameters = dict(n_centers=200, tol=1e-3, memory_gb=0.012, random_state=0)
expected = Falkon(engine="numpy", **parameters).fit(x, y).predict(x)
with scope:
    assert list(count_rows_by_device(get_active_devices().shard_rows(x[:10])).values()) == [5, 5]
    model = Falkon(**parameters).fit(x, y)
    assert model.engine_ == "keras"
    np.testing.assert_allclose(model.predict(x), expected, atol=5e-3)
assert keras.backend.backend() == "tensorflow" or "tensorflow" not in sys.modules
"""


@pytest.mark.skipif(backend.NAME == "torch", reason="Keras has no distribution engine on torch")
def test_fit_on_two_devices_matches_numpy_engine(tmp_path):
    # Devices are fixed when a backend starts, so this test requires a separate process.
    (tmp_path / "two_devices.py").write_text(TWO_DEVICES_PROGRAM)
    xla_flags = "--xla_force_host_platform_device_count=2"
    run_script(tmp_path / "two_devices.py", directory=tmp_path, XLA_FLAGS=xla_flags)
