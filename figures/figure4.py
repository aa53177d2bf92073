"""Figure 4 of Yoo and Owhadi, from stored runs of Table 4."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from figures import curves
from reproduce.paper.table4 import METHODS, TABLE

import numpy as np
from matplotlib.figure import Figure


def make_figure(plotter: curves.RecipePlotter) -> Figure:
    """Plot the KF loss and the last block's distance ratio, on the CIFAR test sets."""
    table = plotter.table
    runs_by_column = plotter.collect_runs(
        table.columns[1::2] if table.published else table.columns, list(METHODS)
    )
    figure = Figure(figsize=(4 + 4 * len(runs_by_column), 3.3))
    panels = figure.subplots(1, 2 * len(runs_by_column))
    blocks, weights = zip(*METHODS["kf"].kf_weights, strict=True)
    for loss_index, (column, runs_by_method) in enumerate(runs_by_column.items()):
        ratio_index = loss_index + len(runs_by_column)
        for method, runs in runs_by_method.items():
            errors = [curves.stack_curves(runs, f"{block}_kf_error") for block in blocks]
            plotter.plot_curves(panels[loss_index], method, runs, np.tensordot(weights, errors, 1))
            ratios = curves.stack_curves(runs, "block4_distance_ratio")
            plotter.plot_curves(panels[ratio_index], method, runs, ratios)
        panels[loss_index].set(
            title=f"({loss_index + 1}) {column.title}", ylabel="Weighted KF error of the 4 blocks"
        )
        panels[ratio_index].set(
            title=f"({ratio_index + 1}) {column.title}, block 4",
            ylabel="Between-class / within-class distance",
        )
    curves.add_legend(figure)
    return figure


main = curves.make_main("figure4", TABLE, make_figure)

if __name__ == "__main__":
    main()
