"""The output directory of `compare`, which holds the finished runs as versioned JSON files.

```text
comparison.json                     the data, the baseline and the options that all runs share
methods/<name>-<hash>/method.json   the model and the KF options of one method
methods/<name>-<hash>/seed-0.json   the scores of one run
```
"""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from filelock import FileLock

from kf_keras.comparison.accumulators import Scores
from kf_keras.comparison.descriptions import describe_experiment, describe_method
from kf_keras.comparison.fingerprints import iterate_differences
from kf_keras.comparison.runner import ExperimentConfig, MethodRunner, Run
from kf_keras.utils.atomic_write import write_atomically

FORMAT_NAME = "kf_keras.comparison"
FORMAT_VERSION = 1

_MAX_REPORTED_DIFFERENCES = 5
# The runs to which each description applies, relative to its directory.
_RUN_PATTERNS = {"comparison.json": "methods/*/seed-*.json", "method.json": "seed-*.json"}


class RunStore:
    """The stored runs of one comparison. No file is ever replaced.

    The descriptions are written with the first run that they describe, so a call that fails before
    then does not bind the directory to its settings.

    Args:
        directory: The output directory, which is created if necessary.
        config: The data and the options that all methods share.
        runners: The runner of each method by name.

    Raises:
        ValueError: The stored runs do not match `config` or `runners`, or a file is invalid.
        OSError: `directory` is not writable.
    """

    def __init__(
        self, directory: str | Path, config: ExperimentConfig, runners: Mapping[str, MethodRunner]
    ) -> None:
        self._directory = Path(directory).expanduser().absolute()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._shared_description = describe_experiment(config)
        self._method_descriptions = {
            name: describe_method(runner) for name, runner in runners.items()
        }
        # Processes that train different seeds may share the directory.
        self._lock = FileLock(self._directory / ".lock")
        with self._lock:
            for name in runners:
                self._check_descriptions(name)

    def load_run(self, name: str, seed: int) -> Run | None:
        """Return the stored run of the method `name`, or `None` if there is none for `seed`.

        Raises:
            ValueError: Its file is invalid.
        """
        if not (path := self._get_run_path(name, seed)).exists():
            return None
        with _read_file(path) as record:
            row_values = {
                score_name: np.array([float(value) for value in values])
                for score_name, values in record["row_values"].items()
            }
            values = {score_name: float(value) for score_name, value in record["scores"].items()}
            scores = Scores(values, row_values, record["units"])
            return Run(scores, float(record["seconds"]), record["includes_compilation"])

    def save_run(self, name: str, seed: int, run: Run) -> None:
        """Store a run of the method `name`, unless another process has stored that seed.

        Raises:
            ValueError: Another process has since stored a description that differs.
        """
        scores = run.scores
        record = {
            "method": name,
            "seed": seed,
            "keras_version": keras.__version__,
            "seconds": run.seconds,
            "includes_compilation": run.includes_compilation,
            "scores": {key: _encode_float(value) for key, value in scores.values.items()},
            "units": dict(scores.units),
            "row_values": {
                key: list(map(_encode_float, values.tolist()))
                for key, values in scores.row_values.items()
            },
        }
        with self._lock:
            self._check_descriptions(name)
            for path, description in self._get_descriptions(name).items():
                _create_file(path, {"description": description}, indent=1)
            _create_file(self._get_run_path(name, seed), record, indent=None)

    def _get_method_directory(self, name: str) -> Path:
        # The hash distinguishes names that differ only in case or punctuation.
        stem = re.sub(r"[^A-Za-z0-9]+", "_", str(name))[:40]
        name_hash = hashlib.sha256(str(name).encode()).hexdigest()[:8]
        return self._directory / "methods" / f"{stem}-{name_hash}"

    def _get_run_path(self, name: str, seed: int) -> Path:
        return self._get_method_directory(name) / f"seed-{seed}.json"

    def _get_descriptions(self, name: str) -> dict[Path, dict[str, Any]]:
        """Return the descriptions that apply to the runs of the method `name`, by path."""
        method_description = {f"methods[{name!r}]": self._method_descriptions[name]}
        return {
            self._directory / "comparison.json": self._shared_description,
            self._get_method_directory(name) / "method.json": method_description,
        }

    def _check_descriptions(self, name: str) -> None:
        for path, description in self._get_descriptions(name).items():
            if not path.exists():
                if any(path.parent.glob(_RUN_PATTERNS[path.name])):
                    raise ValueError(
                        f"The stored runs cannot be resumed without {path}, which is missing. "
                        "Restore it, or pass another `output_directory`."
                    )
                continue
            with _read_file(path) as record:
                differences = iterate_differences(record["description"], description, "")
                messages = list(itertools.islice(differences, _MAX_REPORTED_DIFFERENCES))
            if messages:
                remedy = "Pass" if path.parent == self._directory else "Rename the method, or pass"
                raise ValueError(
                    f"A resumed comparison must have the data, models and options of the runs in "
                    f"{self._directory}. {remedy} another "
                    f"`output_directory`. Received: {'; '.join(messages)}"
                )


def _encode_float(value: float) -> float | str:
    """Return `value`, or its string form if JSON has no number for it."""
    return value if math.isfinite(value) else str(value)


def _create_file(path: Path, record: Mapping[str, Any], indent: int | None) -> None:
    """Write `record` atomically with the format's header, unless `path` exists."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **record}
    with write_atomically(path) as file:
        file.write(json.dumps(content, indent=indent, allow_nan=False).encode())


@contextmanager
def _read_file(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the content of `path`. An error in parsing it, or in the context, names the file."""
    try:
        record = json.loads(path.read_bytes())
        header = record["format"], record["version"]
        if header != (FORMAT_NAME, FORMAT_VERSION):
            raise ValueError(f"its format is {header}, and not {FORMAT_NAME, FORMAT_VERSION}")
        yield record
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path} as a file of `compare` ({type(error).__name__}: {error}). It was "
            "not changed. Remove it, or pass another `output_directory`."
        ) from error
