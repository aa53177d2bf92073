"""Compare the time and memory with which `kf-keras test` and pandas read a large CSV file.

Each run is a new process. The command's run ends with the encoded reference, and pandas's run with
the frame of `read_csv`, in which dates and prices are still text. "pandas_typed" also converts
those and the categories, as the command does.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result
from reproduce.common.provenance import ROOT

import numpy as np
import pandas as pd


class _ReadingPreset(NamedTuple):
    """The size of each file, and the number of runs of each reader."""

    megabytes: float
    repeat_count: int


_PRESETS = {"full": _ReadingPreset(100, 2), "smoke": _ReadingPreset(0.2, 1)}
TABLE_NAMES = ("numeric", "mixed", "mixed_with_ids")
_TYPED_PANDAS_PROGRAM = """
import pandas
def read_typed_frame(path):
    frame = pandas.read_csv(path, dtype=dict.fromkeys(["city", "postcode", "id"], "category"))
    if "time" in frame:
        frame["time"] = pandas.to_datetime(frame["time"], format="ISO8601")
        frame["price"] = frame["price"].str.removeprefix("$").astype(float)
    return frame
"""
# The imports and the statement of each reader. Both first read a small file, to finish importing.
_READERS = {
    "pandas": ("import pandas", "pandas.read_csv(path)"),
    "pandas_typed": (_TYPED_PANDAS_PROGRAM, "read_typed_frame(path)"),
    "kf_keras": (
        "from kf_keras.cli import main, samples",
        "samples.SampleLoader(main.build_parser().parse_args(['test', path, path]))",
    ),
}
# Unlike `ru_maxrss`, Linux's VmHWM does not include the peak memory of the parent process.
_PROGRAM = """
import json, pathlib, re, sys, time
def get_peak_megabytes():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024 / 1e6
{imports}
for path in sys.argv[1:]:
    start_megabytes = get_peak_megabytes()
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    table = {statement}
print(json.dumps(dict(
    seconds=time.perf_counter() - start_time,
    cpu_seconds=time.process_time() - start_cpu_time,
    added_megabytes=get_peak_megabytes() - start_megabytes,
    process_cpu_seconds=time.process_time(),
    process_megabytes=get_peak_megabytes(),
)))
"""


def generate_table(name: str, row_count: int) -> pd.DataFrame:
    """Return `row_count` rows of the table `name`, which is one of `TABLE_NAMES`."""
    rng = np.random.default_rng(0)
    if name == "numeric":
        return pd.DataFrame(rng.normal(size=(row_count, 10))).add_prefix("x")
    ages = rng.integers(18, 90, row_count)
    table = pd.DataFrame(
        {
            "size": rng.normal(size=row_count),
            "weight": rng.lognormal(size=row_count).round(3),
            "age": pd.array(ages, "Int64"),
            "is_member": rng.random(row_count) < 0.3,
            "city": rng.choice(["Oslo", "Zürich", "São Paulo", "Rome, Italy"], row_count),
            "postcode": rng.choice([f"{code:05}" for code in range(0, 90_000, 90)], row_count),
            "time": np.datetime64("2024", "s") + rng.integers(30_000_000, size=row_count),
            "price": [f"${cents / 100:.2f}" for cents in rng.integers(20_000, size=row_count)],
        }
    )
    table.loc[rng.random(row_count) < 0.1, "age"] = None
    if name == "mixed_with_ids":
        table["id"] = [f"order-{index}" for index in rng.permutation(row_count)]
    return table


def write_files(name: str, megabytes: float, directory: Path) -> list[Path]:
    """Write a small and a large CSV file of the table `name`, and return their paths."""
    paths = [directory / f"{name}_small.csv", directory / f"{name}.csv"]
    generate_table(name, 1000).to_csv(paths[0], index=False)
    row_count = round(1000 * megabytes * 1e6 / paths[0].stat().st_size)
    generate_table(name, row_count).to_csv(paths[1], index=False)
    return paths


def measure_reader(reader_name: str, paths: list[Path]) -> dict[str, float]:
    """Read `paths` in a new process, and return the time and memory for the last one."""
    imports, statement = _READERS[reader_name]
    program = _PROGRAM.format(imports=imports, statement=statement)
    command = [sys.executable, "-c", program, *map(str, paths)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}))


def _measure_table(paths: list[Path], repeat_count: int) -> dict[str, Any]:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in _READERS}
    for reader_name in list(_READERS) * repeat_count:
        runs[reader_name].append(measure_reader(reader_name, paths))
    medians = {
        name: {key: statistics.median(run[key] for run in runs[name]) for key in runs[name][0]}
        for name in _READERS
    }
    return {"file_megabytes": paths[1].stat().st_size / 1e6, "medians": medians, "runs": runs}


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "benchmarks", _PRESETS)
    arguments = parser.parse_args(argv)
    preset, tables = _PRESETS[arguments.preset], {}
    for name in TABLE_NAMES:
        with tempfile.TemporaryDirectory() as directory:
            paths = write_files(name, preset.megabytes, Path(directory))
            tables[name] = _measure_table(paths, preset.repeat_count)
        print(name, json.dumps(tables[name]["medians"]), flush=True)
    record_result(arguments, "csv_reading", {"repeat_count": preset.repeat_count, "tables": tables})


if __name__ == "__main__":
    main()
