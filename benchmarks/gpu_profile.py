"""Profile a GPU training step of the paper's CNN with KF on layer 6. Requires the JAX backend.

The result is the time in each category of GPU kernel, and the arithmetic lower bound of a step.
"""

import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import measure_peak_flops
from reproduce.common import hardware
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.paper import table2
from reproduce.paper.training import PaperExperiment

import jax
import keras

from kf_keras.networks import paper_cnn

_BATCH_SIZE = 100
# The keys are stored in the result file. The first pattern that matches a kernel's name applies.
_CATEGORY_PATTERNS = {
    "convolutions": "xmma|cudnn|cutlass",
    "small matrix products": "gemm|nvjet",
    "KF's factorisation": "^kernel",
    "reductions": "reduce",
    "elementwise and copies": "",
}


class _KernelEvent(NamedTuple):
    start_us: float
    end_us: float
    category: str


def count_step_flops(model: keras.Model, batch_size: int) -> int:
    """Count the floating-point operations of the convolutional and dense layers in one step.

    Args:
        model: A functional model.
        batch_size: The number of rows in a batch.

    Returns:
        Two operations per multiply-add, for the forward pass and for the gradients with respect
        to the inputs and to the weights.
    """
    multiply_add_count = sum(
        math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in model.layers
        if hasattr(layer, "kernel")
    )
    return 2 * 3 * batch_size * multiply_add_count


def _classify_kernel(kernel_name: str) -> str:
    return next(
        category
        for category, pattern in _CATEGORY_PATTERNS.items()
        if re.search(pattern, kernel_name)
    )


def _read_kernel_events(trace_directory: Path) -> list[_KernelEvent]:
    """Return the GPU kernel events of the JAX trace in `trace_directory`, by start time."""
    profile = jax.profiler.ProfileData.from_file(str(next(trace_directory.rglob("*.xplane.pb"))))
    gpu_planes = [plane for plane in profile.planes if "GPU" in plane.name]
    streams = [line for plane in gpu_planes for line in plane.lines if "Stream" in line.name]
    return sorted(
        _KernelEvent(event.start_ns / 1e3, event.end_ns / 1e3, _classify_kernel(event.name))
        for stream in streams
        for event in stream.events
    )


def _sum_category_times(events: Sequence[_KernelEvent]) -> dict[str, float]:
    """Return the microseconds in each category and between kernels, for sorted `events`.

    Where kernels on two streams overlap, the time is attributed to the one that started first.
    """
    total_us: dict[str, float] = dict.fromkeys([*_CATEGORY_PATTERNS, "idle"], 0.0)
    latest_end_us = events[0].start_us if events else 0.0
    for start_us, end_us, category in events:
        total_us["idle"] += max(start_us - latest_end_us, 0)
        total_us[category] += max(end_us - max(start_us, latest_end_us), 0)
        latest_end_us = max(latest_end_us, end_us)
    return total_us


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the profiler with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "benchmarks", reads_data=True).parse_args(argv)
    is_full = arguments.preset == "full"
    settings = replace(
        table2.PRESETS["paper" if is_full else "smoke"],
        precision=hardware.select_fastest_precision(is_full),
    )
    experiment = PaperExperiment(
        table2.make_configuration(settings, "kf6", False),
        hardware.detect_hardware(_BATCH_SIZE),
        arguments.data_dir,
    )
    step_count = 8 * experiment.steps_per_execution
    experiment.fit_epoch(0, 0, steps=step_count)
    with tempfile.TemporaryDirectory() as trace_directory:
        with jax.profiler.trace(trace_directory):
            experiment.fit_epoch(0, 1, steps=step_count)
        events = _read_kernel_events(Path(trace_directory))

    model = paper_cnn(settings.size[:2], settings.size[2:])  # type: ignore[arg-type]
    step_flops = count_step_flops(model, _BATCH_SIZE)
    peak_flops = measure_peak_flops(8192 if is_full else 256, "bfloat16")
    kernel_counts = Counter(event.category for event in events)
    result = {
        "steps": step_count,
        "us_per_step": {
            category: round(total_us / step_count, 1)
            for category, total_us in _sum_category_times(events).items()
        },
        "kernels_per_step": {
            category: round(count / step_count, 1) for category, count in kernel_counts.items()
        },
        "tflop_per_step": round(step_flops / 1e12, 4),
        "peak_tflop_per_second": round(peak_flops / 1e12, 2),
        "floor_us": round(1e6 * step_flops / peak_flops, 1),
    }
    print(result)
    record_result(arguments, "gpu_profile", result)


if __name__ == "__main__":
    main()
