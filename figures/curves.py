"""Shared code of the figures of stored runs: selecting runs, and plotting curves over seeds."""

import argparse
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from reproduce.common import style
from reproduce.common.command import exit_on_input_error
from reproduce.common.method import OUTDATED_LOSS_MARK
from reproduce.common.provenance import RESULTS
from reproduce.common.results import ResultError, StoredRun
from reproduce.paper.error_tables import describe_recipe
from reproduce.paper.tables import Column, PaperTable, RunsBySettings, select_runs

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

RECIPE_HELP = "the preset whose runs to plot (default: cpu, or the directory's only preset)"


class RecipePlotter:
    """Plots the runs of one recipe of `table`, and records which runs a figure shows.

    Args:
        table: Table 2 or 4.
        directory: The result directory.
        recipe_name: A key of `table.read_recipes`. `None` selects the only recipe, or "cpu".

    Raises:
        ResultError: The directory has no such recipe.
    """

    def __init__(self, table: PaperTable, directory: Path, recipe_name: str | None) -> None:
        self.table, self.directory = table, directory
        recipes = table.read_recipes(directory)
        self.recipe_name = recipe_name or (next(iter(recipes)) if len(recipes) == 1 else "cpu")
        if self.recipe_name not in recipes:
            message = f"{directory} has no recipe '{self.recipe_name}'. {self._format_command()}"
            if recipes:
                message += "\nOr select one of its recipes:"
            for name, recipe in recipes.items():
                message += f"\n  --recipe {name}: {describe_recipe(recipe)}"
            raise ResultError(message)
        self.recipe: RunsBySettings = recipes[self.recipe_name]
        self.table = table.adapt_to(self.recipe)
        self.plotted_runs: list[StoredRun] = []
        self.has_bands = False

    def _format_command(self) -> str:
        """Return the instruction for training the missing runs."""
        options = f"--preset {self.recipe_name.partition('/')[0]} --out {self.directory}"
        return f"Run:\n  python reproduce/{self.table.script} {options}"

    def collect_runs(
        self, columns: Sequence[Column], methods: Sequence[str]
    ) -> dict[Column, dict[str, list[StoredRun]]]:
        """Return the runs by column and method, and print the combinations that have none.

        Raises:
            ResultError: No combination has a run.
        """
        runs_by_column: dict[Column, dict[str, list[StoredRun]]] = {}
        missing_titles = []
        for column in columns:
            for method in methods:
                if runs := select_runs(self.recipe, method, column):
                    runs_by_column.setdefault(column, {})[method] = runs
                    self.plotted_runs += runs
                else:
                    missing_titles.append(f"{self.table.row_titles[method]} for '{column.title}'")
        message = f"Not run, and omitted: {'; '.join(missing_titles)}. {self._format_command()}"
        if not runs_by_column:
            raise ResultError(message)
        if missing_titles:
            print(message)
        return runs_by_column

    def plot_curves(
        self,
        axes: Axes,
        method: str,
        runs: Sequence[StoredRun],
        curves: np.ndarray,
        is_dashed: bool = False,
    ) -> None:
        """Plot the mean of `curves` (runs, points) from epoch 1, in a band that spans the runs."""
        epochs = np.array(runs[0].record["curves"].get("epoch", range(curves.shape[1])))
        epochs, curves = epochs[epochs > 0], curves[:, epochs > 0]
        color, marker = style.METHOD_STYLES[method]
        axes.plot(
            epochs,
            curves.mean(0),
            "--" if is_dashed else "-",
            color=color,
            marker=marker if len(epochs) <= 20 else "",
            markersize=3.5,
            markerfacecolor="white" if is_dashed else color,
            label=self.table.get_row_title(self.recipe, method),
        )
        self.has_bands = True
        band = curves.min(0), curves.max(0)
        axes.fill_between(epochs, *band, color=color, alpha=style.BAND_OPACITY, lw=0)
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))

    def make_caption(self) -> str:
        """Return the settings, hardware and seed count of the plotted runs."""
        plotted_recipe = {run.settings: self.recipe[run.settings] for run in self.plotted_runs}
        seed_counts = sorted({len(runs) for runs in plotted_recipe.values()})
        seed_range = " to ".join(map(str, dict.fromkeys([seed_counts[0], seed_counts[-1]])))
        caption = describe_recipe(plotted_recipe).partition(": ")[2]
        caption += " One seed." if seed_range == "1" else f" Means of {seed_range} seeds."
        if self.has_bands and seed_range != "1":
            caption += " Bands show their range."
        if any(settings.method.has_outdated_loss for settings in plotted_recipe):
            caption += f" {OUTDATED_LOSS_MARK} Trained with another KF loss."
        return textwrap.fill(caption, 125)


type FigureFactory = Callable[[RecipePlotter], Figure]


def stack_curves(runs: Sequence[StoredRun], name: str) -> np.ndarray:
    """Return the curve `name` of all `runs`, with shape (runs, points)."""
    return np.array([run.record["curves"][name] for run in runs])


def add_legend(figure: Figure) -> None:
    """Add a legend above the panels, with one entry for each distinct label."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines))


def write_figure(
    name: str, make_figure: FigureFactory, plotter: RecipePlotter, output_directory: Path
) -> None:
    """Save `make_figure(plotter)` as `<name>.png`, with the caption of the plotted runs."""
    figure = make_figure(plotter)
    preset = plotter.plotted_runs[0].settings.preset
    style.save_figure(figure, output_directory / f"{name}.png", preset, plotter.make_caption())


def make_main(name: str, table: PaperTable, make_figure: FigureFactory) -> Callable[..., None]:
    """Return the `main` function of the script that writes `<name>.png` from runs of `table`."""

    @exit_on_input_error()
    def main(argv: Sequence[str] | None = None) -> None:
        parser = argparse.ArgumentParser(description=make_figure.__doc__)
        parser.add_argument("--results", type=Path, default=RESULTS / table.name, metavar="DIR")
        parser.add_argument("--recipe", help=RECIPE_HELP)
        parser.add_argument("--out", type=Path, default=Path("runs/figures"), metavar="DIR")
        arguments = parser.parse_args(argv)
        plotter = RecipePlotter(table, arguments.results, arguments.recipe)
        write_figure(name, make_figure, plotter, arguments.out)

    return main
