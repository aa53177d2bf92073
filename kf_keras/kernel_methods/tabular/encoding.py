"""Encodes the values of a table as features in [0, 1], for any column type, unit and outliers.

A numeric column gets a piecewise-linear encoding, with one bin feature for each quantile bin.
Categories, binary columns and missing values get indicator features.
"""

from typing import Any, NamedTuple

import numpy as np

from kf_keras.kernel_methods.serialization import register_record
from kf_keras.tables.schema import Columns
from kf_keras.utils.array_library import Tensor

# The outer percentiles have separate bins, so that an outlier does not widen any other bin.
_QUANTILE_LEVELS = np.r_[0, 0.01, np.arange(1, 8) / 8, 0.99, 1]
N_BINS = len(_QUANTILE_LEVELS) - 1
# The maximum fraction of the rows that one repeated value represents in the quantiles.
_MAX_VALUE_FRACTION = 1 / 8
_MAX_CATEGORIES = 1000


@register_record("feature_encoding")
class PiecewiseLinearEncoding(NamedTuple):
    """The parameters of all features: `N_BINS` for each numeric column, then the indicators.

    The feature of a value v is clip((v - lower_edge) * inverse_width, 0, 1), minus its mean. Each
    field has the shape (n_features,). Saved `LearnedMap` layers depend on the order of the fields.

    Attributes:
        column_indices: The column from which each feature is computed.
        lower_edges: The value at which the feature starts to increase.
        inverse_widths: The reciprocal of the bin width. It is 0 for a missing-value indicator, and
            for the padding of a column that has fewer than `N_BINS` bins.
        upper_limits: The value above which the feature is 0. It is finite only for the indicator of
            a category, where it is the category's code.
        fill_values: The feature of a missing value.
        feature_means: The mean of the feature over the training rows.
    """

    column_indices: Tensor
    lower_edges: Tensor
    inverse_widths: Tensor
    upper_limits: Tensor
    fill_values: Tensor
    feature_means: Tensor

    def __call__(self, values: Tensor, xp: Any = np) -> Tensor:
        """Encode the rows of a table.

        Args:
            values: An array of shape (n, d), in the format of `Columns.values`.
            xp: `numpy` or `keras.ops`.

        Returns:
            The centered features, of shape (n, n_features).
        """
        inputs = xp.take(values, self.column_indices, axis=1)
        features = xp.where(
            inputs > self.upper_limits,
            0.0,
            xp.clip((inputs - self.lower_edges) * self.inverse_widths, 0, 1),
        )
        return xp.where(xp.isnan(inputs), self.fill_values, features) - self.feature_means


class _FeatureParameters(NamedTuple):
    """One entry of each field of `PiecewiseLinearEncoding`. The defaults give a constant 0."""

    column_index: int
    lower_edge: float = 0
    inverse_width: float = 0
    upper_limit: float = np.inf
    fill_value: float = 0
    mean: float = 0


def _compute_knots(unique_values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the distinct bin edges of a column in which each value occurs `counts` times."""
    # Without this cap, a column that is mostly 0 would have no bins for its other values.
    for _ in range(5):
        counts = np.minimum(counts, _MAX_VALUE_FRACTION * counts.sum())
    knots = np.quantile(unique_values, _QUANTILE_LEVELS, weights=counts, method="inverted_cdf")
    return np.unique(knots)


def _make_bin_features(
    column_index: int, unique_values: np.ndarray, counts: np.ndarray
) -> list[_FeatureParameters]:
    """Return one feature for each bin of a numeric column. A missing value gets the mean."""
    knots = _compute_knots(unique_values, counts)
    features = []
    for lower_edge, width in zip(knots, np.diff(knots), strict=False):
        mean = counts @ ((unique_values - lower_edge) / width).clip(0, 1) / counts.sum()
        features.append(
            _FeatureParameters(column_index, lower_edge, 1 / width, fill_value=mean, mean=mean)
        )
    return features


def _make_category_indicators(
    column_index: int, codes: np.ndarray, counts: np.ndarray, n_rows: int
) -> list[_FeatureParameters]:
    """Return an indicator for each of the most frequent categories that occur more than once."""
    order = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    return [
        _FeatureParameters(column_index, code - 1, 1, upper_limit=code, mean=count / n_rows)
        for code, count in zip(codes[order], counts[order], strict=True)
        if count > 1
    ]


def fit_encoding(
    values: np.ndarray, is_categorical: list[bool]
) -> tuple[PiecewiseLinearEncoding, int]:
    """Compute the encoding of a table.

    Constant columns, and categories that occur once, such as IDs, get no feature.

    Args:
        values: An array of shape (n, d), in the format of `Columns.values`.
        is_categorical: For each column, whether its values are category codes.

    Returns:
        The encoding, and the number of numeric columns, each of which has `N_BINS` features.
    """
    bins: list[_FeatureParameters] = []
    indicators: list[_FeatureParameters] = []
    for index, column in enumerate(values.T):
        present_values = column[~np.isnan(column)]
        unique_values, counts = np.unique(present_values, return_counts=True)
        if 0 < len(present_values) < len(column):
            missing_fraction = 1 - len(present_values) / len(column)
            indicators.append(_FeatureParameters(index, fill_value=1, mean=missing_fraction))
        if len(unique_values) < 2:
            continue
        if is_categorical[index]:
            indicators += _make_category_indicators(index, unique_values, counts, len(column))
        elif len(unique_values) == 2:
            indicators += _make_bin_features(index, unique_values, counts)
        else:
            column_bins = _make_bin_features(index, unique_values, counts)
            bins += column_bins + [_FeatureParameters(index)] * (N_BINS - len(column_bins))
    # Pad with constant features, so that no tensor is empty.
    bins = bins or [_FeatureParameters(0)] * N_BINS
    indicators = indicators or [_FeatureParameters(0)]
    column_indices, *float_fields = np.transpose(bins + indicators)
    encoding = PiecewiseLinearEncoding(
        column_indices.astype(np.int32), *map(np.array, float_fields)
    )
    return encoding, len(bins) // N_BINS


def find_unused_columns(encoding: PiecewiseLinearEncoding, schema: Columns) -> dict[str | int, str]:
    """Find the columns whose values `encoding` ignores, apart from whether they are missing.

    Args:
        encoding: The encoding of the training table.
        schema: The columns of that table.

    Returns:
        The reason for each such column, by its key.
    """
    used_indices = set(encoding.column_indices[encoding.inverse_widths > 0].tolist())
    reasons = {}
    for index, (key, type_name) in enumerate(schema.get_type_names().items()):
        if type_name == "text":
            reasons[key] = "nearly all values are distinct text"
        elif type_name == "empty":
            reasons[key] = "all values are missing"
        elif index not in used_indices:
            has_categories = len(schema.categories[index] or ()) > 1
            reasons[key] = "no category is repeated" if has_categories else "it is constant"
    return reasons
