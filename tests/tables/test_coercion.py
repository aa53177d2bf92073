"""Type inference, and the coercion of later tables to the reference's types."""

import numpy as np
import pandas as pd
import pytest

from kf_keras.tables.schema import Columns

pytestmark = pytest.mark.filterwarnings("error")

NOON = pd.Timestamp("2024-01-31 12:00").timestamp()
MIDNIGHT = NOON - 12 * 3600


def infer_column(values):
    return Columns.from_table({"x": values}, "reference")


def coerce_column(reference_values, values):
    return infer_column(reference_values).align_table({"x": values}, "data").to_dict()["x"]


@pytest.mark.parametrize(
    ("type_name", "expected", "spellings"),
    [
        ("number", 1234.5, ["1234.5", " 1,234.50 ", "1.234,5", "1 234,5", "1'234.5", "1.2345D+03"]),
        ("number", 1234.5, ["$1,234.50", "1.234,50\xa0€", "R$ 1.234,50", "+1234.5", "123450%"]),
        ("number", -0.57, ["-.57", "−0,57", "-57%", "-57 %", "(0.57)", "($0.57)", "$-0.57"]),
        ("number", 1234567, ["1,234,567", "1.234.567", "12,34,567", "1.234567E6"]),
        ("boolean", 1, ["true", "TRUE", "True", "WAHR"]),
        ("timestamp", NOON, ["2024-01-31T12:00:00", "2024-01-31 13:00+01:00", "2024/1/31 12:00"]),
        ("timestamp", NOON, ["1/31/24 12:00 PM", "31/01/2024 12:00", "2024-01-31 12:00:00 UTC"]),
        ("timestamp", MIDNIGHT, ["31.01.2024", "31-Jan-24", "Wednesday, January 31, 2024"]),
        ("duration", 48_600, ["13:30", "1:30:00 PM", "0 days 13:30:00"]),
    ],
)
def test_text_is_parsed(type_name, expected, spellings):
    for text in spellings:
        table = infer_column([text, "?", "-", "-nan", "N/A", "", None])
        assert table.types[0].name == type_name, text
        np.testing.assert_array_equal(table.values[:, 0], [expected] + [np.nan] * 6, text)


@pytest.mark.parametrize(
    "values",
    [
        ["01", "10"],
        ["1", "2", "3+"],
        ["+", "-"],
        ["1.2.3", "1.2.10"],
        ["10.0.0.1", "192.168.100.200"],
        ["1-2", "3-4"],
        ["May", "June"],
        ["1D2", "3D4"],
        ["1_000", "2_000"],
        ["true", "false", "maybe"],
        pd.Categorical(["1", "2"]),
        pd.Categorical(["NA", "EU"]),
    ],
)
def test_codes_stay_categories(values):
    assert infer_column(values).categories == (tuple(sorted(values)),)


def test_missing_marker_is_a_category_beside_another_missing_value():
    assert infer_column(["NA", "SE", None]).categories == (("NA", "SE"),)
    assert coerce_column(["NA", "SE", None], ["NA", "", "NULL"]).tolist() == ["NA", None, None]
    assert coerce_column(["NA", "SE"], ["NA", None]).tolist() == [None, None]


def test_stray_text_among_numbers_is_rejected():
    with pytest.raises(ValueError, match=r"'x' of `reference`.*--categorical.*'12 kg' in row 31"):
        infer_column([*map(str, range(30)), "12 kg"])


@pytest.mark.parametrize(
    ("reference_values", "values", "expected"),
    [
        (["01", "02", "X9"], [1, 2, 3], ["01", "02", "3"]),
        (["01", "02", "X9"], ["1", "2.0"], ["01", "02"]),
        (["1.1", "1.10", "x"], ["1.10", "1.1"], ["1.10", "1.1"]),
        (["true", "maybe"], [True], ["true"]),
        (["Yes", "No", "a"], ["YES", "no", "A"], ["Yes", "No", "A"]),
        (["Zu\u0308rich"], [" Z\xfcrich"], ["Z\xfcrich"]),
        (pd.cut([1, 5], [0, 3, 6]), pd.cut([5, np.nan], [0, 3, 6]), ["(3, 6]", None]),
        (pd.cut([1, 5], [0, 3, 6]), ["(3.0, 6.0]"], ["(3, 6]"]),
        ([True, False], ["no", "TRUE", 1], [0, 1, 1]),
        (["1,234.5"], ["1,234"], [1234]),
        (["1.234,5"], ["1,234", "1.234"], [1.234, 1234]),
        (["1.234,5"], ["1.234", "0.5"], [1.234, 0.5]),
        (["31/01/1970"], ["02/01/1970"], [86_400]),
        ([None], ["a", None], ["a", None]),
        (pd.array([None], "string"), [2.5], [2.5]),
        (np.float32([0.1]), [0.1, 1e300], [float(np.float32(0.1)), 1e300]),
        ([0.1, 0.1, 0.7, 0.7], np.float32([0.7, 0.1, 0.5]), [0.7, 0.1, 0.5]),
        ([0.1], [0.1 + 1e-12], [0.1 + 1e-12]),
    ],
)
def test_later_column_is_coerced_to_reference(reference_values, values, expected):
    assert coerce_column(reference_values, values).tolist() == expected


@pytest.mark.parametrize(
    ("reference_values", "values", "message"),
    [
        ([1.5], ["1,234"], "ambiguous.*--decimal.*'1,234'"),
        ([1.5], ["1,5", "2.5"], "in one format.*'1,5'"),
        ([1.5], ["2024-01-31"], "must hold numbers.*'2024-01-31'"),
        (["2024-01-31"], ["01/02/2024"], "ambiguous.*--date-order"),
        (["2024-01-31"], ["13/02/2024", "02/13/2024"], "in one format"),
        (["2024-01-31"], ["2024-02-30"], "must hold timestamps"),
        (["2024-01-31"], [45322], "must hold timestamps.*45322"),
        (["01", "001"], [1], "matches several"),
    ],
)
def test_value_that_cannot_be_coerced_is_rejected(reference_values, values, message):
    with pytest.raises(ValueError, match=f"Column 'x' of `data`.*{message}"):
        coerce_column(reference_values, values)


def test_table_with_too_many_columns_is_rejected():
    with pytest.raises(ValueError, match="at most 10,000 columns"):
        Columns.from_table(np.zeros((2, 10_001)), "reference")
