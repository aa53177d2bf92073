"""Random mixed-type tables, and their copies in every container and file format."""

import gzip
import io
import unicodedata
from decimal import Decimal

import awkward
import h5py
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import uproot

from kf_keras.tables.file_columns import ReadOptions
from kf_keras.tables.readers import read_table
from kf_keras.tables.schema import Columns


def read_columns(path, columns=None, **options):
    return Columns.from_table(read_table(path, ReadOptions(**options), columns).columns, path.name)


def assert_same_columns(actual, expected):
    np.testing.assert_equal(
        (actual.names, actual.categories), (expected.names, expected.categories)
    )
    assert actual.get_type_names() == expected.get_type_names()
    np.testing.assert_array_equal(actual.values, expected.values)


def generate_table(row_count, rng):
    """Return columns of every type in random order. All but "count" have missing values."""
    times = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(5e7, size=row_count), "s")
    columns = {
        "size": rng.normal(0, 10.0 ** rng.integers(-2, 5), row_count).round(rng.integers(3, 7)),
        "price": rng.choice([0.35, 0.57, 19.99, 1234.5, -12000], row_count),
        "flag": rng.random(row_count) < 0.4,
        "city": rng.choice(["Zürich", "São Paulo", 'a, "b"; c', "two\nlines"], row_count),
        "code": rng.choice(["007", "012", "120"], row_count),
        "time": times,
        "day": times.normalize().to_numpy()[::-1],
    }
    table = pd.DataFrame(columns).astype({"flag": "boolean"})
    table = table.mask(rng.random(table.shape) < 0.1)
    table["count"] = rng.integers(-5, 3000, row_count)
    return table[rng.permutation(table.columns)]


def list_records(table):
    return table.astype(object).where(table.notna(), None).to_dict("records")


def convert_to_text(table):
    return table.astype("string").astype(object).fillna("").astype(str)


def _use_decimals(table):
    return table.assign(price=[None if pd.isna(x) else Decimal(str(x)) for x in table["price"]])


CONTAINERS = {
    "pandas": lambda table: table.set_axis(np.arange(len(table))[::-1]),
    "pandas, objects": lambda table: table.astype(object),
    "pandas, Arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "pandas, text": convert_to_text,
    "pandas, from CSV": lambda table: pd.read_csv(
        io.StringIO(table.to_csv(index=False)), dtype={"code": str}
    ),
    "polars": lambda table: pl.from_pandas(table),
    "Arrow, with index": lambda table: pa.Table.from_pandas(table, preserve_index=True),
    "Arrow, decimals": lambda table: pa.Table.from_pandas(_use_decimals(table)),
    "records": list_records,
    "dict of lists": lambda table: {name: column.tolist() for name, column in table.items()},
}


def _write_workbook(table, path):
    workbook = openpyxl.Workbook()
    rows = [list(record.values()) for record in list_records(table)]
    for row in [["Monthly report"], [], list(table), *rows[:9], [], *rows[9:]]:
        workbook.active.append([None, *row])
    workbook.create_sheet("Notes").append(["checked"])
    workbook.save(path)


def _write_american_csv(table, path):
    table = table.assign(
        price=table["price"].map(
            lambda x: f"${x:,.2f} " if x > 0 else f"(${-x:,.2f})", na_action="ignore"
        ),
        count=table["count"].map("{:,}".format),
        flag=table["flag"].map({True: "TRUE", False: "FALSE"}),
        day=table["day"].dt.strftime("%d-%b-%y"),
    )
    text = table.to_csv(index=False, date_format="%m/%d/%Y %I:%M:%S %p")
    padding = "," * (table.shape[1] - 1)
    content = f'"Report, May"{padding}\n{padding}\n{text}{padding}\n{padding}\n'
    path.write_text(content, "utf-8-sig", newline="\r\n")


def _write_german_csv(table, path):
    table = table.assign(
        price=table["price"].map(
            lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,")), na_action="ignore"
        ),
        count=table["count"].map(lambda x: f"{x:,}".replace(",", ".")),
        flag=table["flag"].map({True: "WAHR", False: "FALSCH"}),
    )
    text = table.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S")
    path.write_text(f"sep=;\n{text}", "cp1252", newline="\r\n")


def _write_hdf5(table, path):
    with h5py.File(path, "w", track_order=True) as file:
        for name, column in convert_to_text(table).items():
            file[name] = table[name] if name in ("size", "count") else column.tolist()


def _write_root(table, path):
    text_table = convert_to_text(table)
    arrays = {
        name: column.to_numpy() if name in ("size", "count") else text_table[name].tolist()
        for name, column in table.items()
    }
    with uproot.recreate(path) as file:
        file.mkrntuple("events", awkward.Array(arrays))


def _write_parquet_directory(table, path):
    path.mkdir()
    table[:20].to_parquet(path / "part-0.parquet", index=False)
    table[20:].to_parquet(path / "part-1.parquet", index=False)
    (path / "_SUCCESS").touch()


WRITERS = {
    "index.csv": lambda table, path: table.to_csv(path),
    "polars.csv": lambda table, path: pl.from_pandas(table).write_csv(path),
    "markers.csv": lambda table, path: table.to_csv(path, index=False, na_rep="NA"),
    "american.csv": _write_american_csv,
    "german.csv": _write_german_csv,
    "british.csv.xz": lambda table, path: table.to_csv(
        path, index=False, sep="|", date_format="%d/%m/%Y %H:%M:%S"
    ),
    "decomposed.csv.gz": lambda table, path: path.write_bytes(
        gzip.compress(unicodedata.normalize("NFD", "Run 7\n\n" + table.to_csv()).encode())
    ),
    "unicode.txt": lambda table, path: table.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "archive.zip": lambda table, path: table.to_csv(path, index=False),
    "report.xlsx": _write_workbook,
    "lines.jsonl": lambda table, path: table.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "index.parquet": lambda table, path: table.rename_axis("row").to_parquet(path, index=True),
    "decimals.parquet": lambda table, path: _use_decimals(table).to_parquet(path),
    "directory": _write_parquet_directory,
    "table.feather": lambda table, path: table.to_feather(path),
    "columns.h5": _write_hdf5,
    "columns.npz": lambda table, path: np.savez(
        path, **{name: column.to_numpy(str) for name, column in convert_to_text(table).items()}
    ),
    "rntuple.root": _write_root,
}


def list_copies(table, directory):
    """Return `table` in each container, and as it is read from each file format."""
    copies = {name: convert(table) for name, convert in CONTAINERS.items()}
    directory.mkdir()
    for name, write in WRITERS.items():
        write(table, directory / name)
        copies[name] = read_table(directory / name, ReadOptions()).columns
    return copies
