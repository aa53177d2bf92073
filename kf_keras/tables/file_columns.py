"""The options of the readers, and the lazily read columns that each of them returns."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kf_keras.tables.containers import RawColumn

MAX_VALUES = 500_000_000
INDEX_REASON = "a row index"
_LIST_REASON = "jagged, with a list in each row; --columns 'NAME[0]' selects the first item"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Settings that override what the readers detect. `None` leaves a setting to detection.

    Attributes:
        key: The tree of a ROOT file, the group or dataset of an HDF5 file, or the worksheet.
        encoding: The code page of a text file that is not UTF-8 or UTF-16.
        delimiter: Its field delimiter.
        skip_lines: The number of lines before the header, or before the first row.
        header: Whether the first of the remaining lines has the column names.
        empty_rows: "keep" reads a row of empty fields as missing values, and "skip" omits it.
        decimal: The decimal separator of numbers in text, "." or ",".
        date_order: "day-first" or "month-first", for dates such as 01/02/2024.
        text_columns: The names of the columns in which text must not be converted to numbers.
        is_typed: False reads the columns as an untyped schema requires.
    """

    key: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_lines: int | None = None
    header: bool | None = None
    empty_rows: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    text_columns: Collection[str] = ()
    is_typed: bool = True


class FileColumn(NamedTuple):
    """One column of an open file.

    Attributes:
        name: Its name, or `None` if the file has no column names.
        read: Returns its values (n,), in any container.
        skip_reason: Why the column is not read unless it is requested by name, if that is so.
        read_item: For a column of lists, returns the item (n,) at an index in each list.
    """

    name: str | None
    read: Callable[[], Any]
    skip_reason: str | None = None
    read_item: Callable[[int], Any] | None = None


@dataclass
class OpenTable:
    """The columns of an open file.

    Attributes:
        columns: The columns, in the file's order.
        row_count: The number of rows, or 0 if the columns differ in length.
        notes: What the reader skipped or assumed.
    """

    columns: list[FileColumn]
    row_count: int
    notes: list[str] = field(default_factory=list)


def check_value_count(value_count: float) -> None:
    """Raise a `ValueError` if a file has more than `MAX_VALUES` values to read."""
    if value_count > MAX_VALUES:
        raise ValueError(
            f"a file must have at most {MAX_VALUES:,} values (rows times columns). "
            f"Received: about {value_count:,.0f} values"
        )


def make_list_column(name: str, read_item: Callable[[int], Any]) -> FileColumn:
    """Describe a column with a list in each row, of which only single items can be read."""

    def reject_column() -> None:
        raise ValueError(f"the column {name!r} is {_LIST_REASON}")

    return FileColumn(name, reject_column, _LIST_REASON, read_item)


def convert_arrow_array(array: Any) -> Any:
    """Return an Arrow array of text as a `RawColumn`, and any other as a chunked array."""
    import pyarrow as pa

    array = pa.chunked_array([array]) if isinstance(array, pa.Array) else array
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return array
    encoded_array = array.dictionary_encode().combine_chunks()
    codes = np.asarray(encoded_array.indices.fill_null(-1))
    return RawColumn(codes, encoded_array.dictionary.to_numpy(zero_copy_only=False).tolist())


def list_arrow_columns(name: str, arrow_type: Any, read: Callable[[], Any]) -> Iterator[FileColumn]:
    """List an Arrow column, or the members `name.member` of a struct column.

    Args:
        name: The name of the column.
        arrow_type: Its type.
        read: Returns its Arrow array.

    Yields:
        The columns that are not structs.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    def read_item(index: int) -> Any:
        lists = read()
        has_item = pc.greater(pc.list_value_length(lists), index)
        return convert_arrow_array(pc.list_element(pc.if_else(has_item, lists, None), index))

    def read_member(index: int) -> Any:
        return pc.struct_field(read(), [index])

    if pa.types.is_struct(arrow_type):
        read = functools.cache(read)
        for index, member in enumerate(arrow_type):
            read_values = functools.partial(read_member, index)
            yield from list_arrow_columns(f"{name}.{member.name}", member.type, read_values)
    elif pa.types.is_nested(arrow_type):
        yield make_list_column(name, read_item)
    else:
        yield FileColumn(name, lambda: convert_arrow_array(read()))
