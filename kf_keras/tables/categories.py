"""Category labels: their spelling, and the matching of values to a reference's labels."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from datetime import date, time, timedelta
from typing import Any

import numpy as np

from kf_keras.tables.containers import NUMERIC_TYPES, RawColumn
from kf_keras.tables.text_values import (
    BOOLEAN_SYNONYMS,
    MISSING_LABELS,
    convert_to_seconds,
    parse_text,
)

# A categorical column has the type "text" if at least this fraction of its values is distinct.
_MIN_TEXT_DISTINCT_FRACTION = 0.9
_MIN_TEXT_LABELS = 20
_INTERVAL_PATTERN = re.compile(r"([(\[])([-\w.+]+), ([-\w.+]+)([)\]])")
_DIGITS_PATTERN = re.compile(r"[0-9]{1,100}")


def format_verbatim_label(value: Any) -> str:
    """Return the label of `value` in an untyped schema.

    Both 3 and 3.0 get the label "3", because a missing value converts an integer column to float.
    """
    if issubclass(type(value), NUMERIC_TYPES):
        return str(int(value) if float(value).is_integer() else value)
    return str(value)


def format_label(value: Any) -> str:
    """Return the label of `value`, without surrounding spaces, in NFC and with Unix newlines."""
    if type(value) is not str:
        value = str(value) if isinstance(value, bool | np.bool_) else format_verbatim_label(value)
    label = value.strip().replace("\r\n", "\n")
    return label if label.isascii() else unicodedata.normalize("NFC", label)


def list_distinct_values(column: RawColumn) -> tuple[np.ndarray, Sequence[Any]]:
    """Return each row's index (n,) among the distinct values, or -1 if missing, and the values."""
    if column.distinct_values is not None:
        return column.array, column.distinct_values
    values, codes = np.unique(column.array, return_inverse=True)
    is_present = values == values
    codes[~is_present[codes]] = -1  # NaN and NaT sort last, so the other codes are unchanged
    if values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]")
    elif values.dtype == np.float32:
        values = values.astype(str).astype(float)  # the shortest decimal, as a text file has it
    return codes, values[is_present].tolist()


def _compute_match_key(value: Any) -> Any:
    """Return a key that all spellings of one number, boolean, time or interval share."""
    if isinstance(value, date | time | timedelta):
        return "timestamp" if isinstance(value, date) else "duration", convert_to_seconds(value)
    label = format_label(value)
    if _DIGITS_PATTERN.fullmatch(label):
        return "number", int(label)  # a float would merge long identifiers
    if interval := _INTERVAL_PATTERN.fullmatch(label):
        return interval[1], *map(_compute_match_key, interval.group(2, 3)), interval[4]
    if len(label) > 1 and label.casefold() in BOOLEAN_SYNONYMS:
        return label.casefold()
    if parsed := parse_text(label):
        value_type = "number" if parsed.value_type == "boolean" else parsed.value_type
        return value_type, parsed.second if parsed.first is None else parsed.first
    return label


def _match_labels(
    values: Sequence[Any], categories: tuple[str, ...], is_text: bool, description: str
) -> list[str | None]:
    """Return the label of each value: that of `categories` if it is another spelling of one."""
    labels = _format_labels(values)
    known_labels = set(categories)
    new_indices = [index for index, label in enumerate(labels) if label not in known_labels]
    if not new_indices:
        return labels
    labels_by_key: dict[Any, list[str]] = {}
    for label in categories if not is_text else ():
        if (key := _compute_match_key(label)) != label or label in BOOLEAN_SYNONYMS:
            labels_by_key.setdefault(key, []).append(label)
    for index in new_indices:
        if labels[index] in MISSING_LABELS:
            labels[index] = None
        elif labels_by_key:
            matches = labels_by_key.get(_compute_match_key(values[index]), [])
            if len(matches) == 1:
                labels[index] = matches[0]
            elif matches and not isinstance(values[index], str):
                raise ValueError(
                    f"{description} must be text, because a number matches several of the "
                    f"categories {matches}. Received: {values[index]!r}"
                )
    return labels


