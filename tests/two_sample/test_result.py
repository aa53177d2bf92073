"""The text, the plots and the pickling of a result."""

import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure

from kf_keras.two_sample import NPLM
from kf_keras.two_sample.reference.encoding import ClippedEncoder
from tests.two_sample.support import COLUMN_NAMES, COLUMN_SCALES, NULL_DATA, REFERENCE, SIGNAL_DATA

pytestmark = pytest.mark.filterwarnings("error")


def test_repr_shows_capped_z_score_as_lower_bound():
    result = NPLM(random_state=0).fit(REFERENCE).calibrate(size=300, n_toys=19).test(SIGNAL_DATA)
    assert "p ≤ 0.05, Z ≥ 1.64 (19 toys)" in repr(result)


def test_repr_shows_statistic_only_if_it_determines_z_score(shape_nplm):
    rng = np.random.default_rng(0)
    correlated_rows = rng.normal(size=(300, 1)) + 0.5 * rng.normal(size=(300, 2))
    result = shape_nplm.test(correlated_rows / np.sqrt(1.25) * COLUMN_SCALES)
    assert f"t = {result.statistic:.1f} at σ = {result.kernel.sigma:.3g}, p = " in repr(result)
    tail_p_value = np.exp(result.null.tails[result.best].log_p(result.statistic))
    assert result.p_value == pytest.approx(8 * tail_p_value)  # Each kernel's prior weight is 1/8.

    column_result = shape_nplm.test(NULL_DATA.round({"energy": -2}))
    assert repr(column_result).startswith("p = ")
    assert column_result.p_value == column_result.findings[0].p_value < 1e-6


def test_calibrated_nplm_and_result_can_be_pickled(shape_nplm):
    expected = shape_nplm.test(SIGNAL_DATA)
    restored_nplm = pickle.loads(pickle.dumps(shape_nplm))
    restored_result = pickle.loads(pickle.dumps(expected))
    for actual in restored_nplm.test(SIGNAL_DATA), restored_result:
        assert repr(actual) == repr(expected)
        np.testing.assert_allclose(actual.scores, expected.scores)


def test_findings_and_scores_do_not_encode_sample_again(shape_nplm, monkeypatch):
    result = shape_nplm.test(SIGNAL_DATA)
    expected_scores = result.log_ratio(SIGNAL_DATA)
    monkeypatch.setattr(ClippedEncoder, "__call__", lambda *_: pytest.fail("Encoded rows again."))
    assert result.findings
    np.testing.assert_allclose(result.scores, expected_scores)


def test_plots_show_statistic_and_ratio_with_literal_labels(shape_nplm, tmp_path):
    result, figure = shape_nplm.test(SIGNAL_DATA), Figure()
    null_axes, column_axes, function_axes = figure.subplots(1, 3)
    assert result.plot_null(null_axes).lines[-1].get_xdata()[0] == result.statistic
    label = result.plot_ratio(COLUMN_NAMES[1], ax=column_axes).xaxis.label
    assert (label.get_text(), label.get_parse_math()) == (COLUMN_NAMES[1], False)
    result.plot_ratio(lambda rows: rows[:, 0], 12, function_axes)
    ratios, edges, _ = function_axes.patches[0].get_data()
    assert abs(edges[np.nanargmax(ratios)] - 1000) < 500
    figure.savefig(tmp_path / "plots.png")
    with pytest.raises(ValueError, match="feature='mass'"):
        result.plot_ratio("mass")
