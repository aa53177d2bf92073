"""Measure the overhead of KF in a training step on a CPU.

On TensorFlow, also time a step of the paper's CNN against the authors' training procedure.
"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import timing, workloads
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.common.hardware import select_fastest_precision
from reproduce.paper import table2
from reproduce.paper.settings import Settings

import keras
import numpy as np

import kf_keras as kf
from kf_keras import backend

_MLP_WIDTHS = ((256,), (256, 256), (512, 256), (512, 512))
_MLP_BATCH_SIZES = (32, 64, 128)


def _format_mlp_name(widths: Sequence[int], batch_size: int) -> str:
    return "_".join(map(str, ["mlp", *widths, "at", batch_size]))


def _make_mlp_workloads(
    widths: Sequence[int], batch_size: int, step_count: int
) -> dict[str, timing.Workload]:
    """Create workloads for an MNIST MLP with the hidden layers `widths`, without and with KF."""
    images, labels = kf.data.load("mnist_sample", "train")
    row_indices = np.arange(batch_size * step_count) % len(images)
    x, y = images[row_indices].reshape(-1, 784) / np.float32(255), labels[row_indices]

    def build_mlp() -> keras.Model:
        hidden_layers = [keras.layers.Dense(units, "relu") for units in widths]
        return keras.Sequential([keras.Input((784,)), *hidden_layers, keras.layers.Dense(10)])

    mlp_name = _format_mlp_name(widths, batch_size)
    models = {mlp_name: build_mlp(), f"{mlp_name}_kf": kf.regularize(build_mlp(), verbose=False)}
    return {
        name: workloads.make_fit_workload(model, x, y, batch_size) for name, model in models.items()
    }


def _make_paper_workloads(quick_settings: Settings, is_full: bool) -> dict[str, timing.Workload]:
    """Create the augmented KF workload and the authors' baseline, at full width if `is_full`."""
    settings = replace(
        quick_settings, preset="paper", schedule="code", precision=select_fastest_precision(is_full)
    )
    if is_full:
        settings = replace(settings, size=table2.PRESETS["paper"].size)
    settings = table2.make_configuration(settings, "kf6", augment=True)
    kf_workloads = workloads.make_table_workloads({"paper_kf6": settings}, None, step_count=2)
    return kf_workloads | workloads.make_authors_baseline(settings, None, step_count=2)


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "benchmarks").parse_args(argv)
    is_full = arguments.preset == "full"
    timings: timing.Timings = {}
    ratio_pairs = []

    mlp_shapes = list(itertools.product(_MLP_WIDTHS, _MLP_BATCH_SIZES))
    for widths, batch_size in mlp_shapes if is_full else mlp_shapes[:1]:
        make_mlps = partial(_make_mlp_workloads, widths, batch_size, 200 if is_full else 8)
        timings |= timing.run_benchmarks([make_mlps], round_count=21 if is_full else 3)
        mlp_name = _format_mlp_name(widths, batch_size)
        ratio_pairs.append((f"{mlp_name}_kf", mlp_name))

    # `epochs` sets the length of the learning rate schedule, which must cover all rounds.
    quick_settings = replace(
        table2.PRESETS["quick" if is_full else "smoke"], epochs=16 if is_full else 8
    )
    configurations = {
        f"quick_{method}": table2.make_configuration(quick_settings, method, False)
        for method in ("bn", "kf6")
    }
    make_cnns = partial(workloads.make_table_workloads, configurations, None, 25 if is_full else 2)
    timings |= timing.run_benchmarks([make_cnns], round_count=61 if is_full else 7)
    ratio_pairs.append(("quick_kf6", "quick_bn"))

    if backend.NAME == "tensorflow":
        make_paper_cnns = partial(_make_paper_workloads, quick_settings, is_full)
        timings |= timing.run_benchmarks([make_paper_cnns], round_count=3)
        ratio_pairs.append(("authors_way", "paper_kf6"))

    result = timing.report_timings(timings, timing.compute_pair_ratios(timings, ratio_pairs))
    record_result(arguments, f"cpu_training_{backend.NAME}", result)


if __name__ == "__main__":
    main()
