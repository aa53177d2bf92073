"""Inference of a column's type from its values, and the conversion of values to numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from typing import Any, NamedTuple

import numpy as np

from kf_keras.tables.categories import format_label
from kf_keras.tables.containers import NUMERIC_TYPES, RawColumn
from kf_keras.tables.text_values import (
    BOOLEAN_SYNONYMS,
    MISSING_NUMBERS,
    ParsedValue,
    convert_to_seconds,
    parse_text,
)

# If at least this fraction of a column's distinct values has one type, the others are errors.
_MIN_TYPED_FRACTION = 0.95
_MAX_SAMPLED_VALUES = 200
_ZERO_PADDED_PATTERN = re.compile(r"0[0-9]+")
_MISSING = ParsedValue("missing", np.nan, np.nan)
_TYPE_BY_DTYPE_CODE = {"b": "boolean", "M": "timestamp", "m": "duration"}
# For each column type, the types of the values that it accepts.
_ACCEPTED_TYPES = {
    "number": ("number", "boolean"),
    "boolean": ("number", "boolean"),
    "timestamp": ("timestamp",),
    "duration": ("duration", "number"),
    "untyped": ("number", "boolean", "timestamp", "duration"),
}
# The conventions of `ParsedValue.first` and `ParsedValue.second`.
_CONVENTIONS = {"number": (".", ","), "timestamp": ("month-first", "day-first")}
_AMBIGUITY_HINTS = {
    "number": "its separator may mark decimals or thousands. Convert the column to numbers, or "
    "pass --decimal to the command",
    "timestamp": "the day or the month may come first. Convert the column to dates, or pass "
    "--date-order to the command",
}


class ColumnType(NamedTuple):
    """The type of one column in a schema.

    Attributes:
        name: "number", "boolean", "timestamp", "duration", "category", "text" for categories that
            are nearly all distinct, "empty" for a column without values, or "untyped" for a column
            of a file from before schemas had types.
        float_bits: The precision in which the numbers were stored: 16, 32 or 64.
        convention: The decimal separator or the date order of the column's text, if it shows one.
    """

    name: str
    float_bits: int = 64
    convention: str | None = None


class ParsedColumn(NamedTuple):
    """A column whose values are parsed, but for which no convention is chosen yet.

    Attributes:
        column: The stored column.
        values: The readings of each of `column.distinct_values`, with `None` for other text.
    """

    column: RawColumn
    values: Sequence[ParsedValue | None]

    @classmethod
    def from_column(cls, column: RawColumn) -> "ParsedColumn":
        """Parse the distinct values of `column`, if it is not a numeric array."""
        return cls(column, list(map(parse_value, column.distinct_values or ())))

    def find_conventions(self) -> set[str]:
        """Return the conventions that at least one value requires."""
        conventions = {
            _CONVENTIONS[value.value_type][value.first is None]
            for value in self.values
            if value and (value.first is None or value.second is None)
        }
        written_decimal = self.column.written_decimal
        return conventions | {written_decimal} if written_decimal else conventions


def parse_value(value: Any) -> ParsedValue | None:
    """Return the readings of a Python value, or `None` if it is text of no other type."""
    if not isinstance(value, str):
        if isinstance(value, np.datetime64 | np.timedelta64):
            value = value.astype(f"{value.dtype.kind}8[us]").item()
        if isinstance(value, NUMERIC_TYPES):
            is_boolean = isinstance(value, bool | np.bool_)
            return ParsedValue.from_number("boolean" if is_boolean else "number", float(value))
        if isinstance(value, date | time | timedelta):
            value_type = "timestamp" if isinstance(value, date) else "duration"
            return ParsedValue.from_number(value_type, convert_to_seconds(value))
    text = format_label(value)
    return _MISSING if text.casefold() in MISSING_NUMBERS else parse_text(text)


def _count_types(values: Iterable[ParsedValue | None]) -> Counter[str | None]:
    return Counter(value and value.value_type for value in values if value is not _MISSING)


def _get_array_type(array: np.ndarray) -> ColumnType:
    float_bits = min(64, 8 * array.itemsize) if array.dtype.kind == "f" else 64
    return ColumnType(_TYPE_BY_DTYPE_CODE.get(array.dtype.kind, "number"), float_bits)


def infer_type(column: RawColumn) -> tuple[ColumnType, ParsedColumn]:
    """Infer the type of a reference column from its values.

    Args:
        column: The column.

    Returns:
        The type, which is never "text" or "untyped", and the parsed column. A categorical column is
        not parsed.
    """
    unparsed_column, values = ParsedColumn(column, ()), column.distinct_values
    if column.is_categorical:
        return ColumnType("category"), unparsed_column
    if values is None:
        is_empty = not (column.array == column.array).any()
        return ColumnType("empty") if is_empty else _get_array_type(column.array), unparsed_column
    sample = values[:: 1 + len(values) // _MAX_SAMPLED_VALUES]
    if 2 * _count_types(map(parse_value, sample))[None] > len(sample):
        return ColumnType("category"), unparsed_column

    parsed_column = ParsedColumn.from_column(column)
    if not (type_counts := _count_types(parsed_column.values)):
        return ColumnType("empty"), parsed_column
    if type_counts["number"]:
        type_counts["number"] += type_counts.pop("boolean", 0)
    ((type_name, count),) = type_counts.most_common(1)
    if type_name is None or count < _MIN_TYPED_FRACTION * type_counts.total():
        return ColumnType("category"), unparsed_column
    if type_name == "number" and _has_zero_padded_codes(parsed_column):
        return ColumnType("category"), unparsed_column
    return ColumnType(type_name), parsed_column


def _has_zero_padded_codes(parsed_column: ParsedColumn) -> bool:
    """Return whether all numbers are integers, and at least one has a leading zero."""
    return any(
        isinstance(value, str) and _ZERO_PADDED_PATTERN.fullmatch(value.strip())
        for value in parsed_column.column.distinct_values or ()
    ) and not any(
        value and value is not _MISSING and (value.first is None or value.first % 1)
        for value in parsed_column.values
    )


def _convert_array(array: np.ndarray, column_type: ColumnType) -> np.ndarray:
    """Return a numeric `array` unchanged, and times as seconds."""
    if array.dtype.kind not in "mM":
        return array
    if array.dtype.kind == "M" and column_type.name != "untyped":
        array = array.astype("M8[us]")  # the rounding of the division depends on the unit
    return (array - np.zeros((), array.dtype)) / np.timedelta64(1, "s")


def _select_convention(
    parsed_column: ParsedColumn, column_type: ColumnType, table_conventions: set[str]
) -> str | None:
    """Select the user's convention, or else that of the column, of its table or of the schema."""
    column, value_type = parsed_column.column, column_type.name
    if value_type == "untyped":
        value_type = "timestamp" if _count_types(parsed_column.values)["timestamp"] else "number"
    is_timestamp = value_type == "timestamp"
    if convention := column.date_order if is_timestamp else column.decimal:
        return convention
    candidates = _CONVENTIONS["timestamp" if is_timestamp else "number"]
    if column_conventions := parsed_column.find_conventions().intersection(candidates):
        return next(filter(column_conventions.__contains__, candidates))
    shared_conventions = table_conventions.intersection(candidates)
    return shared_conventions.pop() if len(shared_conventions) == 1 else column_type.convention


