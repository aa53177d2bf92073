"""Command-line options, error handling, timing and result recording for every script."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from reproduce.common.provenance import write_result
from reproduce.common.results import ResultError

from threadpoolctl import threadpool_info

from kf_keras.data import DataError


class UsageError(Exception):
    """Command-line options conflict with each other or with the data."""


def make_argument_parser(
    description: str | None,
    directory_name: str | None,
    presets: Iterable[str] = ("full", "smoke"),
    reads_data: bool = False,
    parts: Collection[str] = (),
) -> argparse.ArgumentParser:
    """Return a parser with the options that the scripts have in common.

    Args:
        description: The text at the top of `--help`.
        directory_name: `--out` defaults to `runs/<directory_name>`, or to `None` without a name.
        presets: The choices of `--preset`. The first is the default.
        reads_data: Whether to add `--data-dir`.
        parts: The choices of `--parts`. If empty, that option is omitted.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    presets = list(presets)
    parser.add_argument(
        "--preset", choices=presets, default=presets[0], help="default: %(default)s"
    )
    output_directory = Path("runs", directory_name) if directory_name else None
    parser.add_argument(
        "--out",
        type=Path,
        default=output_directory,
        metavar="DIR",
        help=f"the output directory (default: {output_directory or 'under runs/'})",
    )
    if reads_data:
        parser.add_argument(
            "--data-dir", help="a directory of the publishers' files (default: $KF_KERAS_DATA)"
        )
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    return parser


def parse_positive_int(text: str) -> int:
    """Convert an option's `text` to an integer of at least 1, as an argparse `type`."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


@contextlib.contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exit with a one-line message, and no traceback, on invalid input or Ctrl-C.

    It works as a context manager and as a decorator.
    """
    try:
        yield
    except (DataError, ResultError, FloatingPointError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped.")


def time_call[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Call `function`, and return its result and the wall-clock time in seconds."""
    start_time = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start_time


def record_result(arguments: argparse.Namespace, name: str, result: dict[str, Any]) -> None:
    """Write `result` to `<--out>/<name>.json`, with the preset and the loaded BLAS libraries."""
    blas_descriptions = {
        f"{library['internal_api']} {library.get('architecture')} x {library['num_threads']}"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    path = arguments.out / f"{name}.json"
    write_result(path, result | {"preset": arguments.preset, "blas": sorted(blas_descriptions)})
    print(f"Wrote {path}")
