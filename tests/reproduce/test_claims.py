from reproduce.common.results import StoredRun
from reproduce.paper import claims, table2

import pytest


@pytest.mark.parametrize(
    ("interval", "options", "expected"),
    [
        ((-2, -1), {}, "holds"),
        ((-2, -1), {"expects_increase": True}, "does not hold"),
        ((-1, 1), {}, claims.UNDECIDED),
        ((-1, 1), {"bound": 1.5}, "holds"),
        (None, {}, claims.UNDECIDED),
    ],
)
def test_verdict_compares_interval_with_bound(interval, options, expected):
    assert claims.get_verdict(interval, **options) == expected


def test_differences_pair_runs_by_seed():
    errors = {"bn": {0: 1.0, 1: 5.0, 2: 9.0, 3: 7.0}, "kf6": {2: 8.5, 0: 0.75, 1: 4.0, 4: 0.0}}
    recipe = {}
    for method, errors_by_seed in errors.items():
        settings = table2.make_configuration(table2.PRESETS["cpu"], method, augment=False)
        recipe[settings] = {
            seed: StoredRun(settings, seed, {"scores": {"test_error": error}})
            for seed, error in errors_by_seed.items()
        }
    assert claims.compute_paired_differences(claims.CLAIMS[0], recipe) == [-0.25, -1.0, -0.5]
