"""The trainable parameters of the feature map, as one vector whose initial value is 0."""

import math
from typing import Any, NamedTuple

import numpy as np

from kf_keras.kernel_methods.tabular.encoding import N_BINS, PiecewiseLinearEncoding
from kf_keras.kernel_methods.tabular.feature_map import LinearFeatureMap
from kf_keras.utils.array_library import Tensor

_MAX_MIXED_COORDINATES = 256
# The factor of the mixing parameters. It decreases above `_MAX_FULL_SCALE_COORDINATES`.
_MIXING_SCALE = 0.3
_MAX_FULL_SCALE_COORDINATES = 64

# The decay of the scales of entire columns is weak, so that no column is suppressed permanently.
_WEIGHT_DECAYS = {
    "warp_slope": 1.0,
    "bin_scale": 1.0,
    "indicator_scale": 1.0,
    "mixing": 0.3,
    "column_scale": 0.15,
    "group_scale": 0.15,
}

_INITIAL_NUGGET = 0.05
_INITIAL_SCORE_SCALE = 4.0
_INITIAL_BIN_SCALE = 0.22
# The initial slopes clip each bin's width to within this factor of the column's median width.
_MAX_BIN_WIDTH_RATIO = 10

type ParameterGroups = dict[str, Tensor]
"""The slices of the parameter vector, with the names and shapes of `ParameterLayout.shapes`."""


class ParameterLayout(NamedTuple):
    """The order and the shapes of the parameters. All except "mixing" are logarithms of factors.

    Attributes:
        n_numeric_columns: The number of columns that have bin features.
        n_indicators: The number of indicator features.
        n_indicator_groups: The number of columns that have indicator features.
    """

    n_numeric_columns: int
    n_indicators: int
    n_indicator_groups: int

    @property
    def n_mixed(self) -> int:
        """The number of rows of the mixing matrix."""
        return min(self.n_numeric_columns + self.n_indicators, _MAX_MIXED_COORDINATES)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each group of parameters, in the order of the vector."""
        return {
            **dict.fromkeys(("global_scale", "global_bin_scale", "nugget", "score_scale"), (1,)),
            **dict.fromkeys(("column_scale", "column_bin_scale"), (self.n_numeric_columns, 1)),
            **dict.fromkeys(("warp_slope", "bin_scale"), (self.n_numeric_columns, N_BINS)),
            "group_scale": (1, self.n_indicator_groups),
            "indicator_scale": (self.n_indicators,),
            "mixing": (self.n_mixed, self.n_mixed),
        }

    @property
    def sizes(self) -> list[int]:
        """The number of parameters in each group."""
        return list(map(math.prod, self.shapes.values()))

    def make_weight_decays(self) -> np.ndarray:
        """Return the weight decay of each entry of the parameter vector."""
        return np.repeat([_WEIGHT_DECAYS.get(name, 0.0) for name in self.shapes], self.sizes)

    def split_parameters(self, vector: Tensor, xp: Any) -> ParameterGroups:
        """Split `vector` into its named groups, with `numpy` or `keras.ops` as `xp`."""
        slices = xp.split(vector, np.cumsum(self.sizes)[:-1].tolist())
        return {
            name: xp.reshape(values, shape)
            for (name, shape), values in zip(self.shapes.items(), slices, strict=True)
        }

    def build_linear_map(
        self, parameters: ParameterGroups, initial_slopes: Tensor, group_mask: Tensor, xp: Any
    ) -> LinearFeatureMap:
        """Compute the linear map from the parameters.

        Args:
            parameters: The result of `split_parameters`.
            initial_slopes: The result of `compute_initial_slopes`.
            group_mask: An array of shape (n_indicators, n_indicator_groups), which is 1 where an
                indicator belongs to a column, and 0 elsewhere.
            xp: `numpy` or `keras.ops`.

        Returns:
            A map that holds tensors of `xp`.
        """
        n_columns = self.n_numeric_columns + self.n_indicator_groups
        global_scale = xp.exp(parameters["global_scale"]) / math.sqrt(n_columns)
        column_scales = global_scale * xp.exp(parameters["column_scale"])
        log_group_scales = xp.sum(group_mask * parameters["group_scale"], axis=1)
        log_bin_scales = (
            parameters["global_bin_scale"]
            + parameters["column_bin_scale"]
            + parameters["bin_scale"]
        )
        mixing_scale = _MIXING_SCALE * min(
            1.0, math.sqrt(_MAX_FULL_SCALE_COORDINATES / self.n_mixed)
        )
        identity = xp.eye(self.n_mixed, dtype="float32")
        return LinearFeatureMap(
            warp_slopes=column_scales * initial_slopes * xp.exp(parameters["warp_slope"]),
            indicator_scales=global_scale
            * xp.exp(parameters["indicator_scale"] + log_group_scales),
            mixing_matrix=identity + mixing_scale * parameters["mixing"],
            bin_scales=column_scales * _INITIAL_BIN_SCALE * xp.exp(log_bin_scales),
        )


def compute_nugget(parameters: ParameterGroups, xp: Any) -> Tensor:
    """Return the learned part of the nugget, of shape (1,)."""
    return _INITIAL_NUGGET * xp.exp(2 * parameters["nugget"])


def compute_score_scale(parameters: ParameterGroups, xp: Any) -> Tensor:
    """Return the factor that converts class scores to logits, of shape (1,)."""
    return _INITIAL_SCORE_SCALE * xp.exp(parameters["score_scale"])


def compute_initial_slopes(
    encoding: PiecewiseLinearEncoding, n_numeric_columns: int, features: np.ndarray
) -> np.ndarray:
    """Compute the warp slopes that standardize each numeric column.

    A warp is linear in the column's value, except in bins that are far wider or narrower than the
    column's median bin.

    Args:
        encoding: The encoding of the table.
        n_numeric_columns: The number of columns that have bin features.
        features: A sample of encoded rows, of shape (n, n_features).

    Returns:
        An array of shape (n_numeric_columns, N_BINS), which is 0 for padding bins.
    """
    inverse_widths = encoding.inverse_widths[: n_numeric_columns * N_BINS]
    inverse_widths = np.ma.masked_equal(inverse_widths.reshape(n_numeric_columns, N_BINS), 0)
    ratios = np.ma.median(inverse_widths, axis=1, keepdims=True) / inverse_widths
    widths = np.ma.filled(ratios.clip(1 / _MAX_BIN_WIDTH_RATIO, _MAX_BIN_WIDTH_RATIO), 0)
    bins = features[:, : widths.size].reshape(-1, *widths.shape)
    return widths / np.einsum("ijk,jk->ij", bins, widths).std(axis=0)[:, None].clip(min=0.03)
