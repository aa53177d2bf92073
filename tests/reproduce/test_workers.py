"""Runs in worker processes: equal results, and no orphan process after any termination."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from reproduce import table2_mnist
from reproduce.common import workers
from reproduce.common.results import read_runs_by_settings
from reproduce.paper import table4
from reproduce.paper.settings import Settings

import psutil
import pytest

from tests.forked_scripts import FORK_SERVER
from tests.support import start_python, wait_for_output

TWO_METHOD_OPTIONS = ["--preset", "smoke", "--methods", "do25", "kf6", "--columns", "original"]
LONG_RUN_OPTIONS = [*TWO_METHOD_OPTIONS, "--epochs", "100000", "--jobs", "2"]


def read_log_losses(directory):
    return {
        (settings, seed): run.scores["test_log_loss"]
        for settings, runs in read_runs_by_settings(directory, Settings).items()
        for seed, run in runs.items()
    }


def test_parallel_results_match_sequential_results(tmp_path):
    for jobs in "12":
        table2_mnist.main(
            [*TWO_METHOD_OPTIONS, "--runs", "2", "--jobs", jobs, "--out", str(tmp_path / jobs)]
        )
    assert len(read_log_losses(tmp_path / "1")) == 4
    assert read_log_losses(tmp_path / "2") == pytest.approx(
        read_log_losses(tmp_path / "1"), abs=2e-3
    )


def test_worker_count_is_limited_by_available_memory(monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(workers.joblib, "cpu_count", lambda **_: 16)
    for gigabytes, expected in {1: 1, 7: 3, 100: 16}.items():
        mock_memory = memory._replace(available=gigabytes * 2**30)
        monkeypatch.setattr(psutil, "virtual_memory", lambda mock_memory=mock_memory: mock_memory)
        assert workers.get_default_worker_count() == expected
    assert workers.get_default_worker_count(table4.PRESETS["paper"].peak_gigabytes) == 12


def wait_for_checkpoint(directory, is_running):
    while not list(directory.glob("*.checkpoint.npz")):
        assert is_running()
        time.sleep(0.1)


def test_workers_exit_when_parent_is_killed(tmp_path):
    script = start_python("reproduce/table2_mnist.py", *LONG_RUN_OPTIONS, "--out", tmp_path)
    wait_for_checkpoint(tmp_path, lambda: script.poll() is None)
    children = psutil.Process(script.pid).children()
    assert sum("spawn_main" in str(child.cmdline()) for child in children) == 2
    script.kill()
    # This returns only when every worker has closed the inherited output pipe.
    wait_for_output(script, -signal.SIGKILL)
    assert not list(tmp_path.glob("*.json"))


@pytest.fixture
def forked_workers(monkeypatch):
    """Fork the workers, which avoids importing Keras. The tests above cover spawned workers."""
    monkeypatch.setattr(workers, "SPAWN_CONTEXT", FORK_SERVER)


@pytest.fixture
def default_interrupt_handler():
    """Restore the SIGINT handler, which a shell disables for a background job."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("forked_workers", "default_interrupt_handler")
@pytest.mark.parametrize(
    ("target", "signal_number", "message"),
    [
        ("script", signal.SIGINT, "Stopped. The same command resumes."),
        ("worker", signal.SIGKILL, "A worker process was terminated"),
    ],
)
def test_signal_stops_script_and_all_workers(target, signal_number, message, tmp_path):
    finished = threading.Event()

    def send_signal():
        wait_for_checkpoint(tmp_path, lambda: not finished.is_set())
        children = multiprocessing.active_children()
        os.kill(os.getpid() if target == "script" else children[0].pid, signal_number)
        return len(children)

    with ThreadPoolExecutor(1) as executor:
        worker_count = executor.submit(send_signal)
        try:
            with pytest.raises(SystemExit, match=message):
                table2_mnist.main([*LONG_RUN_OPTIONS, "--out", str(tmp_path)])
        finally:
            finished.set()
    assert worker_count.result() == 2
    assert not multiprocessing.active_children()
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.usefixtures("forked_workers")
def test_time_limit_stops_all_workers(tmp_path, capsys):
    table2_mnist.main([*LONG_RUN_OPTIONS, "--minutes", "0.05", "--out", str(tmp_path)])
    assert "Stopped by --minutes, with 2 runs left" in capsys.readouterr().out
    assert not multiprocessing.active_children()
