"""Progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

ProgressCallback = Callable[[int], Any]
"""A callback that receives the number of work units completed since its previous call."""


@contextmanager
def make_progress_bar(
    label: str, unit: str, total: int | None, verbose: bool | None
) -> Iterator[ProgressCallback]:
    """Display a progress bar within the context.

    Args:
        label: The text before the bar.
        unit: The name of one unit of work.
        total: The total number of units, or `None` if it is unknown.
        verbose: Whether to display the bar. With `None`, it is displayed only on a terminal, after
            a delay of two seconds.

    Yields:
        A callback that advances the bar.
    """
    with tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        disable=None if verbose is None else not verbose,
        delay=0 if verbose else 2,
        leave=False,
    ) as progress_bar:
        yield progress_bar.update


def get_progress_intervals() -> dict[str, float]:
    """Return the refresh intervals for the progress bar of a long job.

    Returns:
        The `mininterval` and `maxinterval` arguments of `tqdm`, in seconds. The minimum is short on
        a terminal, and long in a log file, where each refresh adds output.
    """
    return {"mininterval": 0.2 if sys.stderr.isatty() else 30, "maxinterval": 60}
