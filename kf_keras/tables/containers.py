"""Extraction of the columns of a data frame, a mapping, a list of records or an array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

MAX_COLUMNS = 10_000
NUMERIC_TYPES = (Real, Decimal, np.bool_)
NUMERIC_DTYPE_CODES = "biuf"
_SCALAR_TYPES = (str, bytes, *NUMERIC_TYPES, date, time, timedelta, np.datetime64)


@dataclass(frozen=True, eq=False)
class RawColumn:
    """A column as its container or its file stores it, before it has a type in a schema.

    Attributes:
        array: Numbers, booleans or NumPy times (n,), with NaN or NaT for a missing value. If there
            are `distinct_values`, each row's index among them instead, with -1 for a missing value.
        distinct_values: The Python values of a column with text or with mixed types.
        is_categorical: Whether the container or the user declares the values to be categories.
        is_from_text_file: Whether the file has no types, so that any text may be a number.
        decimal: The decimal separator, if the user specified it.
        date_order: "day-first" or "month-first", if the user specified it.
        written_decimal: The decimal separator with which the numbers in `array` were written.
    """

    array: np.ndarray
    distinct_values: Sequence[Any] | None = None
    is_categorical: bool = False
    is_from_text_file: bool = False
    decimal: str | None = None
    date_order: str | None = None
    written_decimal: str | None = None

    def __len__(self) -> int:
        return len(self.array)

    @classmethod
    def from_values(cls, values: Sequence[Any], is_categorical: bool = False) -> "RawColumn":
        """Dictionary-encode hashable `values`, in which `None` and NaN are missing."""
        distinct_values = [value for value in dict.fromkeys(values) if not _is_null(value)]
        code_by_value = {value: code for code, value in enumerate(distinct_values)}
        codes = np.array([code_by_value.get(value, -1) for value in values], np.int32)
        return cls(codes, distinct_values, is_categorical)


def _is_null(value: Any) -> bool:
    return value is None or value != value


def _wrap_native(value: Any) -> Any:
    """Return a frame or a series of any library as its narwhals type, or else `value`."""
    if isinstance(value, np.ndarray | RawColumn) or type(value) in (dict, list):
        return value  # narwhals would first scan all installed packages for its plugins
    return nw.from_native(value, allow_series=True, pass_through=True)


def is_data_frame(table: Any) -> bool:
    """Return whether `table` is a data frame of a library that narwhals supports."""
    return isinstance(_wrap_native(table), nw.DataFrame | nw.LazyFrame)


def is_record_list(table: Any) -> bool:
    """Return whether `table` is a nonempty list with one mapping for each row."""
    is_list = isinstance(table, list | tuple) and len(table) > 0
    return is_list and all(isinstance(row, Mapping) for row in table)


def convert_row_to_record(table: Any, names: Sequence[str] | None) -> Any:
    """Return a pandas series whose index has all of `names` as a dict, and else `table`."""
    is_row = names and nw.dependencies.is_pandas_series(table) and set(names) <= set(table.index)
    return table.to_dict() if is_row else table


def check_column_count(column_count: int, name: str) -> None:
    """Raise a `ValueError` that names the table `name` if it has more than `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"{name} must have at most {MAX_COLUMNS:,} columns, and one row for each observation. "
            f"Received: {column_count:,} columns"
        )


def split_table(table: Any, name: str) -> dict[str, Any] | np.ndarray:
    """Convert any supported table to one of two forms, without converting its values.

    Args:
        table: A table, as for `Columns.from_table`.
        name: The table's name in error messages.

    Returns:
        The columns by name, or an array (n, d) if they have no names. A series gives one column
        with the empty name.

    Raises:
        ValueError: `table` does not have the shape of a table.
        TypeError: `table` is sparse.
    """
    table = _wrap_native(table)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if isinstance(table, nw.DataFrame):
        return {str(column_name): table.get_column(column_name) for column_name in table.columns}
    if isinstance(table, nw.Series | RawColumn):
        return {"": table}
    if fields := getattr(getattr(table, "dtype", None), "names", None):
        return {field: table[field] for field in fields}
    if isinstance(table, Mapping):
        is_record = any(map(_is_scalar, table.values()))  # other fields may be lists
        return {str(key): [value] if is_record else value for key, value in table.items()}
    if is_record_list(table):
        keys = dict.fromkeys(key for record in table for key in record)
        return {str(key): [record.get(key) for record in table] for key in keys}
    if sparse.issparse(table):
        raise TypeError(f"`{name}` is sparse, and must be dense. Pass `{name}.toarray()`.")
    array = _convert_to_array(table)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise ValueError(
            f"`{name}` must be a table, with one row for each observation and at least one "
            f"column. Received: {type(table).__name__} of shape {array.shape}"
        )
    return array[:, None] if array.ndim == 1 else array


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def _convert_to_array(values: Any) -> np.ndarray:
    """Convert `values` to an array, preserving masks and storing strings as objects."""
    if isinstance(values, np.ma.MaskedArray):
        return values
    array = np.asarray(values)
    # Without `dtype=object`, NumPy converts the numbers in a mixed-type list to strings.
    return np.asarray(values, dtype=object) if array.dtype.kind in "SUT" else array


def _extract_series(series: nw.Series, description: str, is_typed: bool) -> RawColumn:
    dtype = series.dtype
    if dtype == nw.Float32:
        return RawColumn(series.cast(nw.Float64).to_numpy().astype(np.float32))
    if dtype == nw.Decimal and is_typed:
        return RawColumn.from_values(series.to_list())  # Arrow's cast does not round correctly
    if dtype.is_numeric():
        if dtype.is_integer() and nw.dependencies.is_pyarrow_chunked_array(series.to_native()):
            return RawColumn(series.to_numpy())  # Arrow's cast rejects integers above 2**53
        return RawColumn(series.cast(nw.Float64).to_numpy())
    is_categorical = dtype in (nw.Categorical, nw.Enum)
    if is_categorical and is_typed:
        values = series.to_list()  # `to_numpy` changes the labels' type if a value is missing
    else:
        array = series.to_numpy()
        if array.dtype.kind in "bmM":
            return RawColumn(array)
        values = array.tolist()
    for index in np.flatnonzero(series.is_null().to_numpy()):
        values[index] = None
    if is_categorical:
        return RawColumn.from_values(values, is_categorical=True)
    return _extract_objects(values, description)


def _extract_objects(values: list[Any], description: str) -> RawColumn:
    """Convert Python `values` to an array of floats if all are numbers, and else encode them."""
    value_types = set(map(type, values)) - {type(None)}
    if (pandas := nw.dependencies.get_pandas()) and value_types & {
        type(pandas.NA),
        type(pandas.NaT),
    }:
        values = [None if value is pandas.NA or value is pandas.NaT else value for value in values]
        value_types -= {type(pandas.NA), type(pandas.NaT)}
    interval_types = (pandas.Interval,) if pandas else ()
    for value_type in value_types:
        if not issubclass(value_type, _SCALAR_TYPES + interval_types):
            # scikit-learn's estimator checks match "argument must be .* string.* number".
            raise TypeError(
                f"{description} must hold numbers, booleans, text or dates: each value of the "
                f"argument must be a string or a number. Received: {value_type.__name__}"
            )
    if any(issubclass(value_type, bytes) for value_type in value_types):
        values = [
            item.decode(errors="replace") if isinstance(item, bytes) else item for item in values
        ]
    if value_types <= {int, float, np.float64}:
        return RawColumn(np.array(values, np.float64))
    if value_types == {np.float32}:
        return RawColumn(np.array(values, np.float32))
    return RawColumn.from_values(values)


def extract_column(column: Any, description: str, is_typed: bool = True) -> RawColumn:
    """Convert one column of any container.

    Args:
        column: A series, an array or a list, of shape (n,).
        description: The start of error messages, which identifies the column.
        is_typed: False converts decimals and categories as untyped schemas require.

    Returns:
        The column. It may share memory with `column`.

    Raises:
        ValueError: `column` is not one-dimensional.
        TypeError: A value has an unsupported type.
    """
    if is_typed and (pandas := nw.dependencies.get_pandas()) and type(column) is pandas.Categorical:
        column = pandas.Series(column)
    column = _wrap_native(column)
    if isinstance(column, RawColumn):
        return column
    if isinstance(column, nw.Series):
        return _extract_series(column, description, is_typed)
    array = _convert_to_array(column)
    if array.ndim != 1:
        raise ValueError(
            f"{description} must have one value in each row. Received: shape={array.shape}"
        )
    if array.dtype.kind in "mMf":
        return RawColumn(np.ma.filled(array, np.nan if array.dtype.kind == "f" else "NaT"))
    if array.dtype.kind in NUMERIC_DTYPE_CODES and not np.ma.is_masked(array):
        return RawColumn(np.asarray(array))
    return _extract_objects(array.tolist(), description)
