"""Toy generation: the nuisance values, the size and the rows of each pseudo-experiment."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from kf_keras.two_sample.calibration.samplers import Resampler, Sampler
from kf_keras.two_sample.reference.dependence import DesignEffect
from kf_keras.two_sample.reference.fitted import FittedReference
from kf_keras.two_sample.reference.segments import MAX_NUISANCE_SIGMAS
from kf_keras.two_sample.statistics.sample import TestSample

ToyGenerator = Callable[..., Any]
"""A user's function from (n, rng) to n rows. With `Moved` or `Reweighted` nuisances, it also takes
a dict of the nuisance values by name."""

# A reweighted toy draws (margin · largest weight factor²) candidates for each of its rows.
_OVERSAMPLING_MARGIN, _MAX_OVERSAMPLING = 1.3, 10


def check_generator(generator: ToyGenerator, reference: FittedReference) -> None:
    """Check that a generator accepts the nuisance values, if it must apply any.

    Args:
        generator: The user's function.
        reference: The fitted reference.

    Raises:
        TypeError: `reference` has shape nuisances, and `generator` does not take three arguments.
    """
    if reference.has_shape_nuisances:
        try:
            inspect.signature(generator).bind(0, None, {})
        except TypeError as error:
            raise TypeError(
                "With `Moved` or `Reweighted` nuisances, the generator `null` must take "
                "(n, rng, values) and draw its rows at `values`, a dict of the nuisance values by "
                'name. Alternatively, use null="resample".'
            ) from error


class ToyFactory(ABC):
    """Draws the nuisance values and the size of each toy. Subclasses draw its rows.

    Args:
        reference: The fitted reference.
        is_poisson: Whether a toy's size is a Poisson variable, rather than fixed.
        rng: The source of all random draws.
    """

    def __init__(
        self, reference: FittedReference, is_poisson: bool, rng: np.random.Generator
    ) -> None:
        self._reference, self._is_poisson, self._rng = reference, is_poisson, rng
        self._rows_per_event = 1.0

    def draw_toy(self, expected: float) -> TestSample:
        """Draw one toy with a nominal expected count of `expected`."""
        variations, nuisance_values = self._reference.variations, None
        if variations:
            nuisance_values = self._rng.normal(size=len(variations.names))
            nuisance_values = nuisance_values.clip(-MAX_NUISANCE_SIGMAS, MAX_NUISANCE_SIGMAS)
        size = int(expected)
        if self._is_poisson:
            rate_factor = self._reference.compute_rate_factor(nuisance_values)
            size = int(self._rng.poisson(expected * rate_factor * self._rows_per_event))
        return self._draw_rows(size, expected, nuisance_values)

    @abstractmethod
    def _draw_rows(self, size: int, expected: float, nuisance_values: Any) -> TestSample:
        """Draw a toy of `size` rows at `nuisance_values`, which is `None` without nuisances."""


class GeneratedToyFactory(ToyFactory):
    """Draws the rows of each toy from `generator`. The other arguments are those of the base."""

    def __init__(
        self,
        reference: FittedReference,
        is_poisson: bool,
        rng: np.random.Generator,
        generator: ToyGenerator,
    ) -> None:
        super().__init__(reference, is_poisson, rng)
        self._generator = generator

    def _draw_rows(self, size: int, expected: float, nuisance_values: Any) -> TestSample:
        reference, extra_arguments = self._reference, []
        if reference.has_shape_nuisances:
            assert reference.variations
            names = reference.variations.names
            extra_arguments = [dict(zip(names, nuisance_values.tolist(), strict=True))]
        table = self._generator(size, self._rng, *extra_arguments)
        data = reference.inputs.columns.align_table(table, "null(n, rng)")
        if len(data) != size:
            raise ValueError(
                f"The generator `null` must return n={size} rows. Received: {len(data)} rows"
            )
        return TestSample(size=size, expected=expected, data=data)


class ResampledToyFactory(ToyFactory):
    """Draws the rows of each toy from the pool.

    Args:
        reference: The fitted reference.
        is_poisson: Whether a toy's size is a Poisson variable, rather than fixed.
        rng: The source of all random draws.
        sampler: The sampler of pool indices.
        event_weights: For weighted toys, the weight that each pool row has as an event, shape
            (N,). A row's inclusion probability is inversely proportional to it.
        design_effect: The design effect of the toys' event weights.
    """

    def __init__(
        self,
        reference: FittedReference,
        is_poisson: bool,
        rng: np.random.Generator,
        sampler: Sampler,
        event_weights: np.ndarray | None = None,
        design_effect: float = 1.0,
    ) -> None:
        super().__init__(reference, is_poisson, rng)
        self._sampler, self._event_weights = sampler, event_weights
        self._design_effect = DesignEffect(data=design_effect)
        if event_weights is not None:
            pool_weights = reference.sampling_weights
            self._rows_per_event = float(np.average(1 / event_weights, weights=pool_weights))

    def _draw_rows(self, size: int, expected: float, nuisance_values: Any) -> TestSample:
        excluded_indices = self._draw_indices(nuisance_values)
        sign_flips = weights = None
        if self._reference.sign_residuals is not None:
            sign_flips = self._rng.integers(2, size=self._reference.pool_size, dtype=bool)
        if self._event_weights is not None:
            weights = self._event_weights[excluded_indices]
            weights = weights if self._is_poisson else weights / weights[:size].mean()
        return TestSample(
            size=min(size, len(excluded_indices)),
            expected=expected,
            excluded_indices=excluded_indices,
            weights=weights,
            nuisance_values=nuisance_values,
            sign_flips=sign_flips,
            design_effect=self._design_effect,
        )

    def _draw_indices(self, nuisance_values: Any) -> np.ndarray:
        variations, event_weights = self._reference.variations, self._event_weights
        if event_weights is None and not self._reference.has_weight_nuisances:
            return self._sampler.draw_indices(self._rng)

        def compute_factors(indices: np.ndarray) -> Any:
            factors = (
                variations.compute_weight_factors(nuisance_values, indices) if variations else 1
            )
            return factors if event_weights is None else factors / event_weights[indices]

        assert isinstance(self._sampler, Resampler)
        oversampling = np.inf
        if variations and event_weights is None:
            max_factor = variations.compute_max_weight_factor(nuisance_values)
            oversampling = min(_OVERSAMPLING_MARGIN * max_factor**2, _MAX_OVERSAMPLING)
        return self._sampler.draw_reweighted_indices(self._rng, compute_factors, oversampling)
