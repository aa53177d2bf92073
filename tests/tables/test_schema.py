"""`Columns` gives the same result for every table type, and preserves missing values."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from kf_keras.tables.schema import Columns, find_unique_rows

pytestmark = pytest.mark.filterwarnings("error")

TABLE = {"n": [1, None, 3], "flag": [True, False, None], "city": ["Rome", None, "Oslo"]}
ENCODED_VALUES = [[1, 1, 1], [np.nan, 0, np.nan], [3, np.nan, 0]]
RECORDS = np.array(
    [(1, True, "Rome"), (7, False, "Bern"), (3, True, "Oslo")],
    dtype=[("n", "i4"), ("flag", "?"), ("city", "S8")],
)
RECORD_MASK = [(0, 0, 0), (1, 0, 1), (0, 1, 0)]
TABLE_FACTORIES = {
    "dict": lambda: TABLE,
    "dict of series": lambda: {name: pd.Series(values) for name, values in TABLE.items()},
    "pandas": lambda: pd.DataFrame(TABLE, index=[5, 5, 2]),
    "pandas, objects": lambda: pd.DataFrame(TABLE, dtype=object),
    "pandas, nullable": lambda: pd.DataFrame(TABLE).convert_dtypes(),
    "pandas, Arrow": lambda: pd.DataFrame(TABLE).convert_dtypes(dtype_backend="pyarrow"),
    "pandas, categories": lambda: pd.DataFrame(TABLE).astype({"city": "category"}),
    "polars": lambda: pl.DataFrame(TABLE),
    "polars, lazy": lambda: pl.LazyFrame(TABLE).cast({"city": pl.Categorical}),
    "polars, enum": lambda: pl.DataFrame(TABLE).cast({"city": pl.Enum(["Rome", "Bern", "Oslo"])}),
    "Arrow": lambda: pa.table(TABLE),
    "Arrow, dictionary": lambda: pa.table(
        TABLE | {"city": pa.array(TABLE["city"]).dictionary_encode()}
    ),
    "masked records": lambda: np.ma.array(RECORDS, mask=RECORD_MASK),
}


@pytest.mark.parametrize("table_type", TABLE_FACTORIES)
def test_from_table_gives_same_columns_for_each_table_type(table_type):
    columns = Columns.from_table(TABLE_FACTORIES[table_type](), "table")
    assert columns.names == ("n", "flag", "city")
    assert columns.categories == (None, None, ("Oslo", "Rome"))
    np.testing.assert_array_equal(columns.values, ENCODED_VALUES)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (list(zip(*TABLE.values(), strict=True)), ENCODED_VALUES),
        (pd.DataFrame(TABLE).convert_dtypes().to_numpy(), ENCODED_VALUES),
        ([datetime.date(1970, 1, 2), None], [[86_400], [np.nan]]),
        ([[1, "b"], [2, "a"]], [[1, 1], [2, 0]]),
        (np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]), [[1, np.nan], [3, 4]]),
        (np.ma.array([1.0, np.inf], mask=[0, 1]), [[1], [np.nan]]),
        (pd.Series([Decimal("1.5"), None], name="price"), [[1.5], [np.nan]]),
        (pl.Series(["b", None, "a"]), [[1], [np.nan], [0]]),
        (pa.chunked_array([[1, None]]), [[1], [np.nan]]),
        (np.array(["1970-01-02", "NaT"], "M8[D]"), [[86_400], [np.nan]]),
        (pd.Series(pd.to_datetime(["1970-01-01 02:00+01:00", None])), [[3600], [np.nan]]),
        (pl.Series([datetime.timedelta(minutes=1), None]), [[60], [np.nan]]),
        (pl.Series([datetime.date(1970, 1, 3)]), [[2 * 86_400]]),
    ],
)
def test_from_table_encodes_unnamed_table(table, expected):
    columns = Columns.from_table(table, "table")
    assert columns.names is None
    np.testing.assert_array_equal(columns.values, expected)


def test_align_table_matches_column_names_and_categories():
    reference = Columns.from_table(
        pd.DataFrame({"zip": pd.Categorical([75, 10]), "city": ["a", "c"]}), ""
    )
    actual = reference.align_table({"city": ["b", "c", None], "zip": [75.0, np.nan, 3.0]}, "data")
    assert actual.categories == (("10", "75", "3"), ("a", "c", "b"))
    np.testing.assert_array_equal(actual.values, [[1, 2], [np.nan, 1], [2, np.nan]])
    assert reference.align_table([], "data").values.shape == (0, 2)


def test_align_table_accepts_all_missing_column_of_any_type():
    table = pd.DataFrame({"n": pd.array([None], "string"), "flag": [None], "city": [np.nan]})
    actual = Columns.from_table(TABLE, "reference").align_table(table, "data")
    assert np.isnan(actual.values).all()


def test_from_table_copies_input_array():
    array = np.zeros((2, 2))
    assert not np.shares_memory(Columns.from_table(array, "table").values, array)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE | {"n": [1, np.inf, 2]}, "infinite values in column 'n'"),
        (TABLE | {"n": ["1", "two", "2"]}, r"'n' of `data` must hold numbers.*'two' in row 2"),
        (TABLE | {"n": [1, 2]}, r"equal length. Received: lengths=\[2, 3\]"),
        (TABLE | {"n": np.zeros((3, 2))}, "Column 'n' of `data` must have one value in each row"),
        (pa.table(TABLE | {"n": [[1], [2, 3], []]}), "Column 'n' of `data` must hold numbers"),
        (TABLE | {"extra": [1, 2, 3]}, "the reference's columns"),
        (np.zeros((3, 2)), "the reference's 3 features"),
        (np.zeros((3, 3, 1)), r"must be a table.*\(3, 3, 1\)"),
        (np.ones((3, 3), complex), "Received: complex"),
        ("events.csv", "must be a table.*Received: str"),
        (sparse.eye_array(3), "is sparse"),
    ],
)
def test_align_table_rejects_invalid_table(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Columns.from_table(TABLE, "reference").align_table(table, "data")


def test_find_unique_rows_orders_by_first_occurrence():
    first_indices, inverse = find_unique_rows(
        np.array([[2, np.nan], [0, 1], [2, np.nan], [-0.0, 1], [1, 1]])
    )
    assert (first_indices.tolist(), inverse.tolist()) == ([0, 1, 4], [0, 1, 0, 1, 2])
