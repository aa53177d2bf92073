"""Run a script in a separate process, without importing Keras each time.

The fork server imports Keras once and runs no operation. So each child still initializes its own
backend runtime, and imports this project's modules itself.
"""

import multiprocessing
import os
import runpy
import sys

import psutil
import pytest

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["keras"])


def run_script(path, *arguments, directory, **environment):
    """Run `python path *arguments` in `directory`, require exit code 0, and return its output."""
    output_path = directory / "output.txt"
    argv = [str(argument) for argument in (path, *arguments)]
    process = FORK_SERVER.Process(
        target=_run_main, args=(argv, output_path, os.environ | environment)
    )
    process.start()
    process.join()
    output = output_path.read_text("utf-8")
    assert process.exitcode == 0, output
    return output


def run_pytest(*arguments, directory, **environment):
    """Run `pytest *arguments` as `run_script` runs a script."""
    path = f"{pytest.__path__[0]}/__main__.py"
    options = "-q", "-p", "no:cacheprovider", "--basetemp", directory / "pytest"
    return run_script(path, *options, *arguments, directory=directory, **environment)


def stop_fork_server():
    """Terminate and reap the server, so that `time pytest` includes its children's CPU time."""
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and "forkserver" in " ".join(child.cmdline()):
            child.terminate()
            child.wait()


def _run_main(argv, output_path, environment):
    with output_path.open("wb") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(output_path.parent)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
