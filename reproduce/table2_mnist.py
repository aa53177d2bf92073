"""Table 2 of Yoo and Owhadi: batch norm, dropout and KF on MNIST."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.hardware import select_fastest_precision
from reproduce.paper import overrides, table_command
from reproduce.paper.settings import Settings
from reproduce.paper.table2 import DEFAULT_RUN_COUNTS, PRESETS, TABLE, make_configuration

from kf_keras import data


def make_configurations(arguments: argparse.Namespace) -> list[Settings]:
    """Return the settings of each method and column that `arguments` select."""
    settings = PRESETS[arguments.preset]
    (dataset,) = arguments.datasets or [settings.dataset]
    exceeds_sample = (arguments.train_size or 0) > data.full_size("mnist_sample", "train")
    if not arguments.datasets and (arguments.data_dir or exceeds_sample):
        dataset = "mnist"
    if settings.preset == "quick" and dataset != "mnist_sample":
        settings = replace(settings, test_size=PRESETS["paper"].test_size)
    settings = replace(
        settings,
        validation=arguments.validation,
        test_size=arguments.test_size or settings.test_size,
        epochs=arguments.epochs or settings.epochs,
        schedule=arguments.rate or settings.schedule,
        precision=arguments.precision or select_fastest_precision(is_wide=settings.size[0] >= 32),
    )
    settings = overrides.select_dataset(settings, dataset)
    if overrides.has_overrides(arguments, TABLE.datasets):
        methods, columns = ["bn", "kf6"], ["augmented" if settings.preset == "fast" else "original"]
    elif settings.preset == "fast":
        methods, columns = ["kf6"], ["augmented"]
    else:
        methods, columns = list(TABLE.published), ["original", "augmented"]
    methods, columns = arguments.methods or methods, arguments.columns or columns
    return [
        make_configuration(settings, name, column == "augmented")
        for column in columns
        for name in methods
    ]


def make_argument_parser() -> argparse.ArgumentParser:
    """Return the parser of this script."""
    parser = table_command.make_argument_parser(TABLE, list(PRESETS))
    parser.add_argument(
        "--rate",
        choices=["text", "code"],
        help="the learning rate of the paper's text, or of its authors' code",
    )
    parser.add_argument("--columns", nargs="+", choices=["original", "augmented"])
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_argument_parser()
    arguments = parser.parse_args(argv)
    preset, run_count = PRESETS[arguments.preset], DEFAULT_RUN_COUNTS[arguments.preset]
    table_command.run_table_command(
        TABLE, parser, arguments, make_configurations, preset, run_count
    )


if __name__ == "__main__":
    main()
