"""The base class of the null strategies, with the steps that all types of null share.

An aligned sample passes through a strategy in one direction: encoding, statistics, comparison with
the null distribution, and construction of the `Result`.
"""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.calibration.samplers import Sampler
from kf_keras.two_sample.calibration.state import Calibration, ToyJob
from kf_keras.two_sample.calibration.toys import ToyGenerator
from kf_keras.two_sample.reference.fitted import FittedReference
from kf_keras.two_sample.result import Result, UnstableFitWarning
from kf_keras.two_sample.significance import N_SCANS, Null
from kf_keras.two_sample.statistics.evaluator import StatisticsEvaluator
from kf_keras.two_sample.statistics.finding import Finding
from kf_keras.two_sample.statistics.sample import NO_INDICES, PoolWeights, TestSample
from kf_keras.utils.progress import make_progress_bar

# The samples of a batch share one pass over the pool.
_MAX_BATCH_SAMPLES = 128
_MAX_BATCH_VALUES = 3e6
_MAX_UNSTABLE_TOY_FRACTION = 0.01
# The fraction of the false positives allocated to the kernels. With a single column, the window
# tests detect nearly everything that the kernels do.
_KERNEL_PRIOR_WEIGHT, _SINGLE_COLUMN_KERNEL_PRIOR_WEIGHT = 0.5, 0.15
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def _warn_unstable_fits(n_unstable: int, n_total: int, noun: str) -> None:
    warnings.warn(
        f"{n_unstable} of {n_total} {noun} had an unstable fit for at least one kernel, which "
        "counts as no evidence. Increase `penalty` or decrease `newton_steps`.",
        UnstableFitWarning,
        skip_file_prefixes=(_PACKAGE_DIRECTORY,),
    )


