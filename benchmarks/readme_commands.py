"""Time the two commands of the README, excluding installation: the quick table and the tests."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.instruction_sets import add_isa_argument, limit_instruction_set
from benchmarks.processes import measure_command
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.common.provenance import ROOT

_COMMANDS = {
    "table": "reproduce/table2_mnist.py --out {directory}",
    "tests": "-m pytest -n 2 --basetemp {directory}",
}
_SMOKE_OPTIONS = {
    "table": "--preset smoke --methods bn --columns original",
    "tests": "-n 0 tests/utils/test_atomic_write.py",
}


def _measure_part(part: str, preset: str, clone: Path, onednn_flag: str) -> dict[str, float]:
    """Time the command `part` in `clone`, with `TF_ENABLE_ONEDNN_OPTS` set to `onednn_flag`.

    `KF_KERAS_DATA` is cleared, so that the command uses no real datasets.
    """
    options = f"{_COMMANDS[part]} {_SMOKE_OPTIONS[part] if preset == 'smoke' else ''}".split()
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": onednn_flag, "KF_KERAS_DATA": ""}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *(option.format(directory=directory) for option in options)]
        usage = measure_command(command, clone, environment)
    return {name: round(getattr(usage, name), 1) for name in ("wall_seconds", "cpu_seconds")}


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "benchmarks", parts=list(_COMMANDS))
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="a second clone to time")
    add_isa_argument(parser)
    arguments = parser.parse_args(argv)
    limit_instruction_set(arguments.isa)
    configurations = {"current": (ROOT, os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1"))}
    if arguments.baseline:
        configurations["baseline without oneDNN"] = arguments.baseline, "0"
        configurations["baseline with oneDNN"] = arguments.baseline, "1"
    for part in arguments.parts:
        usages = {}
        for name, (clone, onednn_flag) in configurations.items():
            usages[name] = _measure_part(part, arguments.preset, clone, onednn_flag)
            print(part, name, usages[name])
            record_result(arguments, f"readme_{part}", {"isa": arguments.isa, "contenders": usages})


if __name__ == "__main__":
    main()
