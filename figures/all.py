"""Figures 1 to 4 of Yoo and Owhadi, and a summary of Table 2.

Figure 1 is computed, at the size of --preset. The other figures plot stored runs.
A figure without any runs is skipped.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from figures import curves, error_summary, figure1, figure2, figure3, figure4
from reproduce.common.command import exit_on_input_error, make_argument_parser
from reproduce.common.provenance import RESULTS
from reproduce.common.results import ResultError

_MODULES_BY_FIGURE_NAME = {
    "figure2": figure2,
    "figure3": figure3,
    "figure4": figure4,
    "test-errors": error_summary,
}


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = make_argument_parser(__doc__, "figures")
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="the parent of table2/ and table4/"
    )
    parser.add_argument("--recipe", help=curves.RECIPE_HELP)
    arguments = parser.parse_args(argv)
    if not arguments.results.is_dir():
        parser.error(f"--results must be a directory. Received: {arguments.results}")
    for name, module in _MODULES_BY_FIGURE_NAME.items():
        try:
            directory = arguments.results / module.TABLE.name
            plotter = curves.RecipePlotter(module.TABLE, directory, arguments.recipe)
            curves.write_figure(name, module.make_figure, plotter, arguments.out)
        except ResultError as error:
            print(f"Skipped {name}.png: {error}", file=sys.stderr)
    figure1.main(["--preset", arguments.preset, "--out", str(arguments.out)])


if __name__ == "__main__":
    main()
