"""The map from the values of a table to points in the space where `KERNEL` applies."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from kf_keras.kernel_methods.serialization import register_record
from kf_keras.kernel_methods.tabular.encoding import PiecewiseLinearEncoding
from kf_keras.kernels import Matern
from kf_keras.utils.array_library import Tensor, matmul

KERNEL = Matern(1.0)
_MAX_BLOCK_VALUES = 2**17


@register_record("linear_map")
class LinearFeatureMap(NamedTuple):
    """The linear map of the encoded features that Kernel Flows learns. Its output has two parts.

    In the smooth part, a weighted sum of each numeric column's bin features gives a monotone warp
    of that column, and a matrix mixes the warps and the indicators. In the rough part, each bin
    feature is a separate coordinate. There the squared distance grows linearly with the number of
    bins between two values, which suits targets with discontinuities in value or slope.

    Saved `LearnedMap` layers depend on the order of the fields.

    Attributes:
        warp_slopes: The weights of the bins in the warps, of shape (n_numeric_columns, N_BINS).
        indicator_scales: The factors of the indicators, of shape (n_indicators,).
        mixing_matrix: A square matrix that applies to the warps followed by the indicators. For a
            wide table it applies only to the first of these coordinates.
        bin_scales: The factors of the bins in the rough part, with the shape of `warp_slopes`.
    """

    warp_slopes: Tensor
    indicator_scales: Tensor
    mixing_matrix: Tensor
    bin_scales: Tensor

    def __call__(self, features: Tensor, xp: Any = np) -> Tensor:
        """Map encoded features to points.

        Args:
            features: An array of shape (n, n_features).
            xp: `numpy` or `keras.ops`.

        Returns:
            The smooth and then the rough part, of shape (n, n_numeric_columns + n_features).
        """
        n_bin_features = self.warp_slopes.shape[0] * self.warp_slopes.shape[1]
        bins, indicators = features[:, :n_bin_features], features[:, n_bin_features:]
        warps = xp.sum(xp.reshape(bins, (-1, *self.warp_slopes.shape)) * self.warp_slopes, axis=2)
        smooth_part = xp.concatenate([warps, indicators * self.indicator_scales], axis=1)
        rough_part = bins * xp.reshape(self.bin_scales, (-1,))
        n_mixed = self.mixing_matrix.shape[0]
        mixed_part = matmul(smooth_part[:, :n_mixed], self.mixing_matrix, xp)
        return xp.concatenate([mixed_part, smooth_part[:, n_mixed:], rough_part], axis=1)


@register_record("feature_map")
class TableFeatureMap(NamedTuple):
    """The encoding of a table, followed by the learned linear map.

    Attributes:
        encoding: Maps the table's values to features.
        linear_map: Maps the features to points.
        output_indices: The coordinates of the points to keep: all except those of padding bins.
    """

    encoding: PiecewiseLinearEncoding
    linear_map: LinearFeatureMap
    output_indices: Tensor

    @classmethod
    def from_components(
        cls, encoding: PiecewiseLinearEncoding, linear_map: LinearFeatureMap
    ) -> Self:
        """Compose `encoding` and `linear_map`, which hold NumPy arrays, and drop padding bins."""
        n_smooth = len(linear_map.warp_slopes) + len(linear_map.indicator_scales)
        bin_indices = np.flatnonzero(encoding.inverse_widths[: linear_map.bin_scales.size])
        return cls(encoding, linear_map, np.r_[:n_smooth, n_smooth + bin_indices].astype(np.int32))

    def __call__(self, values: Tensor, xp: Any = np) -> Tensor:
        """Map the rows of a table to points.

        Args:
            values: An array of shape (n, d), in the format of `Columns.values`.
            xp: `numpy` or `keras.ops`.

        Returns:
            An array of shape (n, len(output_indices)).
        """
        return xp.take(self.linear_map(self.encoding(values, xp), xp), self.output_indices, axis=1)


@dataclass(frozen=True, eq=False)
class MappedRows:
    """A lazy array of `feature_map(values[row_indices])`, which is computed when it is indexed.

    The points take about ten times the memory of the table, so they are not stored.
    """

    feature_map: TableFeatureMap
    values: np.ndarray
    row_indices: np.ndarray

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.feature_map.output_indices)

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        row_indices = self.row_indices[index]
        points = np.empty((len(row_indices), self.shape[1]))
        block_size = max(16, _MAX_BLOCK_VALUES // self.shape[1])
        for start in range(0, len(row_indices), block_size):
            block = slice(start, start + block_size)
            points[block] = self.feature_map(self.values[row_indices[block]])
        return points
