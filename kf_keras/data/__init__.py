"""Datasets, class-balanced batches, augmentation and corruptions."""

import lazy_loader

# `__init__.pyi` lists the exports. Only the batch samplers and augmentation layers import Keras.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
