"""Parsing of one text value as a number, a boolean, a timestamp or a duration."""

import functools
import re
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

MISSING_LABELS = frozenset(
    (
        "",
        "?",
        "NA",
        "N/A",
        "n/a",
        "#N/A",
        "<NA>",
        "NaN",
        "nan",
        "NaT",
        "NULL",
        "null",
        "None",
        r"\N",
    )
)
"""The spellings of a missing value in a column of any type."""
MISSING_NUMBERS = frozenset(label.casefold() for label in MISSING_LABELS) | {
    *("-", "--", "–", "—", ".", "-nan", "+nan", "nan(ind)", "-nan(ind)"),
    *("#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!", "#nv"),
}
"""The casefolded spellings of a missing value in a column that is not categorical."""
# Spreadsheets write booleans in the language of their user interface.
BOOLEANS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), 0.0),
}
BOOLEAN_SYNONYMS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}

_CURRENCY = r"(?:(?:US|[ACR])?\$|[£¥¢\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|kr\.?|zł)"
_NUMBER_PATTERN = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+−])?(?:{_CURRENCY}\s*(?P<inner_sign>[-+−(])?)?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'’ \xa0\u202f]*[0-9])?\.?)"
    r"(?:(?:[eE]|[dD](?=[-+]))(?P<exponent>[-+]?[0-9]{1,4}))?"
    rf"\s*(?:(?P<percent>%)|{_CURRENCY})?(?P<close>\))?"
)
# The most frequent cases of `_NUMBER_PATTERN`, which need no analysis of their separators.
_SIMPLE_NUMBER_PATTERN = re.compile(r"[$£€]?(-?[0-9]+(\.(?:[0-9]{1,2}|[0-9]{4,}))?)")
_INFINITY_PATTERN = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
# For each decimal separator. The groups of two digits are those of Indian numbers.
_DIGIT_PATTERNS = {
    decimal: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?:[{group}'’ \xa0\u202f][0-9]{{3}})+"
        rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}(?!,))(?:[{decimal}]([0-9]*))?"
    )
    for decimal, group in (".,", ",.")
}
_GROUP_SEPARATORS = str.maketrans("", "", ".,'’ \xa0\u202f")

_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s*[AaPp][Mm])?"
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_TIMESTAMP_PATTERN = re.compile(
    r"(?:(?P<year_first>\d{4}[-/.]\d\d?[-/.]\d\d?)"
    r"|(?P<dotted>\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d)"
    r"|(?P<numeric>\d\d?[-/]\d\d?[-/](?:\d{4}|\d\d))"
    rf"|(?:[A-Z][a-z]+,? )?(?P<named>(?:\d\d?\.?[- ]?{_MONTH_NAME}[- ]?"
    rf"|{_MONTH_NAME} \d\d?(?:st|nd|rd|th)?,? )(?:\d{{4}}|\d\d)))"
    rf"(?:(?:T|,?\s+)(?P<time>{_TIME}\s*(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?))?"
)
_ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d|\d{8}T")
_DURATION_PATTERN = re.compile(
    r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?:\s*([AaPp])[Mm])?"
    r"|(-?\d+) days?"
)


class ParsedValue(NamedTuple):
    """The numeric readings of one value under the two conventions for its type.

    Attributes:
        value_type: "number", "boolean", "timestamp" or "duration". The last two are in seconds.
        first: The value with a decimal point, or with the month first. `None` if that is invalid.
        second: The value with a decimal comma, or with the day first. `None` if that is invalid.
    """

    value_type: str
    first: float | None
    second: float | None

    @classmethod
    def from_number(cls, value_type: str, number: float) -> "ParsedValue":
        """Create a value that both conventions read as `number`."""
        return cls(value_type, number, number)


