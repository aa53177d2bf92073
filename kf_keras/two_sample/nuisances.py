"""Systematic uncertainties, each specified by its effect on the reference at ν = -1 and ν = +1.

ν is the value of a nuisance parameter. Its prior is the standard normal distribution.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Rate:
    """A nuisance that multiplies the expected count by (1 + `share`)^ν.

    It has no effect on a shape-only test.

    Attributes:
        share: The relative uncertainty of the expected count. It must be positive.
    """

    share: float


@dataclass(frozen=True, eq=False)
class Moved:
    """A nuisance that shifts the reference's rows, such as an energy scale.

    Each row moves linearly in ν, on either side of ν = 0. Only numeric columns can move.

    Attributes:
        down: The reference's N rows at -1σ, as a table with the same columns and row order.
        up: The same rows at +1σ.
    """

    down: Any
    up: Any


@dataclass(frozen=True, eq=False)
class Reweighted:
    """A nuisance that changes the reference's weights, and through their sum the expected count.

    Each weight changes linearly in ν, on either side of ν = 0, and is clipped at 0.

    Attributes:
        down: The weights at -1σ, shape (N,), in the unit of the `weights` of `NPLM.fit`. The
            nominal weights of an unweighted reference are 1.
        up: The weights at +1σ, shape (N,).
    """

    down: Any
    up: Any


Nuisance = Rate | Moved | Reweighted


class Pull(NamedTuple):
    """The fit of one nuisance, in units of its prior standard deviation.

    Attributes:
        value: The fitted ν.
        error: The standard error of `value`.
    """

    value: float
    error: float

    def __str__(self) -> str:
        return f"{self.value:+z.1f} ± {self.error:.1f}"


class VariationWarning(UserWarning):
    """The nuisance fit cannot model a variation. The toys include it, so the test loses power."""
