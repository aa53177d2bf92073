"""Fixtures that several test modules of `two_sample` share."""

import pytest

from kf_keras.two_sample import NPLM
from tests.two_sample.support import REFERENCE


@pytest.fixture(scope="session")
def shape_nplm():
    """A shape-only test of 300 rows against `REFERENCE`. Tests must not modify it."""
    return NPLM(random_state=0).fit(REFERENCE).calibrate(size=300, n_toys=120)
