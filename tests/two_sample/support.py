"""Samples and assertions that several test modules of `two_sample` share."""

from reproduce.nplm.nulls import NullScenario, compute_allowed_rejection_counts

import numpy as np
import pandas as pd

from kf_keras.two_sample import Moved, Rate, Reweighted

COLUMN_NAMES = ["energy", r"cost $\in$"]
COLUMN_SCALES = [1000, 0.01]
_rng = np.random.default_rng(0)
REFERENCE = pd.DataFrame(_rng.normal(size=(4000, 2)) * COLUMN_SCALES, columns=COLUMN_NAMES)
NULL_DATA = pd.DataFrame(_rng.normal(size=(300, 2)) * COLUMN_SCALES, columns=COLUMN_NAMES)
SIGNAL_DATA = NULL_DATA.copy()  # Its first 40 rows form a narrow peak.
SIGNAL_DATA.iloc[:40] = 0.1 * SIGNAL_DATA.iloc[:40] + [1200, 0.01]

NORMAL_ROWS = np.random.default_rng(0).normal(size=(6000, 2))
NUISANCES = {
    "rate": Rate(0.1),
    "shift": Moved(NORMAL_ROWS - [0.2, 0], NORMAL_ROWS + np.array([0.2, 0])),
    "tilt": Reweighted(*np.exp(np.outer([-0.15, 0.15], NORMAL_ROWS[:, 1]) - 0.15**2 / 2)),
}

# The stored calibrations in tests/fixtures were fitted to slices of these rows.
FIXTURE_ROWS = np.arange(1, 241)[:, None] ** [2, 3] % 997 / 997


def assert_nominal_rejection_rate(p_values, n_toys):
    """Assert that about 10% of `p_values`, shape (n_references, n_samples), are at most 0.1."""
    scenario = NullScenario("", "", 0, 0, *np.shape(p_values), n_toys)
    min_count, max_count = compute_allowed_rejection_counts(scenario, 0.1, false_positive_rate=1e-3)
    assert min_count <= np.sum(np.array(p_values) <= 0.1) <= max_count
