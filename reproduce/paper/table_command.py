"""The command line that Tables 2 and 4 share."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from reproduce.common import runner, workers
from reproduce.common.command import UsageError, exit_on_input_error, parse_positive_int
from reproduce.common.hardware import detect_hardware
from reproduce.paper import overrides
from reproduce.paper.datasets import load_run_data
from reproduce.paper.report import write_report
from reproduce.paper.settings import Settings
from reproduce.paper.tables import PaperTable
from reproduce.paper.training import PaperExperiment

_MIN_COMPARISON_RUNS = 5
_MIN_TEST_SIZE = 10
_MIN_STEPS = 500


def make_argument_parser(
    table: PaperTable, presets: Sequence[str], allows_several_datasets: bool = False
) -> argparse.ArgumentParser:
    """Return a parser with the options of both tables. The first of `presets` is the default."""
    parser = runner.make_argument_parser(table.title, presets)
    parser.add_argument(
        "--methods", nargs="+", choices=list(table.row_titles), help="default: the paper's"
    )
    parser.add_argument("--epochs", type=parse_positive_int)
    parser.add_argument(
        "--train-size", type=parse_positive_int, metavar="N", help="train on the first N images"
    )
    parser.add_argument(
        "--test-size",
        type=parse_positive_int,
        metavar="N",
        help="evaluate on the first N images of each test set",
    )
    parser.add_argument(
        "--validation",
        action="store_true",
        help="evaluate on held-out training images instead of the test set",
    )
    parser.add_argument(
        "--precision", choices=["float32", "mixed_bfloat16"], help="default: the fastest"
    )
    overrides.add_arguments(parser, table.layers, allows_several_datasets)
    return parser


def run_table_command(
    table: PaperTable,
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    make_configurations: Callable[[argparse.Namespace], Sequence[Settings]],
    preset: Settings,
    run_count: int,
) -> None:
    """Train the missing runs of `table`, and write its report.

    Args:
        table: The table to fill.
        parser: Reports invalid options.
        arguments: The parsed options.
        make_configurations: Returns the configurations for `arguments`, before the overrides.
        preset: The settings of `--preset`.
        run_count: The default of `--runs`.
    """
    output_directory = arguments.out or Path("runs", table.name)
    with exit_on_input_error():
        if arguments.report:
            return write_report(table, output_directory)
        try:
            configurations = [
                _apply_sizes(settings, arguments)
                for settings in overrides.apply_overrides(
                    make_configurations(arguments), arguments, table.layers
                )
            ]
        except UsageError as error:
            parser.error(str(error))
        if not arguments.epochs:
            configurations = [_extend_training(settings, preset) for settings in configurations]
        if overrides.has_overrides(arguments, table.datasets):
            run_count = max(run_count, 2 if arguments.preset == "smoke" else _MIN_COMPARISON_RUNS)
        for settings in configurations:
            load_run_data(settings, arguments.data_dir)  # fails on invalid data before any training
        if devices := detect_hardware(configurations[0].batch_size).devices:
            print(f"Mirroring over {len(devices)} devices, with synchronized batch norm.")
        runner.train_missing_runs(
            list(dict.fromkeys(configurations)),
            range(arguments.seed, arguments.seed + (arguments.runs or run_count)),
            output_directory,
            functools.partial(PaperExperiment, data_dir=arguments.data_dir),
            arguments.shard,
            arguments.jobs or workers.get_default_worker_count(configurations[0].peak_gigabytes),
            arguments.deadline,
        )
        if any(output_directory.rglob("*.json")):  # a shard may have had no run to train
            write_report(table, output_directory, configurations)
    if arguments.preset in ("quick", "smoke") and table.adapt_to(configurations).published:
        print(
            "This was a small-scale run, so its errors are not comparable with the paper's. "
            "To test the paper's claims on a CPU, or to repeat its experiment on a GPU:",
            *(f"  python reproduce/{table.script} --preset {name}" for name in ("cpu", "paper")),
            sep="\n",
        )
    return None


def _apply_sizes(settings: Settings, arguments: argparse.Namespace) -> Settings:
    """Return `settings` with `--train-size` and `--test-size`, checked against its dataset."""
    settings = replace(settings, test_size=arguments.test_size or settings.test_size)
    if not _MIN_TEST_SIZE <= settings.test_size <= settings.get_full_size("test"):
        raise UsageError(
            f"--test-size must be at least {_MIN_TEST_SIZE}, and {settings.dataset} has "
            f"{settings.get_full_size('test')} test images. Received: {settings.test_size}"
        )
    train_size = arguments.train_size or settings.train_size
    if not settings.batch_size <= train_size <= settings.max_train_size:
        raise UsageError(
            f"--train-size must be at least --batch-size, which is {settings.batch_size}, and "
            f"{settings.dataset} has {settings.max_train_size} images to train on. "
            f"Received: {train_size}"
        )
    return replace(settings, train_size=train_size)


def _extend_training(settings: Settings, preset: Settings) -> Settings:
    """Add epochs for a user's small file, on which `preset` would train for too few steps."""
    if not settings.file_sizes:
        return settings
    min_steps = min(_MIN_STEPS, preset.steps or _MIN_STEPS)  # 0 denotes a full dataset
    min_epochs = math.ceil(min_steps / settings.steps_per_epoch)
    return replace(settings, epochs=max(settings.epochs, min_epochs))
