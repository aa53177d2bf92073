"""Records in a weights file which layers KF regularizes. Keras matches KF layers by position."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from kf_keras.keras_utils.layer_tree import find_layer_lineage, list_child_layers
from kf_keras.regularization.attached_layer import AttachedKFLayer


class SiteRecord(keras.Layer):
    """Saves the site of each attached KF layer of `model`, and verifies the sites on loading.

    Keras visits it after the KF layers. The files of release 0.6.0 and earlier have no record.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="kf_site_record", dtype="float32")
        self.get_model = lambda: model  # A closure, so that Keras does not track the model.
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        for key, layer in self._index_resolved_layers().items():
            store[key] = np.frombuffer(self._describe_site(layer).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        stored_sites = {key: store[key][()].tobytes().decode() for key in set(store.keys())}
        mismatches = []
        for key, layer in self._index_resolved_layers().items():
            if key in stored_sites and stored_sites[key] != (site := self._describe_site(layer)):
                mismatches.append(f"layers[{key}] is {site}, but was saved as {stored_sites[key]}")
                for weight in layer.weights:  # `skip_mismatch=True` suppresses the error.
                    weight.assign(ops.zeros(weight.shape, weight.dtype))
        if mismatches:
            raise ValueError(
                f"The weights file has KF state for other layers: {'; '.join(mismatches)}. Pass "
                "the same `layers` to `regularize`, in the same order, or pass "
                "`skip_mismatch=True` to `load_weights` to reset those bandwidths."
            )

    def _index_resolved_layers(self) -> dict[str, AttachedKFLayer]:
        layers = self.get_model().kf_state.attached_layers
        return {str(index): layer for index, layer in enumerate(layers) if layer.is_attached}

    def _describe_site(self, layer: AttachedKFLayer) -> str:
        """Return a path such as "Sequential[0]/Dense[1]". Saved files contain this format.

        As in Keras's own paths, the index counts only the siblings of the same class. It depends
        neither on automatic names nor on other layers, such as an added Dropout.
        """
        parts = []
        lineage = find_layer_lineage(self.get_model(), layer.site.layer)
        for parent, child in itertools.pairwise(lineage):
            class_name = type(child).__name__
            siblings = [
                sibling
                for sibling in list_child_layers(parent)
                if type(sibling).__name__ == class_name
            ]
            parts.append(f"{class_name}[{siblings.index(child)}]")
        return "/".join(parts) + (":input" if layer.is_input else "")
