"""A table as typed columns. The reference fixes the types, and later tables are coerced to them."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kf_keras.tables.categories import coerce_categories, decode_categories, infer_categories
from kf_keras.tables.coercion import ColumnType, ParsedColumn, convert_to_numbers, infer_type
from kf_keras.tables.containers import (
    NUMERIC_DTYPE_CODES,
    RawColumn,
    check_column_count,
    extract_column,
    split_table,
)
from kf_keras.tables.untyped import UNTYPED, encode_untyped_column

type Categories = tuple[str, ...] | None
"""The category labels of a column, or `None` if the column is numeric."""

PANDAS_INDEX_PATTERN = re.compile(r"__index_level_\d+__")


@dataclass(frozen=True, eq=False)
class Columns:
    """A table as one numeric array, with its schema.

    Attributes:
        values: A float64 array (n, d), with NaN for a missing value. A category is stored as its
            index in the column's `categories`, a boolean as 0 or 1, and a timestamp or a duration
            in seconds.
        names: The d column names, or `None` for a table without names.
        categories: The category labels of each column, with `None` for a numeric column.
        types: The type of each column.
    """

    values: np.ndarray
    names: tuple[str, ...] | None
    categories: tuple[Categories, ...]
    types: tuple[ColumnType, ...]

    @classmethod
    def from_table(cls, table: Any, name: str, *, is_typed: bool = True) -> "Columns":
        """Infer the schema of a table, and copy its values.

        Args:
            table: A data frame or a series of any library that narwhals supports (such as pandas,
                polars or Arrow), a dict of columns, a list of records, one record, or a plain,
                structured or masked array of shape (n,) or (n, d). Each row is one observation.
                An instance of this class is returned unchanged.
            name: The table's name in error messages.
            is_typed: Whether to parse text that holds numbers, booleans or times. Otherwise every
                string is a category, with its exact spelling.

        Returns:
            The columns, with `values` of shape (n, d).

        Raises:
            ValueError: `table` has another shape, too many columns, columns of unequal length, or
                a value that is infinite, ambiguous or invalid for its column's type.
            TypeError: `table` is sparse, or has values of an unsupported type.
        """
        if isinstance(table, Columns):
            return table
        content = split_table(table, name)
        if isinstance(content, dict) and is_typed:
            content = _drop_pandas_index(content)
        column_count = len(content) if isinstance(content, dict) else content.shape[1]
        check_column_count(column_count, f"`{name}`")
        names = _get_names(content)
        if _is_numeric_array(content):
            array: Any = content
            types = tuple(
                infer_type(extract_column(column, name))[0] if is_typed else UNTYPED
                for column in array.T
            )
            columns = cls(_convert_to_float64(array), None, (None,) * column_count, types)
        else:
            raw_columns = _extract_columns(content, names, name, is_typed)
            columns = _encode_reference(raw_columns, names, is_typed)
        columns._check_finite(name)
        return columns

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from before schemas had types lacks that attribute.
        vars(self).update({"types": (UNTYPED,) * len(state["categories"])} | state)

    def __len__(self) -> int:
        return len(self.values)

    def get_key(self, index: int) -> str | int:
        """Return the name of column `index`, or `index` itself if the table has no names."""
        return self.names[index] if self.names else int(index)

    def get_type_names(self) -> dict[str | int, str]:
        """Return the name of each column's type, by the column's key."""
        return {self.get_key(index): type_.name for index, type_ in enumerate(self.types)}

    def to_dict(self) -> dict[str | int, np.ndarray]:
        """Decode the table.

        Returns:
            An array (n,) for each column's key. A numeric column is float64. A categorical column
            holds its labels, with `None` for a missing value.
        """
        return {
            self.get_key(index): self.values[:, index]
            if categories is None
            else decode_categories(self.values[:, index], categories)
            for index, categories in enumerate(self.categories)
        }

    def align_table(
        self,
        table: Any,
        name: str,
        reference_name: str = "the reference",
        *,
        allow_extra_columns: bool = False,
    ) -> "Columns":
        """Coerce another table to the column order, the types and the category codes of this one.

        Args:
            table: A table of m rows, as for `from_table`. Columns are matched by name if both
                tables have names, and otherwise by index. A result of this method is returned
                unchanged.
            name: The name of `table` in error messages.
            reference_name: The name of this table in error messages.
            allow_extra_columns: Whether to ignore named columns that this table does not have.

        Returns:
            The columns of `table`, with `values` of shape (m, d). Categories that only `table` has
            are appended to the existing ones. `types` has the precisions of `table`.

        Raises:
            ValueError: The column names or counts differ, or a value is infinite, ambiguous or
                invalid for its column's type.
            TypeError: As for `from_table`.
        """
        if isinstance(table, Columns):
            return table
        content, column_count = split_table(table, name), len(self.types)
        if isinstance(content, dict) and self.names and _get_names(content):
            has_extra_columns = _drop_pandas_index(content).keys() - set(self.names)
            if set(self.names) - content.keys() or (has_extra_columns and not allow_extra_columns):
                raise ValueError(
                    f"`{name}` must have {reference_name}'s columns, {list(self.names)}. "
                    f"Received: columns={list(content)}"
                )
            content = {column_name: content[column_name] for column_name in self.names}
        if isinstance(content, np.ndarray) and not len(content):
            return replace(self, values=np.zeros((0, column_count)))
        received_count = len(content) if isinstance(content, dict) else content.shape[1]
        if received_count != column_count:
            raise ValueError(
                f"`{name}` must have {reference_name}'s {column_count} features. "
                f"Received: {received_count} features"
            )
        is_numeric_array = _is_numeric_array(content)
        if is_numeric_array and self._is_plain_numeric and _is_full_precision(content):
            aligned_table = replace(self, values=_convert_to_float64(content))
        else:
            is_typed = UNTYPED not in self.types
            raw_columns = _extract_columns(content, self.names, name, is_typed)
            aligned_table = self._coerce_columns(raw_columns, is_numeric_array)
        aligned_table._check_finite(name)
        return aligned_table

    @cached_property
    def _is_plain_numeric(self) -> bool:
        """Whether no column has categories or a reduced precision."""
        has_full_precision = all(column_type.float_bits == 64 for column_type in self.types)
        return has_full_precision and self.categories.count(None) == len(self.categories)

    def _coerce_columns(self, columns: dict[str, RawColumn], is_numeric_array: bool) -> "Columns":
        """Coerce `columns`, which are in this table's order and keyed by their descriptions."""
        parsed_columns = {
            index: ParsedColumn.from_column(column)
            for index, column in enumerate(columns.values())
            if self.categories[index] is None and self.types[index].name != "empty"
        }
        conventions = set().union(*map(ParsedColumn.find_conventions, parsed_columns.values()))
        values = _allocate_values(columns)
        categories, types = list(self.categories), list(self.types)
        for index, (description, column) in enumerate(columns.items()):
            column_type, known_categories = self.types[index], self.categories[index]
            if known_categories is not None:
                values[:, index], labels = coerce_categories(
                    column, known_categories, column_type.name, description
                )
                categories[index] = labels
                is_checked = is_numeric_array and self.names and column_type != UNTYPED
                if is_checked and len(labels) > len(known_categories):
                    raise ValueError(
                        f"{description} must hold category labels, such as "
                        f"{list(known_categories[:3])}, and not their codes. Received: a numeric "
                        f"array with the value {labels[-1]}"
                    )
            elif column_type.name == "empty":
                encoded_column = _encode_reference({description: column}, None, is_typed=True)
                values[:, index] = encoded_column.values[:, 0]
                categories[index] = encoded_column.categories[0]
            else:
                # A numeric array has timestamps as seconds, like `values`.
                accepted_type = UNTYPED if is_numeric_array else column_type
                values[:, index], stored_type = convert_to_numbers(
                    parsed_columns[index], accepted_type, conventions, description
                )
                if column_type != UNTYPED and stored_type.float_bits != column_type.float_bits:
                    types[index] = column_type._replace(float_bits=stored_type.float_bits)
                    self._match_precision(values[:, index], index, stored_type.float_bits)
        return Columns(values, self.names, tuple(categories), tuple(types))

    def _match_precision(self, numbers: np.ndarray, index: int, float_bits: int) -> None:
        """Replace the `numbers` that equal a value of column `index` at the coarser precision."""
        dtype = f"float{min(float_bits, self.types[index].float_bits)}"
        with np.errstate(over="ignore"):
            if float_bits > self.types[index].float_bits:
                rounded_numbers = numbers.astype(dtype)
                np.copyto(numbers, rounded_numbers, where=np.isfinite(rounded_numbers))
            elif len(levels := self._discrete_values[index]):
                rounded_levels = levels.astype(dtype).astype(np.float64)
                positions = rounded_levels.searchsorted(numbers).clip(max=len(levels) - 1)
                np.copyto(numbers, levels[positions], where=rounded_levels[positions] == numbers)

    @cached_property
    def _discrete_values(self) -> list[np.ndarray]:
        """The sorted distinct values of each column, or none of them if most occur only once."""
        levels = (np.unique(column[~np.isnan(column)]) for column in self.values.T)
        return [values if 2 * len(values) <= len(self) else np.zeros(0) for values in levels]

    def _check_finite(self, name: str) -> None:
        if len(infinite_indices := np.flatnonzero(np.isinf(self.values).any(axis=0))):
            raise ValueError(
                f"`{name}` has infinite values in column {self.get_key(infinite_indices[0])!r}. "
                "Replace them with finite numbers, or with NaN to mark them as missing."
            )


