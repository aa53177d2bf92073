"""Plots the importances, and the effect of single columns on the feature map."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kf_keras.kernel_methods.tabular.feature_map import TableFeatureMap
from kf_keras.tables.schema import Columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_IMPORTANCE_BARS = 15
_MAX_COLUMN_PANELS = 4
_MAX_CATEGORY_BARS = 8


def _compute_column_contributions(
    feature_map: TableFeatureMap, column_index: int, values: np.ndarray
) -> np.ndarray:
    """Return the vector that each of a column's `values` (n,) adds to a point.

    The map is a sum of one such vector for each column.
    """
    encoding = feature_map.encoding
    single_column = encoding._replace(column_indices=np.zeros_like(encoding.column_indices))
    features = single_column(values[:, None])
    return feature_map.linear_map(features * (encoding.column_indices == column_index))


def _escape_label(label: Any) -> str:
    """Escape dollar signs, which Matplotlib would parse as delimiters of a formula."""
    return str(label).replace("$", r"\$")


def _plot_column(
    axes: Any, feature_map: TableFeatureMap, schema: Columns, column_index: int
) -> None:
    """Plot each category's distance from the mean, or the arc length along a numeric column."""
    encoding = feature_map.encoding
    feature_mask = (encoding.column_indices == column_index) & (encoding.inverse_widths > 0)
    axes.set_title(_escape_label(schema.get_key(column_index)))
    if categories := schema.categories[column_index]:
        codes = encoding.upper_limits[feature_mask][:_MAX_CATEGORY_BARS]
        contributions = _compute_column_contributions(feature_map, column_index, codes)
        labels = [_escape_label(categories[int(code)]) for code in codes]
        axes.barh(labels, np.linalg.norm(contributions, axis=1))
        axes.set(xlabel="distance from the mean (bandwidths)", yinverted=True)
    elif feature_mask.any():
        lower_edges = encoding.lower_edges[feature_mask]
        knots = np.r_[lower_edges, lower_edges[-1] + 1 / encoding.inverse_widths[feature_mask][-1]]
        contributions = _compute_column_contributions(feature_map, column_index, knots)
        segment_lengths = np.linalg.norm(np.diff(contributions, axis=0), axis=1)
        axes.plot(knots, np.r_[0, np.cumsum(segment_lengths)], ".-")
        axes.set(ylabel="cumulative distance (bandwidths)")


def plot_feature_map(
    feature_map: TableFeatureMap, schema: Columns, importances: np.ndarray
) -> "Figure":
    """Plot the largest importances, and one panel for each of the most important columns.

    Args:
        feature_map: The learned map.
        schema: The names and the categories of the columns.
        importances: The importance of each column, of shape (d,).

    Returns:
        A figure with one row of panels.
    """
    from matplotlib.figure import Figure

    bar_columns = np.argsort(-importances, kind="stable")[:_MAX_IMPORTANCE_BARS]
    panel_columns = [index for index in bar_columns[:_MAX_COLUMN_PANELS] if importances[index] > 0]
    n_panels = 1 + len(panel_columns)
    figure = Figure(figsize=(3.2 * n_panels, 3.4), layout="constrained")
    bar_axes, *column_axes = figure.subplots(1, n_panels, squeeze=False)[0]
    labels = [_escape_label(schema.get_key(index)) for index in bar_columns]
    bar_axes.barh(labels, importances[bar_columns])
    bar_axes.set(title="Importance", xlabel="permutation importance (fraction)", yinverted=True)
    for axes, column_index in zip(column_axes, panel_columns, strict=True):
        _plot_column(axes, feature_map, schema, column_index)
    return figure
