"""Helpers for Keras layers and models. This module does not import Keras."""
