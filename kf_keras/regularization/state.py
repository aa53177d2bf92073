"""The state that KF adds to a model. It is one attribute, and one group of a weights file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kf_keras.regularization.attached_layer import AttachedKFLayer
from kf_keras.regularization.guard import MissingLabelsGuard
from kf_keras.regularization.metrics import KFMetrics
from kf_keras.regularization.targets import check_target_type
from kf_keras.regularization.weights_layout import ATTACHED_LAYERS_GROUP, SPLIT_SEED_KEY


class KFState(keras.Layer):
    """The attached KF layers, the settings and the random state of a `KFModel`.

    The model does not track this layer, so its `layers` and the other groups of its weights file
    are the same as without KF.

    Args:
        attached_layers: The KF layers that `regularize` created.
        target_type: The `targets` argument of `KFModel`.
        target_output: The `output` argument of `KFModel`.
        seed: The seed of the splits.
    """

    def __init__(
        self,
        attached_layers: Sequence[AttachedKFLayer],
        target_type: str | Mapping[str, str] | None,
        target_output: str | int | None,
        seed: int,
    ) -> None:
        super().__init__(name="kf_state", dtype="float32")
        check_target_type(target_type)
        self.attached_layers = list(attached_layers)
        self.__dict__[ATTACHED_LAYERS_GROUP] = self.attached_layers  # Keras saves this alias.
        self.target_type, self.target_output, self.seed = target_type, target_output, seed
        self.split_seed = keras.random.SeedGenerator(seed)
        self.guard = MissingLabelsGuard("")
        self.kf_metrics: KFMetrics | None = None
        self.is_train_step_verified = False
        self.has_warned_frozen_layers = False
        self.has_found_wrapper_layout = False
        # A closure, so that Keras does not track the model that it references.
        self.get_serialized_model: Callable[[], keras.Model] | None = None
        self.built = True

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *(self.kf_metrics.variables if self.kf_metrics else [])]

    def __dir__(self) -> list[str]:
        """Return the attributes for Keras to save, whose names become paths in a weights file."""
        return [ATTACHED_LAYERS_GROUP]

    def save_own_variables(self, store: Any) -> None:
        """Save the generator's state, which Keras omits. It holds the seed and the step count."""
        store[SPLIT_SEED_KEY] = ops.convert_to_numpy(self.split_seed.state).astype("int64")

    def load_own_variables(self, store: Any) -> None:
        if store.keys():  # The file of a model without KF has no entries for this layer.
            seed_state = self.split_seed.state
            seed_state.assign(store[SPLIT_SEED_KEY][()].astype(seed_state.dtype))
