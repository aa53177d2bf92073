"""The nulls whose toys are drawn once, at calibration: from the pool, or from a generator."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kf_keras.two_sample.calibration.samplers import Sampler, make_pool_sampler
from kf_keras.two_sample.calibration.state import Calibration, ToyJob
from kf_keras.two_sample.calibration.strategy import NullStrategy
from kf_keras.two_sample.calibration.toys import (
    GeneratedToyFactory,
    ResampledToyFactory,
    ToyFactory,
    ToyGenerator,
)
from kf_keras.two_sample.reference.fitted import FittedReference
from kf_keras.two_sample.result import Result
from kf_keras.two_sample.significance import Null
from kf_keras.two_sample.statistics.finding import Finding
from kf_keras.two_sample.statistics.sample import NO_INDICES, PoolWeights, TestSample


class _StoredToysStrategy(NullStrategy):
    """Tests all samples with one evaluator, against the toys that the calibration stores."""

    def __init__(
        self,
        reference: FittedReference,
        sizes: Sequence[float],
        is_poisson: bool,
        weights: PoolWeights,
    ) -> None:
        super().__init__(reference, sizes, is_poisson)
        self._evaluator = self._make_pool_evaluator(weights)

    def find_unmodeled_variations(self) -> list[tuple[str, Finding]]:
        """Return the nuisances that the fit cannot model in a sample of the largest size."""
        return self._evaluator.find_unmodeled_variations(self._sizes[-1])

    def _simulate_nulls(
        self, factory: ToyFactory, n_toys: int, sampler: Sampler | None, verbose: bool | None
    ) -> tuple[Null, ...]:
        nulls = []
        for size in self._sizes:
            draw_toy = functools.partial(factory.draw_toy, size)
            nulls.append(
                self._simulate_null(self._evaluator, draw_toy, n_toys, size, sampler, verbose)
            )
        return tuple(nulls)

    def _test_batch(
        self, samples: Sequence[TestSample], calibration: Calibration, verbose: bool | None
    ) -> list[Result]:
        excluded_indices = calibration.excluded_indices
        samples = [
            self._add_design_effect(replace(sample, excluded_indices=excluded_indices))
            for sample in samples
        ]
        tables = [sample.get_data() for sample in samples]
        nulls = [calibration.interpolate_null(sample.expected) for sample in samples]
        return self._compute_results(self._evaluator, samples, tables, nulls)


class ResamplingStrategy(_StoredToysStrategy):
    """Draws each toy from the pool, and tests it against the remaining rows.

    The arguments are those of `NullStrategy`.

    Raises:
        ValueError: The reference cannot provide toys of the largest size.
    """

    def __init__(
        self, reference: FittedReference, sizes: Sequence[float], is_poisson: bool
    ) -> None:
        self._sampler = make_pool_sampler(reference, sizes[-1], is_poisson)
        super().__init__(reference, sizes, is_poisson, self._sampler.weights)

    def run_job(
        self, job: ToyJob, generator: ToyGenerator | None, verbose: bool | None
    ) -> tuple[np.ndarray, tuple[Null, ...]]:
        """Draw the rows that real data excludes, and then the toys. See `NullStrategy.run_job`."""
        rng = np.random.default_rng(job.seed)
        excluded_indices = self._sampler.draw_indices(rng)
        factory = ResampledToyFactory(self._reference, self._is_poisson, rng, self._sampler)
        return excluded_indices, self._simulate_nulls(factory, job.n_toys, self._sampler, verbose)


class GeneratorStrategy(_StoredToysStrategy):
    """Draws each toy from the user's generator, and tests it against the whole pool.

    The arguments are those of `NullStrategy`.

    Raises:
        ValueError: The pool has fewer rows than the largest size.
    """

    def __init__(
        self, reference: FittedReference, sizes: Sequence[float], is_poisson: bool
    ) -> None:
        if sizes[-1] > reference.pool_size:
            raise ValueError(
                f"`reference` is too small for {sizes[-1]:,g} events: it has "
                f"{reference.pool_size:,} rows besides the centers. Use a larger reference or "
                'null="permutation".'
            )
        weights = PoolWeights.from_array(reference.sampling_weights)
        super().__init__(reference, sizes, is_poisson, weights)

    def run_job(
        self, job: ToyJob, generator: ToyGenerator | None, verbose: bool | None
    ) -> tuple[np.ndarray, tuple[Null, ...]]:
        """Draw the toys from `generator`. See `NullStrategy.run_job`."""
        assert generator is not None
        rng = np.random.default_rng(job.seed)
        factory = GeneratedToyFactory(self._reference, self._is_poisson, rng, generator)
        return NO_INDICES, self._simulate_nulls(factory, job.n_toys, None, verbose)

    def _add_design_effect(self, sample: TestSample) -> TestSample:
        """Return `sample` unchanged, as the generator is assumed to reproduce its dependence."""
        return sample
