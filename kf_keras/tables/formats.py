"""The readers of all formats but delimited text. Each format's library does the parsing."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kf_keras.tables.containers import RawColumn, is_record_list
from kf_keras.tables.file_columns import (
    INDEX_REASON,
    FileColumn,
    OpenTable,
    ReadOptions,
    list_arrow_columns,
    make_list_column,
)
from kf_keras.tables.layout import SAMPLE_ROW_COUNT, assemble_table, find_layout
from kf_keras.tables.text_file import read_text_bytes

_ROOT_TREE_SUFFIXES = ("Tree", "Ntuple", "NtupleD", "NTuple")


def _resolve_key(names: Sequence[str], key: str | None, description: str) -> str:
    """Return `key` if it is in `names`, or the only name if `key` is `None`."""
    if key in names or (key is None and len(names) == 1):
        return key or names[0]
    raise ValueError(f"the file has the {description} {list(names)}. Select one with --key")


def _list_named_array(name: str, shape: tuple[int, ...], read: Callable[[], Any]) -> FileColumn:
    if len(shape) > 1:
        return make_list_column(name, lambda index: read()[:, index])
    return FileColumn(name, read, None if shape else "a scalar")


def _open_array(array: Any) -> OpenTable:
    """List the columns of a NumPy array or of an HDF5 dataset."""
    read_array = functools.cache(lambda: array[()])

    def read_part(key: Any) -> Any:
        return read_array()[key]

    if array.dtype.names and array.ndim == 1:
        columns = [
            _list_named_array(
                name, array.shape + array.dtype[name].shape, functools.partial(read_part, name)
            )
            for name in array.dtype.names
        ]
    elif array.ndim == 1:
        columns = [FileColumn(None, read_array)]
    elif array.ndim == 2:
        columns = [
            FileColumn(None, functools.partial(read_part, np.s_[:, index]))
            for index in range(array.shape[1])
        ]
    else:
        raise ValueError(f"the array must have 1 or 2 dimensions. Received: shape={array.shape}")
    return OpenTable(columns, len(array))


def _open_arrays(arrays: Mapping[str, Any]) -> OpenTable:
    """List each array as a column, unless the only array is multidimensional or structured."""
    first_array = next(iter(arrays.values()))
    if len(arrays) == 1 and (first_array.ndim > 1 or first_array.dtype.names):
        return _open_array(first_array)
    columns = [
        _list_named_array(name, array.shape, functools.partial(array.__getitem__, ()))
        for name, array in arrays.items()
    ]
    return OpenTable(columns, max(array.shape[0] if array.ndim else 0 for array in arrays.values()))


def open_numpy(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Open a `.npy` or `.npz` file, without unpickling."""
    content = np.load(stack.enter_context(path.open("rb")), allow_pickle=False)
    return _open_array(content) if isinstance(content, np.ndarray) else _open_arrays(dict(content))


