"""The New Physics Learning Machine, with kernels (Letizia et al., Eur. Phys. J. C 82:879)."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from kf_keras.kernels import Kernel, check_kernel
from kf_keras.two_sample.calibration.permutation import PermutationStrategy
from kf_keras.two_sample.calibration.resampling import GeneratorStrategy, ResamplingStrategy
from kf_keras.two_sample.calibration.serialization import (
    has_typed_schema,
    read_calibration,
    write_calibration,
)
from kf_keras.two_sample.calibration.state import Calibration, ToyJob, make_size_grid
from kf_keras.two_sample.calibration.strategy import NullStrategy
from kf_keras.two_sample.calibration.toys import ToyGenerator, check_generator
from kf_keras.two_sample.calibration.weighted import WeightedStrategy
from kf_keras.two_sample.nuisances import Nuisance, VariationWarning
from kf_keras.two_sample.reference.encoding import RowEncoder
from kf_keras.two_sample.reference.fitted import FittedReference
from kf_keras.two_sample.reference.inputs import ReferenceInputs
from kf_keras.two_sample.reference.parameters import select_parameters
from kf_keras.two_sample.reference.weights import read_weight_column
from kf_keras.two_sample.result import Result
from kf_keras.two_sample.significance import Null
from kf_keras.two_sample.statistics.sample import TestSample
from kf_keras.utils import validation

_STRATEGY_CLASSES: dict[str, type[NullStrategy]] = {
    "resample": ResamplingStrategy,
    "generator": GeneratorStrategy,
    "permutation": PermutationStrategy,
}


def _parse_sizes(size: Any, expected: Any) -> tuple[float, ...]:
    """Validate whichever of `size` and `expected` is given, and return its grid of sizes."""
    is_integer = size is not None
    name, value = ("size", size) if is_integer else ("expected", expected)
    check_bound = validation.check_positive_int if is_integer else validation.check_positive_float
    values = value if isinstance(value, tuple | list) else [value] * 2
    bounds = [check_bound(name, bound) for bound in values]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError(
            f"`{name}` must be one number, or a pair (minimum, maximum). Received: {name}={value}"
        )
    return make_size_grid(bounds[0], bounds[1], is_integer)


def _combine_seeds(*seeds: int) -> int:
    return int(np.random.default_rng(seeds).integers(2**53))


class NPLM:
    """Tests whether data comes from the distribution of a larger reference sample.

    Kernel logistic regression of the data against the reference learns their log density ratio f.
    The statistic is t = 2[Σ_data f - Σ_ref w(e^f - 1)], where the weights w sum to the expected
    count. Each column is also tested separately. Toys, which are samples drawn under the null,
    combine all of these statistics into one p-value. Systematic uncertainties are passed to `fit`
    as nuisances.

    Args:
        kernel: One kernel, or several whose evidence is combined. A kernel without a bandwidth (by
            default a Gaussian) expands to four bandwidths, chosen from the reference's pairwise
            distances.
        n_centers: The number of reference rows to reserve as centers. `None` is 4√N for N rows, up
            to 3,000.
        penalty: λ of (λ/2)|f|² on the loss averaged over all rows. `None` is 0.1 / N.
        newton_steps: The number of Newton steps, for toys and data alike. The published test takes
            one. Each further step costs several passes over the reference for every toy.
        standardize: Whether to divide each column by its spread before applying the kernels. `None`
            does so unless a bandwidth is given, which is then in the data's units.
        independent: Whether to assume that all rows are independent draws. Otherwise duplicate and
            autocorrelated rows are detected and corrected for.
        memory_gb: The approximate memory limit, not counting the samples.
        random_state: The seed or generator for the centers and the toys.
        verbose: Whether to show a progress bar. `None` shows it only on a terminal.

    Example:
        >>> import numpy as np
        >>> from kf_keras.two_sample import NPLM
        >>> rng = np.random.default_rng(0)
        >>> nplm = NPLM(random_state=0).fit(rng.normal(size=(5000, 2)))
        >>> nplm.calibrate(size=500, n_toys=100).test(rng.normal(0.4, size=(500, 2))).z_score > 2
        True
    """

    def __init__(
        self,
        kernel: Kernel | Sequence[Kernel] | None = None,
        *,
        n_centers: int | None = None,
        penalty: float | None = None,
        newton_steps: int = 1,
        standardize: bool | None = None,
        independent: bool = False,
        memory_gb: float = 2.0,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_centers = n_centers
        self.penalty = penalty
        self.newton_steps = newton_steps
        self.standardize = standardize
        self.independent = independent
        self.memory_gb = memory_gb
        self.random_state = random_state
        self.verbose = verbose
        self._reference: FittedReference | None = None
        self._calibration: Calibration | None = None

    @property
    def kernels_(self) -> tuple[Kernel, ...]:
        """The kernels in use, with their bandwidths."""
        return self._get_reference().parameters.kernels

    @property
    def centers_(self) -> np.ndarray:
        """The reference rows reserved as centers, shape (m, d), with categories as indices."""
        reference = self._get_reference()
        return reference.inputs.rows[reference.parameters.center_indices]

    @property
    def penalty_(self) -> float:
        """The penalty in use."""
        return self._get_reference().parameters.penalty

    @property
    def column_types_(self) -> dict[str | int, str]:
        """The type of each reference column, to which the data is coerced."""
        return self._get_reference().inputs.columns.get_type_names()

    @property
    def expects_count(self) -> bool:
        """Whether the test was calibrated with `expected`."""
        return self._get_calibration().is_poisson

    @property
    def null_(self) -> Null:
        """The null distribution. For a range of sizes, it is that of the largest size."""
        return self._get_calibration().nulls[-1]

    def fit(
        self, reference: Any, weights: Any = None, nuisances: Mapping[str, Nuisance] | None = None
    ) -> Self:
        """Select the centers, the scales and the bandwidths, and discard any calibration.

        The scales and the bandwidths are estimated on the centers alone. No toy contains those
        rows, so toys are as independent of the model as real data is.

        Args:
            reference: An array of shape (N, d) or (N,), a data frame or a dict of columns. It may
                hold numbers, booleans, text, categories, times and missing values. It fixes the
                type of each column.
            weights: Event weights of any sign, shape (N,).
            nuisances: The systematic uncertainties, by name.

        Returns:
            This test.

        Raises:
            TypeError: An argument has an unsupported type.
            ValueError: An argument or a setting is invalid.
            MemoryError: The centers need more than `memory_gb`.
        """
        self._fit_inputs(ReferenceInputs.from_arguments(reference, weights, nuisances))
        return self

    def _fit_inputs(self, inputs: ReferenceInputs) -> None:
        kernels = self.kernel if isinstance(self.kernel, list | tuple) else [self.kernel]
        # An empty list is passed to `check_kernel` itself, which rejects it.
        checked_kernels = [check_kernel(kernel) for kernel in kernels or [kernels]]
        newton_steps = validation.check_positive_int("newton_steps", self.newton_steps)
        if newton_steps > 1 and (inputs.variations or inputs.has_negative_weights):
            raise ValueError(
                "Nuisances and negative weights require `newton_steps=1`. "
                f"Received: newton_steps={newton_steps}"
            )
        penalty = 0.1 / len(inputs.rows) if self.penalty is None else self.penalty
        penalty = validation.check_positive_float("penalty", penalty)
        rng = validation.make_generator(self.random_state)
        parameters, encoder = select_parameters(
            inputs,
            checked_kernels,
            n_centers=self.n_centers,
            penalty=penalty,
            newton_steps=newton_steps,
            standardize=self.standardize,
            independent=self.independent,
            rng=rng,
        )
        self._reference = FittedReference(inputs, encoder, parameters, self.memory_gb)
        self._calibration, self._seed = None, int(rng.integers(2**53))

    def calibrate(
        self,
        *,
        size: int | tuple[int, int] | None = None,
        expected: float | tuple[float, float] | None = None,
        n_toys: int = 1000,
        null: str | ToyGenerator = "resample",
        seed: int | None = None,
    ) -> Self:
        """Estimate the null distribution of the test statistics from `n_toys` pseudo-experiments.

        Args:
            size: For a shape-only test, the row count of the samples, or (minimum, maximum).
            expected: For a test that includes the count, its known mean. Toy sizes are then
                Poisson. With (minimum, maximum), each call of `test` passes its own `expected`.
            n_toys: The number of toys, at each of a few sizes for a range. The smallest empirical
                p-value is 1 / (n_toys + 1).
            null: "resample" draws each toy from the reference and tests it against the other rows.
                "permutation" first pools the data with the reference, so its toys are drawn in
                `test`; it is exact for a small reference. A function from `(n, rng)` to n rows
                generates the toys. With `Moved` or `Reweighted` nuisances, it also takes a dict of
                the nuisance values.
            seed: A distinct number for each job to be merged. The jobs must share `random_state`.

        Returns:
            This test.

        Raises:
            RuntimeError: `fit` was not called.
            TypeError: The generator does not accept the nuisance values.
            ValueError: Both or neither of `size` and `expected` are given, an argument is invalid,
                or the reference does not support this `null`.
        """
        if (size is None) == (expected is None):
            raise ValueError(
                "Pass either `size`, for a shape-only test, or `expected`, for a known count. "
                f"Received: size={size}, expected={expected}"
            )
        if not (callable(null) or (isinstance(null, str) and null in ("resample", "permutation"))):
            raise ValueError(
                '`null` must be "resample", "permutation" or a function (n, rng) -> rows. '
                f"Received: null={null!r}"
            )
        null_type = "generator" if callable(null) else null
        generator = null if callable(null) else None
        sizes, is_poisson = _parse_sizes(size, expected), size is None
        if self._calibration and self._calibration.requires_refit:
            self._fit_inputs(self._get_reference().inputs)
        reference = self._get_reference()
        job_seed = self._seed if seed is None else _combine_seeds(self._seed, seed)
        job = ToyJob(job_seed, validation.check_positive_int("n_toys", n_toys))
        if generator is not None:
            check_generator(generator, reference)

        strategy = _STRATEGY_CLASSES[null_type](reference, sizes, is_poisson)
        for name, finding in strategy.find_unmodeled_variations():
            warnings.warn(
                f"The fit cannot model the nuisance {name!r}. At 1.5σ, the residual is {finding}. "
                "The toys have the same residual, so the test loses power. Smooth or drop that "
                "column.",
                VariationWarning,
                stacklevel=2,
            )
        excluded_indices, nulls = strategy.run_job(job, generator, self.verbose)
        self._strategy = strategy
        self._calibration = Calibration(
            null_type=null_type,
            sizes=sizes,
            is_poisson=is_poisson,
            seed=self._seed,
            jobs=(job,),
            excluded_indices=excluded_indices,
            nulls=nulls,
        )
        return self

    def add_toys(
        self, n_toys: int, *, null: ToyGenerator | None = None, seed: int | None = None
    ) -> Self:
        """Add toys to the calibration.

        Args:
            n_toys: The number of new toys at each size.
            null: The generator that was passed to `calibrate`, if any.
            seed: As in `calibrate`. `None` derives an unused seed.

        Returns:
            This test.

        Raises:
            RuntimeError: The test is not calibrated.
            ValueError: `null` does not match the calibration, `seed` was already used, or the
                calibration is outdated.
        """
        calibration = self._get_calibration()
        if callable(null) != (calibration.null_type == "generator"):
            raise ValueError(
                "Pass `null` if and only if `calibrate` received a generator. The calibration's "
                f"null type is {calibration.null_type!r}. Received: null={null!r}"
            )
        seeds = (0, *(job.seed for job in calibration.jobs)) if seed is None else (self._seed, seed)
        job = ToyJob(_combine_seeds(*seeds), validation.check_positive_int("n_toys", n_toys))
        _, nulls = self._strategy.run_job(job, null, self.verbose)
        self._calibration = calibration.merge(replace(calibration, jobs=(job,), nulls=nulls))
        return self

    def merge(self, *others: "NPLM | str | os.PathLike[str]") -> Self:
        """Add the toys of other calibration jobs.

        Args:
            *others: Calibrated tests, or paths of their saved files. Each must have the same
                reference, settings and `random_state` as this test, and a distinct `seed`.

        Returns:
            This test.

        Raises:
            RuntimeError: One of the tests is not calibrated.
            ValueError: A calibration is incompatible with this one, or has no new toys.
        """
        reference, merged_calibration = self._get_reference(), self._get_calibration()
        for other in others:
            if isinstance(other, NPLM):
                other_inputs = other._get_reference().inputs
                if other_inputs.compute_fingerprint() != reference.inputs.compute_fingerprint():
                    raise ValueError(
                        "The calibrations have different references, weights or nuisances."
                    )
                parameters, calibration = (
                    other._get_reference().parameters,
                    other._get_calibration(),
                )
            else:
                parameters, calibration = read_calibration(Path(other), reference.inputs)
            if not parameters.matches(reference.parameters):
                raise ValueError(
                    "The calibrations have different centers or settings. Give all jobs the same "
                    "`NPLM(random_state=...)`, and each a distinct `calibrate(seed=...)`."
                )
            merged_calibration = merged_calibration.merge(calibration)
        self._calibration = merged_calibration
        return self

    def test(self, data: Any, weights: Any = None, *, expected: float | None = None) -> Result:
        """Test one sample against the reference.

        Args:
            data: A table of n events, in any format that `fit` accepts. Named columns are matched
                by name.
            weights: Nonnegative event weights, shape (n,). Their sum is then the count, and new
                toys are drawn for this sample.
            expected: This sample's expected count, if a range of counts was calibrated.

        Returns:
            The significance, the findings and the fitted density ratio.

        Raises:
            RuntimeError: The test is not calibrated.
            ValueError: An argument is invalid, or the calibration does not cover this sample.
        """
        if weights is None:
            return self.test_many([data], expected=None if expected is None else [expected])[0]
        reference, calibration = self._get_reference(), self._get_calibration()
        sample = self._align_weighted_sample(data, weights, expected)
        strategy = WeightedStrategy(reference, [sample.expected], calibration.is_poisson)
        return strategy.test_samples([sample], calibration, self.verbose)[0]

    def test_many(
        self, samples: Iterable[Any], *, expected: Iterable[float] | None = None
    ) -> list[Result]:
        """Test several unweighted samples separately, sharing the passes over the reference.

        Args:
            samples: The tables, each as `data` in `test`.
            expected: The expected count of each sample, if a range of counts was calibrated.

        Returns:
            The result of each sample.

        Raises:
            RuntimeError: The test is not calibrated.
            ValueError: An argument is invalid, or the calibration does not cover a sample.
        """
        calibration = self._get_calibration()
        pairs: Iterable[tuple[Any, float | None]] = (
            ((data, None) for data in samples)
            if expected is None
            else zip(samples, expected, strict=True)
        )
        aligned_samples = (self._align_sample(*pair) for pair in pairs)
        return self._strategy.test_samples(aligned_samples, calibration, self.verbose)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted settings and the calibration as JSON, without the reference's rows.

        Args:
            path: The output file.

        Raises:
            RuntimeError: The test is not calibrated.
        """
        reference, calibration = self._get_reference(), self._get_calibration()
        write_calibration(Path(path), reference.inputs, reference.parameters, calibration)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        reference: Any,
        weights: Any = None,
        nuisances: Mapping[str, Nuisance] | None = None,
        *,
        memory_gb: float = 2.0,
    ) -> Self:
        """Restore a calibrated test.

        Args:
            path: A file written by `save`.
            reference: The reference that was passed to `fit`.
            weights: The weights that were passed to `fit`.
            nuisances: The nuisances that were passed to `fit`.
            memory_gb: As in `NPLM`.

        Returns:
            A test that is ready for `test`.

        Raises:
            ValueError: The file is malformed, has a newer format, or belongs to another reference.
        """
        is_typed = has_typed_schema(Path(path))
        inputs = ReferenceInputs.from_arguments(reference, weights, nuisances, is_typed)
        parameters, calibration = read_calibration(Path(path), inputs)
        kernels, scale = parameters.kernels, parameters.scale
        has_explicit_bandwidths = parameters.max_center_distance == math.inf
        nplm = cls(
            # If `fit` selected the bandwidths, a later `fit` selects them again.
            kernels if has_explicit_bandwidths else replace(kernels[0], sigma=None),
            n_centers=len(parameters.center_indices),
            penalty=parameters.penalty,
            newton_steps=parameters.newton_steps,
            standardize=scale is None or bool(np.any(scale != 1)),
            independent=parameters.serial_dependence is None and not calibration.requires_refit,
            memory_gb=memory_gb,
            random_state=calibration.seed % 2**32,
        )
        encoder = RowEncoder(inputs, parameters.center_indices, scale)
        nplm._reference = FittedReference(inputs, encoder, parameters, memory_gb)
        nplm._strategy = _STRATEGY_CLASSES[calibration.null_type](
            nplm._reference, calibration.sizes, calibration.is_poisson
        )
        nplm._calibration, nplm._seed = calibration, calibration.seed
        calibration.warn_if_outdated(path)
        return nplm

    def _get_reference(self) -> FittedReference:
        if self._reference is None:
            raise RuntimeError("This NPLM is not fitted yet. Call `fit(reference)` first.")
        return self._reference

    def _get_calibration(self) -> Calibration:
        self._get_reference()
        if self._calibration is None:
            raise RuntimeError(
                "This NPLM is not calibrated yet. Call `calibrate(size=...)` or "
                "`calibrate(expected=...)` first."
            )
        return self._calibration

    def _align_sample(self, data: Any, expected: float | None) -> TestSample:
        calibration = self._get_calibration()
        table = self._get_reference().inputs.columns.align_table(data, "data")
        expected = calibration.resolve_expected_count(len(table), expected)
        calibration.check_data(table)
        return TestSample(size=len(table), expected=expected, data=table)

    def _align_weighted_sample(self, data: Any, weights: Any, expected: float | None) -> TestSample:
        """Validate a weighted sample, and drop its rows with zero weight."""
        reference = self._get_reference()
        table = reference.inputs.columns.align_table(data, "data")
        weights = read_weight_column("weights", weights, len(table))
        weights = validation.check_weights("weights", weights, len(table))
        if (newton_steps := reference.parameters.newton_steps) > 1:
            raise ValueError(
                f"Weighted data requires `newton_steps=1`. Received: newton_steps={newton_steps}"
            )
        table, weights = replace(table, values=table.values[weights > 0]), weights[weights > 0]
        expected = self._get_calibration().resolve_expected_count(len(table), expected)
        return TestSample(size=len(table), expected=expected, data=table, weights=weights)
