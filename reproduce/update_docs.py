"""Regenerate the measured blocks of the README and docs/ from results/."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.provenance import RESULTS, ROOT
from reproduce.pages import (
    kernel_methods,
    learned_kernels,
    paper,
    readme,
    regularizers,
    searches,
    training_speed,
    two_sample,
)
from reproduce.regularizers.report import draw_panels

PAGES = {
    "README.md": readme,
    "docs/results/kernel-methods.md": kernel_methods,
    "docs/results/learned-kernels.md": learned_kernels,
    "docs/results/paper.md": paper,
    "docs/results/regularizers.md": regularizers,
    "docs/results/searches.md": searches,
    "docs/results/training-speed.md": training_speed,
    "docs/results/two-sample-tests.md": two_sample,
}


_BLOCK_PATTERN = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- /\2 -->)", re.DOTALL)


def replace_blocks(text: str, blocks: Mapping[str, object]) -> str:
    """Return `text` with `str(blocks[name])` between each `<!-- name -->` and `<!-- /name -->`.

    Raises:
        ValueError: The names in `text` differ from the keys of `blocks`.
    """
    if (names := {name for _, name, _ in _BLOCK_PATTERN.findall(text)}) != blocks.keys():
        raise ValueError(f"These blocks lack a marker or a value: {sorted(names ^ blocks.keys())}")
    return _BLOCK_PATTERN.sub(lambda match: f"{match[1]}{blocks[match[2]]}{match[3]}", text)


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    for name, module in PAGES.items():
        page = ROOT / name
        page.write_text(replace_blocks(page.read_text("utf-8"), module.make_blocks()), "utf-8")
    for image in RESULTS.rglob("*.png"):  # MkDocs publishes only the files in docs/
        image.replace(ROOT / "docs/images" / image.name)
    draw_panels(regularizers.load_study(), ROOT / "docs/images/regularizers.png", "cpu and gpu")


if __name__ == "__main__":
    main()