def convert_to_numbers(
    parsed_column: ParsedColumn,
    column_type: ColumnType,
    table_conventions: set[str],
    description: str,
) -> tuple[np.ndarray, ColumnType]:
    """Convert a column to a type that is not categorical.

    Args:
        parsed_column: The column, of n rows.
        column_type: Its type in the schema.
        table_conventions: The conventions that the values of the whole table require.
        description: The start of error messages, which identifies the column.

    Returns:
        The numbers (n,), and `column_type` with this column's own precision and convention.

    Raises:
        ValueError: A value has another type, or is ambiguous.
    """
    column, type_name = parsed_column.column, column_type.name
    accepted_types = _ACCEPTED_TYPES[type_name]
    rule = f"{description} must hold {'number' if type_name == 'untyped' else type_name}s"
    if column.distinct_values is None:
        array, array_type = column.array, _get_array_type(column.array)
        if array_type.name not in accepted_types and (array == array).any():
            raise ValueError(f"{rule}. Received: {array[array == array][0]}")
        stored_type = ColumnType(type_name, array_type.float_bits, column.written_decimal)
        return _convert_array(array, column_type), stored_type

    convention = _select_convention(parsed_column, column_type, table_conventions)
    uses_second = convention in (",", "day-first")
    numbers = np.full(len(parsed_column.values) + 1, np.nan)
    for index, value in enumerate(parsed_column.values):
        if value is _MISSING:
            continue
        stored_value, number = column.distinct_values[index], None
        if value is None and type_name == "boolean":
            number = BOOLEAN_SYNONYMS.get(format_label(stored_value).casefold())
        elif value and value.value_type in accepted_types:
            number = value.second if uses_second else value.first
            # Without evidence of a decimal comma, "1.234" has a decimal point.
            is_ambiguous = value.first != value.second and convention is None
            if is_ambiguous and (value.value_type == "timestamp" or "," in stored_value):
                raise ValueError(
                    f"{description} has an ambiguous value: "
                    f"{_AMBIGUITY_HINTS[value.value_type]}. Received: {stored_value!r}"
                )
        if number is None:
            if value and value.value_type in accepted_types:
                rule += f" in one format ({convention!r}), which --decimal or --date-order selects"
            raise ValueError(
                f"{rule}. Correct the value, or make the reference column categorical (with its "
                f"dtype, or with --categorical). Received: {stored_value!r} in row "
                f"{np.argmax(column.array == index) + 1:,}"
            )
        numbers[index] = number
    return numbers[column.array], ColumnType(type_name, convention=convention)