def _drop_pandas_index(columns: dict[str, Any]) -> dict[str, Any]:
    return {key: column for key, column in columns.items() if not PANDAS_INDEX_PATTERN.match(key)}


def _get_names(content: dict[str, Any] | np.ndarray) -> tuple[str, ...] | None:
    return tuple(content) if isinstance(content, dict) and any(content) else None


def _is_numeric_array(content: dict[str, Any] | np.ndarray) -> bool:
    return isinstance(content, np.ndarray) and content.dtype.kind in NUMERIC_DTYPE_CODES


def _is_full_precision(array: Any) -> bool:
    return array.dtype.kind != "f" or array.itemsize >= 8


def _convert_to_float64(array: Any) -> np.ndarray:
    """Return a contiguous float64 copy of `array`, with NaN for masked values."""
    return np.ascontiguousarray(np.ma.filled(array.astype(np.float64), np.nan))


def _extract_columns(
    content: dict[str, Any] | np.ndarray, names: tuple[str, ...] | None, name: str, is_typed: bool
) -> dict[str, RawColumn]:
    """Return the columns of the table `name`, keyed by their descriptions for error messages."""
    columns = {}
    for index, column in enumerate(content.values() if isinstance(content, dict) else content.T):
        description = f"Column {names[index] if names else index!r} of `{name}`"
        columns[description] = extract_column(column, description, is_typed)
    if len(lengths := set(map(len, columns.values()))) != 1:
        raise ValueError(
            f"`{name}` must have one or more columns of equal length. "
            f"Received: lengths={sorted(lengths)}"
        )
    return columns


