"""Samplers of the pool rows that a toy consists of, and that its reference excludes."""

import math
from collections.abc import Callable

import numpy as np

from kf_keras.two_sample.reference.fitted import FittedReference
from kf_keras.two_sample.statistics.sample import PoolWeights, estimate_max_rows

_MAX_INCLUSION_PROBABILITY = 0.5
_MAX_OUTLIER_ROWS = 3  # This many of the largest weights are exempt from the first spread limit.
# Blocks of this many autocorrelation times lose 2% of the variance of a mean.
_AUTOCORRELATION_TIMES_PER_BLOCK = 25
_MIN_BLOCKS = 10
_INDEPENDENCE_HINT = "If the row order is arbitrary, shuffle the rows or pass `independent=True`."


class Resampler:
    """Excludes a fixed number of pool rows, so that every sample has an equally large reference.

    A row's inclusion probability is proportional to its weight, so the drawn rows are an unweighted
    sample. Dividing each weight by the probability that its row remains keeps the remaining rows an
    unbiased reference. The part of a weight above an inclusion probability of 0.5 always remains,
    so the toys lack it and their statistics are conservative.

    Args:
        weights: The pool's positive weights, shape (N,).
        n_excluded: The number of rows in each draw.

    Attributes:
        weights: The corrected weights of the pool.

    Raises:
        ValueError: The pool is too small, or its weights are too uneven.
    """

    n_blocks = math.inf

    def __init__(self, weights: np.ndarray, n_excluded: int) -> None:
        self.n_excluded = n_excluded
        if len(weights) < 2 * n_excluded:
            raise ValueError(
                f"`reference` is too small to resample toys of up to {n_excluded:,} events. That "
                f"requires {2 * n_excluded:,} rows besides the centers, and it has "
                f'{len(weights):,}. Use a larger reference, a generator or null="permutation".'
            )
        expected_counts = probabilities = n_excluded * weights / weights.sum()
        self.weights = PoolWeights.from_array(
            weights / (1 - probabilities.clip(max=_MAX_INCLUSION_PROBABILITY))
        )
        if expected_counts.max() > _MAX_INCLUSION_PROBABILITY + 1e-12:
            from scipy.optimize import brentq  # Slow to import, and only uneven weights need it.

            self._check_weight_spread(expected_counts)

            def compute_probabilities(log_factor: float) -> np.ndarray:
                return (math.exp(log_factor) * expected_counts).clip(max=_MAX_INCLUSION_PROBABILITY)

            log_factor = brentq(
                lambda log_factor: compute_probabilities(log_factor).sum() - n_excluded,
                0,
                1 - np.log(expected_counts.min()),
            )
            probabilities = compute_probabilities(log_factor)
            sampled_counts = probabilities / math.exp(log_factor)
            removable = sampled_counts / (1 - probabilities)
            self.weights = PoolWeights(expected_counts - sampled_counts + removable, removable)
        self._inclusion_probabilities, self._is_uniform = probabilities, not np.ptp(weights)

    def _check_weight_spread(self, expected_counts: np.ndarray) -> None:
        """Raise if too much of the weight lies above the maximum inclusion probability."""
        excesses = np.sort(expected_counts - _MAX_INCLUSION_PROBABILITY).clip(min=0)
        if (
            excesses[:-_MAX_OUTLIER_ROWS].sum() > math.sqrt(self.n_excluded)
            or excesses.sum() > 0.2 * expected_counts.sum()
        ):
            raise ValueError(
                f"The reference's `weights` are too uneven to resample {self.n_excluded:,} events: "
                f"{np.count_nonzero(excesses):,} rows each represent more than 0.5 events, and the "
                f"maximum is {expected_counts.max():,.1f}. Use a larger reference or a generator."
            )

    def draw_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Draw `n_excluded` distinct pool indices, in random order."""
        if self._is_uniform:
            return rng.choice(len(self._inclusion_probabilities), self.n_excluded, replace=False)
        return self._draw_pareto_sample(self._inclusion_probabilities, rng)

    def draw_reweighted_indices(
        self,
        rng: np.random.Generator,
        compute_factors: Callable[[np.ndarray], np.ndarray],
        oversampling: float,
    ) -> np.ndarray:
        """Draw indices with modified inclusion probabilities.

        Args:
            rng: The random generator.
            compute_factors: Maps pool indices to factors on their inclusion probabilities.
            oversampling: For uniform weights, the number of random candidates for each drawn row.
                It may be infinite, which makes every row a candidate.

        Returns:
            `n_excluded` distinct pool indices, in random order.
        """
        n_rows, n_candidates = len(self._inclusion_probabilities), oversampling * self.n_excluded
        if self._is_uniform and n_candidates < n_rows:
            candidates = rng.choice(n_rows, int(n_candidates), replace=False, shuffle=False)
        else:
            candidates = np.arange(n_rows)
        weights = self._inclusion_probabilities[candidates] * compute_factors(candidates) + 1e-100
        probabilities = (weights * (self.n_excluded / weights.sum())).clip(max=0.99)
        return candidates[self._draw_pareto_sample(probabilities, rng)]

    def _draw_pareto_sample(
        self, probabilities: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw indices with approximately these inclusion probabilities, by Rosén's method."""
        uniform = rng.random(len(probabilities))
        sort_keys = uniform / ((1 - uniform) * (probabilities / (1 - probabilities)))
        return rng.permutation(np.argpartition(sort_keys, self.n_excluded)[: self.n_excluded])


