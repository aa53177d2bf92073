"""The statistics of the baseline two-sample tests. A large value is evidence against the null."""

import warnings

from reproduce.nplm.samples import make_population_sampler

import numpy as np
from scipy import special
from scipy.spatial.distance import pdist
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from kf_keras.kernels import Gaussian, Kernel
from kf_keras.solvers.basis import CenterBasis, make_bandwidth_grid
from kf_keras.solvers.matrix import NumpyMatrix
from kf_keras.tables.schema import Columns

_N_BINS, _MAX_WINDOW_BINS = 104, 6
_MIN_EXPECTED_COUNT = 0.05
_N_KNOTS = 250


def compute_squared_mmd(
    kernel: Kernel, reference: np.ndarray, samples: list[np.ndarray]
) -> np.ndarray:
    """Compute the V-statistic of the squared maximum mean discrepancy from the reference.

    Args:
        kernel: A kernel with a fixed bandwidth.
        reference: An array of shape (n_reference, n_features).
        samples: Arrays that all have shape (size, n_features).

    Returns:
        An array of shape (n_samples,).
    """
    origin = np.median(reference, axis=0)

    def evaluate_mean_embedding(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
        # The embedding is smooth, so in one dimension it is interpolated between knots.
        if queries.shape[1] == 1 and len(queries) > 2 * _N_KNOTS:
            uniform_knots = np.linspace(queries.min(), queries.max(), _N_KNOTS)
            quantile_knots = np.quantile(queries, np.linspace(0, 1, _N_KNOTS))
            knots = np.sort(np.r_[uniform_knots, quantile_knots])
            return np.interp(queries, knots, evaluate_mean_embedding(points, knots[:, None])[:, 0])
        matrix = NumpyMatrix(queries, CenterBasis(kernel, origin, points), np.float32)
        return matrix.matmul(np.full((len(points), 1), 1 / len(points)))

    reference_embedding = evaluate_mean_embedding(reference, np.vstack(samples))
    cross_terms = reference_embedding.reshape(len(samples), -1).mean(axis=1)
    sample_terms = np.array([evaluate_mean_embedding(sample, sample).mean() for sample in samples])
    return sample_terms - 2 * cross_terms + evaluate_mean_embedding(reference, reference).mean()


def _encode_tables(reference: Columns, samples: list[np.ndarray]) -> list[np.ndarray]:
    """Encode `reference` and then each sample: standardize, impute means, and one-hot encode."""
    text_mask = np.array([bool(categories) for categories in reference.categories])
    scaler = StandardScaler().fit(reference.values[:, ~text_mask])
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    # The constant column keeps the encoder's input non-empty if there are no text columns.
    encoder.fit(np.c_[reference.values[:, text_mask], np.zeros(len(reference))])
    return [
        np.c_[
            np.nan_to_num(scaler.transform(rows[:, ~text_mask])).clip(-1e3, 1e3),
            encoder.transform(np.c_[rows[:, text_mask], np.zeros(len(rows))]),
        ]
        for rows in (reference.values, *samples)
    ]


def _compute_forest_auc(
    reference: np.ndarray, sample: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the out-of-bag AUC of a random forest on `sample` against as many reference rows."""
    x = np.vstack([make_population_sampler(reference)(len(sample), rng), sample])
    y = np.arange(len(x)) >= len(sample)
    forest = RandomForestClassifier(30, min_samples_leaf=10, oob_score=True, random_state=0)
    # scikit-learn warns in the rare case that a row is in the bootstrap sample of every tree.
    with warnings.catch_warnings(action="ignore"):
        return roc_auc_score(y, forest.fit(x, y).oob_decision_function_[:, 1])


def compute_max_ks_distance(reference: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Compute the maximum over the columns of the Kolmogorov-Smirnov distance from the reference.

    This ranks samples in the same order as the Bonferroni correction does.

    Args:
        reference: An array of shape (n_reference, n_features).
        samples: An array of shape (n_samples, size, n_features).

    Returns:
        An array of shape (n_samples,).
    """
    size, max_distances = samples.shape[1], np.zeros(len(samples))
    for column, sample_columns in zip(reference.T, samples.transpose(2, 0, 1), strict=True):
        # Missing values sort last.
        sorted_reference, sorted_samples = np.sort(column), np.sort(sample_columns, axis=1)
        right_cdf = sorted_reference.searchsorted(sorted_samples, "right") / len(reference)
        left_cdf = sorted_reference.searchsorted(sorted_samples, "left") / len(reference)
        distances = np.maximum(
            np.arange(1, size + 1) / size - right_cdf, left_cdf - np.arange(size) / size
        )
        max_distances = np.maximum(max_distances, distances.max(axis=1))
    return max_distances


def compute_scan_statistic(reference: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Compute -log of the smallest Poisson p-value of an excess in 1 to 6 adjacent bins.

    Each column has equal-width bins between the 0.05% and 99.95% quantiles of the reference. The
    scale is logarithmic if those quantiles are positive and their ratio is below 100. There is
    also an underflow bin and an overflow bin, which includes the missing values.

    Args:
        reference: An array of shape (n_reference, n_features).
        samples: An array of shape (n_samples, size, n_features).

    Returns:
        The maximum over all columns and windows, of shape (n_samples,).
    """
    n_samples, size, _ = samples.shape
    n_total_bins = _N_BINS + 2
    statistics = np.zeros(n_samples)
    for column, sample_columns in zip(reference.T, samples.transpose(2, 0, 1), strict=True):
        lower, upper = np.nanquantile(column, [0.0005, 0.9995])
        make_edges = np.geomspace if 0 < lower < upper < 100 * lower else np.linspace
        edges = make_edges(lower, upper, _N_BINS + 1)
        cumulative_reference = np.r_[0, np.sort(column).searchsorted(edges), len(column)]
        cumulative_expected = cumulative_reference * (size / len(column))
        sample_offsets = n_total_bins * np.arange(n_samples)[:, None]
        bin_indices = edges.searchsorted(sample_columns, "right") + sample_offsets
        counts = np.bincount(bin_indices.ravel(), minlength=n_samples * n_total_bins)
        cumulative_observed = np.pad(counts.reshape(n_samples, -1).cumsum(axis=1), ((0, 0), (1, 0)))
        for width in range(1, _MAX_WINDOW_BINS + 1):
            observed = cumulative_observed[:, width:] - cumulative_observed[:, :-width]
            expected = cumulative_expected[width:] - cumulative_expected[:-width]
            sample_indices, window_indices = np.nonzero(observed > expected + np.sqrt(expected))
            p_values = special.pdtrc(
                observed[sample_indices, window_indices] - 1,
                expected[window_indices].clip(min=_MIN_EXPECTED_COUNT),
            )
            np.maximum.at(statistics, sample_indices, -np.log(p_values.clip(min=1e-300)))
    return statistics


def compute_baseline_statistics(
    reference: Columns, samples: list[np.ndarray], needs_encoding: bool, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Compute the statistics of all baseline tests.

    Args:
        reference: The reference table.
        samples: Arrays that all have shape (size, n_columns), coded like `reference.values`.
        needs_encoding: Whether the columns differ in type or unit, so that MMD needs them
            standardized and one-hot encoded.
        rng: Selects the reference rows of the classifier test.

    Returns:
        For each method, an array of shape (n_samples, n_statistics).
    """
    reference_rows, stacked_samples = reference.values, np.stack(samples)
    reference_points, *sample_points = (
        _encode_tables(reference, samples) if needs_encoding else (reference_rows, *samples)
    )
    median_kernel = Gaussian(float(np.median(pdist(reference_points[:500]))))
    grid_kernels = make_bandwidth_grid(Gaussian(), reference_points, np.ones(len(reference_points)))
    statistics = {
        "MMD, median width": [compute_squared_mmd(median_kernel, reference_points, sample_points)],
        "MMD, four widths": [
            compute_squared_mmd(kernel, reference_points, sample_points) for kernel in grid_kernels
        ],
        "classifier": [
            np.array([_compute_forest_auc(reference_rows, sample, rng) for sample in samples])
        ],
        "KS, Bonferroni": [compute_max_ks_distance(reference_rows, stacked_samples)],
        "window scan": [compute_scan_statistic(reference_rows, stacked_samples)],
    }
    return {method: np.column_stack(columns) for method, columns in statistics.items()}
