"""Time each public entry point of the regularizer, on small and large inputs."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import timing
from benchmarks.processes import get_peak_memory_bytes
from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    record_result,
    time_call,
)

import keras
import numpy as np

import kf_keras as kf
from kf_keras import backend


class _StepShape(NamedTuple):
    batch_size: int
    feature_count: int
    class_count: int


_STEP_SHAPES = [
    *[_StepShape(batch_size, 256, 10) for batch_size in (32, 128, 1024, 8192, 10_240)],
    *[_StepShape(128, feature_count, 10) for feature_count in (16, 4096)],
    *[_StepShape(batch_size, 256, 20_000) for batch_size in (128, 1024)],
]
_MEMORY_SHAPES = [_StepShape(1024, 256, class_count) for class_count in (10, 20_000)]


def _make_overhead_workloads(shape: _StepShape) -> dict[str, timing.Workload]:
    """Create a minimal model without and with KF, so that their time difference is that of KF.

    The model has 10 outputs if `shape.class_count` is 10, and otherwise 1.
    """
    batch_size, feature_count, class_count = shape
    step_count = max(4, min(200, 12_800 // batch_size))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(step_count * batch_size, 8)).astype("float32")
    # Labels come in pairs, so that the KF error includes every row of a batch.
    y = rng.integers(class_count, size=len(x) // 2).repeat(2)

    def make_workload(has_kf: bool) -> timing.Workload:
        dense_layers = [
            keras.layers.Dense(feature_count, name="hidden"),
            keras.layers.Dense(10 if class_count == 10 else 1),
        ]
        model = keras.Sequential([keras.Input((8,)), *dense_layers])
        if has_kf:
            model = kf.regularize(model, layers="hidden", weight=0.01, targets="classes")
        model.compile("adam", lambda _, outputs: keras.ops.mean((outputs - 3) ** 2, axis=1))
        fit_epoch = partial(model.fit, x, y, batch_size, shuffle=False, verbose=0)
        return timing.Workload(lambda _: fit_epoch().history["loss"][0], step_count)

    return {"plain": make_workload(has_kf=False), "kf": make_workload(has_kf=True)}


def _measure_step_overhead(shape: _StepShape) -> dict[str, Any]:
    """Return the time that KF adds to a training step and to compilation, with the `shape`."""
    timings = timing.run_benchmarks([partial(_make_overhead_workloads, shape)], round_count=5)
    baseline, with_kf = timings["plain"], timings["kf"]
    return {
        "batch": shape.batch_size,
        "features": shape.feature_count,
        "classes": shape.class_count,
        "kf_ms": round(with_kf["ms_per_step"] - baseline["ms_per_step"], 3),
        "kf_compile_seconds": round(with_kf["compile_seconds"] - baseline["compile_seconds"], 2),
    }


def _measure_peak_megabytes(shape: _StepShape) -> float:
    """Train one round with KF and return the peak memory of this process, which must be new."""
    _make_overhead_workloads(shape)["kf"].train_round(0)
    return round(get_peak_memory_bytes() / 2**20)


def _measure_min_seconds(function: Callable[[], Any]) -> float:
    """Return the shortest time of three calls of `function`."""
    return round(min(time_call(function)[1] for _ in range(3)), 4)


def _measure_import_seconds() -> float:
    """Return the time of `import kf_keras` in a new process that has already imported Keras."""
    program = "import keras, time; t = time.time(); import kf_keras; print(time.time() - t)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True)
    return round(float(process.stdout), 3)


def _time_entry_points(is_full: bool, data_directory: str | None) -> dict[str, float]:
    """Return the seconds of each entry point other than the training step, by description."""
    images, labels = kf.data.load("mnist_sample", "train", size=10_000 if is_full else 200)
    x = images.reshape(-1, 784) / np.float32(255)
    dense_layers = [keras.layers.Dense(256, "relu", name="hidden"), keras.layers.Dense(10)]
    base_model = keras.Sequential([keras.Input((784,)), *dense_layers])
    kf_model = kf.regularize(base_model, "hidden")
    diagnostics = kf.KFDiagnostics(x, labels)
    diagnostics.set_model(kf_model)
    diagnostics.on_train_begin()
    diagnostics.on_epoch_begin(0)
    row_indices = np.arange(1_000_000 if is_full else 1000)
    calls: dict[str, Callable[[], Any]] = {
        f"predict {len(x):,} rows, plain MLP": lambda: base_model.predict(x, 128, verbose=0),
        f"predict {len(x):,} rows, KFModel": lambda: kf_model.predict(x, 128, verbose=0),
        f"KFDiagnostics, one epoch's record of {len(x):,} rows": partial(
            diagnostics.on_epoch_end, 0
        ),
    }
    for class_count in (10, 20_000):
        description = f"BalancedBatches, {len(row_indices):,} rows, {class_count:,} classes"
        calls[description] = partial(
            kf.data.BalancedBatches, row_indices, row_indices % class_count, 128
        )
    if backend.NAME == "tensorflow":
        import tensorflow as tf

        dataset = kf.data.balanced_dataset(tf.data.Dataset.from_tensor_slices((x, labels)), 128)
        calls[f"balanced_dataset, one epoch of {len(x):,} rows"] = lambda: list(dataset)
    for dataset_name in ("mnist_sample", "mnist", "cifar10") if is_full else ("mnist_sample",):
        calls[f"load {dataset_name}"] = partial(kf.data.load, dataset_name, "train", data_directory)
    if is_full:
        resnet = keras.applications.ResNet50(weights=None)
        calls["regularize ResNet50"] = lambda: kf.regularize(resnet, verbose=False)
    seconds = {description: _measure_min_seconds(call) for description, call in calls.items()}
    return {"import kf_keras, after keras": _measure_import_seconds()} | seconds


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "benchmarks", reads_data=True).parse_args(argv)
    is_full = arguments.preset == "full"
    result: dict[str, Any] = {}
    # Measure memory first, because a child process inherits the peak memory of its parent.
    memory_shapes = _MEMORY_SHAPES if is_full else []
    executors = timing.make_process_executors(len(memory_shapes))
    result["peak_megabytes_at_batch_1024"] = {
        shape.class_count: executor.submit(_measure_peak_megabytes, shape).result()
        for shape, executor in zip(memory_shapes, executors, strict=True)
    }
    step_shapes = _STEP_SHAPES if is_full else _STEP_SHAPES[:1]
    result["steps"] = [_measure_step_overhead(shape) for shape in step_shapes]
    result["seconds"] = _time_entry_points(is_full, arguments.data_dir)
    print(result)
    record_result(arguments, f"entry_points_{backend.NAME}", result)


if __name__ == "__main__":
    main()
