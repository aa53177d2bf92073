"""Worker processes, each pinned to its own subset of the CPU cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import joblib
import psutil
from threadpoolctl import threadpool_limits

from kf_keras import backend

SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # TensorFlow and JAX deadlock after a fork


def get_default_worker_count(gigabytes_per_worker: float = 2.0) -> int:
    """Return the number of physical cores, or fewer if the available memory is insufficient."""
    max_count = int(psutil.virtual_memory().available / 2**30 / gigabytes_per_worker)
    return max(1, min(joblib.cpu_count(only_physical_cores=True), max_count))


def start_worker(
    index: int, worker_count: int, initializer: Callable[..., None] | None = None, *args: Any
) -> ProcessPoolExecutor:
    """Return an executor with one process, which calls `initializer(*args)` before any task.

    The process is pinned to every `worker_count`-th core, starting at `index`.
    """
    return ProcessPoolExecutor(
        1,
        SPAWN_CONTEXT,
        initializer=_configure_process,
        initargs=(index, worker_count, initializer, args),
    )


def _configure_process(
    index: int, worker_count: int, initializer: Callable[..., None] | None, args: Any
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    thread_count = max(1, joblib.cpu_count() // worker_count)
    if hasattr(os, "sched_setaffinity"):  # Linux only
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[index::worker_count] or cores)
    if "OMP_NUM_THREADS" not in os.environ:
        threadpool_limits(thread_count)
    backend.limit_threads(thread_count)
    if initializer:
        initializer(*args)


def _exit_with_parent() -> None:
    """Exit when the parent process ends, so that no orphan writes to the output directory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
