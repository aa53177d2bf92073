"""The encoding without type inference, in which every string in memory is a category.

Calibration files up to version 4 and estimator files of version 1 were fitted with it, so its
results must not change.
"""

import numpy as np

from kf_keras.tables.categories import coerce_categories
from kf_keras.tables.coercion import ColumnType, ParsedColumn, convert_to_numbers
from kf_keras.tables.containers import RawColumn

UNTYPED = ColumnType("untyped")
_MISSING_FIELDS = ("", "nan", "na", "n/a", "null", "none")


def _is_numeric_field(field: object) -> bool:
    text = str(field).strip().casefold().lstrip("+-−")
    return text in _MISSING_FIELDS or text.replace(",", "").replace(".", "").split("e")[0].isdigit()


def encode_untyped_column(
    column: RawColumn, description: str
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Encode a reference column as categories if it has text, and otherwise as numbers.

    Args:
        column: The column, of n rows. In a text file, plain numbers do not count as text.
        description: The start of error messages, which identifies the column.

    Returns:
        The numbers or the category codes (n,), and the sorted labels or `None`.
    """
    values = column.distinct_values or ()
    if column.is_from_text_file:
        has_text = not all(map(_is_numeric_field, values))
    else:
        has_text = any(isinstance(value, str) for value in values)
    if has_text or column.is_categorical:
        return coerce_categories(column, (), UNTYPED.name, description)
    return convert_to_numbers(ParsedColumn.from_column(column), UNTYPED, set(), description)[
        0
    ], None
