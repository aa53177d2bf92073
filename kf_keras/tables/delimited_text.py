"""The reader of delimited text. CleverCSV finds the delimiter, and pandas parses the file."""

import contextlib
import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from clevercsv import Detector

from kf_keras.tables.coercion import ParsedColumn
from kf_keras.tables.containers import RawColumn
from kf_keras.tables.file_columns import OpenTable, ReadOptions
from kf_keras.tables.layout import SAMPLE_ROW_COUNT, assemble_table, find_layout
from kf_keras.tables.text_file import read_text_bytes
from kf_keras.tables.text_values import MISSING_LABELS

_FILLED, _EMPTY, _BLANK = range(3)  # a row with content, with empty fields, or without fields
_DELIMITERS = ",;\t|"
_MAX_DIALECT_CHARACTERS = 5000
_MAX_SAMPLED_FIELDS = 20_000
_NUMBER_MARKERS = MISSING_LABELS | {"-", "-nan"}
_ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")
_ZONE_PATTERN = re.compile(r":\d\d[-+Z]|\.\d+[-+Z]")
# pandas would convert these, and lose their spelling.
_CONVERTIBLE_PATTERN = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false|[-+]?inf.*", re.IGNORECASE)
# For each decimal separator, the numbers that pandas parses without loss: "007" is not one.
_NUMBER_PATTERNS = {
    decimal: re.compile(rf"[-+]?(0|[1-9]\d*)([{decimal}]\d+)?([eE][-+]?\d+)?") for decimal in ".,"
}


def _detect_delimiter(lines: Sequence[str]) -> str:
    line_count = max(2, _MAX_DIALECT_CHARACTERS * len(lines) // max(1, sum(map(len, lines))))
    sample = "".join(lines[:line_count])
    # With the space as a candidate, CleverCSV splits "New York" and "2024-01-31 10:00".
    rows = [line.split() for line in lines if line.strip()][-2:]
    is_spaced = all(len(row) > 1 and any(map(_NUMBER_PATTERNS["."].fullmatch, row)) for row in rows)
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in "".join(lines[-20:])]
    if not candidates:
        return " " if is_spaced else ","
    if (dialect := Detector().detect(sample, delimiters=candidates)) is None:
        raise ValueError(f"its delimiter may be any of {candidates}; pass --delimiter")
    return dialect.delimiter or ","


def _split_rows(lines: Iterator[str], delimiter: str) -> Any:
    """Return a `csv.reader` that splits `lines` as pandas does."""
    lines = map(str.strip, lines) if delimiter == " " else lines
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _classify_rows(rows: Any, width: int, first_line_number: int) -> np.ndarray:
    """Return `_FILLED`, `_EMPTY` or `_BLANK` for each row. Reject short rows, which pandas pads."""
    states = []
    for row in rows:
        if not "".join(row).strip(" \t\x1a") and (width > 1 or not row):  # a lone "" is a value
            states.append(_BLANK if len(row) < 2 <= width else _EMPTY)
        elif len(row) >= width:
            states.append(_FILLED)
        else:
            raise ValueError(
                f"each row must have {width} fields; correct the row, or check --delimiter and "
                f"--skip-lines. Received: {row[:5]} in line {first_line_number + rows.line_num}"
            )
    return np.array(states, np.int8)


def _convert_series(series: pd.Series, is_iso: bool, decimal: str | None) -> RawColumn:
    if series.dtype.kind in "iuf":
        return RawColumn(series.to_numpy(), written_decimal=decimal)
    if is_iso:
        time_zone = "UTC" if _ZONE_PATTERN.search(str(series[series.first_valid_index()])) else None
        with contextlib.suppress(pa.ArrowException):  # coercion parses the other spellings
            return RawColumn(np.asarray(pa.array(series).cast(pa.timestamp("us", time_zone))))
    codes, values = pd.factorize(series)
    return RawColumn(codes.astype(np.int32), values.tolist())


