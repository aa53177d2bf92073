"""Splits the CPU into $REPLICAS logical devices. Import it before TensorFlow runs an operation.

A process can use only one `MirroredStrategy` with the default cross-device ops on these devices.
"""

import os

from reproduce.common.hardware import select_fastest_precision

import keras
import tensorflow as tf

from kf_keras import backend

DEVICE_COUNT = int(os.environ.get("REPLICAS", 2))
DEVICE_NAMES = tuple(f"cpu:{index}" for index in range(DEVICE_COUNT))

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0],
    [tf.config.LogicalDeviceConfiguration()] * DEVICE_COUNT,
)
PRECISION = select_fastest_precision(is_wide=True)
"""The mocked GPUs use the CPU's fastest precision, because emulated bfloat16 takes minutes."""


def mock_gpu_detection(monkeypatch):
    """Mock only the hardware queries, so that the scripts still select their settings."""
    for module in (backend, backend.devices):
        monkeypatch.setattr(module, "has_gpu", lambda: True)
    monkeypatch.setattr(backend, "get_gpu_capability", lambda: 7 if PRECISION == "float32" else 8)
    monkeypatch.setattr(
        keras.distribution, "list_devices", lambda device_type=None: list(DEVICE_NAMES)
    )
