"""The colorblind-safe style of all figures, which importing this module applies."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's palette, without its yellow, which has low contrast on white.
BLUE, VERMILION, BLACK, GRAY = "#0072B2", "#D55E00", "#000000", "#666666"
COLORS = (BLUE, VERMILION, "#009E73", "#E69F00", "#CC79A7", "#56B4E9", BLACK)
BAND_OPACITY = 0.2

_KF_STYLE, _DROPOUT_STYLE = (VERMILION, "s"), (BLUE, "^")
METHOD_STYLES = {
    "bn": (BLACK, "o"),
    "do25": _DROPOUT_STYLE,
    "do": _DROPOUT_STYLE,
    "kf6": _KF_STYLE,
    "kf": _KF_STYLE,
    "kf36": (COLORS[2], "D"),
    "do-kf": (COLORS[4], "v"),
}
"""The color and marker of each of the paper's methods, in every figure."""

matplotlib.rcParams.update(
    {
        "axes.prop_cycle": cycler(color=COLORS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 10,
        "figure.constrained_layout.use": True,
        "font.size": 9,
        "image.cmap": "cividis",
        "legend.frameon": False,
        "savefig.dpi": 130,
    }
)


def save_figure(figure: Figure, path: Path, preset: str, note: str = "") -> None:
    """Write `figure` to `path`, with its preset and `note` printed underneath."""
    footer = f"Preset: {preset}. {note}".strip()
    figure.text(1, 0, footer, ha="right", va="top", color=GRAY, fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, bbox_inches="tight")
    print(f"Wrote {path}")
