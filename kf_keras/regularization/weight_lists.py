"""`get_weights` and `set_weights` with the same list as those of the model without KF."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np


class WeightList(list[np.ndarray]):
    """The weights of a model without KF. Those of its attached KF layers are in an attribute.

    `EarlyStopping(restore_best_weights=True)` therefore also restores the bandwidths.

    Attributes:
        kf_values: The values of the KF layers' weights, by target layer and weight name.
    """

    def __init__(self, values: Iterable[np.ndarray], kf_values: dict[Any, np.ndarray]) -> None:
        super().__init__(values)
        self.kf_values = kf_values

    def __reduce__(self) -> Any:
        """Pickle as a plain list, which loads without kf_keras."""
        return list, (list(self),)


class WeightListMixin(keras.Model):
    """Omits from `get_weights` the attached KF layers' weights, which are the last of `weights`."""

    def get_weights(self) -> list[np.ndarray]:
        """Return the same list as the model without the KF layers that `regularize` attached."""
        values, kf_weights = super().get_weights(), self._index_kf_weights()
        base_count = len(values) - len(kf_weights)
        kf_values = dict(zip(kf_weights, values[base_count:], strict=True))
        return WeightList(values[:base_count], kf_values)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Set the weights from the `get_weights()` of this model, with or without KF.

        Args:
            weights: The values. The bandwidths change only if this is the list that a model with
                KF on the same layers returned, or if it has a value for each of `self.weights`.

        Raises:
            ValueError: The number or the shapes of the values do not match the model.
        """
        kf_weights = self._index_kf_weights()
        base_count = len(self.weights) - len(kf_weights)
        if len(weights) == base_count:
            kf_values = {key: weight.numpy() for key, weight in kf_weights.items()}
            kf_values |= weights.kf_values if isinstance(weights, WeightList) else {}
            weights = [*weights, *(kf_values[key] for key in kf_weights)]
        elif len(weights) != len(self.weights):
            raise ValueError(
                f"`weights` must have {base_count} arrays, as `get_weights()` returns. "
                f"Received: len(weights)={len(weights)}"
            )
        super().set_weights(weights)

    def _index_kf_weights(self) -> dict[Any, keras.Variable]:
        """Return the attached KF layers' weights in order, by target layer and weight name."""
        return {
            (str(layer.layer_path), layer.is_input, weight.name): weight
            for layer in self.kf_state.attached_layers
            for weight in layer.weights
        }
