"""Reading of selected columns from a file of any supported format."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kf_keras.tables import formats
from kf_keras.tables.categories import format_label
from kf_keras.tables.containers import RawColumn, check_column_count, extract_column
from kf_keras.tables.file_columns import (
    INDEX_REASON,
    FileColumn,
    OpenTable,
    ReadOptions,
    check_value_count,
)
from kf_keras.tables.schema import PANDAS_INDEX_PATTERN
from kf_keras.tables.text_file import COMPRESSION_SUFFIXES

type _Opener = Callable[[Path, ReadOptions, contextlib.ExitStack], OpenTable]

_OPENERS: dict[str, _Opener] = {
    **dict.fromkeys((".npy", ".npz"), formats.open_numpy),
    **dict.fromkeys((".parquet", ".pq", ".feather", ".arrow", ".ipc"), formats.open_arrow),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), formats.open_hdf5),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), formats.open_json),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), formats.open_workbook),
    ".root": formats.open_root,
}
_ITEM_PATTERN = re.compile(r"(.+)\[(\d+)\]")
_MAX_LISTED_COLUMNS = 30


class FileTable(NamedTuple):
    """The columns that were read from a file.

    Attributes:
        columns: The selected columns. The key of a column without a name is its index.
        extra_columns: The columns that were requested in addition, by their requested names.
        has_names: Whether the file names its columns.
        notes: What the reader skipped or assumed.
    """

    columns: dict[str, RawColumn]
    extra_columns: dict[str, RawColumn]
    has_names: bool
    notes: list[str]


def _select_opener(path: Path) -> _Opener:
    if path.is_dir():
        return formats.open_arrow
    is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
    if opener := _OPENERS.get(Path(path.stem if is_compressed else path).suffix.lower()):
        return opener
    from kf_keras.tables.delimited_text import open_delimited_text  # imports pandas

    return open_delimited_text


class _ColumnIndex:
    """Finds the columns of a file by name, by index or by pattern."""

    def __init__(self, columns: list[FileColumn]) -> None:
        self.keys = [column.name or str(index) for index, column in enumerate(columns)]
        self._columns = columns
        self._exact_indices: dict[str, list[int]] = {}
        self._folded_indices: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            self._exact_indices.setdefault(key, []).append(index)
            self._folded_indices.setdefault(format_label(key).casefold(), []).append(index)

    def _find_by_name(self, name: str) -> FileColumn | None:
        """Match the exact name, then the name in any case, then a zero-based index."""
        folded_name = format_label(name).casefold()
        indices = self._exact_indices.get(name) or self._folded_indices.get(folded_name, [])
        if len(indices) > 1:
            raise ValueError(f"the file has several columns named {name!r}")
        if not indices and name.isdecimal() and int(name) < len(self.keys):
            indices = [int(name)]
        return self._columns[indices[0]] if indices else None

    def find_columns(self, query: str, allow_pattern: bool = True) -> dict[str, FileColumn]:
        """Return the columns that match a name, an index, `name[item]` or a glob pattern."""
        if column := self._find_by_name(query):
            return {query: column}
        item = _ITEM_PATTERN.fullmatch(query)
        if item and (column := self._find_by_name(item[1])) and column.read_item:
            return {query: FileColumn(query, functools.partial(column.read_item, int(item[2])))}
        matches = [key for key in self.keys if fnmatch.fnmatch(key.casefold(), query.casefold())]
        if matches and allow_pattern:
            return {key: self.find_columns(key)[key] for key in matches}
        remainder = " and more" if len(self.keys) > _MAX_LISTED_COLUMNS else ""
        raise ValueError(
            f"the file has no column {query!r}. Available columns: "
            f"{self.keys[:_MAX_LISTED_COLUMNS]}{remainder}"
        )


def _select_columns(
    table: OpenTable,
    queries: Sequence[str] | None,
    excluded_queries: Sequence[str],
    extra_names: Sequence[str],
    is_typed: bool,
) -> tuple[dict[str, FileColumn], dict[str, FileColumn]]:
    """Return the selected and the extra columns, and add a note for those that are skipped."""
    index = _ColumnIndex(table.columns)
    extra_columns = {name: index.find_columns(name, False)[name] for name in extra_names}
    excluded_ids = {
        id(column) for query in excluded_queries for column in index.find_columns(query).values()
    }
    if queries is None:
        candidates = {
            key: index.find_columns(key)[key]  # rejects duplicate names
            for key, column in zip(index.keys, table.columns, strict=True)
            if id(column) not in excluded_ids
        }
    else:
        candidates = {
            key: column for query in queries for key, column in index.find_columns(query).items()
        }
    implicit_exclusions = set(map(id, extra_columns.values()))
    columns: dict[str, FileColumn] = {}
    skipped_keys: dict[str, list[str]] = {}
    explicit_keys = set(queries or ())
    for key, column in candidates.items():
        is_explicit = key in explicit_keys
        if id(column) in excluded_ids or (id(column) in implicit_exclusions and not is_explicit):
            continue
        is_named_index = column.skip_reason == INDEX_REASON and not _is_generated_name(key)
        if is_explicit or not column.skip_reason or (is_named_index and not is_typed):
            columns[key] = column
        elif not PANDAS_INDEX_PATTERN.match(key):
            skipped_keys.setdefault(column.skip_reason, []).append(key)
    for reason, keys in skipped_keys.items():
        table.notes.append(f"skipped {', '.join(map(repr, keys))}: {reason}")
    if not columns and not (extra_columns and queries == []):
        raise ValueError(f"no column is left to test. {'; '.join(table.notes)}".strip())
    return columns, extra_columns


def _is_generated_name(key: str) -> bool:
    return key == "0" or bool(PANDAS_INDEX_PATTERN.match(key))


def read_table(
    path: Path,
    options: ReadOptions,
    columns: Sequence[str] | None = None,
    *,
    exclude: Sequence[str] = (),
    extra_columns: Sequence[str] = (),
) -> FileTable:
    """Read a file in the format that its suffix indicates, by default as delimited text.

    Args:
        path: The file, or a directory of Parquet files.
        options: The settings that override what the readers detect.
        columns: The columns to read, each as a name, a zero-based index, `name[index]` for an item
            of a list, or a glob pattern. By default, all but row indices and columns of lists.
        exclude: The columns to omit, in the same forms.
        extra_columns: Further columns to read, such as weights. They are omitted from the selected
            columns unless `columns` names them.

    Returns:
        The columns, in the order and with the spelling of `columns`.

    Raises:
        ValueError: The file is unreadable, invalid or too large, it lacks a requested column, or
            the library for its format is not installed.
    """

    def read_column(key: str, column: FileColumn) -> RawColumn:
        raw_column = extract_column(column.read(), f"the column {key!r}", options.is_typed)
        return replace(raw_column, decimal=options.decimal, date_order=options.date_order)

    try:
        with contextlib.ExitStack() as stack:
            table = _select_opener(path)(path, options, stack)
            selections = _select_columns(table, columns, exclude, extra_columns, options.is_typed)
            check_column_count(len(selections[0]), "the file")
            check_value_count(table.row_count * len(selections[0]))
            selected_columns, additional_columns = (
                {key: read_column(key, column) for key, column in selection.items()}
                for selection in selections
            )
    except ImportError as error:
        raise ValueError(
            f"Reading {path} requires the optional dependency {error.name}: "
            'pip install "kf-keras[files]"'
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Cannot read {path} as {error.encoding} text; pass --encoding. "
            f"Received: {error.object[error.start : error.start + 8]!r}"
        ) from error
    except Exception as error:  # each library has its own exception types for a corrupt file
        raise ValueError(f"Cannot read {path}: {str(error).strip().rstrip('.')}.") from error
    has_names = any(column.name for column in table.columns)
    return FileTable(selected_columns, additional_columns, has_names, table.notes)
