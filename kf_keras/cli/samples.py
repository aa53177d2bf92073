"""Loading of the reference, the nuisances and the data that the command's options specify."""

import argparse
import operator
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kf_keras.tables.containers import RawColumn
from kf_keras.tables.file_columns import ReadOptions
from kf_keras.tables.readers import FileTable, read_table
from kf_keras.tables.schema import Columns
from kf_keras.tables.text_file import ENCODING_NOTE
from kf_keras.two_sample import Moved, Rate, Reweighted
from kf_keras.two_sample.calibration.serialization import has_typed_schema
from kf_keras.two_sample.reference.weights import read_weight_column

# The reason why each of these column types is tested only in part.
_LIMITED_TYPES = {
    "text": "nearly all values are distinct text, so only missing and repeated values are tested",
    "empty": "the reference has no values, so only the presence of values is tested",
}
_INCREASING_REASON = "the values increase with each row; --exclude omits times and row numbers"


class FileSample(NamedTuple):
    """The tested columns of a file, of n rows, and its optional row weights (n,)."""

    table: Columns
    weights: np.ndarray | None

    @property
    def size(self) -> int:
        """The number of rows with a nonzero weight."""
        return len(self.table) if self.weights is None else int(np.count_nonzero(self.weights))


def _get_weights(file_table: FileTable, name: str | None) -> Any:
    if name is None:
        return None
    column = file_table.extra_columns[name]
    return read_weight_column(name, column, len(column))


def _list_column_notes(table: Columns) -> list[str]:
    """Name the reference columns that are tested only in part, or that look like row numbers."""
    keys_by_reason: dict[str, list[str | int]] = {}
    for (key, type_name), column in zip(
        table.get_type_names().items(), table.values.T, strict=True
    ):
        if reason := _LIMITED_TYPES.get(type_name):
            keys_by_reason.setdefault(reason, []).append(key)
        elif type_name in ("number", "timestamp") and all(map(operator.lt, column, column[1:])):
            keys_by_reason.setdefault(_INCREASING_REASON, []).append(key)
    return [f"in {', '.join(map(repr, keys))}, {reason}" for reason, keys in keys_by_reason.items()]


