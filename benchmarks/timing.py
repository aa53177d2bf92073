"""Timing of training workloads: concurrent compilation, interleaved rounds and a loss check."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

from reproduce.common import workers
from reproduce.common.command import time_call

import keras

from kf_keras import backend


class Workload(NamedTuple):
    """A training loop to time.

    Attributes:
        train_round: Takes the index of a round, trains for `step_count` steps, synchronizes with
            the device, and returns the mean loss.
        step_count: The number of training steps in one round.
    """

    train_round: Callable[[int], float]
    step_count: int


WorkloadFactory = Callable[[], Mapping[str, Workload]]
"""Creates named workloads that share a process, and therefore the compiler's autotuning results."""

Timings = dict[str, dict[str, Any]]
"""The timing summary of each workload, by name, as it is written to a result file."""


class _RoundResult(NamedTuple):
    seconds: float
    loss: float


_process_workloads: dict[str, Workload] = {}


def _time_round(name: str, round_index: int) -> _RoundResult:
    loss, seconds = time_call(_process_workloads[name].train_round, round_index)
    return _RoundResult(seconds, loss)


def _warm_up_workloads(factory: WorkloadFactory) -> dict[str, tuple[int, _RoundResult]]:
    """Register the workloads of `factory` in this process and run round 0, which compiles them.

    Returns:
        The step count and the result of round 0, by workload name.
    """
    workloads = factory()
    _process_workloads.update(workloads)
    return {
        name: (workload.step_count, _time_round(name, 0)) for name, workload in workloads.items()
    }


def _summarize_rounds(name: str, step_count: int, rounds: Sequence[_RoundResult]) -> dict[str, Any]:
    """Return the timing summary of a workload. `rounds[0]` is the warm-up round."""
    warm_up, *timed_rounds = rounds
    last_loss = timed_rounds[-1].loss
    if not math.isfinite(last_loss) or last_loss >= warm_up.loss:
        raise RuntimeError(
            f"The loss of workload '{name}' must decrease for its timing to be valid. "
            f"Received: losses={[result.loss for result in rounds]}"
        )
    median_seconds = statistics.median(result.seconds for result in timed_rounds)
    return {
        "ms_per_step": round(1000 * median_seconds / step_count, 4),
        "rounds_ms": [round(1000 * result.seconds / step_count, 4) for result in timed_rounds],
        "steps_per_round": step_count,
        "compile_seconds": round(warm_up.seconds - median_seconds, 2),
        "first_and_last_loss": [round(warm_up.loss, 5), round(last_loss, 5)],
    }


def make_process_executors(executor_count: int) -> list[Executor]:
    """Create executors that run concurrently and share no library state.

    Args:
        executor_count: The number of executors.

    Returns:
        Executors that each spawn one new process.
    """
    return [ProcessPoolExecutor(1, workers.SPAWN_CONTEXT) for _ in range(executor_count)]


class WorkerGroups(contextlib.ExitStack):
    """Context manager that runs workloads in the worker processes that the table scripts use.

    The processes terminate when the context exits.
    """

    def start_group(self, factory: WorkloadFactory, worker_count: int) -> Workload:
        """Start parallel copies of a workload.

        The copies compile and run round 0 in this call, so `run_benchmarks` cannot measure their
        compilation time.

        Args:
            factory: Creates exactly one workload. It must be picklable.
            worker_count: The number of processes, which divide the cores among themselves.

        Returns:
            A workload whose step count is the sum over the copies.
        """
        group = [
            self.enter_context(workers.start_worker(index, worker_count))
            for index in range(worker_count)
        ]
        warm_ups = _call_on_workers(group, _warm_up_workloads, factory)[0]
        ((name, (step_count, warm_up)),) = warm_ups.items()

        def train_round(round_index: int) -> float:
            if round_index == 0:
                return warm_up.loss
            return _call_on_workers(group, _time_round, name, round_index)[0].loss

        return Workload(train_round, step_count * worker_count)


