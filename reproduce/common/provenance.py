"""Reading and writing result files, which record the hardware, versions and commit of a run."""

import json
import os
import platform
import re
import subprocess
import sys
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import joblib

from kf_keras import backend
from kf_keras.utils.atomic_write import write_atomically

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "results"
_RECORDED_PACKAGES = (
    "keras",
    "keras-hub",
    "tensorflow",
    "jax",
    "torch",
    "numpy",
    "scipy",
    "scikit-learn",
    "falkon",
    *("catboost", "lightgbm", "pytabkit", "xrfm"),
)


def _read_command_output(*command: str) -> str:
    """Return the standard output of `command`, or "" if the program is not installed."""
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def _describe_processors() -> str:
    """Return the number and model of the GPUs, or else the CPU model and the usable cores."""
    if backend.has_gpu():
        query = "nvidia-smi", "--query-gpu=name", "--format=csv,noheader"
        gpu_names = _read_command_output(*query).splitlines()
        return f"{len(gpu_names)} x {gpu_names[0]}" if gpu_names else "GPU"
    match = re.search(r"Model name:\s*(.+)", _read_command_output("lscpu"))
    cpu_name = match[1] if match else platform.processor()
    core_count = joblib.cpu_count()  # respects the limits of a scheduler or a container
    return f"{cpu_name}, {core_count} core{'s' * (core_count > 1)}"


def _collect_environment() -> dict[str, Any]:
    """Return the hardware, backend, package versions, commit and date of this process.

    `KF_KERAS_COMMIT` overrides the commit, for a copy of the source without a git repository.
    """
    # Of two distributions with one name, Python imports the first on the path.
    distributions = reversed(list(metadata.distributions()))
    versions = {package.name.lower(): package.version for package in distributions}
    return {
        "hardware": _describe_processors(),
        "backend": backend.NAME,
        "versions": {"python": sys.version.split()[0]}
        | {name: versions[name] for name in _RECORDED_PACKAGES if name in versions},
        "commit": os.environ.get("KF_KERAS_COMMIT")
        or _read_command_output("git", "describe", "--always", "--dirty")
        or "unknown",
        "date": date.today().isoformat(),
    }


def read_result(name: str) -> dict[str, Any]:
    """Return the content of `results/<name>.json`."""
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def write_result(path: Path, result: dict[str, Any]) -> None:
    """Write `result` and the environment to `path` as JSON, atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    record = result | {"environment": _collect_environment()}
    with write_atomically(path) as file:
        file.write(json.dumps(record, indent=1).encode() + b"\n")
