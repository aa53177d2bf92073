"""Training progress: a callback counts the steps of each run, and one bar displays their sum."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from tqdm import tqdm

from kf_keras.utils.progress import get_progress_intervals

_TIMING_SAMPLE_COUNT = 3


class ProgressUpdate(NamedTuple):
    """The steps that a run completed since its previous update."""

    step_count: int
    seconds: float | None = None
    """The duration of those steps, or `None` if it may include compilation or evaluation."""


class TrainingStopped(Exception):
    """A stop was requested. The run's checkpoint holds the last complete epoch."""


class StepCounter(keras.callbacks.Callback):
    """Passes a run's steps to `report`, and raises `TrainingStopped` when `should_stop()`."""

    async_safe = True  # otherwise Keras waits for the device before each call

    def __init__(
        self, report: Callable[[ProgressUpdate], None], should_stop: Callable[[], bool]
    ) -> None:
        super().__init__()
        self.report, self.should_stop = report, should_stop
        self.total_step_count = self.epoch_step_count = 0
        self.last_update_time = 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch_step_count = 0
        self._check_stop_request()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now, step_count = time.perf_counter(), batch + 1 - self.epoch_step_count
        if step_count > 0:  # asynchronous calls may arrive out of order
            seconds = now - self.last_update_time if self.epoch_step_count else None
            self.report(ProgressUpdate(step_count, seconds))
            self.total_step_count += step_count
            self.epoch_step_count, self.last_update_time = batch + 1, now
        self._check_stop_request()

    def _check_stop_request(self) -> None:
        if self.should_stop():
            raise TrainingStopped


class TrainingProgressBar(tqdm):
    """Displays the steps of all runs. If `cpu_worker_count` > 0, it prints an early estimate."""

    def __init__(self, total: int, cpu_worker_count: int) -> None:
        super().__init__(total=total, unit="step", smoothing=0, **get_progress_intervals())
        self.cpu_worker_count = cpu_worker_count
        self.step_seconds: list[float] = []

    def apply_update(self, update: ProgressUpdate) -> None:
        """Advance the bar, and print the estimated duration after the first timed updates."""
        self.update(update.step_count)
        has_estimate = len(self.step_seconds) == _TIMING_SAMPLE_COUNT
        if has_estimate or not (self.cpu_worker_count and update.seconds):
            return
        self.step_seconds.append(update.seconds / update.step_count)
        if len(self.step_seconds) == _TIMING_SAMPLE_COUNT:
            seconds = statistics.median(self.step_seconds)
            duration = self.format_interval(seconds * self.total / self.cpu_worker_count)
            self.write(
                f"On this CPU a step takes {1000 * seconds:,.1f} ms, "
                f"so training takes about {duration}."
            )