class SampleLoader:
    """A loader that reads the reference on construction, and the other files on demand.

    Args:
        options: The parsed arguments of `kf-keras test`.

    Attributes:
        columns: The names of the tested columns. Without `--columns`, these are all columns of the
            reference except weights and variations.
        reference: The reference sample, which fixes the type of each column.
        notes: For each file name, what was skipped, assumed or only partly tested.

    Raises:
        ValueError: The reference is unreadable, lacks a requested column or has an invalid value.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.notes: dict[str, list[str]] = {}
        has_calibration = options.calibration and options.calibration.exists()
        is_typed = not has_calibration or has_typed_schema(options.calibration)
        self._read_options = ReadOptions(
            key=options.key,
            encoding=options.encoding,
            delimiter=options.delimiter,
            skip_lines=options.skip_lines,
            header=options.header,
            empty_rows=options.empty_rows or (None if is_typed else "skip"),
            decimal=options.decimal or (None if is_typed else "."),
            date_order=options.date_order,
            text_columns=options.categorical,
            is_typed=is_typed,
        )
        extra_names = [options.weight] if options.weight else []
        extra_names += [name for _, _, *variations in options.moved for name in variations]
        extra_names += [name for _, *variations in options.reweighted for name in variations]
        self._reference_file = self._read_file(
            options.reference, options.columns, extra_names, options.exclude
        )
        raw_columns = self._reference_file.columns
        if options.data_weight and not options.columns:
            for name in list(raw_columns):
                if name.casefold() == options.data_weight.casefold():
                    del raw_columns[name]
        self._declare_categories(raw_columns)
        table = Columns.from_table(raw_columns, str(options.reference), is_typed=is_typed)
        self.columns = list(raw_columns)
        self.reference = FileSample(table, _get_weights(self._reference_file, options.weight))
        text_columns = [
            name for name, labels in zip(self.columns, table.categories, strict=True) if labels
        ]
        self._read_options = replace(self._read_options, text_columns=text_columns)
        self.notes[str(options.reference)] += _list_column_notes(table)

    def _declare_categories(self, raw_columns: dict[str, RawColumn]) -> None:
        name_by_folded_name = {name.casefold(): name for name in raw_columns}
        for query in self._options.categorical:
            if (
                name := query if query in raw_columns else name_by_folded_name.get(query.casefold())
            ) is None:
                raise ValueError(
                    f"--categorical must name tested columns, of {list(raw_columns)}. "
                    f"Received: --categorical={query!r}"
                )
            raw_columns[name] = replace(raw_columns[name], is_categorical=True)

    def _read_file(
        self,
        path: Path,
        columns: list[str] | None,
        extra_columns: Sequence[str],
        exclude: Sequence[str] = (),
    ) -> FileTable:
        file_table = read_table(
            path,
            self._read_options,
            columns,
            exclude=exclude,
            extra_columns=extra_columns,
        )
        self.notes.setdefault(str(path), file_table.notes)
        return file_table

    def read_data(self, path: Path) -> FileSample:
        """Read a data file, and coerce it to the reference's schema.

        Args:
            path: The file.

        Returns:
            Its tested columns and its `--data-weight` column.

        Raises:
            ValueError: The file is unreadable, lacks one of those columns or has an invalid value.
        """
        weight_name = self._options.data_weight
        file_table = self._read_file(path, self.columns, [weight_name] if weight_name else [])
        table = self.reference.table.align_table(file_table.columns, str(path))
        self._check_encoding(path, table)
        return FileSample(table, _get_weights(file_table, weight_name))

    def _check_encoding(self, path: Path, table: Columns) -> None:
        """Reject a new category that a wrongly detected code page may have made of a known one."""
        notes = self.notes[str(path)] + self.notes[str(self._options.reference)]
        if not any(note.startswith(ENCODING_NOTE.partition("{")[0]) for note in notes):
            return
        for name, known_labels, labels in zip(
            self.columns, self.reference.table.categories, table.categories, strict=True
        ):
            label_by_mask = {
                label.encode("ascii", "replace"): label for label in known_labels or ()
            }
            for label in (labels or ())[len(known_labels or ()) :]:
                if known_label := label_by_mask.get(label.encode("ascii", "replace")):
                    raise ValueError(
                        f"Column {name!r} of `{path}` differs from the reference's {known_label!r} "
                        f"only in non-ASCII letters; pass --encoding. Received: {label!r}"
                    )

    def read_nuisances(self) -> dict[str, Any]:
        """Build the nuisances that the options specify.

        Several `--moved` options with the same name form one nuisance that shifts all their
        columns.

        Returns:
            The nuisances by name.

        Raises:
            ValueError: A column or a file is unreadable, two nuisances have the same name, or
                `--reweighted-files` is used without `--weight`.
        """
        options = self._options
        nuisances: list[tuple[str, Any]] = [
            (name, Rate(float(fraction))) for name, fraction in options.rate
        ]
        nuisances += self._read_moved_columns().items()
        for name, *column_names in options.reweighted:
            weights = [_get_weights(self._reference_file, column) for column in column_names]
            nuisances.append((name, Reweighted(*weights)))
        if options.reweighted_files and options.weight is None:
            raise ValueError("--reweighted-files requires --weight, the column to read.")
        moved_paths, reweighted_paths = (
            [path for _, *paths in file_options for path in paths]
            for file_options in (options.moved_files, options.reweighted_files)
        )
        files = {
            path: self._read_file(
                Path(path),
                self.columns if path in moved_paths else [],
                [options.weight] if path in reweighted_paths else [],
            )
            for path in dict.fromkeys(moved_paths + reweighted_paths)
        }
        for name, *paths in options.moved_files:
            nuisances.append((name, Moved(*(files[path].columns for path in paths))))
        for name, *paths in options.reweighted_files:
            weights = [_get_weights(files[path], options.weight) for path in paths]
            nuisances.append((name, Reweighted(*weights)))
        names = [name for name, _ in nuisances]
        if len(set(names)) < len(names):
            raise ValueError(f"Nuisance names must be unique. Received: names={names}")
        return dict(nuisances)

    def _read_moved_columns(self) -> dict[str, Moved]:
        """Build one nuisance for each distinct name among the `--moved` options."""
        table, variations = self._reference_file.columns, self._reference_file.extra_columns
        nuisances: dict[str, Moved] = {}
        for name, column, down_column, up_column in self._options.moved:
            if column not in table:
                raise ValueError(
                    f"The COLUMN of --moved must be one of {self.columns}. "
                    f"Received: COLUMN={column!r}"
                )
            nuisance = nuisances.setdefault(name, Moved(dict(table), dict(table)))
            nuisance.down[column] = variations[down_column]
            nuisance.up[column] = variations[up_column]
        return nuisances
