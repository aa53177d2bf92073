"""The outcome of the per-column tests of one sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kf_keras.tables.schema import Columns
from kf_keras.two_sample.reference.dependence import DesignEffect
from kf_keras.two_sample.statistics.evidence import combine_deviances
from kf_keras.two_sample.statistics.finding import Finding
from kf_keras.two_sample.statistics.ties import TieTests, describe_ties
from kf_keras.two_sample.statistics.window_scan import BinCounts, WindowScan

WINDOW_FAMILY, TIE_FAMILY = 0, 1

# Added to each family's evidence before it is clipped at 0. The window statistic is then positive
# for nearly every sample, and the tie statistic only for the few with an excess of ties.
_EVIDENCE_OFFSETS = np.array([16.0, 10.0])


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnStatistics:
    """The evidence in each of a sample's d columns, and the counts from which it was computed.

    Attributes:
        evidence: The evidence of the window tests and of the tie tests, shape (2, d + 2). The last
            two entries of a row are the distance to the nearest center and the row count.
        bin_counts: The histograms of the sample and of its fitted reference.
        tie_tests: The sample's tie tests.
        design_effect: The sample's design effect.
        window_scan: The scan that defines the bins and the windows.
    """

    evidence: np.ndarray
    bin_counts: BinCounts
    tie_tests: TieTests
    design_effect: DesignEffect
    window_scan: WindowScan

    @property
    def scan_statistics(self) -> np.ndarray:
        """The statistic of each family, combined over all columns, shape (2,)."""
        return (combine_deviances(self.evidence, axis=1) + _EVIDENCE_OFFSETS).clip(min=0)

    @property
    def single_column_statistics(self) -> np.ndarray:
        """`scan_statistics` if each column in turn were the only evidence, shape (2, d + 2)."""
        return (self.evidence + _EVIDENCE_OFFSETS[:, None]).clip(min=0)

    def describe_entries(self, entries: Sequence[tuple[int, int]], data: Columns) -> list[Finding]:
        """Describe the most significant region of some entries of `evidence`.

        Args:
            entries: The (family, column) index of each entry.
            data: The sample, which provides the column names and the categories.

        Returns:
            The finding of each entry, without its p-value.
        """
        counts, window_evidence = self.bin_counts, np.zeros(0)
        if len(data):
            window_evidence = self.window_scan.compute_window_evidence(counts, self.design_effect)

        def describe_entry(family: int, column_index: int) -> Finding:
            if column_index > len(data.categories):
                return Finding(None, "the count", round(counts.data_total), float(counts.expected))
            if family == WINDOW_FAMILY:
                return self.window_scan.describe_column(counts, window_evidence, column_index)
            return describe_ties(self.tie_tests, column_index, data)

        return [describe_entry(*entry) for entry in entries]
