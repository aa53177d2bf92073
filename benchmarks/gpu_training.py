"""Time the paper's networks on a GPU: with and without KF, and against two baselines.

The baselines are torch.compile and Keras with its default settings. Requires torch.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import timing, workloads
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.common.hardware import select_fastest_precision
from reproduce.paper import table2, table4

# Several processes share the GPU, so none of them may preallocate its memory.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

_RATIO_PAIRS = (
    ("torch_compile", "kf6"),
    ("torch_compile_padded", "kf6"),
    ("stock_keras", "kf6"),
    ("kf6", "bn"),
    ("kf36", "bn"),
    ("wrn_kf", "wrn_bn"),
    ("kf6_augmented", "kf6_shuffled"),
)


def _make_factories(is_full: bool, data_directory: str | None) -> list[timing.WorkloadFactory]:
    """Return the factories of the CNNs, the wide ResNets and the three baseline workloads."""
    precision = select_fastest_precision(is_wide=is_full)
    cnn_settings = replace(table2.PRESETS["paper" if is_full else "smoke"], precision=precision)
    wrn_settings = replace(table4.PRESETS["short" if is_full else "smoke"], precision=precision)
    wrn_settings = replace(wrn_settings, train_size=min(wrn_settings.train_size or 10_000, 10_000))
    if not is_full:
        cnn_settings = replace(cnn_settings, epochs=4)
        wrn_settings = replace(wrn_settings, epochs=8, train_size=100)
    cnn_configurations = {
        method: table2.make_configuration(cnn_settings, method, augment=False)
        for method in ("bn", "kf6", "kf36")
    }
    cnn_configurations |= {
        "kf6_shuffled": replace(cnn_configurations["kf6"], balanced=False),
        "kf6_augmented": replace(cnn_configurations["kf6"], augment=True),
    }
    wrn_dataset = "cifar10" if is_full else "mnist_sample"
    wrn_configurations = {
        f"wrn_{method}": table4.make_configuration(wrn_settings, method, wrn_dataset)
        for method in ("bn", "kf")
    }
    padded_widths = tuple(width + -width % 32 for width in cnn_settings.size)
    torch_configurations = {
        "torch_compile": cnn_settings,
        "torch_compile_padded": replace(cnn_settings, size=padded_widths),
    }
    return [
        partial(workloads.make_table_workloads, cnn_configurations, data_directory),
        partial(workloads.make_table_workloads, wrn_configurations, data_directory),
        partial(workloads.make_default_keras_baseline, cnn_settings, data_directory),
        *(
            partial(workloads.make_torch_baseline, name, settings, data_directory, is_full)
            for name, settings in torch_configurations.items()
        ),
    ]


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "benchmarks", reads_data=True).parse_args(argv)
    factories = _make_factories(arguments.preset == "full", arguments.data_dir)
    timings = timing.run_benchmarks(factories, round_count=4)
    result = timing.report_timings(timings, timing.compute_pair_ratios(timings, _RATIO_PAIRS))
    record_result(arguments, "gpu_training", result)


if __name__ == "__main__":
    main()
