import gc
import os
import socket
from pathlib import Path

import reproduce  # noqa: F401 (sets TensorFlow's variables before any test imports it)

import pytest

from tests.forked_scripts import stop_fork_server

# Subprocesses inherit these. Idle pool threads busy-wait, which slows the other test processes.
for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(name, "1")
# XLA takes far longer to generate optimized machine code for the tests' programs than to run them.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
)

collect_ignore = ["programs"]  # tests start these in subprocesses; some configure devices on import


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.dtest.globs.clear()  # an example must run without its module's imports


def pytest_collection_finish():
    gc.freeze()  # or each full collection traverses the objects of all imported modules


def pytest_sessionfinish():
    stop_fork_server()


@pytest.fixture
def without_grappler():
    """Turn off TensorFlow's graph optimizer, which takes longer than a small model's training."""
    import keras

    if keras.config.backend() != "tensorflow":
        yield
        return
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture(scope="session")
def real_data():
    """The directory of the publishers' files. Without one, the test is skipped."""
    if not os.environ.get("KF_KERAS_DATA"):
        pytest.skip("set KF_KERAS_DATA to a directory of the real datasets")
    return Path(os.environ["KF_KERAS_DATA"])


@pytest.fixture
def qmnist_labels(real_data):
    """The content of QMNIST's published label file."""
    path = real_data / "qmnist" / "qmnist-test-labels-idx2-int.gz"
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path.read_bytes()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A download server on loopback, with other hosts blocked, no cache and no data directory."""
    from kf_keras.data import downloads
    from tests.data.server import Server

    monkeypatch.delenv("KF_KERAS_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(downloads, "RETRY_DELAY_SECONDS", 0)
    original_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return original_getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    server = Server()
    yield server
    server.close()


@pytest.fixture
def empty_tfds(tmp_path, monkeypatch):
    """An empty TFDS directory. A lookup in TFDS's storage bucket fails before it connects."""
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(gcs_utils, "exists", lambda path: pytest.fail(f"TFDS looked up {path}"))
