"""`load_table` and `load_columns` on synthetic, invalid and real files."""

import gzip
import hashlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kf_keras.data import DataError, DataMissing, load_columns, load_table
from kf_keras.data.table_catalog import TABLE_SETS

CSV_CONTENT = b"a,b\n1,2.5\n-3,4e-2\n"
VALUES = np.array([[1, 2.5], [-3, 0.04]])


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    """The path, not yet written, of "cms_zmumu", whose catalog entry is patched to `VALUES`."""
    checksum = hashlib.sha256(VALUES.tobytes()).hexdigest()
    table_set = replace(TABLE_SETS["cms_zmumu"], columns=("a", "b"), row_count=2, checksum=checksum)
    monkeypatch.setitem(TABLE_SETS, "cms_zmumu", table_set)
    monkeypatch.setenv("KF_KERAS_DATA", str(tmp_path))
    (tmp_path / "tabular").mkdir()
    return tmp_path / "tabular" / "cms_zmumu.csv"


def read_compressed_table(data_directory, name):
    return (data_directory / "tabular" / f"{TABLE_SETS[name].file_name}.gz").read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        CSV_CONTENT,
        gzip.compress(CSV_CONTENT, mtime=0),
        b"\xef\xbb\xbf" + CSV_CONTENT.replace(b"\n", b"\r\n"),
        CSV_CONTENT.strip(),
    ],
    ids=["uncompressed", "gzip", "bom_and_crlf", "no_trailing_newline"],
)
def test_load_table_accepts_encoding_variants(table_path, content):
    table_path.write_bytes(content)
    columns, values = load_table("cms_zmumu")
    assert columns == ("a", "b")
    np.testing.assert_array_equal(values, VALUES, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (CSV_CONTENT[:10], r"has the shape \(1, 2\)"),
        (CSV_CONTENT[:12], "cannot be parsed as a table"),
        (b"\xff\n\xfe\n", "cannot be parsed as a table"),
        (CSV_CONTENT.replace(b"2.5", b"2.6"), "has values that do not match the checksum"),
        (gzip.compress(CSV_CONTENT, mtime=0)[:-4], "is a truncated"),
    ],
)
def test_corrupt_csv_error_includes_file_name(table_path, content, message):
    table_path.write_bytes(content)
    with pytest.raises(DataError, match=f"cms_zmumu.csv {message}"):
        load_table("cms_zmumu")


def test_load_table_rejects_missing_file_and_unknown_name(table_path):
    with pytest.raises(DataMissing, match=r"cms_zmumu\.csv is missing"):
        load_table("cms_zmumu")
    with pytest.raises(ValueError, match=r"one of .*kin40k"):
        load_table("susy")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kin40k", {"header": None}),
        ("higgs_sample", {"header": None, "sep": "\t"}),
        ("cms_zmumu", {}),
    ],
)
def test_real_tables_match_pandas(real_data, name, options):
    expected = pd.read_csv(next((real_data / "tabular").glob(f"{name}.*")), **options)
    columns, values = load_table(name, real_data)
    np.testing.assert_allclose(values, expected.to_numpy(), rtol=1e-12)
    if not options:
        assert columns == tuple(expected.columns)


def test_real_text_columns_match_pandas(real_data):
    names, path = TABLE_SETS["adult"].columns, real_data / "tabular" / "adult.csv.gz"
    expected = pd.read_csv(path, names=names, skipinitialspace=True, na_values="?")
    pd.testing.assert_frame_equal(pd.DataFrame(load_columns("adult")), expected, check_dtype=False)


@pytest.mark.parametrize("name", ["concrete", "phoneme", "sick"])
def test_downloaded_real_table_matches_local_file(name, real_data, server, monkeypatch):
    table_set = TABLE_SETS[name]
    (download,) = table_set.downloads
    content = read_compressed_table(real_data, name)
    if not download.url.endswith(".gz"):
        content = gzip.decompress(content)
    local_download = download._replace(url=server.add_file(name, content).url)
    monkeypatch.setitem(TABLE_SETS, name, replace(table_set, downloads=[local_download]))
    np.testing.assert_array_equal(load_table(name).values, load_table(name, real_data).values)


def test_download_checksums_match_real_files(real_data):
    for name in TABLE_SETS.keys() - {"higgs_sample"}:  # its file concatenates two downloads
        compressed_content = read_compressed_table(real_data, name)
        digests = [
            hashlib.sha256(content).hexdigest()
            for content in (compressed_content, gzip.decompress(compressed_content))
        ]
        assert TABLE_SETS[name].downloads[0].checksum in digests, name


def test_arff_table_preserves_names_text_and_missing_values(real_data):
    lines = gzip.decompress(read_compressed_table(real_data, "sick")).decode().splitlines()
    fields = np.array([line.split(",") for line in lines if line[:1] not in ("%", "@", "")])
    actual = load_columns("sick")
    assert [sex or "?" for sex in actual["sex"]] == list(fields[:, 1])
    np.testing.assert_array_equal(
        actual["TSH"], np.where(fields[:, 17] == "?", "nan", fields[:, 17]).astype(float)
    )


@pytest.mark.parametrize(
    "content",
    [
        b"1,2\n",
        b"@relation a\n@attribute b real\n@data\nx\n",
        b"@relation a\n@attribute b real\n@attribute c real\n@data\n1\n",
    ],
)
def test_corrupt_arff_error_includes_file_name(table_path, content):
    table_path.with_name("sick.arff").write_bytes(content)
    with pytest.raises(DataError, match=r"sick\.arff cannot be parsed as a table"):
        load_table("sick")