def _format_labels(values: Sequence[Any]) -> list[Any]:
    """Apply `format_label` to each value, without a Python call for each in plain ASCII text."""
    if set(map(type, values)) == {str} and (text := "".join(values)).isascii() and "\r" not in text:
        return list(map(str.strip, values))
    return list(map(format_label, values))


def _order_labels(labels: Sequence[str], is_text: bool) -> tuple[np.ndarray, list[str]]:
    """Return the rank of each of the distinct `labels`, and the labels in that order."""
    array, ranks = np.array(labels, object), np.empty(len(labels))
    # Serial numbers in alphabetical order would make the rows look autocorrelated.
    order = np.random.default_rng(0).permutation(len(array)) if is_text else array.argsort()
    ranks[order] = np.arange(len(array))
    return ranks, array[order].tolist()


def _encode_labels(
    codes: np.ndarray, labels: Sequence[Any], known_categories: tuple[str, ...], is_text: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the rows' category codes, and `known_categories` followed by the new ones."""
    code_by_label: dict[Any, float] = dict(zip(known_categories, itertools.count()))
    code_by_label[None] = np.nan
    new_labels = [label for label in dict.fromkeys(labels) if label not in code_by_label]
    ranks, new_categories = _order_labels(new_labels, is_text)
    code_by_label.update(zip(new_labels, (len(known_categories) + ranks).tolist(), strict=True))
    label_codes = np.array([*map(code_by_label.__getitem__, labels), np.nan])
    return label_codes[codes], (*known_categories, *new_categories)


def infer_categories(column: RawColumn) -> tuple[np.ndarray, tuple[str, ...], str]:
    """Encode a reference column.

    A label such as "NA" is a missing value, unless the column is declared categorical or has
    another spelling of a missing value too.

    Args:
        column: The column, of n rows.

    Returns:
        The codes (n,) as float64, with NaN for a missing value, the labels, and the name of the
        type: "text" if nearly all values are distinct, and otherwise "category".
    """
    codes, values = list_distinct_values(column)
    labels = _format_labels(values)
    missing_labels = MISSING_LABELS.intersection(labels)
    spelling_count = len(missing_labels | {""} if (codes < 0).any() else missing_labels)
    if column.is_categorical or spelling_count > 1:
        missing_labels &= {""}
    is_missing = np.zeros(len(labels) + 1, bool)
    is_missing[-1] = True  # for the code -1
    if missing_labels:
        is_missing[:-1] = [label in missing_labels for label in labels]
        for index in np.flatnonzero(is_missing[:-1]):
            labels[index] = None
    min_text_labels = _MIN_TEXT_DISTINCT_FRACTION * np.count_nonzero(~is_missing[codes])
    is_text = bool(np.count_nonzero(~is_missing) >= max(min_text_labels, _MIN_TEXT_LABELS))
    if is_text and labels == values:  # they are distinct, so a hash table is not needed
        ranks, categories = _order_labels(labels, is_text)
        return np.r_[ranks, np.nan][codes], tuple(categories), "text"
    return *_encode_labels(codes, labels, (), is_text), "text" if is_text else "category"


def coerce_categories(
    column: RawColumn, categories: tuple[str, ...], type_name: str, description: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Encode a column with the codes of a reference column.

    Args:
        column: The column, of n rows.
        categories: The reference's labels.
        type_name: "category", "text", or "untyped", in which only identical labels match.
        description: The start of error messages, which identifies the column.

    Returns:
        The codes (n,) as float64, and `categories` followed by the new labels.

    Raises:
        ValueError: A number matches several labels, as 1 matches "01" and "001".
    """
    codes, values = list_distinct_values(column)
    labels: Sequence[str | None]
    if type_name != "untyped":
        labels = _match_labels(values, categories, type_name == "text", description)
    elif column.is_from_text_file:
        labels = [format_verbatim_label(value).strip() or None for value in values]
    else:
        labels = list(map(format_verbatim_label, values))
    return _encode_labels(codes, labels, categories, is_text=type_name == "text")


def decode_categories(codes: np.ndarray, categories: tuple[str, ...]) -> np.ndarray:
    """Return the label of each code as an object array, with `None` for NaN."""
    return np.array([*categories, None], dtype=object)[np.nan_to_num(codes, nan=-1).astype(int)]