def _parse_number(text: str) -> ParsedValue | None:
    if not (match := _NUMBER_PATTERN.fullmatch(text)):
        is_infinite = _INFINITY_PATTERN.fullmatch(text)
        return ParsedValue.from_number("number", float(text)) if is_infinite else None
    opening, sign, inner_sign, digits, exponent, percent, closing = match.groups()
    if bool(opening or inner_sign == "(") != bool(closing):
        return None
    prefix = "-" if closing or (sign or inner_sign or "+") != "+" else ""
    # A percent sign shifts the exponent, because a division by 100 would round a second time.
    suffix = f"e{int(exponent or 0) - (2 if percent else 0)}"
    first, second = (
        float(f"{prefix}{parts[1].translate(_GROUP_SEPARATORS)}.{parts[2] or 0}{suffix}")
        if (parts := pattern.fullmatch(digits))
        else None
        for pattern in _DIGIT_PATTERNS.values()
    )
    return None if first is None and second is None else ParsedValue("number", first, second)


def convert_to_seconds(value: date | time | timedelta) -> float:
    """Return the seconds since 1970 in UTC, since midnight, or of a duration."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        value = datetime.combine(date(1970, 1, 1), value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return datetime.timestamp(value if value.tzinfo else value.replace(tzinfo=UTC))


@functools.lru_cache(maxsize=2**15)
def _parse_date(text: str, is_day_first: bool | None) -> date | None:
    """Return the date `text`, or `None` if it is invalid in the given order of day and month."""
    from dateutil import parser

    try:
        result = parser.parse(text, dayfirst=bool(is_day_first)).date()
    except (ValueError, OverflowError):
        return None
    if is_day_first is None:
        return result
    # dateutil swaps the fields if the requested order is invalid.
    leading_field = result.day if is_day_first else result.month
    return result if leading_field == int(re.split(r"\D", text)[0]) else None


@functools.lru_cache(maxsize=2**17)
def _parse_time(text: str) -> time | None:
    from dateutil import parser

    try:
        return parser.parse(text).timetz()
    except (ValueError, OverflowError):
        return None


def _parse_timestamp(text: str) -> ParsedValue | None:
    if _ISO_PATTERN.match(text):
        try:
            seconds = convert_to_seconds(datetime.fromisoformat(text))
            return ParsedValue.from_number("timestamp", seconds)
        except ValueError:
            pass  # such as "2024-01-31 2:00 PM"
    if not (match := _TIMESTAMP_PATTERN.fullmatch(text)):
        return None
    if match["numeric"]:
        dates = _parse_date(match["numeric"], False), _parse_date(match["numeric"], True)
    elif match["dotted"]:
        dates = (_parse_date(match["dotted"], True),) * 2
    else:
        dates = (_parse_date(match["year_first"] or match["named"], None),) * 2
    time_of_day = _parse_time(match["time"]) if match["time"] else time()
    if time_of_day is None or not any(dates):
        return None
    first, second = (
        convert_to_seconds(datetime.combine(day, time_of_day)) if day else None for day in dates
    )
    return ParsedValue("timestamp", first, second)


def _parse_duration(text: str) -> ParsedValue | None:
    if not (match := _DURATION_PATTERN.fullmatch(text)):
        return None
    days, hours, minutes, seconds, meridiem, whole_days = match.groups("0")
    hour_count = int(hours) if meridiem == "0" else int(hours) % 12 + 12 * (meridiem in "Pp")
    total_minutes = ((int(days) + int(whole_days)) * 24 + hour_count) * 60 + int(minutes)
    return ParsedValue.from_number("duration", round(total_minutes * 60 + float(seconds), 6))


def parse_text(text: str) -> ParsedValue | None:
    """Parse one value.

    Args:
        text: The value, without surrounding whitespace.

    Returns:
        Its type and its numeric readings, or `None` if it is not a number, a boolean, a timestamp
        or a duration.

    Example:
        >>> from kf_keras.tables.text_values import parse_text
        >>> parse_text("$1,234")
        ParsedValue(value_type='number', first=1234.0, second=1.234)
    """
    if match := _SIMPLE_NUMBER_PATTERN.fullmatch(text):
        number = float(match[1])
        return ParsedValue("number", number, None if match[2] else number)
    if (boolean := BOOLEANS.get(text.casefold())) is not None:
        return ParsedValue.from_number("boolean", boolean)
    return _parse_number(text) or _parse_timestamp(text) or _parse_duration(text)
