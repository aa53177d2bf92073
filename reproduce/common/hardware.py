"""Detection of the hardware, and of the fastest training settings for it."""

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from kf_keras import backend
from kf_keras.data.downloads import get_cache_directory

# This hides the host's overhead. A larger value would leave the GPU idle at each epoch's start.
_MAX_STEPS_PER_EXECUTION = 25
_ISAS_WITHOUT_BFLOAT16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


@dataclass(frozen=True)
class Hardware:
    """The properties of a machine that affect a run's speed, but not its result."""

    has_gpu: bool = False
    devices: tuple[str, ...] = ()
    """The TensorFlow devices to mirror the model over. Empty for a single device."""
    uses_fused_ops: bool = False
    """Whether to use the layers, optimizer and input pipeline for TensorFlow on one CPU device."""

    def choose_steps_per_execution(self, steps_per_epoch: int) -> int:
        """Return a divisor of `steps_per_epoch`; a shorter last call would be compiled again."""
        # MirroredStrategy's default collectives fail inside a loop of steps.
        max_steps = _MAX_STEPS_PER_EXECUTION if self.has_gpu and not self.devices else 1
        return max(steps for steps in range(1, max_steps + 1) if steps_per_epoch % steps == 0)

    def make_scope(self) -> contextlib.AbstractContextManager:
        """Return the scope of the distribution strategy, or a null context for one device."""
        return _get_strategy(self.devices).scope() if self.devices else contextlib.nullcontext()


@functools.cache
def _get_strategy(devices: tuple[str, ...]) -> Any:
    """Return one strategy for the process, since the collectives of two strategies conflict."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(devices)


def detect_hardware(batch_size: int) -> Hardware:
    """Select the GPUs if there are any, and otherwise the CPU.

    On TensorFlow, it selects the largest number of devices that divides `batch_size`. On JAX with
    a GPU, it also enables the persistent compilation cache.
    """
    has_gpu = backend.has_gpu()
    if backend.NAME == "jax" and has_gpu:
        import jax

        if jax.config.jax_compilation_cache_dir is None:
            jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "jax"))
    if backend.NAME != "tensorflow":
        return Hardware(has_gpu)
    devices = keras.distribution.list_devices("gpu" if has_gpu else "cpu")
    device_count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    if device_count > 1:
        return Hardware(has_gpu, tuple(devices[:device_count]))
    return Hardware(has_gpu, uses_fused_ops=not has_gpu)


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions, and `ONEDNN_MAX_CPU_ISA` allows them."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    cpuinfo_path = Path("/proc/cpuinfo")
    is_allowed = max_isa not in _ISAS_WITHOUT_BFLOAT16
    return is_allowed and cpuinfo_path.exists() and "avx512_bf16" in cpuinfo_path.read_text()


def select_fastest_precision(is_wide: bool) -> str:
    """Return "mixed_bfloat16" where it is faster, and otherwise "float32".

    Args:
        is_wide: Whether the network has enough channels to gain from bfloat16 on a CPU. There
            it also requires native instructions, and TensorFlow with oneDNN.
    """
    if backend.has_gpu():
        return "mixed_bfloat16" if backend.get_gpu_capability() >= 8 else "float32"
    has_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() not in ("0", "false")
    is_faster = is_wide and backend.NAME == "tensorflow" and has_onednn and has_cpu_bfloat16()
    return "mixed_bfloat16" if is_faster else "float32"
