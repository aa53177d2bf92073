"""Measure the time and memory of three short commands, each in a new process.

The commands are `kf-keras --version`, a test with a stored calibration, and loading a fitted
`KFRegressor` to predict one row. With --baseline, an older clone is measured as well.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.processes import ResourceUsage
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.common.provenance import ROOT

import numpy as np


class _StartupPreset(NamedTuple):
    """The row counts of the inputs, and the number of runs of each command."""

    reference_rows: int
    data_rows: int
    training_rows: int
    repeat_count: int


_PRESETS = {
    "full": _StartupPreset(3000, 500, 2000, 2),
    "large": _StartupPreset(20_000, 2000, 2000, 1),  # Reading and encoding dominate the time.
    "smoke": _StartupPreset(400, 50, 60, 1),
}

# On Linux a child inherits the peak memory of its parent, so a small process starts each command.
_MEASURE_PROGRAM = """
import json, os, sys
from benchmarks.processes import measure_command
clone, *command = sys.argv[1:]
print(json.dumps(measure_command(command, clone, os.environ | {"PYTHONPATH": clone})))
"""
# Each of these programs takes the directory of the stored files as its first argument.
_FIT_PROGRAM = """
import pathlib, pickle, sys, numpy as np
from kf_keras.kernel_methods import KFRegressor
x = np.random.default_rng(0).normal(size=(int(sys.argv[2]), 8))
model = KFRegressor(n_steps=10, random_state=0).fit(x, np.sin(x[:, 0]) + x[:, 1])
pathlib.Path(sys.argv[1], "model.pickle").write_bytes(pickle.dumps(model))
"""
_CONVERT_PROGRAM = """
import pathlib, pickle, sys
model = pickle.loads(pathlib.Path(sys.argv[1], "model.pickle").read_bytes())
model.save(pathlib.Path(sys.argv[1], "model.npz"))
"""
_PREDICT_PROGRAM = """
import pathlib, pickle, sys
from kf_keras import kernel_methods
if hasattr(kernel_methods, "load_estimator"):
    model = kernel_methods.load_estimator(pathlib.Path(sys.argv[1], "model.npz"))
else:
    model = pickle.loads(pathlib.Path(sys.argv[1], "model.pickle").read_bytes())
print(model.predict([[0.5] * 8]))
"""


def _measure_in_clone(clone: Path, arguments: list[str]) -> ResourceUsage:
    """Run Python with `arguments` on the package in `clone`, and return its resource usage."""
    command = [sys.executable, "-c", _MEASURE_PROGRAM, str(clone), sys.executable, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return ResourceUsage(*json.loads(subprocess.check_output(command, cwd=ROOT, env=environment)))


def _make_commands(clone: Path, directory: Path) -> dict[str, list[str]]:
    """Return the Python arguments of each command for `clone`, on the files in `directory`."""
    project = tomllib.loads((clone / "pyproject.toml").read_text("utf-8"))["project"]
    module, function = project["scripts"]["kf-keras"].split(":")
    entry_point = ["-c", f"import sys; from {module} import {function}; sys.exit({function}())"]
    test_arguments = ["test", str(directory / "reference.csv"), str(directory / "data.csv")]
    test_arguments += ["--toys", "100", "--calibration", str(directory / "calibration.json")]
    return {
        "version": [*entry_point, "--version"],
        "stored_calibration": [*entry_point, *test_arguments],
        "load_and_predict": ["-c", _PREDICT_PROGRAM, str(directory)],
    }


def _write_stored_files(clone: Path, directory: Path, preset: _StartupPreset) -> None:
    """Write two samples of one distribution, and use `clone` to save a calibration and a model."""
    rng = np.random.default_rng(0)
    for name, row_count in (("reference", preset.reference_rows), ("data", preset.data_rows)):
        rows = rng.normal(size=(row_count, 4))
        np.savetxt(directory / f"{name}.csv", rows, delimiter=",", header="a,b,c,d", comments="")
    _measure_in_clone(clone, _make_commands(clone, directory)["stored_calibration"])
    _measure_in_clone(clone, ["-c", _FIT_PROGRAM, str(directory), str(preset.training_rows)])
    _measure_in_clone(ROOT, ["-c", _CONVERT_PROGRAM, str(directory)])


def _measure_clones(
    clones: dict[str, Path], preset: _StartupPreset
) -> dict[str, dict[str, list[ResourceUsage]]]:
    """Return the usage of each run, by clone and command. The clones are interleaved."""
    runs: dict[str, dict[str, list[ResourceUsage]]] = {name: {} for name in clones}
    with tempfile.TemporaryDirectory() as directory:
        # The older clone writes the files, because both clones can read its formats.
        _write_stored_files(clones.get("baseline", ROOT), Path(directory), preset)
        commands = {name: _make_commands(clone, Path(directory)) for name, clone in clones.items()}
        for command_name in list(commands["current"]) * preset.repeat_count:
            for name, clone in clones.items():
                usage = _measure_in_clone(clone, commands[name][command_name])
                runs[name].setdefault(command_name, []).append(usage)
                print(name, command_name, usage, flush=True)
    return runs


def _compute_medians(usages: list[ResourceUsage]) -> dict[str, float]:
    return {
        field: statistics.median(getattr(usage, field) for usage in usages)
        for field in ResourceUsage._fields
    }


def _parse_clone(text: str) -> Path:
    if not Path(text, "pyproject.toml").is_file():
        raise argparse.ArgumentTypeError(f"must be a clone of this repository. Received: {text}")
    return Path(text).resolve()


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "benchmarks", _PRESETS)
    parser.add_argument(
        "--baseline", type=_parse_clone, metavar="DIR", help="an older clone to compare with"
    )
    arguments = parser.parse_args(argv)
    preset = _PRESETS[arguments.preset]
    clones = {"current": ROOT} | ({"baseline": arguments.baseline} if arguments.baseline else {})
    runs = _measure_clones(clones, preset)
    medians = {
        name: {command: _compute_medians(usages) for command, usages in runs[name].items()}
        for name in clones
    }
    result: dict[str, Any] = {"sizes": preset._asdict(), "medians": medians, "runs": runs}
    if arguments.baseline:
        git_command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(git_command, cwd=arguments.baseline, text=True).strip()
        ratios = {
            command: {
                key: value / medians["baseline"][command][key] for key, value in usage.items()
            }
            for command, usage in medians["current"].items()
        }
        result |= {"baseline_commit": commit, "ratios": ratios}
    print(json.dumps({key: value for key, value in result.items() if key != "runs"}, indent=1))
    record_result(arguments, "startup_large" if arguments.preset == "large" else "startup", result)


if __name__ == "__main__":
    main()
