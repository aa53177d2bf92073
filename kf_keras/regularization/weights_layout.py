"""The paths of KF's state in a weights file, and the check that a model loads all of it.

Keras derives a path from attribute and class names. The constants here pin them, so that the Python
names can change. Saved files contain these values, which must never change.

    kf_state/vars/split_seed            the state of the split's random generator
    kf_state/taps/tap[_i]/vars/*        the variables of the i-th KF layer that `regularize` added
    kf_targets/vars/<i>                 the layer that the i-th of these regularizes
    vars/split_seed, kf_layers/*        only in the layout of a `KFModel` subclass
"""

import re
from collections.abc import Collection

STATE_GROUP = "kf_state"
SITE_RECORD_GROUP = "kf_targets"  # Keras loads the groups in alphabetical order.
ATTACHED_LAYERS_GROUP = "taps"
ATTACHED_LAYER_CLASS_NAME = "Tap"
WRAPPER_LAYERS_GROUP = "kf_layers"
SPLIT_SEED_KEY = "split_seed"

_ATTACHED_LAYER_PATH = f"{STATE_GROUP}/{ATTACHED_LAYERS_GROUP}/{ATTACHED_LAYER_CLASS_NAME.lower()}"
_WRAPPER_LAYER_PATH = f"{WRAPPER_LAYERS_GROUP}/{ATTACHED_LAYER_CLASS_NAME.lower()}"
_KF_LAYER_PATTERN = re.compile(
    rf"(^|/)({_ATTACHED_LAYER_PATH}|{_WRAPPER_LAYER_PATH}|kf_regularization)(_\d+)?$"
)


def check_stored_groups(groups: Collection[str], attached_count: int, kf_layer_count: int) -> None:
    """Check that a model reads all KF state in a file. Keras ignores a group that no layer reads.

    Args:
        groups: The file's groups that hold variables, relative to the model's own group.
        attached_count: The number of KF layers that `regularize` added to the model itself.
        kf_layer_count: The number of all its KF layers, at any depth.

    Raises:
        ValueError: The file has KF state that the model has no layer for.
    """
    readable_paths = {
        _ATTACHED_LAYER_PATH + (f"_{index}" if index else "") for index in range(attached_count)
    }
    unread_groups = [
        group
        for group in groups
        if group.startswith(f"{STATE_GROUP}/")
        and "/".join(group.split("/")[:3]) not in readable_paths
    ]
    layer_groups = list(filter(_KF_LAYER_PATTERN.search, groups))
    if unread_groups or len(layer_groups) > kf_layer_count:
        raise ValueError(
            f"The weights file has KF state in {sorted(unread_groups or layer_groups)}, which this "
            f"model, with {kf_layer_count} KF layer(s), cannot load. Regularize the same layers as "
            "in the saved model, or pass `skip_mismatch=True` to `load_weights` to drop that state."
        )
