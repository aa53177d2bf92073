"""The permutation null, whose toys are drawn from the data and the pool together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kf_keras.two_sample.calibration.samplers import make_permutation_sampler
from kf_keras.two_sample.calibration.state import Calibration
from kf_keras.two_sample.calibration.strategy import NullStrategy
from kf_keras.two_sample.reference.fitted import EncodedRows, FittedReference
from kf_keras.two_sample.result import Result
from kf_keras.two_sample.statistics.evaluator import StatisticsEvaluator
from kf_keras.two_sample.statistics.sample import TestSample


class PermutationStrategy(NullStrategy):
    """Prepends each sample to the pool, and draws its toys from the combined rows.

    The arguments are those of `NullStrategy`.

    Raises:
        ValueError: The test is not shape-only, the reference has unequal weights or nuisances, or
            it is autocorrelated and has too few independent blocks.
    """

    def __init__(
        self, reference: FittedReference, sizes: Sequence[float], is_poisson: bool
    ) -> None:
        if is_poisson or np.ptp(reference.inputs.signed_weights) or reference.variations:
            raise ValueError(
                'null="permutation" requires a fixed row count and equal weights. Pass `size`, and '
                'no weights or nuisances, or use null="resample".'
            )
        make_permutation_sampler(reference, int(sizes[-1]))  # Raise now, not in the first test.
        super().__init__(reference, sizes, is_poisson)

    def _test_batch(
        self, samples: Sequence[TestSample], calibration: Calibration, verbose: bool | None
    ) -> list[Result]:
        return [self._test_sample(sample, calibration, verbose) for sample in samples]

    def _test_sample(
        self, sample: TestSample, calibration: Calibration, verbose: bool | None
    ) -> Result:
        reference, data, size = self._reference, sample.get_data(), sample.size
        data_rows, pool = reference.encode_rows(data.values), reference.encoded_pool
        combined_rows = EncodedRows(
            np.vstack([data_rows.points, pool.points]), np.vstack([data_rows.values, pool.values])
        )
        sampler = make_permutation_sampler(reference, size)
        evaluator = StatisticsEvaluator(
            reference, combined_rows, sampler.weights, data, [size], is_poisson=False
        )
        rng = np.random.default_rng(calibration.jobs[0].seed)

        def draw_toy() -> TestSample:
            return TestSample(size=size, expected=size, excluded_indices=sampler.draw_indices(rng))

        null = self._simulate_null(evaluator, draw_toy, calibration.n_toys, size, sampler, verbose)
        # The data is the identity permutation: the first `size` of the combined rows.
        sample = replace(
            self._add_design_effect(sample), data=None, excluded_indices=np.arange(size)
        )
        return self._compute_results(evaluator, [sample], [data], [calibration.adapt_null(null)])[0]
