"""Text files as people and programs save them: each gives the clean result or a clear error."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kf_keras.tables.file_columns import ReadOptions
from kf_keras.tables.readers import read_table
from tests.tables.support import read_columns

VALUES = [[1.5, -2], [3, 40]]


@pytest.fixture
def write_text(tmp_path):
    def write_file(text, encoding="utf-8"):
        (tmp_path / "events.csv").write_bytes(text.encode(encoding))
        return tmp_path / "events.csv"

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffRun 7\r\n\r\na;b\r\n1,5;-2\r\n3;40\r\n;\r\n",
        "a,b\r1.5,-2\r3,40",
        "a,b\r\r\n1.5,-2\r\r\n3,40\r\r\n",
        "a,b\r\n1.5,-2\n \n3,40\n\n\n",
        "a, b\n1.5, -2\n3, 40\n",
        'a, b\n"1.5", "-2"\n3, 40\n',
        '"a"\t"b"\n"1.5"\t"−2"\n3\t40',
        "   a   b\n  1.5   -2\n  3   40\n",
        "# a b\n1.5 -2\n3 40\n",
        "# a,b\n1.5,-2\n3,40\n",
        "sep=|\na|b\n1.5|-2\n3|40\n",
        "Report,\n,\na,b\n1.5,-2\n3,40\n",
        "Report, May\n\na,b\n1.5,-2\n3,40\n",
        "a,b\n\n1.5,-2\n3,40\n",
        ",Report,,\n,,,\n,a,b,\n,1.5,-2,\n,3,40,\n",
        "a,b,\n1.5,-2,\n3,40,\n",
        "a,b\n1.5,-2,\n3,40,\n",
        "a,b\n1.5,-2\n3,40\n\x1a",
        ",a,b\n0,1.5,-2\n1,3,40\n",
        "a,b\n1.5D+00,-2.0d+00\n300%,$40\n",
    ],
)
def test_dialect_gives_clean_table(text, write_text):
    table = read_columns(write_text(text))
    assert (table.names, table.values.tolist()) == (("a", "b"), VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,4e1\n",
        "1,5;-2,0\n3,0;40,0\n",
        "  1.5   -2\n  3   40\n",
        pd.DataFrame(VALUES).to_csv(),
        pd.DataFrame(VALUES).to_csv(index=False),
    ],
)
def test_file_without_names_keeps_all_rows(text, write_text):
    table = read_columns(write_text(text))
    assert (table.names, table.values.tolist()) == (("0", "1"), VALUES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("city\nNew York\nOslo\n", {"city": ["New York", "Oslo"]}),
        ("Report\n\nsize\n1\n2\n", {"size": [1, 2]}),
        ("a,b\n\nx,u\ny,v\nz,w\n", {"a": ["x", "y", "z"], "b": ["u", "v", "w"]}),
        ("home city\nNew York\nSan Jose\n", {"home city": ["New York", "San Jose"]}),
        ('x\n"1,5"\n2\n', {"x": [1.5, 2]}),
        ("a,b\n'x,1\ny',2\n", {"a": ["'x", "y'"], "b": [1, 2]}),
        ('a,b\n5" disk,1\ny,2\n', {"a": ['5" disk', "y"], "b": [1, 2]}),
        ("#,a\n#1,2\n#2,3\n", {"#": ["#1", "#2"], "a": [2, 3]}),
        ("a,,c\n1,2,3\n4,5,6\n", {"a": [1, 4], "1": [2, 5], "c": [3, 6]}),
        ("a,b\n0x10,1\n0x11,2\n", {"a": ["0x10", "0x11"], "b": [1, 2]}),
        ("a;b\n1.234;1,5\n987;2\n", {"a": [1234, 987], "b": [1.5, 2]}),
        ("a;b\n1.234;1.5\n987;2\n", {"a": [1.234, 987], "b": [1.5, 2]}),
    ],
)
def test_fields_are_not_misread(text, expected, write_text):
    columns = read_columns(write_text(text)).to_dict()
    assert {name: values.tolist() for name, values in columns.items()} == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("2023,2024\n1.5,-2\n3,40\n", "--header or --no-header", {"header": True}, VALUES),
        ("a;b\n1,500;-2\n3;40\n", "'a'.*--decimal.*'1,500'", {"decimal": ","}, VALUES),
        ("a;b\n1,500;2\n", "'a'.*--decimal", {"decimal": "."}, [[1500, 2]]),
        ("a\n01/02/1970\n", "'a'.*--date-order", {"date_order": "month-first"}, [[86_400]]),
        ("x\n1,5\n3,25\n", "--delimiter", {"delimiter": ";"}, [[1.5], [3.25]]),
        ("Title\n1.5,-2\n3,40\n", "--skip-lines", {"skip_lines": 1}, VALUES),
    ],
)
def test_ambiguity_names_the_option_that_settles_it(text, message, options, expected, write_text):
    with pytest.raises(ValueError, match=message):
        read_columns(write_text(text))
    assert read_columns(write_text(text), **options).values.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4\n5", r"must have 2 fields.*\['5'\] in line 4"),
        ("a,b\n1,2\n1,269.7,2\n3,4\n", "2 fields in line 3, saw 3"),
        ('a,b\n1,x\n2,"y\n3,z\n4,z\n', "EOF inside string"),
        ("city,2023\nOslo,1.5\n", "--header"),
        ('"a" "b"\n"1" 1.5 -2\n"2" 3 40\n', "header must have the 3 fields"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b\n1,inf\n", "infinite values in column 'b'"),
        ("\n\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_malformed_text_is_rejected(text, message, write_text):
    with pytest.raises(ValueError, match=message):
        read_columns(write_text(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("label", ["Zürich", "£", "20 °C", "é"])
def test_encoding_is_detected_after_many_ascii_rows(encoding, label, write_text):
    path = write_text("a,b\n" + "1,x\n" * 60_000 + f"2,{label}\n", encoding)
    assert set(read_columns(path).categories[1]) == {"x", label}


def test_other_code_page_is_noted_and_selectable(write_text):
    path = write_text("a,b\n1,Москва\n", "cp1251")
    assert "--encoding" in read_table(path, ReadOptions()).notes[0]
    assert read_columns(path, encoding="cp1251").categories[1] == ("Москва",)


@pytest.mark.parametrize(
    ("rows", "options", "expected_count"),
    [
        (["1,2"] * 50 + [","] + ["1,2"] * 50 + [","] * 30, {}, 100),
        (["1,2"] * 50 + [","] + ["1,2"] * 50, {"empty_rows": "keep"}, 101),
        (["1,2", ",", ","] * 20, {}, 60),
        (["1,2", ",", ","] * 20, {"empty_rows": "skip"}, 20),
        (["1,", ",2", "1,2"] * 20 + [","], {}, 61),
    ],
)
def test_empty_rows_are_padding_or_observations(rows, options, expected_count, write_text):
    table = read_table(write_text("\n".join(["a,b", *rows])), ReadOptions(**options))
    assert len(table.columns["a"]) == expected_count
    assert bool(table.notes) != bool(options)


def test_pipe_is_read_once():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"a,b\n1.5,-2\n\n3,40\n")
    os.close(write_descriptor)
    assert read_columns(Path(f"/dev/fd/{read_descriptor}")).values.tolist() == VALUES
    os.close(read_descriptor)


def test_first_row_with_missing_values_is_not_a_title(write_text):
    assert len(read_columns(write_text("1,,\n2,3,4\n5,6,7\n8,9,1\n"))) == 4


def test_quoted_empty_field_of_single_column_is_an_observation(write_text):
    actual = read_columns(write_text('a\n1\n""\n2\n""\n\n')).values[:, 0]
    np.testing.assert_array_equal(actual, [1, np.nan, 2, np.nan])


def test_text_after_the_sampled_rows_is_preserved(write_text):
    rows = ["1.50,1.5,2024-01-31"] * 300 + ["X9,$2,1/31/2024"] * 300 + ["1.50,-,?"] * 300
    table = read_columns(write_text("\n".join(["a,b,c", *rows])))
    assert table.categories == (("1.50", "X9"), None, None)
    day = pd.Timestamp("2024-01-31").timestamp()
    expected = [[0, 1.5, day], [1, 2, day], [0, np.nan, np.nan]]
    np.testing.assert_array_equal(table.values[::300], expected)
