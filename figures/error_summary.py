"""The test errors of Table 2, with one point for each seed, from stored runs."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from figures import curves
from reproduce.common import style
from reproduce.common.report import get_scores
from reproduce.paper.table2 import TABLE

import numpy as np
from matplotlib.figure import Figure

_METHOD_LABELS = {
    "bn": "No regularizer\n(batch norm alone)",
    "do25": "Dropout\non every layer",
    "kf6": "Kernel Flow\non one layer",
    "kf36": "Kernel Flow\non two layers",
}


def make_figure(plotter: curves.RecipePlotter) -> Figure:
    """Plot the test error without a regularizer, with dropout and with Kernel Flow."""
    runs_by_column = plotter.collect_runs(plotter.table.columns[:2], list(_METHOD_LABELS))
    methods = [
        method
        for method in _METHOD_LABELS
        if any(method in runs_by_method for runs_by_method in runs_by_column.values())
    ]
    figure = Figure(figsize=(1.5 + 4 * len(runs_by_column), 1.2 + 0.55 * len(methods)))
    panels = figure.subplots(1, len(runs_by_column), sharex=True, sharey=True, squeeze=False)[0]
    for axes, runs_by_method in zip(panels, runs_by_column.values(), strict=True):
        for method, runs in runs_by_method.items():
            errors, row = np.array(get_scores(runs, "test_error")), methods.index(method)
            color = style.METHOD_STYLES[method][0]
            axes.barh(row, errors.mean(), 0.7, color=color, alpha=style.BAND_OPACITY)
            offsets = np.linspace(-0.3, 0.3, len(errors) + 2)[1:-1]
            axes.plot(errors, row + offsets, ".", color=color, markersize=4)
            axes.annotate(
                f"{errors.mean():.2f}%", (0, row), (6, 0), textcoords="offset points", va="center"
            )
        title = "Randomly distorted" if runs[0].settings.augment else "Unchanged"
        axes.set(title=f"{title} training images", xlabel="Test images misclassified, %")
    panels[0].set_yticks(range(len(methods)), [_METHOD_LABELS[method] for method in methods])
    panels[0].invert_yaxis()
    figure.suptitle("Lower is better. A point is one training run, and a bar is their mean.")
    return figure


main = curves.make_main("test-errors", TABLE, make_figure)

if __name__ == "__main__":
    main()
