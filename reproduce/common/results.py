"""The store of finished runs: one JSON file for each pair of settings and seed."""

import dataclasses
import hashlib
import json
import math
import sys
import typing
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from reproduce.common.damping import is_valid_for_revision_2
from reproduce.common.method import get_commit_loss_constants
from reproduce.common.provenance import write_result

FORMAT_NAME = "kf_keras run"
FORMAT_VERSION = 2

type RetiredSettings = tuple[tuple[str, Any], ...]
"""The type of a field `retired`, which receives the nonempty stored values of removed fields."""


def make_optional_field(default: Any) -> Any:
    """Return a settings field that a run's key omits at `default`, so stored keys stay valid."""
    return dataclasses.field(default=default, metadata={"is_optional": True})


def serialize_settings(settings: Any) -> Any:
    """Return the key of a run, for JSON: the compared fields, without unset optional ones."""
    if not dataclasses.is_dataclass(settings):
        return settings
    return {
        field.name: serialize_settings(value)
        for field in dataclasses.fields(settings)
        for value in [getattr(settings, field.name)]
        if field.compare and not (field.metadata.get("is_optional") and value == field.default)
    }


class ResultError(Exception):
    """A result file is missing, corrupt, or from another type of experiment."""


class StoredRun(NamedTuple):
    """One finished run, as read from its file."""

    settings: Any
    seed: int
    record: dict[str, Any]
    """The content of the file. Its "scores" map names to numbers."""

    @property
    def scores(self) -> dict[str, float]:
        return self.record["scores"]


def format_retired_settings(retired: RetiredSettings) -> str:
    """Return ", name value" for each retired setting, as a suffix for a label."""
    return "".join(f", {name} {value}" for name, value in retired)


def _compute_digest(serialized_settings: Any) -> str:
    return hashlib.sha256(json.dumps(serialized_settings).encode()).hexdigest()[:8]


def get_run_path(directory: Path, settings: Any, seed: int) -> Path:
    """Return the path of a run's file. Its name includes a digest of `settings`."""
    digest = _compute_digest(serialize_settings(settings))
    return directory / f"{settings.label}-{digest}-seed{seed}.json"


def write_run(directory: Path, settings: Any, seed: int, outcome: dict[str, Any]) -> None:
    """Write a run's file. `outcome` is the return value of `Experiment.run`."""
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "seed": seed}
    record = header | {"settings": serialize_settings(settings)} | outcome
    write_result(get_run_path(directory, settings, seed), record)


def read_run(path: Path, settings_class: type) -> StoredRun:
    """Read the run in `path`, whose settings are an instance of the dataclass `settings_class`.

    Raises:
        ResultError: The file is corrupt, or has another format or other settings.
    """
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != FORMAT_NAME or record["version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its format is {record['format']!r}, version {record['version']}")
        if not record["scores"] or not all(map(math.isfinite, record["scores"].values())):
            raise ValueError("its scores are not all finite numbers")
        if not {"hardware", "commit"} <= record["environment"].keys():
            raise ValueError("its environment lacks the hardware or the commit")
        settings = _deserialize_settings(_migrate_settings(record), settings_class)
        run = StoredRun(settings, int(record["seed"]), record)
        hash(run.settings)  # raises TypeError for a value that cannot be part of a key
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ResultError(f"{path} is not a result of this experiment ({error!r}).") from error
    return run


def _migrate_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `record`, with the latest loss constants that describe the run.

    Version 1 of the format did not store them. A run of revision 1 of the loss on which the
    gradient damping never acted becomes a run of revision 2.
    """
    settings = record["settings"]
    if "method" not in settings:
        return settings
    if record["version"] == 1:
        constants = get_commit_loss_constants(record["environment"]["commit"])
    else:
        constants = _deserialize_settings(settings["method"]["loss_constants"])
    if is_valid_for_revision_2(_compute_digest(settings)):
        constants = tuple(
            ("revision", 2) if pair == ("revision", 1) else pair for pair in constants
        )
    return settings | {"method": settings["method"] | {"loss_constants": constants}}


def _deserialize_settings(value: Any, value_type: Any = None) -> Any:
    """Convert JSON to hashable values: a dict to the dataclass `value_type`, a list to a tuple."""
    if not (dataclasses.is_dataclass(value_type) and isinstance(value_type, type)):
        return tuple(map(_deserialize_settings, value)) if isinstance(value, list) else value
    field_types = typing.get_type_hints(value_type)
    if "retired" in field_types:
        retired = [[name, item] for name, item in value.items() if name not in field_types and item]
        value = {"retired": retired} | {name: value[name] for name in value.keys() & field_types}
    return value_type(
        **{name: _deserialize_settings(item, field_types[name]) for name, item in value.items()}
    )


def read_runs_by_settings(directory: Path, settings_class: type) -> dict[Any, dict[int, StoredRun]]:
    """Read the runs in `directory` and its subdirectories, as {settings: {seed: run}}.

    Other JSON files are skipped, with a message. Only the first copy of a run is kept, so the
    output directories of several shards can be merged by copying them into one.
    """
    runs_by_settings: dict[Any, dict[int, StoredRun]] = defaultdict(dict)
    for path in sorted(directory.rglob("*.json")):
        try:
            run = read_run(path, settings_class)
        except ResultError as error:
            print(f"Skipped: {error}", file=sys.stderr)
        else:
            runs_by_settings[run.settings].setdefault(run.seed, run)
    return dict(runs_by_settings)
