"""Test with NPLM whether each data file follows the distribution of a reference file.

The command prints one line for each data file. The exit status is 0 if no file differs from the
reference, 3 if any file differs, and 2 if any file could not be read or tested.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import kf_keras
from kf_keras.cli.exit_status import EXIT_FAILED, INPUT_ERRORS

# With at least this many toys, a fit to their tail extrapolates p-values below 1 / (toys + 1).
_MIN_TOYS_FOR_TAIL_FIT = 100


def _add_sample_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference",
        type=Path,
        metavar="REFERENCE",
        help="the reference sample: a CSV, Excel, JSON, Parquet, Feather, NumPy, HDF5 or ROOT file",
    )
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA", help="the files to test")
    parser.add_argument(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="the columns to test, as names, indices or glob patterns (default: all reference "
        "columns except weights and variations)",
    )
    parser.add_argument(
        "--exclude", nargs="+", default=[], metavar="NAME", help="the columns not to test"
    )
    parser.add_argument(
        "--categorical",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the columns whose values are categories, even if they look like numbers or dates",
    )
    parser.add_argument(
        "--weight", metavar="COLUMN", help="the reference's weight column; weights may be negative"
    )
    parser.add_argument("--data-weight", metavar="COLUMN", help="the data files' weight column")
    parser.add_argument(
        "--expected",
        type=float,
        metavar="N",
        help="the expected event count; with it, the count is tested as well as the shape",
    )
    parser.add_argument(
        "--level",
        type=float,
        default=0.01,
        help="the significance level (false-positive rate) for each file (default: %(default)s)",
    )


def _add_nuisance_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "nuisances", "DOWN and UP are the variations at -1σ and +1σ. Each option may be repeated."
    )
    for option, value_names, help_text in (
        ("--rate", ("FRACTION",), "the relative uncertainty of --expected, such as 0.05"),
        ("--moved", ("COLUMN", "DOWN", "UP"), "a tested column, and two columns of its variations"),
        ("--reweighted", ("DOWN", "UP"), "two reference columns of varied weights"),
        ("--moved-files", ("DOWN", "UP"), "two files of the reference's rows, with varied values"),
        ("--reweighted-files", ("DOWN", "UP"), "two files with a varied --weight column"),
    ):
        metavar = ("NAME", *value_names)
        group.add_argument(
            option, nargs=len(metavar), action="append", default=[], metavar=metavar, help=help_text
        )


def _add_calibration_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("calibration")
    group.add_argument(
        "--toys",
        type=int,
        default=1000,
        metavar="N",
        help="the number of pseudo-experiments (default: %(default)s)",
    )
    group.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    group.add_argument(
        "--independent",
        action="store_true",
        help="assume independent rows: do not correct for autocorrelation or duplicates",
    )
    group.add_argument(
        "--sizes",
        type=int,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="the range of row counts to calibrate for (default: that of the data files)",
    )
    group.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="load the calibration from FILE if it exists, and otherwise save it there",
    )


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input files", "By default, each of these is detected.")
    group.add_argument("--key", help="the tree, group or worksheet to read, if a file has several")
    group.add_argument("--encoding", help="the code page of non-Unicode text, such as cp1250")
    group.add_argument(
        "--delimiter",
        type=lambda text: text.replace(r"\t", "\t"),
        metavar="CHARACTER",
        help=r"the field delimiter of text files, with \t for a tab",
    )
    group.add_argument(
        "--skip-lines", type=int, metavar="N", help="the number of lines before the header"
    )
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether the first row of a text file or a worksheet has the column names",
    )
    group.add_argument(
        "--empty-rows",
        choices=("keep", "skip"),
        help="whether a row of empty fields is an observation with missing values",
    )
    group.add_argument(
        "--decimal", choices=(".", ","), metavar="{.|,}", help="the decimal separator"
    )
    group.add_argument(
        "--date-order", choices=("day-first", "month-first"), help="how to read 01/02/2024"
    )
    group = parser.add_argument_group("output files")
    group.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")
    group.add_argument(
        "--plots", type=Path, metavar="FILE", help="write one page of plots: .png, .pdf or .svg"
    )


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser(prog="kf-keras")
    parser.add_argument("--version", action="version", version=kf_keras.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    test_parser = subparsers.add_parser(
        "test", description=__doc__, help="compare data files with a reference file"
    )
    _add_sample_arguments(test_parser)
    _add_nuisance_arguments(test_parser)
    _add_calibration_arguments(test_parser)
    _add_file_arguments(test_parser)
    return parser


def _check_options(options: argparse.Namespace) -> None:
    if not 0 < options.level < 1:
        raise ValueError(f"--level must be between 0 and 1. Received: --level={options.level}")
    if options.toys < min(_MIN_TOYS_FOR_TAIL_FIT, 1 / options.level - 1):
        raise ValueError(
            f"--toys is too small to give a p-value of --level={options.level} or less. "
            f"Received: --toys={options.toys}"
        )
    if options.expected is not None and options.sizes:
        raise ValueError(
            "--sizes applies to a shape-only test, and cannot be used with --expected."
        )
    if options.rate and options.expected is None:
        raise ValueError("--rate requires --expected, without which the count is not tested.")
    if options.delimiter is not None and len(options.delimiter.encode()) != 1:
        raise ValueError(
            f"--delimiter must be one ASCII character. Received: --delimiter={options.delimiter!r}"
        )
    if (options.skip_lines or 0) < 0:
        raise ValueError(
            f"--skip-lines must not be negative. Received: --skip-lines={options.skip_lines}"
        )
    if options.plots and options.plots.suffix not in (".png", ".pdf", ".svg"):
        raise ValueError(
            f"--plots must end in .png, .pdf or .svg. Received: --plots={options.plots}"
        )


def _check_output_paths(options: argparse.Namespace) -> None:
    """Check that each output is in an existing directory, and is not an input or another output."""
    variation_paths = [
        Path(file_name)
        for _, *file_names in options.moved_files + options.reweighted_files
        for file_name in file_names
    ]
    used_paths = {path.resolve() for path in (options.reference, *options.data, *variation_paths)}
    for output_path in filter(None, (options.calibration, options.json, options.plots)):
        if output_path.resolve() in used_paths:
            raise ValueError(
                f"{output_path} would be overwritten: it is also an input or another output."
            )
        if not output_path.parent.is_dir():
            raise ValueError(f"Cannot write {output_path}: its directory does not exist.")
        used_paths.add(output_path.resolve())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `kf-keras` command.

    Args:
        argv: The command-line arguments. By default, `sys.argv[1:]`.

    Returns:
        The exit status.

    Raises:
        SystemExit: `argv` has a usage error, `--help` or `--version`.
    """
    options = build_parser().parse_args(argv)
    try:
        _check_options(options)
        _check_output_paths(options)
        # Imported late, so that `--help`, `--version` and usage errors do not load NumPy.
        from kf_keras.cli.runner import run_tests

        return run_tests(options)
    except INPUT_ERRORS as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_FAILED
