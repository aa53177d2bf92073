"""Figure 3 of Yoo and Owhadi, from stored runs of Table 2."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from figures import curves
from reproduce.paper.table2 import TABLE

from matplotlib.figure import Figure


def make_figure(plotter: curves.RecipePlotter) -> Figure:
    """Plot the KF error and the distance ratio of layers 3 and 6, on the test set."""
    (runs_by_method,) = plotter.collect_runs(
        plotter.table.columns[:1], ("bn", "do25", "kf6", "kf36")
    ).values()
    figure = Figure(figsize=(12, 3.3))
    axis_labels = {
        "kf_error": "KF error",
        "distance_ratio": "Between-class / within-class distance",
    }
    panels = [(quantity, layer) for quantity in axis_labels for layer in (3, 6)]
    for number, (quantity, layer) in enumerate(panels, start=1):
        axes = figure.add_subplot(1, 4, number)
        for method, runs in runs_by_method.items():
            plotter.plot_curves(
                axes, method, runs, curves.stack_curves(runs, f"layer{layer}_{quantity}")
            )
        axes.set(title=f"({number}) Layer {layer}", ylabel=axis_labels[quantity])
    curves.add_legend(figure)
    return figure


main = curves.make_main("figure3", TABLE, make_figure)

if __name__ == "__main__":
    main()
