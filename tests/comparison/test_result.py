"""The intervals and the recommendation of `Comparison`, checked against SciPy and by simulation."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

from kf_keras import Comparison
from kf_keras.comparison.runner import Run
from kf_keras.comparison.scores import Scores


def make_comparison(errors, has_row_values=True, maximized_names=frozenset()):
    """Build a `Comparison` from `errors` (methods, seeds, rows). Method 0 is the baseline.

    The method names, "$0_", "$1_" and so on, contain special characters of Matplotlib's mathtext.
    """

    def make_run(row_errors):
        row_values = {"error": row_errors} if has_row_values else {}
        return Run(
            Scores({"error": row_errors.mean()}, row_values, {"error": "%"}, maximized_names), 1.0
        )

    return Comparison(
        {f"${index}_": list(map(make_run, errors[index])) for index in range(len(errors))}
    )


def simulate_recommendation_rate(method_count, seed_std, row_std, gain=0.0, has_row_values=True):
    """Return the rate at which method 1 is recommended if it has a `gain`, or else any method.

    `seed_std` and `row_std` are the standard deviations of each method's seed and row effects.
    """
    rng, recommendations = np.random.default_rng(2), []
    for _ in range(300):
        errors = rng.normal(size=(method_count + 1, 5, 100))
        errors += seed_std * rng.normal(size=(method_count + 1, 5, 1))
        errors += row_std * rng.normal(size=(method_count + 1, 1, 100))
        errors[1] -= gain
        recommendations.append(make_comparison(errors, has_row_values).recommended)
    return np.mean([name == "$1_" if gain else name is not None for name in recommendations])


def test_interval_matches_bonferroni_corrected_paired_t_test():
    errors = np.random.default_rng(1).normal(size=(4, 6, 1))
    expected = stats.ttest_rel(errors[2, :, 0], errors[0, :, 0]).confidence_interval(1 - 0.1 / 3)
    assert make_comparison(errors).difference("$2_")[1:] == pytest.approx(expected)


@pytest.mark.parametrize(("method_count", "seed_std", "row_std"), [(1, 0, 0), (8, 1, 0), (3, 0, 3)])
def test_false_recommendation_rate_is_bounded(method_count, seed_std, row_std):
    assert simulate_recommendation_rate(method_count, seed_std, row_std) <= 0.07


def test_false_recommendation_rate_is_high_without_row_variance():
    assert simulate_recommendation_rate(3, 0, 3, has_row_values=False) > 0.3


def test_method_with_true_gain_is_recommended():
    assert simulate_recommendation_rate(3, 0.1, 0.3, gain=0.6) > 0.9


def test_report_marks_diverged_method_and_plot_shows_names_literally():
    errors = np.random.default_rng(3).normal(size=(3, 5, 100)) - [[[0]], [[9]], [[1]]]
    errors[1, 2] = np.nan
    result = make_comparison(errors)
    assert "diverged" in str(result).splitlines()[2]
    assert str(result).splitlines()[-1].startswith("Use '$2_': it lowers error by")
    axes = result.plot(ax=Figure().add_subplot())
    axes.figure.draw_without_rendering()
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$1_", "$2_"]
    assert axes.containers[1][0].get_xdata()[0] == result.difference("$2_").mean


@pytest.mark.parametrize("is_maximized", [False, True])
def test_report_plot_and_csv_show_verdicts_in_direction_of_score(is_maximized, tmp_path):
    errors = np.random.default_rng(3).normal([[[0]], [[-2]], [[3]], [[0]]], size=(4, 5, 100))
    result = make_comparison(errors, maximized_names={"error"} if is_maximized else set())
    better, worse = ("$2_", "$1_") if is_maximized else ("$1_", "$2_")
    expected = {better: "better", worse: "worse", "$3_": "not significant"}
    assert result.recommended == better
    header, *_, warning, recommendation = str(result).splitlines()
    assert "error (%)" in header
    assert warning.startswith(f"'{worse}' is significantly worse than '$0_'")
    assert recommendation.startswith(f"Use '{better}': it {'raises' if is_maximized else 'lowers'}")
    assert f"{abs(result.difference(better).mean):.3g} percentage points" in recommendation

    axes = result.plot(ax=Figure().add_subplot())
    labels = {result.methods[text.get_position()[1]]: text.get_text() for text in axes.texts}
    assert labels == {better: "better", worse: "worse"}
    assert len({container[0].get_color() for container in axes.containers}) == 3

    result.to_csv(tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv", index_col="method")
    assert table["verdict"].dropna().to_dict() == expected
    np.testing.assert_allclose(table["mean"], errors.mean(axis=(1, 2)))
    assert list(table.loc[worse, ["difference", "low", "high"]]) == pytest.approx(
        result.difference(worse)
    )


def test_cost_excludes_runs_that_include_compilation():
    scores = Scores({"error": 0.0})
    method_runs = [Run(scores, 9.0, True), Run(scores, 1.5), Run(scores, 7.0, True)]
    assert Comparison({"plain": [Run(scores, 1.0)] * 3, "KF": method_runs}).cost("KF") == 1.5
