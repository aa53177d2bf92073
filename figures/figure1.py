"""Figure 1: the non-parametric Kernel Flow unrolls a swiss roll.

A reconstruction: the paper does not give the figure's settings.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common import style
from reproduce.common.command import exit_on_input_error, make_argument_parser
from reproduce.kernels.flows import (
    PRESETS,
    SWISS_ROLL_POINT_COUNT,
    fit_swiss_roll_flow,
    make_swiss_roll,
)

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The step of each panel, and the number of steps that an arrow spans, as fractions of the flow.
PANEL_FRACTIONS = (0, 0.05, 0.15, 0.3, 0.5)
ARROW_SPAN_FRACTION = 0.1
FRAME_COUNT = 60
# No method has these colors in the other figures.
_CLASS_STYLES = ((1, style.COLORS[3], "o"), (-1, style.COLORS[5], "s"))


def compute_trajectories(steps: int, seed: int) -> np.ndarray:
    """Return F_n(x) with shape (steps + 1, points, 2), for the roll's points and then a grid."""
    roll, _ = make_swiss_roll(SWISS_ROLL_POINT_COUNT)
    grid_coordinates = np.linspace(-1, 1, 17) * np.abs(roll).max()
    initial_points = np.vstack(
        [roll, np.stack(np.meshgrid(grid_coordinates, grid_coordinates), axis=-1).reshape(-1, 2)]
    )
    return np.stack(
        [initial_points, *fit_swiss_roll_flow(steps, seed).staged_transform(initial_points)]
    )


def draw_step(axes: Axes, trajectories: np.ndarray, step: int, span: int) -> None:
    """Plot the points F_n(x_i) and the arrows 10 (F_{n+span}(x) - F_n(x)) / span, at n = `step`."""
    _, labels = make_swiss_roll(SWISS_ROLL_POINT_COUNT)
    roll, grid = np.split(trajectories[step], [SWISS_ROLL_POINT_COUNT])
    arrows = 10 * (trajectories[step + span, SWISS_ROLL_POINT_COUNT:] - grid) / span
    quiver = axes.quiver(
        *grid.T, *arrows.T, angles="xy", scale_units="xy", scale=0.2, color=style.GRAY, width=0.004
    )
    axes.quiverkey(quiver, 0.8, 1.04, 0.4, "0.4", labelpos="E")
    for label, color, marker in _CLASS_STYLES:
        x, y = roll[labels == label].T
        axes.scatter(x, y, s=7, color=color, marker=marker, label=f"y = {label:+}")
    axis_limit = 1.05 * np.abs(trajectories[:, :SWISS_ROLL_POINT_COUNT]).max()
    axes.set(xlim=(-axis_limit, axis_limit), ylim=(-axis_limit, axis_limit), aspect="equal")
    axes.set(xlabel="first coordinate", ylabel="second coordinate")
    axes.set_title(f"n = {step:,}", loc="left")


def draw_panels(trajectories: np.ndarray, span: int) -> Figure:
    """Return the figure, with one panel for each of `PANEL_FRACTIONS` and one for the legend."""
    figure = Figure(figsize=(10, 6.8))
    *panels, legend_axes = figure.subplots(2, 3).flat
    for axes, fraction in zip(panels, PANEL_FRACTIONS, strict=True):
        draw_step(axes, trajectories, round(fraction * (len(trajectories) - 1)), span)
    legend_axes.set_axis_off()
    legend_axes.legend(
        *panels[0].get_legend_handles_labels(),
        loc="center",
        markerscale=2,
        title=f"Dots: $F_n(x_i)$\n\nArrows: $10\\,(F_{{n+{span}}}(x) - F_n(x))\\,/\\,{span}$,\n"
        "drawn five times as long\n",
    )
    figure.suptitle("Figure 1, reconstructed: Kernel Flows on the swiss roll")
    return figure


def write_animation(trajectories: np.ndarray, span: int, path: Path) -> None:
    """Write the flow to `path` as a GIF."""
    figure = Figure(figsize=(4.5, 4.5))
    axes = figure.subplots()
    # Most of the movement comes early, so the frames are denser there.
    steps = np.unique(
        (np.linspace(0, 1, FRAME_COUNT) ** 2 * (len(trajectories) - 1 - span)).astype(int)
    )
    writer = PillowWriter(fps=10)
    with writer.saving(figure, path, dpi=90):
        for step in steps:
            axes.clear()
            draw_step(axes, trajectories, step, span)
            writer.grab_frame()


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = make_argument_parser(__doc__, "figures", PRESETS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--animate", action="store_true", help="also write figure1.gif")
    arguments = parser.parse_args(argv)

    steps = PRESETS[arguments.preset].roll_steps
    trajectories = compute_trajectories(steps, arguments.seed)
    span = round(ARROW_SPAN_FRACTION * steps)
    path = arguments.out / "figure1.png"
    note = (
        f"Seed {arguments.seed}. A reconstruction: the paper does not give this figure's settings."
    )
    style.save_figure(draw_panels(trajectories, span), path, arguments.preset, note)
    if arguments.animate:
        write_animation(trajectories, span, path.with_suffix(".gif"))
        print(f"Wrote {path.with_suffix('.gif')}")


if __name__ == "__main__":
    main()
