"""Accelerator detection for the choice of engine, which imports Keras only if necessary."""

import sys
from pathlib import Path

# On Linux, a GPU requires one of these driver paths: NVIDIA (two), AMD, Intel, or WSL.
_GPU_DRIVER_PATHS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/kfd", "/dev/dri", "/dev/dxg")


def has_accelerator() -> bool:
    """Return whether the backend has a GPU, or several devices in scope.

    Querying the backend imports it, which takes seconds. The query is skipped where its result is
    known to be false: on Linux without a GPU driver, if no distribution scope can be active.
    """
    may_have_scope = "keras" in sys.modules or "tensorflow" in sys.modules
    may_have_gpu = sys.platform != "linux" or any(Path(path).exists() for path in _GPU_DRIVER_PATHS)
    if not (may_have_scope or may_have_gpu):
        return False
    from kf_keras import backend

    return backend.has_gpu() or backend.get_active_devices().device_count > 1
