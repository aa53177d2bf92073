"""Conversion of test statistics to a p-value and a Z-score, by comparison with toys."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy  # Loads `scipy.stats`, which is slow to import, on first use.
from scipy import special

MIN_P_VALUE = 1e-300
N_SCANS = 2  # The families of per-column tests: windows and ties.

_GOODNESS_OF_FIT_LEVEL = 0.05
_MIN_TOYS_FOR_FIT = 100  # Fewer toys do not constrain the tail of their distribution.
_TAIL_FRACTION = 0.1  # The fraction of the toys that the tail is fitted to.
_TIES_PRIOR_WEIGHT = 0.06  # The fraction of the false positives allocated to the tie tests.


@dataclass(frozen=True)
class ChiSquareFit:
    """The published null model, a χ² distribution with the toys' mean, and two tests of its fit.

    Attributes:
        dof: The degrees of freedom.
        ks_p_value: The p-value of the Kolmogorov-Smirnov test.
        variance_p_value: The p-value of a test for a toy variance above that of the χ². Excess
            variance makes the fitted tail too light, and the Kolmogorov-Smirnov test has little
            power against it.
        passes: Whether both p-values are at least 0.05, at least 100 toys are stable, and at most
            1% are unstable.
    """

    dof: float
    ks_p_value: float
    variance_p_value: float
    passes: bool

    @classmethod
    def from_toys(cls, toys: np.ndarray) -> "ChiSquareFit":
        """Fit the distribution to the toys.

        Args:
            toys: The statistic of each toy, shape (n_toys,), with NaN for an unstable fit.

        Returns:
            The fit. `dof` is NaN if fewer than two toys are stable or their mean is not positive.
        """
        stable_toys = toys[~np.isnan(toys)]
        n_stable = len(stable_toys)
        if n_stable < 2 or not stable_toys.mean() > 0:
            return cls(math.nan, 0.0, 0.0, False)
        dof = float(stable_toys.mean())
        ks_p_value = float(scipy.stats.ks_1samp(stable_toys, scipy.stats.chi2(dof).cdf).pvalue)
        excess_variance = stable_toys.var(ddof=1) / (2 * dof) - 1
        standard_error = math.sqrt((2 + 12 / dof) / n_stable)
        variance_p_value = float(scipy.stats.norm.sf(excess_variance / standard_error))
        has_enough_toys = n_stable >= max(_MIN_TOYS_FOR_FIT, 0.99 * len(toys))
        is_good_fit = min(ks_p_value, variance_p_value) >= _GOODNESS_OF_FIT_LEVEL
        return cls(dof, ks_p_value, variance_p_value, has_enough_toys and is_good_fit)

    def p_value(self, statistic: float) -> float:
        """Evaluate the survival function of the fitted χ², regardless of `passes`.

        Args:
            statistic: The observed t.

        Returns:
            The p-value, which is at least 1e-300.
        """
        return max(float(scipy.stats.chi2.sf(statistic, self.dof)), MIN_P_VALUE)


@dataclass(frozen=True)
class Tail:
    """An extrapolation of one statistic's null distribution beyond the largest toy.

    The statistic is transformed to -log p under a simple base model. On that scale, the top 10% of
    the toys are fitted with an exponential distribution, whose decay length is never below the
    base model's. The p-value is averaged over the uncertainty of the fit, so it is conservative,
    especially with few toys.

    Attributes:
        dof: The degrees of freedom of the base model, `unit` times a χ² variable, which has the
            toys' mean and at least their variance. For the per-column tests, `dof` is 0 and the
            base model is p = exp(-t/2).
        unit: The scale factor of the base model.
        start: The threshold of the tail, on the -log p scale.
        share: The fraction of the toys above `start`.
        length: The fitted decay length, on the -log p scale.
        n_toys: The number of independent toys that `length` is fitted to.
    """

    dof: float
    unit: float
    start: float = 0.0
    share: float = 1.0
    length: float = 1.0
    n_toys: float = 1.0

    @classmethod
    def from_toys(cls, toys: np.ndarray, is_joint: bool) -> "Tail":
        """Fit the tail to the toys.

        Args:
            toys: The statistic of each toy, shape (n_toys,), with NaN for an unstable fit.
            is_joint: Whether the statistic is a kernel's t, rather than a per-column statistic.

        Returns:
            The fit. With fewer than 100 stable toys, it gives every statistic a p-value of 1.
        """
        toys = toys[~np.isnan(toys)]
        if len(toys) < _MIN_TOYS_FOR_FIT:
            return cls(0.0, 1.0, start=math.inf)
        mean = max(float(toys.mean()), 1e-9)
        unit = max(1.0, float(toys.var()) / (2 * mean))
        base_model = cls(mean / unit, unit) if is_joint else cls(0.0, 1.0)
        n_top = round(_TAIL_FRACTION * len(toys))
        *top_scores, start = base_model._compute_neg_log_sf(np.sort(toys)[::-1][: n_top + 1])
        exceedances = np.array([score - start for score in top_scores if score > start])
        length = max(1.0, exceedances.sum() / (len(exceedances) + (len(exceedances) < n_top)))
        fraction = (len(exceedances) + 1) / (len(toys) + 1)
        return cls(base_model.dof, base_model.unit, float(start), fraction, float(length), n_top)

    def _compute_neg_log_sf(self, statistic: Any) -> Any:
        """Return -log p of a scalar or array `statistic` under the base model."""
        if not self.dof:
            return statistic / 2
        # The saddlepoint approximation of the χ² survival function never underflows.
        ratio = np.maximum(statistic / (self.unit * self.dof), 1e-300)
        signed_root = np.sign(ratio - 1) * np.sqrt(self.dof * np.abs(ratio - 1 - np.log(ratio)))
        return -special.log_ndtr(-signed_root)

    def log_p(self, statistic: float, errors: float = 0.0) -> float:
        """Compute the logarithm of the extrapolated p-value.

        Args:
            statistic: The observed statistic.
            errors: The number of standard errors by which to shift log(`length`).

        Returns:
            The natural logarithm of the p-value.
        """
        length = self.length * math.exp(errors / math.sqrt(self.n_toys))
        exceedance = max(float(self._compute_neg_log_sf(statistic)) - self.start, 0.0) / length
        return math.log(self.share) - self.n_toys * math.log1p(exceedance / self.n_toys)


class Significance(NamedTuple):
    """The significance of one sample. `Result` has the same attributes and documents them."""

    p_value: float
    z_score: float
    z_error: float
    is_lower_bound: bool
    empirical_p_value: float
    best: int
    is_joint: bool


def _compute_rank_scores(statistics: np.ndarray, min_spreads: np.ndarray) -> np.ndarray:
    """Approximate -log p of each entry of `statistics` (n_samples, s) within its column.

    The score follows the rank. A column's maximum also gains its margin over the second largest
    value, in units of the spread of the next largest values, which is at least `min_spreads` (s,).
    """
    sorted_statistics = np.sort(statistics, axis=0)
    n_smaller = [
        sorted_column.searchsorted(column)
        for sorted_column, column in zip(sorted_statistics.T, statistics.T, strict=True)
    ]
    ranks = len(statistics) - np.transpose(n_smaller)
    next_largest = sorted_statistics[-max(7, round(_TAIL_FRACTION * len(statistics))) : -1]
    spreads = np.maximum((next_largest - next_largest[0]).mean(axis=0), min_spreads)
    margins = (statistics - next_largest[-1]) / spreads
    # This term only orders samples that have the same rank in different statistics.
    tie_breakers = 1e-6 * np.arctan(margins / 100)
    return margins.clip(min=0) - np.log(ranks.clip(min=2) - 0.5) + tie_breakers


@dataclass(frozen=True, eq=False)
class Null:
    """The null distribution of the test statistics, as a sample of toys.

    Attributes:
        statistics: t, shape (n_toys, n_kernels), with NaN where a fit was unstable.
        scans: The statistics of the window tests and of the tie tests, each combined over all
            columns, shape (n_toys, 2).
        joint_share: The fraction of the false positives allocated to all kernels together.
        n_blocks: If the toys are blocks of an autocorrelated reference, the number of independent
            blocks in that reference. Otherwise infinity.
    """

    statistics: np.ndarray
    scans: np.ndarray | None = None
    joint_share: float = 0.5
    n_blocks: float = math.inf

    @cached_property
    def chi2(self) -> tuple[ChiSquareFit, ...]:
        """The χ² fit for each kernel."""
        return tuple(ChiSquareFit.from_toys(toys) for toys in self.statistics.T)

    @cached_property
    def tails(self) -> tuple[Tail, ...]:
        """The tail fit for each kernel, followed by that for each column of `scans`."""
        return tuple(map(Tail.from_toys, self._all_statistics.T, self._joint_mask))

    @cached_property
    def _all_statistics(self) -> np.ndarray:
        return self.statistics if self.scans is None else np.c_[self.statistics, self.scans]

    @cached_property
    def _zero_filled_statistics(self) -> np.ndarray:
        return np.nan_to_num(self._all_statistics, nan=0.0)

    @cached_property
    def _joint_mask(self) -> np.ndarray:
        """Whether each column of `_all_statistics` is a kernel's t."""
        return np.arange(self._all_statistics.shape[1]) < self.statistics.shape[1]

    @cached_property
    def _log_prior_weights(self) -> np.ndarray:
        n_kernels = self.statistics.shape[1]
        kernel_weights = [self.joint_share / n_kernels] * n_kernels
        scan_weights = [1 - self.joint_share - _TIES_PRIOR_WEIGHT, _TIES_PRIOR_WEIGHT]
        prior_weights = np.r_[kernel_weights, scan_weights][: len(self._joint_mask)]
        return np.log(prior_weights / prior_weights.sum())

    def _correct_for_blocks(self, log_p: float) -> float:
        """Return the p-value for `log_p`, with a Student's t correction if `n_blocks` is finite.

        With few independent blocks, the mean and the variance of the toys are uncertain.
        """
        p_value = max(math.exp(min(log_p, 0.0)), MIN_P_VALUE)
        if self.n_blocks == math.inf:
            return p_value
        # Halved, because the most significant of several statistics is the least well estimated.
        dof = self.n_blocks / 2
        z_score = -special.ndtri(p_value) / math.sqrt(1 + 1 / dof)
        return max(p_value, float(special.stdtr(dof, -z_score)))

    def significance(self, observed: np.ndarray, scans: np.ndarray | None = None) -> Significance:
        """Rank a sample among the toys by the weighted harmonic mean of its p-values.

        The sample counts as one more toy, so the p-value is exact and never 0. Only if the sample
        exceeds every toy is the p-value extrapolated: it is then that of a fitted tail, divided by
        the fraction of the false positives allocated to that tail's statistic.

        Args:
            observed: The sample's t, shape (n_kernels,). NaN counts as no evidence.
            scans: The sample's window and tie statistics, shape (2,), if the toys have `scans`.

        Returns:
            A named tuple with the fields `p_value`, `z_score`, `z_error`, `is_lower_bound`,
            `empirical_p_value`, `best` and `is_joint`, as in `Result`.
        """
        observed = np.nan_to_num(observed if scans is None else np.r_[observed, scans], nan=0.0)
        statistics = np.vstack([observed, self._zero_filled_statistics])
        n_samples, joint_mask = len(statistics), self._joint_mask
        scores = _compute_rank_scores(statistics, np.where(joint_mask, 1e-9, 2.0))
        scores += self._log_prior_weights
        combined_scores, observed_scores = np.logaddexp.reduce(scores, axis=1), scores[0]
        rank = int(np.sum(combined_scores >= combined_scores[0])) if observed.any() else n_samples
        p_value = empirical_p_value = rank / n_samples
        if self.n_blocks < math.inf:
            p_value = empirical_p_value = self._correct_for_blocks(math.log(empirical_p_value))

        z_error = 0.0
        if rank == 1:
            log_p_values = [
                [tail.log_p(statistic, n_errors) for n_errors in (-1, 0, 1)]
                for tail, statistic in zip(self.tails, observed, strict=True)
            ]
            adjusted_log_p = np.array(log_p_values) - self._log_prior_weights[:, None]
            lower_p_value, tail_p_value, upper_p_value = map(
                self._correct_for_blocks, adjusted_log_p[adjusted_log_p[:, 1].argmin()]
            )
            if tail_p_value < empirical_p_value:
                p_value, observed_scores = tail_p_value, -adjusted_log_p[:, 1]
                z_error = float(special.ndtri(upper_p_value) - special.ndtri(lower_p_value)) / 2
        return Significance(
            p_value=p_value,
            z_score=float(-special.ndtri(min(p_value, 1 - 1 / n_samples))),
            z_error=z_error,
            is_lower_bound=rank == 1 and p_value in (empirical_p_value, MIN_P_VALUE),
            empirical_p_value=empirical_p_value,
            best=int(observed_scores[joint_mask].argmax()),
            is_joint=bool(joint_mask[observed_scores.argmax()]),
        )
