"""The name of the active Keras backend, which selects the library that each module imports."""

import keras

NAME: str = keras.config.backend()
"""One of "tensorflow", "jax" and "torch"."""
