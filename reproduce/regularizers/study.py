"""Conversion of the stored runs of the study to one `Comparison` per task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from reproduce.common import results
from reproduce.common.method import OUTDATED_LOSS_MARK
from reproduce.common.report import describe_run_hardware
from reproduce.regularizers.methods import (
    StudyConfiguration,
    get_default_layer,
    list_baselines,
    make_kf_method,
)
from reproduce.regularizers.tasks import Task

import numpy as np

from kf_keras.comparison import Comparison, Run
from kf_keras.comparison.scores import Scores

RunsBySeed = Mapping[int, results.StoredRun]


def combine_kf_with_best_baseline(
    task: Task, stored_runs: Mapping[StudyConfiguration, RunsBySeed], seeds: Sequence[int]
) -> StudyConfiguration | None:
    """Combine KF with the baseline regularizer that has the lowest mean validation error.

    Args:
        task: The task whose baselines are compared.
        stored_runs: The finished runs, by configuration and seed.
        seeds: The seeds to average over.

    Returns:
        The combined configuration, or None if a baseline lacks a run for one of `seeds`.
    """
    errors = {}
    for baseline in list_baselines(task):
        runs = stored_runs.get(StudyConfiguration.from_task(task, baseline), {})
        if not runs.keys() >= set(seeds):
            return None
        errors[baseline] = np.mean([runs[seed].scores["validation_error"] for seed in seeds])
    best_baseline = min(errors, key=errors.__getitem__)
    method = make_kf_method(get_default_layer(task), baseline=best_baseline)
    return StudyConfiguration.from_task(task, method)


def _get_sort_key(configuration: StudyConfiguration) -> tuple[bool, bool, str, bool]:
    """Return a key that orders the methods: no regularizer, baselines, KF, KF with a baseline."""
    method = configuration.method
    title = configuration.title.removesuffix(f" {OUTDATED_LOSS_MARK}")
    return bool(method.kf_weights), bool(method.rival), title, configuration.has_outdated_loss


def _read_runs_by_task(directory: Path) -> dict[str, dict[str, RunsBySeed]]:
    """Return the runs in `directory` by task name, method title and seed, in report order."""
    runs_by_task: dict[str, dict[str, RunsBySeed]] = defaultdict(dict)
    stored_runs = results.read_runs_by_settings(directory, StudyConfiguration)
    for configuration in sorted(stored_runs, key=_get_sort_key):
        task_name = configuration.task.name + results.format_retired_settings(configuration.retired)
        title = configuration.title
        # Runs of different versions of the task, or of two earlier losses, have the same title.
        while title in runs_by_task[task_name]:
            title += "′"
        runs_by_task[task_name][title] = stored_runs[configuration]
    return runs_by_task


def _convert_stored_run(stored_run: results.StoredRun) -> Run:
    return Run(Scores(stored_run.scores, units={"error": "%"}), stored_run.scores["seconds"])


class Study:
    """All stored runs in a directory. Each task uses the seeds that all of its methods have.

    Args:
        directory: The directory of the result files, which is searched recursively.

    Attributes:
        comparisons: The paired comparison of the methods, by task name.

    Raises:
        ResultError: No task has an unregularized method, another method and a common seed.
    """

    def __init__(self, directory: Path) -> None:
        self.comparisons: dict[str, Comparison] = {}
        self._stored_runs: list[results.StoredRun] = []
        for task_name, runs_by_method in _read_runs_by_task(directory).items():
            seeds = sorted(set.intersection(*map(set, runs_by_method.values())))
            has_unregularized = next(iter(runs_by_method)).startswith("none")
            if not (seeds and has_unregularized and len(runs_by_method) > 1):
                continue
            paired_runs = {}
            for title, runs_by_seed in runs_by_method.items():
                stored_runs = [runs_by_seed[seed] for seed in seeds]
                self._stored_runs += stored_runs
                paired_runs[title] = list(map(_convert_stored_run, stored_runs))
            self.comparisons[task_name] = Comparison(paired_runs, "error")
        if not self.comparisons:
            raise results.ResultError(
                f"{directory} has no task with a seed that all of its methods have run. Run the "
                "script without --report, and copy the results of all shards into one directory."
            )

    def describe_hardware(self, task_prefix: str | tuple[str, ...] = "") -> str:
        """Describe the machines on which the runs were trained.

        Args:
            task_prefix: Selects the tasks whose names start with this prefix, or with one of these.

        Returns:
            The distinct combinations of hardware and backend.
        """
        return describe_run_hardware(
            run for run in self._stored_runs if run.settings.task.name.startswith(task_prefix)
        )
