import json
import shutil
from collections import defaultdict

from figures import all as all_figures
from figures import curves, figure1, figure2, figure3, figure4
from reproduce.common.provenance import RESULTS
from reproduce.paper import table2

import pytest
from matplotlib.image import imread
from PIL import Image


def test_all_script_skips_only_figures_without_runs(tmp_path, capsys):
    shutil.copytree(RESULTS / "table2", tmp_path / "table2")
    all_figures.main(["--preset", "smoke", "--results", str(tmp_path), "--out", str(tmp_path)])
    assert "Skipped figure4.png" in capsys.readouterr().err
    figure4.main(["--out", str(tmp_path)])
    for name in ("figure1", "figure2", "figure3", "figure4", "test-errors"):
        assert imread(tmp_path / f"{name}.png").std() > 0.05


def test_missing_results_error_includes_training_command(tmp_path):
    with pytest.raises(SystemExit, match=r"python reproduce/table2_mnist\.py --preset cpu --out"):
        figure2.main(["--results", str(tmp_path)])


def test_unknown_recipe_error_lists_available_recipes():
    with pytest.raises(SystemExit, match=r"(?s)no recipe 'quick'.*--recipe paper: .*150/300"):
        figure2.main(["--recipe", "quick"])


def test_figure_omits_missing_runs_and_marks_outdated_loss(tmp_path):
    for path in (RESULTS / "table2").glob("*-seed0.json"):
        if json.loads(path.read_bytes())["environment"]["commit"] == "a154c2a":
            shutil.copy(path, tmp_path)
    plotter = curves.RecipePlotter(table2.TABLE, tmp_path, "paper")
    titles = [axes.get_title() for axes in figure2.make_figure(plotter).axes]
    assert len(titles) == 5  # dropout is not run with augmentation
    assert ["†" in title for title in titles] == ["KF" in title for title in titles]
    assert "One seed" in plotter.make_caption()


def test_method_color_is_consistent_across_figures():
    colors = defaultdict(set)
    for module in (figure2, figure3, figure4):
        plotter = curves.RecipePlotter(module.TABLE, RESULTS / module.TABLE.name, "cpu")
        for axes in module.make_figure(plotter).axes:
            assert axes.lines
            for line in axes.lines:
                colors[line.get_label().removesuffix(" †")].add(line.get_color())
    assert set(map(len, colors.values())) == {1}
    assert colors["BN only"] == colors["BN"] != colors["BN+KF"] == colors["BN+KF 6"]


def test_figure1_script_writes_image_and_animation(monkeypatch, tmp_path):
    monkeypatch.setattr(figure1, "FRAME_COUNT", 3)
    figure1.main(["--preset", "smoke", "--animate", "--out", str(tmp_path)])
    with Image.open(tmp_path / "figure1.png") as png, Image.open(tmp_path / "figure1.gif") as gif:
        assert png.width > 1000
        assert gif.n_frames == 3