def _allocate_values(columns: dict[str, RawColumn]) -> np.ndarray:
    return np.empty((len(next(iter(columns.values()))), len(columns)))


def _encode_reference(
    columns: dict[str, RawColumn], names: tuple[str, ...] | None, is_typed: bool
) -> Columns:
    """Infer the type of each of `columns`, and encode it."""
    values, categories = _allocate_values(columns), list[Categories]([None] * len(columns))
    if not is_typed:
        for index, (description, column) in enumerate(columns.items()):
            values[:, index], categories[index] = encode_untyped_column(column, description)
        return Columns(values, names, tuple(categories), (UNTYPED,) * len(columns))

    inferences = list(map(infer_type, columns.values()))
    conventions = set().union(*(parsed.find_conventions() for _, parsed in inferences))
    types = [column_type for column_type, _ in inferences]
    for index, (description, column) in enumerate(columns.items()):
        if types[index].name == "empty":
            values[:, index] = np.nan
        elif types[index].name == "category":
            values[:, index], categories[index], type_name = infer_categories(column)
            types[index] = ColumnType(type_name)
        else:
            values[:, index], types[index] = convert_to_numbers(
                inferences[index][1], types[index], conventions, description
            )
    return Columns(values, names, tuple(categories), tuple(types))


def find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct rows of an array, in order of first occurrence.

    Args:
        rows: A numeric array (n, d).

    Returns:
        The ascending indices (u,) of the first occurrences, and the inverse (n,), which gives each
        row's index among the u distinct rows.
    """
    _, first_indices, inverse = np.unique(
        compute_row_keys(rows), return_index=True, return_inverse=True
    )
    order = np.argsort(first_indices)
    return first_indices[order], np.argsort(order)[inverse]


def compute_row_keys(rows: np.ndarray) -> np.ndarray:
    """Compute a sortable key from the bytes of each row.

    Args:
        rows: A numeric array (n, d).

    Returns:
        The keys (n,). Equal rows have equal keys.
    """
    rows = np.ascontiguousarray(rows + 0.0)  # the addition converts -0.0 to 0.0
    return rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0]
