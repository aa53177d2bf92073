"""Measurement, on the pool, of how the kernel features and the bin counts depend on nuisances."""

from collections.abc import Callable

import numpy as np

from kf_keras.two_sample.reference.fitted import EncodedRows, FittedReference
from kf_keras.two_sample.reference.segments import NUISANCE_KNOTS, compute_segment_slopes
from kf_keras.two_sample.statistics.nuisance_fit import NuisanceSlopes
from kf_keras.two_sample.statistics.sample import PoolWeights

SumFunction = Callable[[EncodedRows, np.ndarray], list[np.ndarray]]
"""Maps N rows and j sets of weights (N, j) to groups of weighted sums, each of shape (j, q)."""


def compute_varied_means(
    reference: FittedReference,
    weights: np.ndarray,
    compute_sums: SumFunction,
    nuisance_index: int,
    scan_values: np.ndarray,
) -> list[np.ndarray]:
    """Compute weighted means over the pool at several values of one nuisance.

    Args:
        reference: A reference with nuisances.
        weights: j sets of nominal pool weights, shape (N, j).
        compute_sums: The function that defines the averaged quantities.
        nuisance_index: The nuisance to vary. The others are 0.
        scan_values: The values of that nuisance, shape (s,).

    Returns:
        For each group of `compute_sums`, the means, shape (j, s, q).
    """
    variations, pool = reference.variations, reference.encoded_pool
    assert variations
    scan_vectors = variations.make_scan_vectors(nuisance_index, scan_values)
    if nuisance_index in variations.row_shifts:
        normalized_weights = weights / weights.sum(axis=0)
        means = [
            compute_sums(
                reference.encode_moved_pool(vector) if vector.any() else pool, normalized_weights
            )
            for vector in scan_vectors
        ]
        return [np.stack(group, axis=1) for group in zip(*means, strict=True)]
    n_rows, n_sets = weights.shape
    factors = np.column_stack(
        [np.ones(n_rows) * variations.compute_weight_factors(vector) for vector in scan_vectors]
    )
    normalized_weights = (weights[:, :, None] * factors[:, None, :]).reshape(n_rows, -1)
    # At a large |ν|, all weights may be 0. The rate factor accounts for that case.
    normalized_weights /= normalized_weights.sum(axis=0).clip(min=1e-300)
    return [
        group.reshape(n_sets, len(scan_values), -1)
        for group in compute_sums(pool, normalized_weights)
    ]


def measure_slopes(
    reference: FittedReference, weights: PoolWeights, compute_sums: SumFunction
) -> list[NuisanceSlopes]:
    """Measure the slopes of means over the pool, on every segment of every nuisance.

    Args:
        reference: A reference with nuisances.
        weights: The pool's weights under the toy sampler.
        compute_sums: The function that defines the averaged quantities.

    Returns:
        The slopes of each group of `compute_sums`.
    """
    assert reference.variations
    # The third set is squared, because a row is excluded with a probability proportional to its
    # weight, and then removes that weight.
    weight_sets = np.c_[reference.signed_weights, reference.sampling_weights, weights.removable**2]
    knot_means = [
        compute_varied_means(reference, weight_sets, compute_sums, index, NUISANCE_KNOTS)
        for index in range(len(reference.variations.names))
    ]
    return [
        NuisanceSlopes(*compute_segment_slopes(np.stack(group, axis=1)))
        for group in zip(*knot_means, strict=True)
    ]