def _select_parsers(
    samples: list[list[str]], names: Sequence[str], options: ReadOptions
) -> tuple[str | None, set[int], set[int]]:
    """Find the columns that pandas can convert, given the first fields of each.

    Returns:
        The decimal separator if it is known, and the indices of numbers and of ISO timestamps.
    """
    parsed_columns = (ParsedColumn.from_column(RawColumn.from_values(sample)) for sample in samples)
    decimals = (
        {options.decimal}
        if options.decimal
        else (set().union(*map(ParsedColumn.find_conventions, parsed_columns)) & {".", ","})
    )
    text_names = {name.casefold() for name in options.text_columns}

    def find_indices(pattern: re.Pattern[str]) -> set[int]:
        return {
            index
            for index, sample in enumerate(samples)
            if names[index].casefold() not in text_names
            and all(pattern.fullmatch(field) or field in _NUMBER_MARKERS for field in sample)
            and not _NUMBER_MARKERS.issuperset(sample)
        }

    decimal = decimals.pop() if len(decimals) == 1 else None
    number_indices = set() if decimals else find_indices(_NUMBER_PATTERNS[decimal or "."])
    return decimal, number_indices, find_indices(_ISO_PATTERN) if options.is_typed else set()


def open_delimited_text(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Read all columns of a delimited text file.

    Args:
        path: The file, which may be compressed.
        options: The settings that override detection.
        stack: Unused, because the file is closed on return.

    Returns:
        The table.

    Raises:
        ValueError: The file is not text, is too large, has rows of unequal length, or has an
            ambiguous layout.
    """
    notes: list[str] = []
    content, encoding = read_text_bytes(path, options.encoding, notes)

    def iterate_lines(start: int) -> Iterator[str]:
        return itertools.islice(io.TextIOWrapper(io.BytesIO(content), encoding), start, None)

    skipped_count, delimiter = options.skip_lines or 0, options.delimiter
    # Excel declares the delimiter in the first line.
    if directive := re.match(r'\ufeff?"?sep=(.)', next(iterate_lines(0), "")):
        skipped_count, delimiter = max(1, skipped_count), delimiter or directive[1]
    lines = list(itertools.islice(iterate_lines(skipped_count), SAMPLE_ROW_COUNT))
    # `np.savetxt` writes "# " before the header.
    lines[:1] = [line.removeprefix("\ufeff").removeprefix("# ") for line in lines[:1]]
    delimiter = delimiter or _detect_delimiter(lines)
    reader = _split_rows(iter(lines), delimiter)
    line_counts, rows = [0], []
    for row in reader:
        rows.append(row)
        line_counts.append(reader.line_num)
    layout = find_layout(rows, options)
    width, start = layout.width, layout.data_start
    sample_rows = [row for row in rows[start:] if len(row) == width]
    sample_rows = sample_rows[: 1 + _MAX_SAMPLED_FIELDS // width]
    samples = [[row[index].strip() for row in sample_rows] for index in range(width)]
    names = layout.header or list(map(str, range(width)))
    decimal, number_indices, iso_indices = _select_parsers(samples, names, options)

    verbatim_indices = {
        index
        for index, sample in enumerate(samples)
        if not any(sample) or any(map(_CONVERTIBLE_PATTERN.fullmatch, sample))
    }
    if path.is_file():
        content = b""  # pandas parses a file in parallel, and a pipe from memory
    converted_indices = number_indices | iso_indices
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        frame = pd.read_csv(
            io.BytesIO(content) if content else path.absolute(),
            sep=r"\s+" if delimiter == " " else delimiter,
            encoding=encoding,
            skiprows=skipped_count + start,
            header=None,
            names=range(width),
            index_col=False,
            dtype=dict.fromkeys(verbatim_indices - number_indices, str),
            keep_default_na=False,
            na_values={
                index: _NUMBER_MARKERS if index in converted_indices else [""]
                for index in range(width)
            },
            decimal=decimal or ".",
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    row_states = np.full(len(frame), _FILLED)
    if frame[width - 1].hasnans:  # otherwise no row is short or empty
        content = content or read_text_bytes(path, options.encoding, [])[0]
        first_line_number = skipped_count + line_counts[start]
        all_rows = _split_rows(iterate_lines(first_line_number), delimiter)
        row_states = _classify_rows(all_rows, width, first_line_number)
        frame, row_states = frame[row_states != _BLANK], row_states[row_states != _BLANK]
    columns = [
        replace(_convert_series(series, index in iso_indices, decimal), is_from_text_file=True)
        for index, (_, series) in enumerate(frame.items())
    ]
    return assemble_table(
        layout._replace(notes=notes + layout.notes), columns, row_states == _EMPTY, options
    )
