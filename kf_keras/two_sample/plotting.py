"""Plots of a test's result: the null distribution, and the ratio of data to reference."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from kf_keras.tables.schema import Categories, Columns
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.statistics.nuisance_fit import NuisanceFit


def create_axes() -> Any:
    """Return the axes of a new pyplot figure."""
    from matplotlib import pyplot  # Slow to import, and it selects a display backend.

    return pyplot.subplots(layout="constrained")[1]


def draw_null(
    ax: Any, toys: np.ndarray, *, dof: float, statistic: float, xlabel: str, title: str
) -> None:
    """Draw a histogram of the toys, their χ² fit and the observed statistic.

    Args:
        ax: The Matplotlib axes to draw on.
        toys: The statistic of each toy, shape (n_toys,). NaN is omitted.
        dof: The degrees of freedom of the χ² fit.
        statistic: The observed statistic.
        xlabel: The label of the horizontal axis.
        title: The title of the axes.
    """
    _, edges, _ = ax.hist(toys[~np.isnan(toys)], bins=30, density=True, color="0.75", label="toys")
    grid = np.linspace(edges[0], edges[-1], 200)
    ax.plot(grid, scipy.stats.chi2.pdf(grid, dof), label=f"χ²({dof:.1f})")
    ax.axvline(statistic, color="black", label="observed")
    ax.set(xlabel=xlabel, ylabel="density", title=title)
    ax.margins(y=0.4)  # Leave space for the legend.
    ax.legend(loc="upper left")


def _resolve_feature(
    feature: Any, data: Columns
) -> tuple[Callable[[np.ndarray], Any], str, Categories]:
    """Return a function from rows to the values of `feature`, its axis label and its categories."""
    if callable(feature):
        return lambda rows: np.asarray(feature(rows)), getattr(feature, "__name__", ""), None
    n_columns = len(data.categories)
    names = data.names or [f"feature {index}" for index in range(n_columns)]
    if feature not in names and feature not in range(-n_columns, n_columns):
        raise ValueError(
            f"`feature` must be a function, an index below {n_columns} or one of the names "
            f"{list(data.names or ())}. Received: feature={feature!r}"
        )
    index = names.index(feature) if isinstance(feature, str) else feature
    return lambda rows: rows[:, index], names[index], data.categories[index]


def draw_ratio(
    ax: Any,
    feature: Any,
    bins: Any,
    *,
    data: Columns,
    data_weights: np.ndarray | None,
    reference: ReferenceInputs,
    expected: float,
    is_poisson: bool,
    nuisance_fit: NuisanceFit | None,
    compute_log_ratio: Callable[[np.ndarray], np.ndarray],
) -> None:
    """Draw the observed and the learned ratio of data to reference along one feature.

    Args:
        ax: The Matplotlib axes to draw on.
        feature: As in `Result.plot_ratio`.
        bins: The number of bins, or their edges.
        data: The sample's n rows.
        data_weights: Their weights, shape (n,), or `None`.
        reference: The reference.
        expected: The sample's nominal expected count.
        is_poisson: Whether nuisances change the expected count, as well as the shape.
        nuisance_fit: The fitted nuisances, which shift the reference and give its error band.
        compute_log_ratio: Maps rows in the user's units to the fitted f.

    Raises:
        ValueError: `feature` is not a function or a column of `data`.
    """
    get_feature, label, categories = _resolve_feature(feature, data)
    data_values = get_feature(data.values)
    range_values = data_values if np.isfinite(data_values).any() else get_feature(reference.rows)
    edges = np.histogram_bin_edges(range_values[np.isfinite(range_values)], bins)
    if categories:
        edges = np.arange(len(categories) + 1) - 0.5

    def predict_counts(nuisance_values: Any, apply_ratio: bool = False) -> np.ndarray:
        rows, weights = reference.apply_nuisances(nuisance_values)
        total = reference.signed_weights.sum() if is_poisson else weights.sum()
        if apply_ratio:
            weights = weights * np.exp(compute_log_ratio(rows).clip(max=50))
        return np.histogram(get_feature(rows), edges, weights=weights)[0] * (expected / total)

    fitted_values = nuisance_fit.values if nuisance_fit else None
    background = predict_counts(fitted_values)
    background[background <= 0] = np.nan
    weights = np.ones(len(data)) if data_weights is None else data_weights
    counts, variances = (
        np.histogram(data_values, edges, weights=weights**power)[0] for power in (1, 2)
    )
    midpoints = (edges[1:] + edges[:-1]) / 2

    ax.axhline(1, color="0.6", linewidth=0.8)
    errors = np.sqrt(variances) / background
    ax.errorbar(midpoints, counts / background, errors, fmt="k.", linewidth=0.8, label="counted")
    learned_ratios = predict_counts(fitted_values, apply_ratio=True) / background
    ax.stairs(learned_ratios, edges, baseline=None, linewidth=2, label="learned")
    if nuisance_fit:
        deviations = [
            (predict_counts(fitted_values + step) - predict_counts(fitted_values - step)) / 2
            for step in np.linalg.cholesky(nuisance_fit.covariance).T
        ]
        half_widths = np.nan_to_num(np.linalg.norm(deviations, axis=0) / background)
        style = {"fill": True, "color": "0.85", "zorder": 0, "label": "fitted reference ± 1σ"}
        ax.stairs(1 + half_widths, edges, baseline=1 - half_widths, **style)
    ax.set_xlabel(label, parse_math=False)
    if categories:
        ax.set_xticks(midpoints, categories, rotation=90, parse_math=False)
    ax.set_ylabel("data / fitted reference" if nuisance_fit else "data / reference")
    ax.legend()
