"""Figure 2 of Yoo and Owhadi, from stored runs of Table 2."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from figures import curves
from reproduce.paper.table2 import TABLE

from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator


def make_figure(plotter: curves.RecipePlotter) -> Figure:
    """Plot the training and test error of batch norm, dropout and KF, in both columns."""
    runs_by_column = plotter.collect_runs(plotter.table.columns[:2], ("bn", "do25", "kf36"))
    panels = [
        (column, method, runs)
        for column, runs_by_method in runs_by_column.items()
        for method, runs in runs_by_method.items()
    ]
    row_count = len(runs_by_column) if len(set(map(len, runs_by_column.values()))) == 1 else 1
    figure = Figure(figsize=(3.4 * len(panels) / row_count, 3.2 * row_count))
    grid = figure.subplots(
        row_count, len(panels) // row_count, sharex=True, sharey=True, squeeze=False
    )
    for number, (axes, (column, method, runs)) in enumerate(zip(grid.flat, panels, strict=True), 1):
        for split_name in ("test", "train"):
            errors = curves.stack_curves(runs, f"{split_name}_error")
            plotter.plot_curves(axes, method, runs, errors, is_dashed=split_name == "train")
        title = f"({number}) {TABLE.get_row_title(plotter.recipe, method)}, {column.title}"
        axes.set(title=title, ylabel="Error, %")
        axes.legend(axes.lines, ["Test", "Training"])
        # The axis is linear up to 1%, where the methods differ and the training error reaches 0.
        axes.set_yscale("symlog", linthresh=1, linscale=1.6)
        axes.yaxis.set_major_locator(FixedLocator([0, 0.1, 0.3, 0.5, 0.7, 1, 2, 5, 10, 30, 100]))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y", alpha=0.3)
        axes.label_outer()
    figure.axes[0].set_ylim(bottom=0)
    return figure


main = curves.make_main("figure2", TABLE, make_figure)

if __name__ == "__main__":
    main()
