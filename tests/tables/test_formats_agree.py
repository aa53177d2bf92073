"""The same values give the same result in every container and file format."""

import numpy as np
import pytest

from kf_keras.kernel_methods import KFRegressor
from kf_keras.tables.schema import Columns
from kf_keras.two_sample import NPLM
from tests.tables.support import (
    assert_same_columns,
    generate_table,
    list_copies,
)


@pytest.mark.parametrize("seed", range(3))
def test_random_table_has_same_encoding_in_every_format(seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = generate_table(rng.integers(40, 400), rng)
    expected = Columns.from_table(table, "table")
    assert expected.get_type_names() == {
        **dict.fromkeys(("size", "price", "count"), "number"),
        **dict.fromkeys(("city", "code"), "category"),
        **dict.fromkeys(("time", "day"), "timestamp"),
        "flag": "boolean",
    }
    for name, copy in list_copies(table, tmp_path / "copies").items():
        print(name)  # identifies the format in the report of a failure
        assert_same_columns(Columns.from_table(copy, name), expected)
        assert_same_columns(expected.align_table(copy, name), expected)


def test_every_format_gives_same_p_value_and_predictions(tmp_path):
    rng = np.random.default_rng(0)
    table = generate_table(240, rng)
    reference, data = table[:180], table[180:].reset_index(drop=True)
    model = KFRegressor(n_steps=5, random_state=0).fit(reference, reference["count"])

    def compute_results(reference, data):
        nplm = NPLM(random_state=0, n_centers=10).fit(reference).calibrate(size=60, n_toys=30)
        result = nplm.test(data)
        return [result.p_value, *result.statistics, *model.predict(data)]

    expected = compute_results(reference, data)
    references = list_copies(reference, tmp_path / "reference")
    samples = list_copies(data, tmp_path / "data")
    for reference_name, data_name in zip(references, rng.permutation(list(samples)), strict=True):
        actual = compute_results(references[reference_name], samples[data_name])
        assert actual == expected, (reference_name, data_name)
