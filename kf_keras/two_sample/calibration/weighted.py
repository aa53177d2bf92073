"""The null of weighted data, whose toys are resampled with event weights like the data's."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kf_keras.solvers.nearest import NearestNeighborIndex
from kf_keras.two_sample.calibration.samplers import Resampler, make_pool_sampler
from kf_keras.two_sample.calibration.state import Calibration
from kf_keras.two_sample.calibration.strategy import NullStrategy
from kf_keras.two_sample.calibration.toys import ResampledToyFactory
from kf_keras.two_sample.result import Result
from kf_keras.two_sample.statistics.sample import TestSample

_MAX_INCLUSION_PROBABILITY = 0.9


class WeightedStrategy(NullStrategy):
    """Draws new toys for each weighted sample, because its variance depends on its weights.

    The calibration provides only the seed and the number of toys. The arguments are those of
    `NullStrategy`, with the sample's expected count as the only size.
    """

    def _test_batch(
        self, samples: Sequence[TestSample], calibration: Calibration, verbose: bool | None
    ) -> list[Result]:
        return [self._test_sample(sample, calibration, verbose) for sample in samples]

    def _test_sample(
        self, sample: TestSample, calibration: Calibration, verbose: bool | None
    ) -> Result:
        reference, data, weights = self._reference, sample.get_data(), sample.weights
        assert weights is not None
        weights = weights if self._is_poisson else weights / weights.mean()
        event_weights = self._estimate_event_weights(reference.encoder(data.values), weights)
        sampler = self._make_sampler(sample.expected, event_weights)
        evaluator = self._make_pool_evaluator(sampler.weights)

        rng = np.random.default_rng(calibration.jobs[0].seed)
        sample = replace(sample, weights=weights, excluded_indices=sampler.draw_indices(rng))
        weight_effect = weights @ weights / weights.sum()
        factory = ResampledToyFactory(
            reference, self._is_poisson, rng, sampler, event_weights, weight_effect
        )
        draw_toy = functools.partial(factory.draw_toy, sample.expected)
        null = self._simulate_null(
            evaluator, draw_toy, calibration.n_toys, sample.size, sampler, verbose
        )

        sample = self._add_design_effect(sample)
        design_effect = sample.design_effect._replace(
            data=weight_effect * sample.design_effect.data
        )
        sample = replace(sample, design_effect=design_effect)
        return self._compute_results(evaluator, [sample], [data], [null])[0]

    def _estimate_event_weights(
        self, data_points: np.ndarray, data_weights: np.ndarray
    ) -> np.ndarray:
        """Return the weight that each pool row would have as an event of the data, shape (N,).

        Pool rows are ranked by the weight of their nearest data row, with ties in random order.
        Each rank is then mapped to the same quantile of `data_weights`.
        """
        reference, origin = self._reference, self._reference.encoder.origin
        neighbor_index = NearestNeighborIndex(data_points - origin)
        nearest_weights = data_weights[neighbor_index(reference.encoded_pool.points - origin)]
        permutation = np.random.default_rng(0).permutation(reference.pool_size)
        order = permutation[np.argsort(nearest_weights[permutation], kind="stable")]
        pool_weights, ranks = reference.sampling_weights, np.empty(len(order))
        ranks[order] = (
            np.cumsum(pool_weights[order]) - pool_weights[order] / 2
        ) / pool_weights.sum()
        sorted_weights = np.sort(data_weights)
        cdf = np.cumsum(sorted_weights)[:-1] / sorted_weights.sum()
        return sorted_weights[cdf.searchsorted(ranks)]

    def _make_sampler(self, expected: float, event_weights: np.ndarray) -> Resampler:
        """Return a sampler of toys with `event_weights`, or raise if the pool is unsuitable."""
        pool_weights = self._reference.sampling_weights
        probabilities = expected * pool_weights / event_weights / pool_weights.sum()
        missing_weight = (probabilities - _MAX_INCLUSION_PROBABILITY).clip(min=0) @ event_weights
        if missing_weight > math.sqrt(expected) / 2:
            raise ValueError(
                "`reference` has fewer rows than `data` in the region where `weights` are small, "
                "so toys cannot be weighted like the data. Use a larger reference."
            )
        mean_size = probabilities.sum() if self._is_poisson else expected
        sampler = make_pool_sampler(self._reference, mean_size, self._is_poisson)
        if not isinstance(sampler, Resampler):
            raise ValueError(
                "`reference` is autocorrelated, so toys are blocks of rows, which cannot have the "
                "`weights` of the data."
            )
        return sampler
