"""GPU detection and CPU thread limits."""

import os

import keras

from kf_keras.backend.config import NAME

if NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "jax":
    import jax
else:
    import torch


def has_gpu() -> bool:
    """Return whether the backend has a GPU."""
    return any(device.startswith("gpu") for device in keras.distribution.list_devices())


def get_gpu_capability() -> int:
    """Return the major compute capability of the first NVIDIA GPU, or 0 if there is none."""
    if not has_gpu():
        return 0
    if NAME == "tensorflow":
        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        return details.get("compute_capability", (0,))[0]
    if NAME == "jax":
        device = jax.local_devices()[0]
        return int(float(device.compute_capability)) if "NVIDIA" in device.device_kind else 0
    return torch.cuda.get_device_capability()[0]


def limit_threads(thread_count: int) -> None:
    """Set the backend's number of threads, unless its environment variable already sets it.

    Call this before the first operation. It has no effect on JAX, which has no such setting.

    Args:
        thread_count: The size of each of the backend's thread pools.
    """
    if NAME == "tensorflow":
        if "TF_NUM_INTRAOP_THREADS" not in os.environ:
            tf.config.threading.set_intra_op_parallelism_threads(thread_count)
        if "TF_NUM_INTEROP_THREADS" not in os.environ:
            tf.config.threading.set_inter_op_parallelism_threads(thread_count)
    elif NAME == "torch" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(thread_count)
