"""Measurement of the time and memory usage of processes."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class ResourceUsage(NamedTuple):
    """The resource usage of a process and of the child processes that it waited for.

    Attributes:
        wall_seconds: The elapsed time.
        cpu_seconds: The sum of user and system time.
        peak_megabytes: The peak resident set size of the largest process.
    """

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def get_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process, which never decreases."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES


def measure_command(
    arguments: Sequence[str | Path], directory: Path, environment: Mapping[str, str]
) -> ResourceUsage:
    """Run a command and measure its resource usage.

    Args:
        arguments: The program and its arguments.
        directory: The working directory.
        environment: All environment variables of the process.

    Returns:
        The usage of the process and of its child processes.

    Raises:
        RuntimeError: The exit status is not 0. The message contains the output of the command.
    """
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            arguments, cwd=directory, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(
                f"{arguments} exited with status {process.returncode}:\n{output.read()}"
            )
    peak_bytes = usage.ru_maxrss * _MAXRSS_UNIT_BYTES
    return ResourceUsage(wall_seconds, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)
