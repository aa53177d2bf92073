"""`read_table` on files that each format's library wrote, and on variants of delimited text."""

import sys

import awkward
import h5py
import numpy as np
import pandas as pd
import pytest
import uproot

from kf_keras.tables import file_columns
from kf_keras.tables.file_columns import ReadOptions
from kf_keras.tables.readers import read_table
from tests.tables.support import read_columns

VALUES = [[1.5, -2], [3, 40]]
FRAME = pd.DataFrame(VALUES, columns=["Pt", "a*b [GeV]"], index=[7, 3])
ARRAYS = {name: column.to_numpy() for name, column in FRAME.items()}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_root_trees(path, **trees):
    with uproot.recreate(path) as file:
        file["histogram"] = np.histogram([1, 2])
        for name, tree in trees.items():
            file.mktree(name, tree)


def write_rntuple(path):
    with uproot.recreate(path) as file:
        file.mkrntuple("events", ARRAYS)


WRITERS = {
    "a.csv": FRAME.to_csv,
    "a.parquet": FRAME.to_parquet,
    "a.feather": FRAME.to_feather,
    "a.xlsx": FRAME.to_excel,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.npy": lambda path: np.save(path, FRAME.to_records(index=False)),
    "a.npz": lambda path: np.savez(path, **ARRAYS),
    "columns.h5": lambda path: write_hdf5(
        path, {f"run/{name}": array for name, array in ARRAYS.items()}
    ),
    "records.h5": lambda path: write_hdf5(path, {"events": FRAME.to_records(index=False)}),
    "tree.root": lambda path: write_root_trees(
        path, events={"Pt": ARRAYS["Pt"], "a*b": ARRAYS["a*b [GeV]"]}
    ),
    "rntuple.root": write_rntuple,
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_reader_parses_each_format_and_rejects_truncated_file(file_name, tmp_path):
    path = tmp_path / file_name
    WRITERS[file_name](path)
    table = read_columns(path)
    assert (table.names[0], table.names[1][:3], table.values.tolist()) == ("Pt", "a*b", VALUES)
    assert read_columns(path, ["PT"]).values.tolist() == [[1.5], [3]]
    with pytest.raises(ValueError, match=r"no column 'eta'. Available columns: .*'Pt', 'a\*b"):
        read_columns(path, ["eta"])
    path.write_bytes(path.read_bytes()[: 18 if file_name in ("a.csv", "a.jsonl") else 150])
    with pytest.raises(ValueError, match=f"Cannot read .*{file_name}"):
        read_columns(path)


@pytest.mark.parametrize("file_name", ["tree.root", "rntuple.root", "a.parquet", "a.jsonl"])
def test_reader_flattens_struct_and_skips_or_indexes_jagged_column(file_name, tmp_path):
    path = tmp_path / file_name
    events = awkward.Array({"met": [1.5, 3], "jets": [[7.0], [8.0, 9.0]]})
    if file_name == "tree.root":
        write_root_trees(path, events={"met": events.met, "jets": events.jets})
    else:
        events["vertex"] = awkward.zip({"x": [1.0, 2.0]})
        frame = pd.DataFrame(events.to_list())
        if file_name == "rntuple.root":
            with uproot.recreate(path) as file:
                file.mkrntuple("events", events)
        elif file_name == "a.parquet":
            frame.to_parquet(path)
        else:
            frame.to_json(path, orient="records", lines=True)
        assert read_columns(path, ["vertex.*"]).to_dict()["vertex.x"].tolist() == [1, 2]
    table = read_table(path, ReadOptions())
    assert set(table.columns) - {"vertex.x", "njets"} == {"met"}
    assert table.notes[0].startswith("skipped 'jets': jagged")
    actual = read_columns(path, ["jets[0]", "jets[1]"]).values
    np.testing.assert_array_equal(actual, [[7, np.nan], [8, 9]])
    with pytest.raises(ValueError, match="'jets' is jagged"):
        read_columns(path, ["jets"])


def test_root_reader_requires_key_for_several_trees(tmp_path):
    path = tmp_path / "a.root"
    write_root_trees(path, events={"Pt": ARRAYS["Pt"]}, runs={"n": np.arange(3)})
    with pytest.raises(ValueError, match=r"trees \['events', 'runs'\]. Select one with --key"):
        read_columns(path)
    assert read_columns(path, key="events").values.tolist() == [[1.5], [3]]


def test_hdf5_reader_follows_links_and_rejects_broken_link(tmp_path):
    path = tmp_path / "a.h5"
    write_hdf5(tmp_path / "other.h5", {"c": [5, 6]})
    links = {"b": h5py.SoftLink("/a"), "c": h5py.ExternalLink("other.h5", "c")}
    write_hdf5(path, {"a": [1, 2], **links, "version": 3})
    assert read_columns(path).values.tolist() == [[1, 1, 5], [2, 2, 6]]
    (tmp_path / "other.h5").unlink()
    with pytest.raises(ValueError, match=r"each link must have a target. Received: \['c'\]"):
        read_columns(path)


def test_parquet_reader_adds_partition_column_and_accepts_large_integers(tmp_path):
    frame = pd.DataFrame({"hash": [2**62, 2**60], "site": ["a", "b"]})
    frame.to_parquet(tmp_path / "runs", partition_cols=["site"], index=False)
    table = read_columns(tmp_path / "runs")
    assert table.values.tolist() == [[2**62, 0], [2**60, 1]]
    assert table.categories == (None, ("a", "b"))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_file_name_is_not_a_pattern(suffix, tmp_path):
    WRITERS[f"a{suffix}"](tmp_path / f"a{suffix}")
    with pytest.raises(ValueError, match="No such file"):
        read_columns(tmp_path / f"*{suffix}")


def test_npy_reader_selects_columns_by_index(tmp_path):
    np.save(tmp_path / "events.npy", np.arange(6).reshape(2, 3))
    assert read_columns(tmp_path / "events.npy", ["2", "0"]).values.tolist() == [[2, 0], [5, 3]]


def test_npy_reader_rejects_pickled_objects(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}, {}]]))
    with pytest.raises(ValueError, match="allow_pickle"):
        read_columns(tmp_path / "objects.npy")


def test_missing_library_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ValueError, match=r"python_calamine: pip install .kf-keras\[files\]"):
        read_columns(tmp_path / "a.xlsx")


@pytest.mark.parametrize("file_name", ["a.csv", "a.npy"])
def test_reader_rejects_too_many_columns_or_values(file_name, tmp_path, monkeypatch):
    path = tmp_path / file_name
    write = np.save if file_name == "a.npy" else np.savetxt
    write(path, np.ones((3, 20_000)))
    with pytest.raises(ValueError, match=r"at most 10,000 columns.*Received: 20,000"):
        read_columns(path)
    write(path, np.ones((30, 4)))
    monkeypatch.setattr(file_columns, "MAX_VALUES", 119)
    with pytest.raises(ValueError, match="at most 119 values"):
        read_columns(path)
    monkeypatch.setattr(file_columns, "MAX_VALUES", 120)
    assert read_columns(path).values.shape == (30, 4)
