"""The experiment runner, which trains the runs that an output directory does not have yet."""

import argparse
import contextlib
import itertools
import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from reproduce.common import command, workers
from reproduce.common.hardware import Hardware, detect_hardware
from reproduce.common.progress import (
    ProgressUpdate,
    StepCounter,
    TrainingProgressBar,
    TrainingStopped,
)
from reproduce.common.results import ResultError, get_run_path, read_runs_by_settings, write_run

import keras


class Experiment(Protocol):
    """One configuration, compiled for training with any seed.

    A configuration is a frozen dataclass with the attributes `label`, `steps` and `batch_size`.
    """

    def run(
        self, seed: int, checkpoint_path: Path, callbacks: Sequence[keras.callbacks.Callback]
    ) -> dict[str, Any]:
        """Train with `seed`, and return a record for JSON whose "scores" map names to numbers."""


type ExperimentFactory = Callable[[Any, Hardware], Experiment]


def _parse_seed(text: str) -> int:
    if not 0 <= int(text) < 2**30:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**30 - 1}, not {text}")
    return int(text)


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdigit() and count.isdigit() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"must be i/n with i from 0 to n - 1, not {text}")
    return int(index), int(count)


def _parse_deadline(text: str) -> float:
    """Convert a number of minutes from now to a value of `time.monotonic`."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, not {text}")
    return time.monotonic() + 60 * float(text)


def make_argument_parser(
    description: str | None, presets: Sequence[str]
) -> argparse.ArgumentParser:
    """Return a parser with the runner's options. The first of the `presets` is the default."""
    parser = command.make_argument_parser(description, None, presets, reads_data=True)
    parser.add_argument(
        "--runs",
        type=command.parse_positive_int,
        help="the number of seeds for each configuration; finished runs are reused",
    )
    parser.add_argument("--seed", type=_parse_seed, default=0, help="the first seed")
    parser.add_argument(
        "--shard",
        type=_parse_shard,
        default=(0, 1),
        metavar="i/n",
        help="train every n-th run, starting at index i",
    )
    parser.add_argument(
        "--jobs",
        type=command.parse_positive_int,
        help="the number of parallel runs on a CPU (default: one for each core)",
    )
    parser.add_argument(
        "--minutes",
        type=_parse_deadline,
        default=math.inf,
        dest="deadline",
        metavar="N",
        help="stop after N minutes and report; the same command resumes",
    )
    parser.add_argument(
        "--report", action="store_true", help="report all runs in --out, without training"
    )
    return parser


class _Job(NamedTuple):
    """One run to train, and the configurations that later jobs need."""

    configuration: Any
    seed: int
    pending_configurations: Collection[Any]


@dataclass
class _JobRunner:
    """Trains jobs in sequence, and caches each compiled experiment until its last job."""

    make_experiment: ExperimentFactory
    hardware: Hardware
    output_directory: Path
    report: Callable[[ProgressUpdate], None]
    should_stop: Callable[[], bool]
    experiments: dict[Any, Experiment] = field(default_factory=dict)

    def run_job(self, job: _Job) -> bool:
        """Train and write one run. Return `False` if it was stopped before its end."""
        # Each model traces its own step, which triggers TensorFlow's retracing warning.
        logging.getLogger("tensorflow").setLevel(logging.ERROR)
        configuration, seed, pending_configurations = job
        if configuration not in self.experiments:
            self.experiments[configuration] = self.make_experiment(configuration, self.hardware)
        experiment = self.experiments[configuration]
        for key in self.experiments.keys() - pending_configurations:
            del self.experiments[key]
        run_path = get_run_path(self.output_directory, configuration, seed)
        checkpoint_path = run_path.with_suffix(".checkpoint.npz")
        counter = StepCounter(self.report, self.should_stop)
        try:
            outcome = experiment.run(seed, checkpoint_path, [counter])
        except TrainingStopped:
            return False
        write_run(self.output_directory, configuration, seed, outcome)
        checkpoint_path.unlink(missing_ok=True)
        # A resumed run did not report the steps before its checkpoint.
        self.report(ProgressUpdate(configuration.steps - counter.total_step_count))
        return True


_worker_job_runner: list[_JobRunner] = []
"""Holds one element in a worker process, and none in the main process."""


def _initialize_worker(
    make_experiment: ExperimentFactory,
    hardware: Hardware,
    output_directory: Path,
    update_queue: Any,
    stop_event: Any,
) -> None:
    _worker_job_runner.append(
        _JobRunner(make_experiment, hardware, output_directory, update_queue.put, stop_event.is_set)
    )


def _run_job_in_worker(job: _Job) -> bool:
    return _worker_job_runner[0].run_job(job)


