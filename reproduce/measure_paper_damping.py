"""Find the stored KF runs of Tables 2 and 4 on which the damping of KF's gradient acted.

Revisions 1 and 2 of the KF loss have the same gradient while mean(D), the mean squared distance
between the features of a batch, is at least 1. This script repeats seed 0 of each stored
configuration, and records the minimum of mean(D) in each epoch.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import command
from reproduce.common.hardware import detect_hardware, select_fastest_precision
from reproduce.common.provenance import RESULTS
from reproduce.common.results import read_run
from reproduce.paper.distances import measure_min_distances
from reproduce.paper.settings import Settings
from reproduce.paper.training import PaperExperiment


def measure_configuration(
    settings: Settings, max_step_count: float, data_directory: str | None
) -> dict[str, Any]:
    """Return the record of seed 0 of `settings`, trained in this machine's fastest precision."""
    settings = replace(settings, precision=select_fastest_precision(is_wide=True))
    experiment = PaperExperiment(settings, detect_hardware(settings.batch_size), data_directory)
    minima = measure_min_distances(experiment, 0, max_step_count)
    return {
        "seed": 0,
        "precision": settings.precision,
        "min_mean_distance": min(map(min, minima.values())),
        "measured_steps": int(experiment.model.optimizer.iterations.numpy()),
        "total_steps": settings.steps,
        "epoch_minima": minima,
    }


@command.exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Write one result file for each configuration, with the command-line arguments `argv`."""
    parser = command.make_argument_parser(__doc__, "damping", ["full"], reads_data=True)
    parser.add_argument(
        "paths", nargs="*", type=Path, help="files of runs (default: seed 0 of Tables 2 and 4)"
    )
    parser.add_argument(
        "--steps",
        type=command.parse_positive_int,
        default=math.inf,
        metavar="N",
        help="stop after the epoch in which KF has trained for N steps (default: no limit)",
    )
    arguments = parser.parse_args(argv)
    for path in arguments.paths or sorted(RESULTS.glob("table[24]/*-seed0.json")):
        settings, name = read_run(path, Settings).settings, path.name.rpartition("-seed")[0]
        if "revision" not in dict(settings.method.loss_constants):
            print(f"Skipped {path}, which has no KF loss with a revision number.")
            continue
        record = measure_configuration(settings, arguments.steps, arguments.data_dir)
        print(f"{name}: minimum mean(D) {record['min_mean_distance']:.3g}")
        command.record_result(arguments, name, {"configurations": {name: record}})


if __name__ == "__main__":
    main()
