"""A `TableFeatureMap` as a Keras layer."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kf_keras.backend import Tensor
from kf_keras.keras_utils.registry import register_class
from kf_keras.kernel_methods.tabular.encoding import PiecewiseLinearEncoding
from kf_keras.kernel_methods.tabular.feature_map import LinearFeatureMap, TableFeatureMap
from kf_keras.tables.schema import Columns

# Saved files store the weights by index, so this order must never change.
_WEIGHT_NAMES = (*PiecewiseLinearEncoding._fields, *LinearFeatureMap._fields, "output_indices")
_INTEGER_WEIGHT_NAMES = ("column_indices", "output_indices")
# The maximum float32 rounding error of an input value, as a fraction of the width of its bin.
_MAX_ROUNDING_FRACTION = 0.01


@register_class("LearnedMap")
class LearnedMap(keras.layers.Layer):
    """A frozen layer that maps a table's values (n, d) to points. `to_keras` creates it.

    Args:
        shapes: The shape of each weight.
        **kwargs: The arguments of `keras.Layer`.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.shapes = tuple(map(tuple, shapes))
        for name, shape in zip(_WEIGHT_NAMES, shapes, strict=True):
            dtype = "int32" if name in _INTEGER_WEIGHT_NAMES else None
            self.add_weight(
                shape=shape, initializer="zeros", dtype=dtype, trainable=False, name=name
            )
        self.built = True

    @classmethod
    def from_feature_map(cls, feature_map: TableFeatureMap, schema: Columns) -> Self:
        """Create the layer with the weights of `feature_map`.

        Args:
            feature_map: The learned map.
            schema: The column names, for the error message.

        Returns:
            The built layer.

        Raises:
            ValueError: float32 cannot resolve the bins of a column.
        """
        encoding = feature_map.encoding
        rounding_errors = np.finfo(np.float32).eps * np.abs(encoding.lower_edges)
        is_unresolved = rounding_errors * encoding.inverse_widths > _MAX_ROUNDING_FRACTION
        if is_unresolved.any():
            column_key = schema.get_key(encoding.column_indices[is_unresolved][0])
            raise ValueError(
                f"The values of column {column_key!r} are too far from 0 for float32 to resolve "
                "their differences. Subtract a typical value from that column, and fit again."
            )
        weights = [*encoding, *feature_map.linear_map, feature_map.output_indices]
        layer = cls([weight.shape for weight in weights])
        layer.set_weights(weights)
        return layer

    def call(self, values: Tensor) -> Tensor:
        *weights, output_indices = map(ops.convert_to_tensor, self.weights)
        n_encoding_weights = len(PiecewiseLinearEncoding._fields)
        feature_map = TableFeatureMap(
            PiecewiseLinearEncoding(*weights[:n_encoding_weights]),
            LinearFeatureMap(*weights[n_encoding_weights:]),
            output_indices,
        )
        return feature_map(ops.cast(values, self.compute_dtype), ops)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], *self.shapes[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"shapes": self.shapes}
