"""Find the stored KF runs of the regularizer study on which the damping of KF's gradient acted.

Revisions 1 and 2 of the KF loss have the same gradient while mean(D), the mean squared distance
between the features of a batch, is at least 1. This script repeats the start of each stored run
of revision 1, and records mean(D) at each step. Set KERAS_BACKEND to that of the stored runs.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import command
from reproduce.common.hardware import detect_hardware
from reproduce.common.progress import TrainingStopped
from reproduce.common.provenance import RESULTS
from reproduce.common.results import StoredRun, read_run
from reproduce.regularizers.experiment import RegularizerExperiment
from reproduce.regularizers.methods import StudyConfiguration
from reproduce.regularizers.tasks import TASK_PREFIXES

import keras

from kf_keras import backend
from kf_keras.regularization.gradient_bound import GRADIENT_DAMPING_THRESHOLD

# The maximum number of steps of the first seed, and of each other seed.
_MAX_STEP_COUNTS = {"full": (50, 3), "smoke": (2, 1)}


class _DistanceRecorder(keras.callbacks.Callback):
    """Records each step's mean(D), until one is below the threshold or `max_step_count` is met."""

    def __init__(self, max_step_count: int) -> None:
        super().__init__()
        self.max_step_count = max_step_count
        self.distances: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        kf_logs = self.model.kf_logs
        self.distances.append(kf_logs.read_statistics().mean_distance_total.item())
        kf_logs.reset_state()
        is_damped = self.distances[-1] < GRADIENT_DAMPING_THRESHOLD
        if is_damped or len(self.distances) == self.max_step_count:
            raise TrainingStopped


def measure_distances(
    experiment: RegularizerExperiment, seed: int, max_step_count: int
) -> list[float]:
    """Train with `seed`, and return mean(D) of each step.

    Training stops after `max_step_count` steps, or when mean(D) is below the damping threshold.
    """
    recorder = _DistanceRecorder(max_step_count)
    with contextlib.suppress(TrainingStopped):
        experiment.method_runner.run(seed, [recorder])
    return recorder.distances


def _read_revision_1_runs(directory: Path, task_prefix: str) -> dict[str, list[StoredRun]]:
    """Return the runs of the current backend, by their file name without the seed."""
    runs_by_name = defaultdict(list)
    for path in sorted(directory.glob(f"{task_prefix}*.json")):
        run = read_run(path, StudyConfiguration)
        is_revision_1 = ["revision", 1] in run.record["settings"]["method"]["loss_constants"]
        if is_revision_1 and run.record["environment"]["backend"] == backend.NAME:
            runs_by_name[path.name.rpartition("-seed")[0]].append(run)
    return runs_by_name


def measure_configuration(
    runs: Sequence[StoredRun], max_step_counts: tuple[int, int], data_directory: str | None
) -> dict[str, Any]:
    """Repeat the `runs` of one configuration, until mean(D) first falls below the threshold.

    Args:
        runs: The stored runs, one for each seed.
        max_step_counts: The step limit of the first run, and of each other run. The first run of
            a tabular task has no limit.
        data_directory: The directory of the data files, or None for the default.

    Returns:
        The minimum of mean(D), and for each repeated seed its step count and its first, minimum
        and last mean(D).
    """
    configuration = runs[0].settings
    hardware = detect_hardware(configuration.batch_size)
    experiment = RegularizerExperiment(configuration, hardware, data_directory)
    max_step_count = configuration.steps if configuration.task.is_tabular else max_step_counts[0]
    summaries = {}
    for run in runs:
        distances = measure_distances(experiment, run.seed, max_step_count)
        summaries[run.seed] = {
            "steps": len(distances),
            "first": distances[0],
            "min": min(distances),
            "last": distances[-1],
        }
        if min(distances) < GRADIENT_DAMPING_THRESHOLD:
            break
        max_step_count = max_step_counts[1]
    return {
        "task": configuration.task.name,
        "min_mean_distance": min(summary["min"] for summary in summaries.values()),
        "measured_steps": summaries[runs[0].seed]["steps"],
        "total_steps": configuration.steps,
        "seeds": summaries,
    }


@command.exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Write one result file for each value of --tasks, with the command-line arguments `argv`."""
    parser = command.make_argument_parser(__doc__, "damping", reads_data=True)
    parser.add_argument(
        "--tasks", nargs="+", default=TASK_PREFIXES, help="prefixes of task names (default: all)"
    )
    arguments = parser.parse_args(argv)
    runs_by_prefix = {
        prefix: runs_by_name
        for prefix in arguments.tasks
        if (runs_by_name := _read_revision_1_runs(RESULTS / "regularizers", prefix))
    }
    if not runs_by_prefix:
        parser.error(
            f"--tasks must match a task with runs of revision 1 on {backend.NAME}. "
            f"Received: --tasks {' '.join(arguments.tasks)}"
        )
    max_step_counts = _MAX_STEP_COUNTS[arguments.preset]
    for prefix, runs_by_name in runs_by_prefix.items():
        measurements = {}
        for name, runs in runs_by_name.items():
            measurements[name] = measure_configuration(runs, max_step_counts, arguments.data_dir)
            print(f"{name}: minimum mean(D) {measurements[name]['min_mean_distance']:.3g}")
        command.record_result(arguments, prefix, {"configurations": measurements})


if __name__ == "__main__":
    main()
