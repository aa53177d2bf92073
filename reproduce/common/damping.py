"""The stored runs of revision 1 of the KF loss that are also valid runs of revision 2.

The two revisions have the same gradient while mean(D), the mean squared distance between the
features of a batch, is at least 1. The files in `results/damping/` record its minimum.
"""

import functools
from typing import Any

from reproduce.common.provenance import RESULTS, read_result

_REVISION_1_THRESHOLD = 1.0


@functools.cache
def read_distance_measurements() -> dict[str, dict[str, Any]]:
    """Return the measurements of each configuration, by its runs' file name without the seed."""
    return {
        name: measurement
        for path in sorted((RESULTS / "damping").glob("*.json"))
        for name, measurement in read_result(f"damping/{path.stem}")["configurations"].items()
    }


def is_undamped(measurement: dict[str, Any]) -> bool:
    """Return whether mean(D) was at least 1 at each step of `measurement`."""
    return measurement["min_mean_distance"] >= _REVISION_1_THRESHOLD


def is_valid_for_revision_2(settings_digest: str) -> bool:
    """Return whether the revision 1 runs with `settings_digest` were measured to be undamped."""
    verdicts = [
        is_undamped(measurement)
        for name, measurement in read_distance_measurements().items()
        if name.endswith(f"-{settings_digest}")
    ]
    return bool(verdicts) and all(verdicts)