def _call_on_workers[T](
    group: Sequence[Executor], function: Callable[..., T], *arguments: Any
) -> list[T]:
    """Call `function(*arguments)` concurrently on all workers of `group`; return the results."""
    futures = [worker.submit(function, *arguments) for worker in group]
    return [future.result() for future in futures]


def run_benchmarks(factories: Sequence[WorkloadFactory], round_count: int) -> Timings:
    """Time workloads in interleaved rounds.

    The factories compile concurrently. After that, only one workload runs at a time.

    Args:
        factories: If there are several, each runs in a separate process and must be picklable.
        round_count: The number of timed rounds after the warm-up round.

    Returns:
        The timing summary of each workload, by name.

    Raises:
        RuntimeError: The last loss of a workload is not finite, or not below its first loss.
    """
    executors = (
        make_process_executors(len(factories)) if len(factories) > 1 else [ThreadPoolExecutor(1)]
    )
    futures = [
        executor.submit(_warm_up_workloads, factory)
        for executor, factory in zip(executors, factories, strict=True)
    ]
    executor_by_name: dict[str, Executor] = {}
    step_counts: dict[str, int] = {}
    rounds: dict[str, list[_RoundResult]] = {}
    for executor, future in zip(executors, futures, strict=True):
        for name, (step_count, warm_up) in future.result().items():
            executor_by_name[name] = executor
            step_counts[name] = step_count
            rounds[name] = [warm_up]
    for round_index in range(1, round_count + 1):
        for name, executor in executor_by_name.items():
            rounds[name].append(executor.submit(_time_round, name, round_index).result())
    for executor in executors:
        executor.shutdown()
    _process_workloads.clear()
    return {name: _summarize_rounds(name, step_counts[name], rounds[name]) for name in rounds}


def compute_time_ratio(timings: Timings, numerator: str, denominator: str) -> float:
    """Compute the ratio of two step times within each round, so that machine drift cancels.

    Args:
        timings: The result of `run_benchmarks`.
        numerator: The name of the workload whose time is divided.
        denominator: The name of the workload whose time is the divisor.

    Returns:
        The median of the ratios over the rounds.
    """
    pairs = zip(timings[numerator]["rounds_ms"], timings[denominator]["rounds_ms"], strict=True)
    ratios = (numerator_ms / denominator_ms for numerator_ms, denominator_ms in pairs)
    return round(statistics.median(ratios), 4)


def compute_pair_ratios(timings: Timings, pairs: Iterable[tuple[str, str]]) -> dict[str, float]:
    """Compute the time ratios of several pairs of workloads.

    Args:
        timings: The result of `run_benchmarks`.
        pairs: Workload names, as (numerator, denominator).

    Returns:
        Each ratio, under the key "numerator / denominator".
    """
    return {" / ".join(pair): compute_time_ratio(timings, *pair) for pair in pairs}


def report_timings(timings: Timings, ratios: Mapping[str, float]) -> dict[str, Any]:
    """Print the step times and their ratios.

    Args:
        timings: The result of `run_benchmarks`.
        ratios: Time ratios, by name.

    Returns:
        Both arguments under their keys in a result file.
    """
    print({name: summary["ms_per_step"] for name, summary in timings.items()}, ratios, sep="\n")
    return {"ratios": ratios, "contenders": timings}


def measure_peak_flops(matrix_size: int, dtype: str) -> float:
    """Measure the arithmetic throughput of the backend's device on one matrix product.

    Args:
        matrix_size: The matrices have shape (matrix_size, matrix_size).
        dtype: Their data type.

    Returns:
        Floating-point operations per second, in the fastest of ten calls.
    """
    matrix = keras.random.normal((matrix_size, matrix_size), dtype=dtype, seed=0)
    square_matrix = backend.jit_compile(lambda x: keras.ops.max(backend.matmul(x, x)))
    min_seconds = min(time_call(lambda: float(square_matrix(matrix)))[1] for _ in range(10))
    return 2 * matrix_size**3 / min_seconds
