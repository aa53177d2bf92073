"""The layout of a text file or a worksheet: its title rows, its header and its empty rows."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kf_keras.tables.categories import format_label
from kf_keras.tables.coercion import parse_value
from kf_keras.tables.containers import RawColumn, check_column_count
from kf_keras.tables.file_columns import INDEX_REASON, FileColumn, OpenTable, ReadOptions

SAMPLE_ROW_COUNT = 200
_MAX_SAMPLED_COLUMNS = 50
_MIN_ROWS_FOR_OUTLIERS = 10
_MIN_YEAR, _MAX_YEAR = 1900, 2100
# Empty rows between the other rows are observations if they exceed this fraction of all rows.
_MAX_SPACER_FRACTION = 0.05
_INDEX_NAMES = ("", "Unnamed: 0")


class Layout(NamedTuple):
    """The position of a table among the rows of a file.

    Attributes:
        data_start: The index of the first data row.
        width: The number of fields in a data row.
        header: The `width` column names, some of which may be empty, or `None` without a header.
        notes: What was skipped.
    """

    data_start: int
    width: int
    header: list[str] | None
    notes: list[str]


def _is_filled(cell: Any) -> bool:
    return cell is not None and (not isinstance(cell, str) or bool(cell.strip()))


def _read_number(cell: Any) -> float | None:
    """Return the value of a number, NaN for a missing value, and `None` for any other cell."""
    value = parse_value(cell) if _is_filled(cell) else parse_value("")
    if value is None or value.value_type not in ("number", "missing"):
        return None
    return value.second if value.first is None else value.first


def _is_year(number: float) -> bool:
    return number.is_integer() and _MIN_YEAR <= number <= _MAX_YEAR


def _list_numbers(cells: Sequence[Any]) -> list[float]:
    return [
        number for number in map(_read_number, cells) if number is not None and number == number
    ]


def _has_text_above_numbers(row: Sequence[Any], later_rows: Sequence[Sequence[Any]]) -> bool:
    return any(
        _read_number(cell) is None and 2 * len(_list_numbers(cells)) > sum(map(_is_filled, cells))
        for cell, *cells in zip(row[:_MAX_SAMPLED_COLUMNS], *later_rows, strict=False)
    )


def _is_header(row: Sequence[Any], later_rows: Sequence[Sequence[Any]]) -> bool | None:
    """Return whether `row` has column names, or `None` if its numbers may be names or values."""
    names = [format_label(cell) for cell in row if _is_filled(cell)]
    if names == list(map(str, range(len(names)))) and len(names) > 1:
        return True  # pandas writes 0, 1, 2, ... for a table without column names
    if _has_text_above_numbers(row, later_rows):
        return True
    is_atypical = []
    for cell, *cells in zip(row[:_MAX_SAMPLED_COLUMNS], *later_rows, strict=False):
        number = _read_number(cell)
        if number is not None and number == number:
            numbers = _list_numbers(cells)
            low, high = min(numbers, default=number), max(numbers, default=number)
            is_outlier = not 2 * low - high <= number <= 2 * high - low
            is_atypical.append(
                (is_outlier and len(numbers) >= _MIN_ROWS_FOR_OUTLIERS)
                or (_is_year(number) and not all(map(_is_year, numbers)))
            )
    if not is_atypical:
        return any(parse_value(name) is None for name in names)
    return None if all(is_atypical) else False


def _find_first_row(rows: dict[int, Sequence[Any]], width: int) -> int:
    """Return the index of the header or of the first data row among the nonempty `rows`."""
    # The first field is not counted, because it is filled in a title and empty above an index.
    filled_counts = {
        index: sum(map(_is_filled, row[width > 1 :]))
        for index, row in rows.items()
        if len(row) == width
    }
    min_count = max(1, statistics.median_low(filled_counts.values() or [0]))
    full_indices = [index for index, count in filled_counts.items() if count >= min_count]
    full_rows = [rows[index] for index in full_indices]
    # A title may fill each field of a narrow table. An empty row then separates it from the header.
    if len(full_rows) > 2 and full_indices[1] - 1 not in rows:
        is_text = all(parse_value(cell) is None for cell in full_rows[1] if _is_filled(cell))
        if is_text and _has_text_above_numbers(full_rows[1], full_rows[2:]):
            return full_indices[1]
    if full_rows and _is_header(full_rows[0], full_rows[1:]):
        return full_indices[0]
    return next(
        (i for i, count in filled_counts.items() if count or _list_numbers(rows[i])), min(rows)
    )


def find_layout(sample_rows: Sequence[Sequence[Any]], options: ReadOptions) -> Layout:
    """Locate the header and the data among the first rows of a file.

    Args:
        sample_rows: The cells of up to `SAMPLE_ROW_COUNT` rows after `options.skip_lines`.
        options: `skip_lines` and `header` override the result.

    Returns:
        The layout.

    Raises:
        ValueError: There are no rows or too many columns, or the header is ambiguous.
    """
    rows = {index: row for index, row in enumerate(sample_rows) if any(map(_is_filled, row))}
    if not rows:
        raise ValueError("the file has no rows")
    # If several lengths are equally frequent, this selects that of the last row.
    width = statistics.mode(len(row) for row in reversed(rows.values()))
    check_column_count(width, "the file")
    if not any(_is_filled(row[-1]) for row in rows.values() if len(row) == width):
        # Some programs end each row with a delimiter, but not the header.
        rows = {index: [*row, ""] if len(row) == width - 1 else row for index, row in rows.items()}
    start = min(rows) if options.skip_lines is not None else _find_first_row(rows, width)
    later_rows = [row for index, row in rows.items() if index > start and len(row) == width]
    first_row = rows[start]
    has_header = _is_header(first_row, later_rows) if options.header is None else options.header
    if has_header is None:
        raise ValueError(
            "the first row may be a header of numbers or a row of data; pass --header or "
            f"--no-header. Received: {list(map(format_label, first_row[:5]))}"
        )
    # A header with another number of fields must not pass for a title above unnamed columns.
    lost_header = rows.get(start - 1) if options.header is None and not has_header else None
    if len(lost_header or first_row) != width:
        raise ValueError(
            f"the header must have the {width} fields of the rows below it; pass --skip-lines if "
            f"it is a title, or --delimiter. Received: {list((lost_header or first_row)[:5])}"
        )
    header = [format_label(cell) if _is_filled(cell) else "" for cell in first_row]
    titles = [next(filter(_is_filled, row)) for index, row in rows.items() if index < start]
    notes = [f"skipped {len(titles)} title line(s), starting with {titles[0]!r}"] if titles else []
    return Layout(start + has_header, width, header if has_header else None, notes)


def _select_rows(
    is_empty: np.ndarray, has_gaps: bool, empty_rows: str | None, notes: list[str]
) -> np.ndarray | slice:
    """Return the rows to keep. `has_gaps` says that every column is empty in some nonempty row."""
    if not (empty_count := np.count_nonzero(is_empty)):
        return slice(None)
    if empty_rows is None:
        max_spacer_count = _MAX_SPACER_FRACTION * len(is_empty)
        inner_count = np.count_nonzero(~np.trim_zeros(~is_empty))
        are_data = inner_count > max_spacer_count or (has_gaps and empty_count <= max_spacer_count)
        empty_rows = "keep" if are_data else "skip"
        notes.append(
            f"read {empty_count:,} empty row(s) as missing values; --empty-rows skip omits them"
            if are_data
            else f"skipped {empty_count:,} empty row(s); --empty-rows keep tests them"
        )
    return slice(None) if empty_rows == "keep" else ~is_empty


def _find_values(column: RawColumn) -> np.ndarray:
    return column.array == column.array if column.distinct_values is None else column.array >= 0


def assemble_table(
    layout: Layout, columns: list[RawColumn], is_empty: np.ndarray, options: ReadOptions
) -> OpenTable:
    """Name the columns below a header, and remove the empty rows and columns that are padding.

    Args:
        layout: The result of `find_layout`.
        columns: The `layout.width` columns, each of n rows.
        is_empty: Whether each row (n,) has no content.
        options: `empty_rows` overrides the treatment of rows without content.

    Returns:
        The table. A column without a name is named by its index, unless it is a row index.
    """
    header, notes = layout.header or [""] * layout.width, list(layout.notes)
    value_counts = [np.count_nonzero(_find_values(column)) for column in columns]
    used_indices = [index for index, count in enumerate(value_counts) if header[index] or count]
    nonempty_count = np.count_nonzero(~is_empty)
    has_gaps = len(used_indices) > 1 and all(value_counts[i] < nonempty_count for i in used_indices)
    rows = _select_rows(is_empty, has_gaps, options.empty_rows, notes)

    has_index = any(header) and len(used_indices) > 1 and header[used_indices[0]] in _INDEX_NAMES
    names = [header[index] for index in used_indices[has_index:]]
    is_unnamed = not any(names) or names == list(map(str, range(len(names))))
    file_columns = []
    for position, index in enumerate(used_indices):
        column = replace(columns[index], array=columns[index].array[rows])
        name = None if is_unnamed else header[index] or str(position)
        skip_reason = INDEX_REASON if has_index and position == 0 else None
        if not (is_unnamed and skip_reason):
            file_columns.append(FileColumn(name, functools.partial(replace, column), skip_reason))
    return OpenTable(file_columns, len(is_empty[rows]), notes)
