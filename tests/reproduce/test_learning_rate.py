"""The comparison of KF's margin between the two learning rates."""

from dataclasses import replace

from reproduce.common.results import write_run
from reproduce.paper import table2
from reproduce.paper.learning_rate import make_learning_rate_table

import pytest
from scipy.stats import ttest_rel


@pytest.mark.parametrize(
    ("code_margins", "verdicts"),
    [
        ([0.01, -0.02, 0.03], ["holds", "not decided", "holds"]),
        ([0.61, 0.58, 0.65], ["holds", "holds", "does not hold"]),
    ],
)
def test_margins_are_compared_on_common_seeds(tmp_path, code_margins, verdicts):
    text_margins = [0.30, 0.31, 0.35]
    errors = {
        ("text", "bn"): [1.0 + margin for margin in text_margins] + [50.0],  # an unpaired seed
        ("text", "kf6"): [1.0] * 3,
        ("code", "bn"): [2.0 + margin for margin in code_margins],
        ("code", "kf6"): [2.0] * 3,
    }
    for (rate, method), values in errors.items():
        preset = replace(table2.PRESETS["cpu"], schedule=rate)
        settings = table2.make_configuration(preset, method, augment=False)
        for seed, error in enumerate(values):
            write_run(tmp_path, settings, seed, {"scores": {"test_error": error}})

    rows = make_learning_rate_table(table2.TABLE.read_recipes(tmp_path).values()).rows

    assert [row[-1] for row in rows] == verdicts
    assert rows[0][:3] == ["text", "1.320", "1.000"]
    low, high = ttest_rel(text_margins, code_margins).confidence_interval()
    assert rows[2][2:5] == ["-1.000", f"{(low + high) / 2:+.3f} ({low:+.3f} to {high:+.3f})", "3"]
