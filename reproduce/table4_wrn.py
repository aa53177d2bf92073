"""Table 4 of Yoo and Owhadi: a Wide ResNet with dropout and KF, on Fashion-MNIST and CIFAR."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.hardware import select_fastest_precision
from reproduce.paper import overrides, table_command
from reproduce.paper.settings import Settings
from reproduce.paper.table4 import (
    DATASETS,
    DEFAULT_RUN_COUNTS,
    METHODS,
    PRESETS,
    TABLE,
    make_configuration,
)


def make_configurations(arguments: argparse.Namespace) -> list[Settings]:
    """Return the settings of each method and dataset that `arguments` select."""
    settings = PRESETS[arguments.preset]
    size = arguments.depth or settings.size[0], arguments.width or settings.size[1]
    settings = replace(
        settings,
        size=size,
        validation=arguments.validation,
        test_size=arguments.test_size or settings.test_size,
        epochs=arguments.epochs or settings.epochs,
        precision=arguments.precision
        or select_fastest_precision(is_wide=size[1] >= 4 or settings.preset == "cpu"),
    )
    methods = ["bn", "kf"] if overrides.has_overrides(arguments, DATASETS) else METHODS
    return [
        make_configuration(settings, method, dataset, arguments.code_weights)
        for dataset in arguments.datasets or DATASETS
        for method in arguments.methods or methods
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = table_command.make_argument_parser(TABLE, list(PRESETS), allows_several_datasets=True)
    parser.add_argument("--depth", type=int, choices=range(10, 101, 6), metavar="6N+4")
    parser.add_argument("--width", type=int, choices=range(1, 21), metavar="k")
    parser.add_argument(
        "--code-weights",
        action="store_true",
        help="use the smaller CIFAR-100 KF weights of the authors' code",
    )
    arguments = parser.parse_args(argv)
    preset, run_count = PRESETS[arguments.preset], DEFAULT_RUN_COUNTS[arguments.preset]
    table_command.run_table_command(
        TABLE, parser, arguments, make_configurations, preset, run_count
    )


if __name__ == "__main__":
    main()
