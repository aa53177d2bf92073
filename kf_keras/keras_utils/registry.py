"""Registers the package's classes with Keras, without importing either of them.

Keras resolves a saved class only through its registry. Each entry starts as a proxy, which imports
the defining module when a file needs it; that import replaces the proxy with the class. Importing
the modules in the hook instead would fail whenever one of them is the first to import Keras.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

PACKAGE_NAME = "kf_keras"

# Saved files contain the keys, which must never change. The values follow the source tree.
CLASS_MODULES = {
    "KFModel": "kf_keras.regularization.model",
    "KFRegularization": "kf_keras.regularization.layer",
    "KernelExpansion": "kf_keras.kernel_methods.layer",
    "LearnedMap": "kf_keras.kernel_methods.tabular.map_layer",
    "MnistAugmentation": "kf_keras.data.augmentation",
    "ShiftAndFlip": "kf_keras.data.augmentation",
    "FusedBatchNorm": "kf_keras.networks.fused",
    "FusedDropout": "kf_keras.networks.fused",
    "SpectralConvolution": "kf_keras.networks.spectral",
    "FusedMaxPooling": "kf_keras.networks.tuned",
    "GlobalBatchNorm": "kf_keras.networks.tuned",
    "PaddedGlorot": "kf_keras.networks.tuned",
    "PatchConvolution": "kf_keras.networks.tuned",
    "WinogradConvolution": "kf_keras.networks.winograd",
}


def pin_class_name[T: type](stored_name: str) -> Callable[[T], T]:
    """Return a class decorator that sets `__name__`, so that renaming the class changes no file.

    Keras derives a layer's path in a weights file from the `__name__` of its class.
    """

    def decorate(layer_class: T) -> T:
        layer_class.__name__ = stored_name
        return layer_class

    return decorate


def register_class[T: type](stored_name: str) -> Callable[[T], T]:
    """Return a class decorator that pins `stored_name` and registers the class under it.

    Args:
        stored_name: A key of `CLASS_MODULES`.
    """
    import keras

    register = keras.saving.register_keras_serializable(PACKAGE_NAME, stored_name)
    return lambda keras_class: register(pin_class_name(stored_name)(keras_class))


def register_classes_on_keras_import() -> None:
    """Register the proxies now if Keras is imported, and otherwise right after its import."""
    wrapt.register_post_import_hook(_register_proxies, "keras")


def _register_proxies(keras: ModuleType) -> None:
    registry = keras.saving.get_custom_objects()
    for class_name in CLASS_MODULES:
        registry.setdefault(f"{PACKAGE_NAME}>{class_name}", _make_proxy(keras, class_name))


def _make_proxy(keras: ModuleType, class_name: str) -> type:
    def from_config(config: dict[str, Any]) -> Any:
        importlib.import_module(CLASS_MODULES[class_name])
        return keras.saving.get_custom_objects()[f"{PACKAGE_NAME}>{class_name}"].from_config(config)

    # Keras restores the variable paths of a nested layer only for a subclass of `Layer`.
    return type(class_name, (keras.Layer,), {"from_config": staticmethod(from_config)})
