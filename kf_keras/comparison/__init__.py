"""Paired comparison of training with KF, without KF, and with other methods."""

from kf_keras.comparison.api import compare
from kf_keras.comparison.result import Comparison
from kf_keras.comparison.runner import Run

__all__ = ["Comparison", "Run", "compare"]
