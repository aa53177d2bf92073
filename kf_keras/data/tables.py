"""Loading of the tabular datasets for the kernel methods and the two-sample test."""

import hashlib
import io
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.io import arff

from kf_keras.data.downloads import fetch_file
from kf_keras.data.errors import make_invalid_file_error
from kf_keras.data.files import DataFile, StrPath, read_file, read_files, resolve_data_directory
from kf_keras.data.table_catalog import TABLE_SETS, TableSet
from kf_keras.tables.schema import Columns


class Table(NamedTuple):
    """A numeric table.

    Attributes:
        columns: The d column names.
        values: A float64 array (n, d), with NaN for a missing value.
    """

    columns: tuple[str, ...]
    values: NDArray[np.float64]


def _parse_arff(stream: io.StringIO) -> dict[str, np.ndarray]:
    records, header = arff.loadarff(stream)
    return {
        name: np.ma.masked_equal(records[name], b"?") if arff_type == "nominal" else records[name]
        for name, arff_type in zip(header.names(), header.types(), strict=True)
    }


def _parse_delimited(stream: io.StringIO, table_set: TableSet) -> Any:
    """Return an array (n, d), or a dict of columns by index if `table_set` has text columns."""
    options: Any = {
        "delimiter": "\t" if table_set.file_name.endswith(".tsv") else ",",
        "skiprows": table_set.header_line_count,
        "comments": None,
    }
    if not table_set.text_column_indices:
        return np.loadtxt(stream, ndmin=2, **options)
    fields = np.loadtxt(stream, object, ndmin=2, converters=str.strip, **options)
    fields[fields == "?"] = None
    return {
        index: column if index in table_set.text_column_indices else column.astype(float)
        for index, column in enumerate(fields.T)
    }


def _parse_file(file: DataFile, table_set: TableSet) -> Columns:
    if len(file.content.strip().splitlines()) <= table_set.header_line_count:
        raise make_invalid_file_error(file.source_name, "has no rows")
    try:
        stream = io.StringIO(file.content.decode("utf-8-sig"), newline=None)
        is_arff = table_set.file_name.endswith(".arff")
        table = _parse_arff(stream) if is_arff else _parse_delimited(stream, table_set)
        return Columns.from_table(table, file.source_name, is_typed=False)
    except (ValueError, IndexError, StopIteration, arff.ArffError) as error:
        raise make_invalid_file_error(file.source_name, "cannot be parsed as a table") from error


def _load_verified_columns(name: str, data_dir: StrPath | None) -> Columns:
    """Read or download the table `name`, and verify its shape and checksum."""
    if name not in TABLE_SETS:
        raise ValueError(f"`name` must be one of {', '.join(TABLE_SETS)}. Received: name={name!r}")
    table_set = TABLE_SETS[name]
    if directory := resolve_data_directory(data_dir):
        files = read_files(directory, "tabular", [table_set.file_name])
    else:
        files = [read_file(fetch_file(download, name)) for download in table_set.downloads]
    tables = [_parse_file(file, table_set) for file in files]
    values = np.concatenate([table.values for table in tables])
    column_names = table_set.columns or tables[0].names or ()
    expected_shape = (table_set.row_count, len(column_names))
    if values.shape != expected_shape:
        raise make_invalid_file_error(
            files[0].source_name, f"has the shape {values.shape}, not {expected_shape}"
        )
    digest = hashlib.sha256(values.astype("<f8").tobytes()).hexdigest()
    if not digest.startswith(table_set.checksum):
        raise make_invalid_file_error(
            files[0].source_name, f"has values that do not match the checksum of {name}"
        )
    return replace(tables[0], values=values, names=column_names)


def load_table(name: str, data_dir: StrPath | None = None) -> Table:
    """Load a tabular dataset as one numeric array.

    Args:
        name: The name of the dataset, such as "kin40k" or "adult". The target is the last column,
            except that it is the first in "higgs_sample", and that "cms_zmumu" has none.
        data_dir: As for `load`. The tables are in its subdirectory `tabular`.

    Returns:
        The d column names and the float64 values (n, d). A text value is encoded as its index
        among the column's sorted categories.

    Raises:
        ValueError: `name` is unknown. The message lists all names.
        DataMissing: The file is missing or cannot be downloaded.
        DataError: The file is truncated or invalid.
    """
    table = _load_verified_columns(name, data_dir)
    return Table(table.names or (), table.values)


def load_columns(name: str, data_dir: StrPath | None = None) -> dict[Any, np.ndarray]:
    """Load a tabular dataset as a dict of columns, without encoding its text.

    Args:
        name: As for `load_table`.
        data_dir: As for `load_table`.

    Returns:
        An array (n,) for each column name. A numeric column is float64, with NaN for a missing
        value. A text column contains strings, with `None` for a missing value.

    Raises:
        ValueError: `name` is unknown. The message lists all names.
        DataMissing: The file is missing or cannot be downloaded.
        DataError: The file is truncated or invalid.
    """
    return _load_verified_columns(name, data_dir).to_dict()
