"""The estimator file, pickling, and the migration of the pickles of release 0.6.0."""

from kf_keras.kernel_methods.serialization.api import (
    StorableEstimator,
    create_estimator,
    load_estimator,
)
from kf_keras.kernel_methods.serialization.released_pickles import register_released_names
from kf_keras.kernel_methods.serialization.stored_state import register_record

__all__ = [
    "StorableEstimator",
    "create_estimator",
    "load_estimator",
    "register_record",
    "register_released_names",
]
