"""Kernel Flow regularization, large-scale kernel methods and two-sample tests for Keras 3."""

import lazy_loader

from kf_keras.keras_utils import registry

__version__ = "0.8.0"

# `__init__.pyi` lists the exports. Each is imported on first use, so Keras is not imported here.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

registry.register_classes_on_keras_import()
