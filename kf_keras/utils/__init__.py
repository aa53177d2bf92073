"""Helpers that any package may use. Importing them does not import Keras."""