class NullStrategy(ABC):
    """A method of obtaining the null distribution, and of testing samples against it.

    The default `run_job` and `find_unmodeled_variations` suit a strategy whose toys depend on the
    data, and are therefore drawn in `test_samples`.

    Args:
        reference: The fitted reference.
        sizes: The row counts, or with `is_poisson` the expected counts, in ascending order.
        is_poisson: Whether a sample's size is a Poisson variable, and therefore evidence.
    """

    def __init__(
        self, reference: FittedReference, sizes: Sequence[float], is_poisson: bool
    ) -> None:
        self._reference, self._sizes, self._is_poisson = reference, sizes, is_poisson

    def find_unmodeled_variations(self) -> list[tuple[str, Finding]]:
        """Return the name and the residual of each nuisance that the fit cannot model."""
        return []

    def run_job(
        self, job: ToyJob, generator: ToyGenerator | None, verbose: bool | None
    ) -> tuple[np.ndarray, tuple[Null, ...]]:
        """Draw and evaluate the toys that do not depend on the data.

        Args:
            job: The seed and the number of toys at each size.
            generator: The user's toy generator, if this strategy uses one.
            verbose: As in `NPLM`.

        Returns:
            The `excluded_indices` and the `nulls` of a `Calibration`.
        """
        n_kernels = len(self._reference.parameters.kernels)
        empty_null = Null(np.zeros((0, n_kernels)), np.zeros((0, N_SCANS)))
        return NO_INDICES, (empty_null,) * len(self._sizes)

    def test_samples(
        self, samples: Iterable[TestSample], calibration: Calibration, verbose: bool | None
    ) -> list[Result]:
        """Test each sample, and emit `UnstableFitWarning` if any fit was unstable.

        Args:
            samples: Samples whose `data` is aligned with the reference. They are read in batches.
            calibration: The calibration to test against.
            verbose: As in `NPLM`.

        Returns:
            The result of each sample.
        """
        results = []
        for batch in self._iterate_batches(samples, self._sizes[-1]):
            results += self._test_batch(batch, calibration, verbose)
        if n_unstable := sum(not result.is_stable for result in results):
            _warn_unstable_fits(n_unstable, len(results), "samples")
        return results

    @abstractmethod
    def _test_batch(
        self, samples: Sequence[TestSample], calibration: Calibration, verbose: bool | None
    ) -> list[Result]:
        """Return the result of each sample in one batch."""

    def _iterate_batches(
        self, samples: Iterable[TestSample], rows_per_sample: float
    ) -> Iterator[tuple[TestSample, ...]]:
        values_per_sample = rows_per_sample * self._reference.encoder.centers.shape[1]
        batch_size = np.clip(_MAX_BATCH_VALUES / (values_per_sample + 1), 2, _MAX_BATCH_SAMPLES)
        return itertools.batched(samples, int(batch_size))

    def _make_pool_evaluator(self, weights: PoolWeights) -> StatisticsEvaluator:
        reference = self._reference
        return StatisticsEvaluator(
            reference,
            reference.encoded_pool,
            weights,
            reference.inputs.columns,
            self._sizes,
            self._is_poisson,
        )

    def _add_design_effect(self, sample: TestSample) -> TestSample:
        """Return `sample` with the design effect and the distinct rows estimated from its data."""
        estimator = self._reference.design_effect_estimator
        if estimator is None:
            return sample
        design_effect, distinct_indices = estimator.estimate_design_effect(sample.get_data().values)
        return replace(sample, design_effect=design_effect, distinct_indices=distinct_indices)

    def _simulate_null(
        self,
        evaluator: StatisticsEvaluator,
        draw_toy: Callable[[], TestSample],
        n_toys: int,
        size: float,
        sampler: Sampler | None,
        verbose: bool | None,
    ) -> Null:
        """Evaluate `n_toys` toys of mean `size`, which `draw_toy` draws with `sampler` if any."""
        toy_statistics, toys = [], (draw_toy() for _ in range(n_toys))
        with make_progress_bar("NPLM", " toys", n_toys, verbose) as update_progress:
            for batch in self._iterate_batches(toys, sampler.n_excluded if sampler else size):
                encoded_toys = evaluator.sample_encoder.encode_samples(batch)
                toy_statistics += evaluator.evaluate_toys(encoded_toys)
                update_progress(len(batch))
        statistics, scans = map(np.array, zip(*toy_statistics, strict=True))
        n_unstable = int(np.isnan(statistics).any(axis=1).sum())
        if n_unstable > _MAX_UNSTABLE_TOY_FRACTION * n_toys:
            _warn_unstable_fits(n_unstable, n_toys, "toys")
        is_single_column = self._reference.inputs.rows.shape[1] == 1
        joint_share = (
            _SINGLE_COLUMN_KERNEL_PRIOR_WEIGHT if is_single_column else _KERNEL_PRIOR_WEIGHT
        )
        return Null(statistics, scans, joint_share, sampler.n_blocks if sampler else math.inf)

    def _compute_results(
        self,
        evaluator: StatisticsEvaluator,
        samples: Sequence[TestSample],
        tables: Sequence[Columns],
        nulls: Sequence[Null],
    ) -> list[Result]:
        """Encode and evaluate `samples`, whose rows are `tables`, and rank each within its null."""
        encoded_samples = evaluator.sample_encoder.encode_samples(samples)
        sample_statistics = evaluator.evaluate_samples(encoded_samples)
        results = []
        for encoded, statistics, table, null in zip(
            encoded_samples, sample_statistics, tables, nulls, strict=True
        ):
            significance = null.significance(
                statistics.kernel_statistics, statistics.columns.scan_statistics
            )
            results.append(
                Result(
                    **significance._asdict(),
                    null=null,
                    _statistics=statistics,
                    _data=table,
                    # Copied, so that the result does not retain the excluded rows.
                    _data_points=encoded.points[: len(table)].copy(),
                    _data_weights=encoded.sample.data_weights,
                    _expected=encoded.sample.expected,
                    _is_poisson=self._is_poisson,
                    _reference=self._reference.inputs,
                    _encoder=self._reference.encoder,
                )
            )
        return results
