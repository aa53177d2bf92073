"""NPLM, a calibrated two-sample test that also locates the differences between the samples."""

from kf_keras.two_sample.calibration.legacy import OutdatedCalibrationWarning
from kf_keras.two_sample.nplm import NPLM
from kf_keras.two_sample.nuisances import Moved, Pull, Rate, Reweighted, VariationWarning
from kf_keras.two_sample.result import Result, UnstableFitWarning
from kf_keras.two_sample.significance import ChiSquareFit, Null, Tail
from kf_keras.two_sample.statistics.finding import Finding

__all__ = [
    "NPLM",
    "ChiSquareFit",
    "Finding",
    "Moved",
    "Null",
    "OutdatedCalibrationWarning",
    "Pull",
    "Rate",
    "Result",
    "Reweighted",
    "Tail",
    "UnstableFitWarning",
    "VariationWarning",
]
