"""The weekday, the hour and the day of the year of a table's timestamps, as further columns."""

import numpy as np

from kf_keras.tables.coercion import ColumnType
from kf_keras.tables.schema import Columns

type CalendarFeatures = tuple[tuple[int, str], ...]
"""The index of a timestamp column and the name of a feature, for each derived column."""

_SECONDS_PER_DAY = 86_400
# Over a shorter span, a feature only repeats the trend. Estimator files store these keys.
_MIN_SPAN_DAYS = {"weekday": 7, "hour": 1, "day of year": 360}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_EPOCH_WEEKDAY = _WEEKDAYS.index("Thursday")
_DAYS_PER_YEAR = 365.2425


def _compute_feature(name: str, seconds: np.ndarray) -> np.ndarray:
    if name == "hour":
        return seconds % _SECONDS_PER_DAY / 3600
    days = np.floor(seconds / _SECONDS_PER_DAY)
    return (days + _EPOCH_WEEKDAY) % 7 if name == "weekday" else days % _DAYS_PER_YEAR


def select_calendar_features(table: Columns) -> CalendarFeatures:
    """Return the features of each timestamp column that vary and complete a cycle in `table`."""
    features = []
    for index, column_type in enumerate(table.types):
        if column_type.name == "timestamp":
            seconds = table.values[~np.isnan(table.values[:, index]), index]
            features += [
                (index, name)
                for name, span_days in _MIN_SPAN_DAYS.items()
                if len(seconds)
                and np.ptp(seconds) >= span_days * _SECONDS_PER_DAY
                and np.ptp(_compute_feature(name, seconds)) > 0
            ]
    return tuple(features)


def append_calendar_features(table: Columns, features: CalendarFeatures) -> Columns:
    """Return `table`, of d columns, with one further column for each of `features`."""
    if not features:
        return table
    derived_values = [_compute_feature(name, table.values[:, index]) for index, name in features]
    names = [str(table.get_key(index)) for index in range(len(table.types))]
    return Columns(
        np.column_stack([table.values, *derived_values]),
        (*names, *(f"{names[index]} ({name})" for index, name in features)),
        (*table.categories, *(_WEEKDAYS if name == "weekday" else None for _, name in features)),
        (
            *table.types,
            *(ColumnType("category" if name == "weekday" else "number") for _, name in features),
        ),
    )