def _walk_hdf5_groups(group: Any, name: str, ancestors: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the name and the datasets of each group. Unlike `visititems`, this follows links."""
    import h5py

    if "pandas_type" in group.attrs:
        raise ValueError("pandas reads its HDF5 layout with pickle. Save the table as Parquet")
    nodes = dict(group.items())
    if broken_links := [node_name for node_name, node in nodes.items() if node is None]:
        raise ValueError(f"each link must have a target. Received: {broken_links} in {name!r}")
    if datasets := {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}:
        yield name, datasets
    for node_name, node in nodes.items():
        if isinstance(node, h5py.Group) and node not in (*ancestors, group):
            node_path = f"{name}/{node_name}".strip("/")
            yield from _walk_hdf5_groups(node, node_path, (*ancestors, group))


def open_hdf5(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Open the group or the dataset `options.key` of an HDF5 file."""
    import h5py

    file, key = stack.enter_context(h5py.File(path)), options.key
    groups = dict(_walk_hdf5_groups(file, "/", ()))
    if key is not None and isinstance(file.get(key), h5py.Dataset):
        return _open_array(file[key])
    group_name = _resolve_key(list(groups), key and (key.strip("/") or "/"), "groups")
    return _open_arrays(groups[group_name])


def open_root(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Open the TTree or the RNTuple `options.key` of a ROOT file."""
    import awkward
    import uproot

    file = uproot.open(stack.enter_context(path.open("rb")))
    tree_names = [
        name
        for name, class_name in file.classnames(cycle=False).items()
        if class_name.endswith(_ROOT_TREE_SUFFIXES)
    ]
    tree = file[_resolve_key(tree_names, options.key, "trees")]

    def read_branch(name: str, entry_stop: int | None = None) -> Any:
        return awkward.to_arrow(tree[name].array(entry_stop=entry_stop), extensionarray=False)

    columns: list[FileColumn] = []
    for name in tree.keys(recursive=False):
        read = functools.partial(read_branch, name)
        try:
            columns += list_arrow_columns(name, read(entry_stop=1).type, read)
        except (
            ValueError,
            NotImplementedError,
            uproot.interpretation.identify.UnknownInterpretation,
        ):
            columns.append(FileColumn(name, read, "a type that uproot cannot read"))
    return OpenTable(columns, tree.num_entries)


def open_arrow(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Open a Parquet file, a directory of Parquet files with Hive partitions, or a Feather file."""
    from pyarrow import dataset, fs

    is_feather = path.suffix.lower() in (".feather", ".arrow", ".ipc")
    source = dataset.dataset(
        str(path.resolve(strict=True)),
        format="feather" if is_feather else "parquet",
        filesystem=fs.LocalFileSystem(),
        partitioning="hive" if path.is_dir() else None,
    )
    index_names = (source.schema.pandas_metadata or {}).get("index_columns", [])

    def read_column(name: str) -> Any:
        return source.to_table({"values": dataset.field(name)}).column(0)

    columns = [
        column._replace(skip_reason=INDEX_REASON) if field.name in index_names else column
        for field in source.schema
        for column in list_arrow_columns(
            field.name, field.type, functools.partial(read_column, field.name)
        )
    ]
    return OpenTable(columns, source.count_rows())


def _list_json_columns(prefix: str, records: list[Any]) -> Iterator[FileColumn]:
    for key in dict.fromkeys(key for record in records for key in record or ()):
        name, values = prefix + key, [record.get(key) if record else None for record in records]
        value_types = set(map(type, values)) - {type(None)}
        if value_types == {dict}:
            yield from _list_json_columns(f"{name}.", values)
        elif value_types == {list}:
            yield make_list_column(name, functools.partial(_get_items, values))
        else:
            yield FileColumn(name, values.copy)


def _get_items(lists: list[Any], index: int) -> list[Any]:
    return [items[index] if index < len(items or ()) else None for items in lists]


def open_json(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Read JSON Lines, or a JSON array, with one object for each row."""
    notes: list[str] = []
    content, encoding = read_text_bytes(path, options.encoding, notes)
    text = content.decode(encoding).strip()
    if not text.startswith("["):
        text = "[" + ",\n".join(filter(str.strip, text.split("\n"))) + "]"
    if not is_record_list(records := json.loads(text)):
        raise ValueError("a JSON file must have one object for each row")
    return OpenTable(list(_list_json_columns("", records)), len(records), notes)


def open_workbook(path: Path, options: ReadOptions, stack: contextlib.ExitStack) -> OpenTable:
    """Read the worksheet `options.key` of an Excel or OpenDocument file, or its first table."""
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_filelike(stack.enter_context(path.open("rb")))
    sheets = {
        name: workbook.get_sheet_by_name(name, load_merged_cells=False)
        for name in workbook.sheet_names
    }
    sheet_names = [name for name, sheet in sheets.items() if sheet.start is not None]
    if not sheet_names:
        raise ValueError("the file has no rows")
    sheet_name = _resolve_key(sheet_names, options.key or sheet_names[0], "worksheets")
    rows: list[list[Any]] = sheets[sheet_name].to_python(skip_empty_area=False)[
        options.skip_lines :
    ]
    _, first_index = sheets[sheet_name].start or (0, 0)
    rows = [[None if cell == "" else cell for cell in row[first_index:]] for row in rows]
    layout = find_layout(rows[:SAMPLE_ROW_COUNT], options)
    if len(sheet_names) > 1 and options.key is None:
        layout.notes.append(
            f"read the first of the worksheets {sheet_names}; --key selects another"
        )
    data_rows = rows[layout.data_start :]
    columns = [
        RawColumn.from_values([row[index] for row in data_rows]) for index in range(layout.width)
    ]
    is_empty = np.all([column.array < 0 for column in columns], axis=0)
    return assemble_table(layout, columns, is_empty, options)
