"""The input of the statistics: a real or toy sample, before and after encoding."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.reference.dependence import DesignEffect

NO_INDICES = np.zeros(0, dtype=int)


@dataclass(frozen=True, eq=False)
class PoolWeights:
    """The positive weights of the N rows that samples are tested against.

    Attributes:
        values: The weight of each row, shape (N,).
        removable: The part of each weight that is removed if the row is excluded, shape (N,).
    """

    values: np.ndarray
    removable: np.ndarray

    @classmethod
    def from_array(cls, weights: np.ndarray) -> "PoolWeights":
        """Return `weights`, shape (N,), as weights that are removable in full."""
        return cls(weights, weights)

    @cached_property
    def total(self) -> float:
        """The sum of `values`."""
        return float(self.values.sum())


@dataclass(frozen=True, eq=False, kw_only=True)
class TestSample:
    """A sample that is tested against the pool without the rows `excluded_indices`.

    Attributes:
        size: The number of rows in the sample.
        expected: The expected row count, or sum of weights, under the nominal reference.
        data: The sample's rows, aligned with the reference. If `None`, the sample is the first
            `size` excluded rows.
        excluded_indices: The pool rows that are removed from this sample's reference.
        weights: The event weights of `data` or, if that is `None`, of all excluded rows.
        nuisance_values: The ν at which a toy was drawn from the pool, shape (k,).
        sign_flips: The pool rows whose sign residuals are negated in a toy's reference, as a mask.
        design_effect: The variance inflation from dependent or weighted rows.
        distinct_indices: The sample's rows that remain after removing duplicates.
    """

    size: int
    expected: float
    data: Columns | None = None
    excluded_indices: np.ndarray = field(default_factory=lambda: NO_INDICES)
    weights: np.ndarray | None = None
    nuisance_values: np.ndarray | None = None
    sign_flips: np.ndarray | None = None
    design_effect: DesignEffect = field(default_factory=DesignEffect)
    distinct_indices: np.ndarray | slice = field(default_factory=lambda: slice(None))

    @property
    def data_weights(self) -> np.ndarray | None:
        """The event weights of the sample's rows, shape (size,), or `None` if it is unweighted."""
        return None if self.weights is None else self.weights[: self.size]

    def get_data(self) -> Columns:
        """Return `data`, for a sample that does not consist of pool rows."""
        assert self.data is not None
        return self.data

    def compute_removed_weights(self, removable_weights: np.ndarray) -> np.ndarray:
        """Compute the weight that each excluded row removes from the reference.

        A weighted toy draws a row with a large event weight less often, so it removes more.

        Args:
            removable_weights: The removable weights of the pool, shape (N,).

        Returns:
            The removed weights, in the shape of `excluded_indices`.
        """
        removed_weights = removable_weights[self.excluded_indices]
        if self.weights is None or self.data is not None:
            return removed_weights
        return removed_weights * (self.weights / self.weights.mean())


class EncodedSample(NamedTuple):
    """A sample of n rows and d columns, with the arrays that the statistics read.

    Attributes:
        sample: The sample before encoding.
        points: The kernel inputs of the n rows, followed by those of the excluded rows that are
            not part of the sample.
        values: The rows in the user's units, shape (n, d).
        frequencies: The frequency of each of `values` in the pool, shape (n, d).
        bin_indices: The bin of each row in each scanned column, shape (n, c).
        excluded_bin_indices: The bins of the excluded rows, shape (n_excluded, c).
        inflation: The design effect of the difference between the sample and the reference.
        variance_factor: The variance of the difference between a mean over the sample and over
            the reference, divided by the variance of a mean over n independent rows.
    """

    sample: TestSample
    points: np.ndarray
    values: np.ndarray
    frequencies: np.ndarray
    bin_indices: np.ndarray
    excluded_bin_indices: np.ndarray
    inflation: float
    variance_factor: float


def estimate_max_rows(expected: float, is_poisson: bool) -> int:
    """Return an upper bound on a toy's row count.

    Args:
        expected: The mean row count.
        is_poisson: Whether the row count is a Poisson variable, rather than fixed.

    Returns:
        `expected`, plus `5 * sqrt(expected) + 5` if `is_poisson`, rounded up.
    """
    return math.ceil(expected + (5 * math.sqrt(expected) + 5 if is_poisson else 0))