class PermutationSampler:
    """Draws uniformly from the data and the pool together, without a limit on the drawn fraction.

    Args:
        n_rows: The number of rows in both.
        n_excluded: The number of rows in each draw.
    """

    n_blocks = math.inf

    def __init__(self, n_rows: int, n_excluded: int) -> None:
        self.weights, self.n_excluded = PoolWeights.from_array(np.ones(n_rows)), n_excluded

    def draw_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Draw `n_excluded` distinct indices, in random order."""
        return rng.choice(len(self.weights.values), self.n_excluded, replace=False)


class BlockSampler:
    """Draws blocks of consecutive rows from an autocorrelated pool.

    Args:
        weights: The pool's weights, shape (N,).
        n_excluded: The number of rows in each draw.
        autocorrelation_time: The pool's integrated autocorrelation time, in rows.

    Attributes:
        n_blocks: The number of independent blocks in the pool, which limits the significance.

    Raises:
        ValueError: The weights are not uniform, or the pool has too few independent blocks.
    """

    def __init__(self, weights: np.ndarray, n_excluded: int, autocorrelation_time: float) -> None:
        self.weights, self.n_excluded = PoolWeights.from_array(weights), n_excluded
        min_block_size = _AUTOCORRELATION_TIMES_PER_BLOCK * autocorrelation_time
        self._blocks_per_draw = max(1, int(n_excluded / min_block_size))
        self._block_size = math.ceil(n_excluded / self._blocks_per_draw)
        self._n_slots = len(weights) // self._block_size
        self.n_blocks = len(weights) / max(self._block_size, 2 * autocorrelation_time)
        cause = (
            "`reference` is autocorrelated "
            f"(autocorrelation time: {autocorrelation_time:,.0f} rows)"
        )
        if np.ptp(weights):
            raise ValueError(
                f"{cause}, so toys are blocks of rows, which cannot have weights. Omit `weights` "
                f"or use a generator. {_INDEPENDENCE_HINT}"
            )
        if self.n_blocks < _MIN_BLOCKS or self._n_slots < 2 * self._blocks_per_draw:
            raise ValueError(
                f"{cause}, so toys are blocks of {self._block_size:,} rows, and it has only "
                f"{int(self.n_blocks)} independent blocks. Use a longer reference, smaller samples "
                f"or a generator. {_INDEPENDENCE_HINT}"
            )

    def draw_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Draw `n_excluded` indices as disjoint blocks on a grid with a random circular offset."""
        n_rows = len(self.weights.values)
        slots = rng.choice(self._n_slots, self._blocks_per_draw, replace=False)
        block_starts = rng.integers(n_rows) + self._block_size * slots[:, None]
        return (block_starts + np.arange(self._block_size)).ravel()[: self.n_excluded] % n_rows


Sampler = Resampler | PermutationSampler | BlockSampler


def make_pool_sampler(reference: FittedReference, mean_size: float, is_poisson: bool) -> Sampler:
    """Make a sampler that excludes enough pool rows for nearly every toy.

    Args:
        reference: The fitted reference.
        mean_size: The nominal mean row count of the largest toys.
        is_poisson: Whether the row count is a Poisson variable, which nuisances can scale.

    Returns:
        A `BlockSampler` if the reference is autocorrelated, and otherwise a `Resampler`.

    Raises:
        ValueError: The reference cannot provide such toys.
    """
    rate_factor = reference.max_rate_factor if is_poisson else 1
    n_excluded = estimate_max_rows(mean_size * rate_factor, is_poisson)
    autocorrelation_time = reference.parameters.autocorrelation_time
    if autocorrelation_time <= 1:
        return Resampler(reference.sampling_weights, n_excluded)
    if reference.has_weight_nuisances:
        raise ValueError(
            "`reference` is autocorrelated, so toys are blocks of rows, which cannot have "
            f"`Reweighted` nuisances. {_INDEPENDENCE_HINT}"
        )
    return BlockSampler(reference.sampling_weights, n_excluded, autocorrelation_time)


def make_permutation_sampler(reference: FittedReference, size: int) -> Sampler:
    """Make a sampler of the data's rows followed by the pool's.

    Args:
        reference: The fitted reference, with uniform weights and no nuisances.
        size: The number of rows in the data.

    Returns:
        A `BlockSampler` if the reference is autocorrelated, and otherwise a `PermutationSampler`.

    Raises:
        ValueError: An autocorrelated reference has too few independent blocks.
    """
    n_rows = size + reference.pool_size
    autocorrelation_time = reference.parameters.autocorrelation_time
    if autocorrelation_time <= 1:
        return PermutationSampler(n_rows, size)
    return BlockSampler(np.ones(n_rows), size, autocorrelation_time)
