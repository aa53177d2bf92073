"""The encoding step: from samples in the user's units to the arrays that the statistics read."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kf_keras.two_sample.reference.fitted import EncodedRows, FittedReference
from kf_keras.two_sample.statistics.sample import EncodedSample, TestSample
from kf_keras.two_sample.statistics.ties import TieScan
from kf_keras.two_sample.statistics.window_scan import WindowScan
from kf_keras.utils.threads import map_in_threads

_ROWS_PER_TASK = 16_000


class SampleEncoder:
    """Encodes samples, and reuses the pool's encoding for the rows that are drawn from it.

    Args:
        reference: The fitted reference.
        pool: The rows that the samples' `excluded_indices` refer to.
        window_scan: The window tests of `pool`.
        tie_scan: The tie tests of `pool`.
    """

    def __init__(
        self,
        reference: FittedReference,
        pool: EncodedRows,
        window_scan: WindowScan,
        tie_scan: TieScan,
    ) -> None:
        self._reference, self._pool = reference, pool
        self._window_scan, self._tie_scan = window_scan, tie_scan
        self._n_columns = reference.inputs.rows.shape[1]

    def encode_samples(self, samples: Sequence[TestSample]) -> list[EncodedSample]:
        """Encode a batch of samples, in threads if it has rows that are not in the pool.

        Args:
            samples: A nonempty batch, in which either all samples or none have `data`.

        Returns:
            The encoded samples, in order.
        """
        has_data = samples[0].data is not None
        if not has_data and not self._reference.moved_columns:
            return list(map(self._gather_pool_rows, samples))
        encode_group = self._encode_data if has_data else self._encode_moved_toys
        group_size = math.ceil(_ROWS_PER_TASK / max(samples[0].size, 1))
        with map_in_threads(encode_group, list(itertools.batched(samples, group_size))) as groups:
            return list(itertools.chain.from_iterable(groups))

    def find_moved_bins(self, rows: EncodedRows, source_indices: Any = slice(None)) -> np.ndarray:
        """Bin shifted pool rows. Only the moved columns and the center distance are recomputed.

        Args:
            rows: The n rows after applying the `Moved` nuisances.
            source_indices: Their indices in the pool, as an array or a slice.

        Returns:
            The bin indices, shape (n, c).
        """
        bin_indices = np.array(self._window_scan.pool_bin_indices[source_indices])
        distance_columns = range(self._n_columns, bin_indices.shape[1])
        if changed_columns := [*self._reference.moved_columns, *distance_columns]:
            bin_indices[:, changed_columns] = self._window_scan.find_bins(
                rows.values, changed_columns
            )
        return bin_indices

    def _gather_pool_rows(self, sample: TestSample) -> EncodedSample:
        indices = sample.excluded_indices
        bin_indices = self._window_scan.pool_bin_indices[indices]
        return self._make_encoded_sample(
            sample,
            self._pool.points[indices],
            self._pool.values[indices, : self._n_columns],
            self._tie_scan.pool_frequencies[indices],
            bin_indices,
            bin_indices,
        )

    def _encode_data(self, samples: Sequence[TestSample]) -> list[EncodedSample]:
        """Encode the `data` of all `samples` in one call, as encoding loops over the columns."""
        tables = [sample.get_data().values for sample in samples]
        rows = self._reference.encode_rows(np.vstack(tables))
        all_values = rows.values[:, : self._n_columns]
        arrays = (
            rows.points,
            all_values,
            self._tie_scan.get_value_frequencies(all_values),
            self._window_scan.find_bins(rows.values),
        )
        return [
            self._make_encoded_sample(
                sample,
                np.vstack([points, self._pool.points[sample.excluded_indices]]),
                values,
                frequencies,
                bin_indices,
                self._window_scan.pool_bin_indices[sample.excluded_indices],
            )
            for sample, (points, values, frequencies, bin_indices) in zip(
                samples, _split_by_table(arrays, tables), strict=True
            )
        ]

    def _encode_moved_toys(self, toys: Sequence[TestSample]) -> list[EncodedSample]:
        """Shift the excluded rows of each toy to its nuisance values, and encode them together."""
        reference, tables = self._reference, []
        for toy in toys:
            assert reference.variations and toy.nuisance_values is not None
            tables.append(
                reference.variations.move_rows(
                    reference.pool_rows, toy.nuisance_values, toy.excluded_indices
                )
            )
        source_indices = np.concatenate([toy.excluded_indices for toy in toys])
        rows = reference.encode_rows(np.vstack(tables), source_indices)
        arrays = (
            rows.points,
            rows.values[:, : self._n_columns],
            self._tie_scan.pool_frequencies[source_indices],
            self.find_moved_bins(rows, source_indices),
        )
        return [
            self._make_encoded_sample(toy, points, values, frequencies, bin_indices, bin_indices)
            for toy, (points, values, frequencies, bin_indices) in zip(
                toys, _split_by_table(arrays, tables), strict=True
            )
        ]

    def _make_encoded_sample(
        self,
        sample: TestSample,
        points: np.ndarray,
        values: np.ndarray,
        frequencies: np.ndarray,
        bin_indices: np.ndarray,
        excluded_bin_indices: np.ndarray,
    ) -> EncodedSample:
        """Assemble the fields. A toy's arrays cover all excluded rows, and are cut to its size."""
        reference, effect = self._reference, sample.design_effect
        reference_variance = effect.reference * sample.expected / reference.effective_size
        return EncodedSample(
            sample=sample,
            points=points,
            values=values[: sample.size],
            frequencies=frequencies[: sample.size],
            bin_indices=bin_indices[: sample.size],
            excluded_bin_indices=excluded_bin_indices,
            inflation=effect.combine(sample.expected / reference.pool_size),
            variance_factor=effect.data + reference_variance,
        )


def _split_by_table(
    arrays: Sequence[np.ndarray], tables: Sequence[np.ndarray]
) -> list[tuple[np.ndarray, ...]]:
    """Return, for each of `tables`, its rows in each of `arrays`, which stack all the tables."""
    split_indices = np.cumsum([len(table) for table in tables])[:-1]
    return list(zip(*(np.split(array, split_indices) for array in arrays), strict=True))