def _run_jobs_in_parallel(job_runner: _JobRunner, jobs: Iterator[_Job], worker_count: int) -> int:
    """Submit each of the `jobs` to the next idle worker, and return the number of finished runs."""
    update_queue, stop_event = workers.SPAWN_CONTEXT.SimpleQueue(), workers.SPAWN_CONTEXT.Event()
    initializer_and_arguments = (
        _initialize_worker,
        job_runner.make_experiment,
        job_runner.hardware,
        job_runner.output_directory,
        update_queue,
        stop_event,
    )
    workers_by_future: dict[Future[bool], Any] = {}
    finished_count = 0
    with contextlib.ExitStack() as stack:
        idle_workers = [
            stack.enter_context(
                workers.start_worker(index, worker_count, *initializer_and_arguments)
            )
            for index in range(worker_count)
        ]
        # After an error or Ctrl-C, the other workers stop at their next step.
        stack.callback(stop_event.set)
        while True:
            while idle_workers and (job := next(jobs, None)):
                worker = idle_workers.pop()
                workers_by_future[worker.submit(_run_job_in_worker, job)] = worker
            if not workers_by_future:
                return finished_count
            for future in wait(workers_by_future, timeout=0.2, return_when=FIRST_COMPLETED).done:
                idle_workers.append(workers_by_future.pop(future))
                finished_count += future.result()
            while not update_queue.empty():
                job_runner.report(update_queue.get())
            if job_runner.should_stop():
                stop_event.set()


def _find_missing_runs(
    planned_runs: Sequence[tuple[int, Any]], output_directory: Path, settings_class: type
) -> list[tuple[int, Any]]:
    """Return those pairs of seed and configuration that `output_directory` does not have."""
    stored_runs = read_runs_by_settings(output_directory, settings_class)
    missing_runs = [
        (seed, configuration)
        for seed, configuration in planned_runs
        if seed not in stored_runs.get(configuration, {})
    ]
    for seed, configuration in missing_runs:
        if (path := get_run_path(output_directory, configuration, seed)).exists():
            raise ResultError(f"A new run would overwrite {path}. Move or delete that file.")
    return missing_runs


def train_missing_runs(
    configurations: Sequence[Any],
    seeds: Sequence[int],
    output_directory: Path,
    make_experiment: ExperimentFactory,
    shard: tuple[int, int] = (0, 1),
    jobs: int | None = 1,
    deadline: float = math.inf,
) -> bool:
    """Train each configuration with each seed, unless that run is stored, and write it at once.

    Args:
        configurations: Instances of one settings dataclass.
        seeds: They form the outer loop, so that all configurations have a similar run count.
        output_directory: The directory of the result files.
        make_experiment: Called once for each configuration. Workers require it to be picklable.
        shard: (i, n) trains every n-th run, starting at index i.
        jobs: The number of parallel runs on a CPU. `None` is one for each core.
        deadline: When to stop, as a value of `time.monotonic`.

    Returns:
        Whether all runs are stored now.

    Raises:
        ResultError: The path of a missing run holds another file.
        SystemExit: The user pressed Ctrl-C, or a worker process was terminated.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    planned_runs = list(itertools.product(seeds, configurations))[shard[0] :: shard[1]]
    missing_runs = _find_missing_runs(planned_runs, output_directory, type(configurations[0]))
    stored_count = len(planned_runs) - len(missing_runs)
    print(f"{len(missing_runs)} runs to train, and {stored_count} found in {output_directory}.")
    if not missing_runs:
        return True

    hardware = detect_hardware(configurations[0].batch_size)
    worker_count = 1
    if not (hardware.has_gpu or hardware.devices):
        worker_count = min(jobs or workers.get_default_worker_count(), len(missing_runs))
    step_count = sum(configuration.steps for _, configuration in missing_runs)
    with TrainingProgressBar(step_count, 0 if hardware.has_gpu else worker_count) as bar:
        job_runner = _JobRunner(
            make_experiment,
            hardware,
            output_directory,
            report=bar.apply_update,
            should_stop=lambda: time.monotonic() > deadline,
        )

        def generate_jobs() -> Iterator[_Job]:
            for index, (seed, configuration) in enumerate(missing_runs):
                if job_runner.should_stop():
                    return
                bar.set_description(f"{configuration.label}, seed {seed}", refresh=False)
                yield _Job(configuration, seed, {key for _, key in missing_runs[index + 1 :]})

        try:
            if worker_count == 1:
                finished_count = sum(map(job_runner.run_job, generate_jobs()))
            else:
                finished_count = _run_jobs_in_parallel(job_runner, generate_jobs(), worker_count)
        except KeyboardInterrupt:
            sys.exit("Stopped. The same command resumes.")
        except BrokenProcessPool:
            sys.exit(
                "Error: A worker process was terminated, possibly for lack of memory. "
                "Resume with a smaller --jobs."
            )
    if remaining_count := len(missing_runs) - finished_count:
        print(f"Stopped by --minutes, with {remaining_count} runs left. The same command resumes.")
    return not remaining_count
