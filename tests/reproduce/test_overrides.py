"""The table scripts with the user's own KF settings, batch size and dataset."""

import csv
import re
from dataclasses import replace

from reproduce import table2_mnist, table4_wrn
from reproduce.common import runner
from reproduce.common.hardware import Hardware
from reproduce.common.provenance import RESULTS
from reproduce.common.results import get_run_path, read_run, read_runs_by_settings, write_run
from reproduce.paper import table2, table_command
from reproduce.paper.models import build_model
from reproduce.paper.settings import Settings

import numpy as np
import pytest
from scipy import stats

from kf_keras import data


@pytest.fixture
def plan_configurations(monkeypatch, tmp_path):
    """Return a function that returns the configurations of a command, without training."""
    planned = []
    monkeypatch.setattr(
        runner, "train_missing_runs", lambda configurations, *_: planned.append(configurations)
    )
    monkeypatch.setattr(table_command, "load_run_data", lambda *_: None)

    def plan_command(options, script=table2_mnist):
        script.main([*options.split(), "--out", str(tmp_path / "unused")])
        return planned.pop()

    return plan_command


@pytest.fixture
def image_file(tmp_path):
    images, labels = data.load("mnist_sample", "train", size=1000)
    path, is_selected = tmp_path / "digits.npz", labels < 3
    np.savez(
        path, images=images[is_selected, 4:24, 5:23, 0], labels=labels[is_selected].astype(str)
    )
    return path


def test_one_command_prints_paired_interval_on_user_file(image_file, tmp_path, capsys):
    options = ["--dataset", str(image_file), "--kf-weight", "3", "--batch-size", "30"]
    output_options = ["--out", str(tmp_path / "out")]
    table2_mnist.main(["--preset", "smoke", "--jobs", "1", *options, *output_options])
    stdout = capsys.readouterr().out

    runs_by_settings = read_runs_by_settings(tmp_path / "out", Settings)
    errors = {
        settings.method.name: [runs[seed].scores["test_error"] for seed in (0, 1)]
        for settings, runs in runs_by_settings.items()
    }
    low, high = stats.ttest_rel(errors["kf6"], errors["bn"]).confidence_interval()
    report = (tmp_path / "out" / "table2.md").read_text("utf-8")
    for text in (stdout, report):
        assert f"({low:+.3f} to {high:+.3f})" in text
        assert "240 of 240 digits-" in text
        assert "BN+KF 6 (weight 3)" in text
        assert "MNIST" not in text
    assert str(tmp_path) not in next(iter(runs_by_settings.values()))[0].record["settings"].values()

    image_file.unlink()
    table2_mnist.main(["--report", *output_options])
    assert (tmp_path / "out" / "table2.md").read_text("utf-8") == report


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", 250), ("--batch-size 20", 42), ("--epochs 3", 3), ("--preset paper --batch-size 6", 20)],
)
def test_small_file_trains_for_500_steps_by_default(
    options, expected, image_file, plan_configurations
):
    assert {
        settings.epochs for settings in plan_configurations(f"--dataset {image_file} {options}")
    } == {expected}


def test_options_reach_kf_layers(plan_configurations):
    options = "--kf-layers 7 layer3 --kf-weight 0.5 2 --kernel laplacian --nugget 0.1"
    baseline, settings = plan_configurations(f"--preset smoke {options}")
    assert baseline == plan_configurations("--preset smoke")[0]
    model = build_model(settings, Hardware(), np.zeros((1, 28, 28, 1)), seed=0)
    actual = [
        (layer.site.name, layer.weight, layer.kernel_name, layer.nugget)
        for layer in model.kf_layers
    ]
    assert actual == [("layer3", 2, "laplacian", 0.1), ("relu7", 0.5, "laplacian", 0.1)]


def test_one_weight_keeps_ratios_between_layers(plan_configurations):
    _, settings = plan_configurations("--kf-weight 2.7 --dataset mnist", table4_wrn)
    assert list(dict(settings.method.kf_weights).values()) == pytest.approx([0.09, 0.27, 0.9, 2.7])


def test_overridden_runs_have_separate_rows(plan_configurations, tmp_path):
    variants = ["--kf-weight 1", "--kf-weight 2", "--kf-layers 3", "--nugget 0", "--kernel matern"]
    variants += ["--kf-weight 2.0000001", "--batch-size 40", "--dataset fashion_mnist"]
    for error, options in enumerate(variants):
        settings = plan_configurations(f"--preset smoke {options}")[1]
        write_run(tmp_path, settings, 0, {"scores": {"test_error": error}, "not_run": {}})
    table2_mnist.main(["--report", "--out", str(tmp_path)])
    with (tmp_path / "table2.csv").open(encoding="utf-8") as file:
        rows = {float(row["mean"]): row for row in csv.DictReader(file) if row["mean"]}
    suffixes = ["6", "6 (weight 2)", "(at layer3, weight 1)", "6 (nugget 0)", "6 (matern kernel)"]
    suffixes += ["6 (weight 2.0000001)", "6", "6"]
    assert [rows[index]["method"] for index in range(8)] == [
        f"BN+KF {suffix}" for suffix in suffixes
    ]
    assert len({rows[index]["recipe"] for index in range(6)}) == 1
    assert "in batches of 40" in rows[6]["recipe"]
    assert (rows[0]["paper"], rows[7]["paper"]) == ("0.305 ± 0.028", "")


def test_default_valued_options_match_paper_configuration(plan_configurations):
    options = "--kf-weight 100 --kf-layers 6 --kernel gaussian --nugget 1e-4 --batch-size 100"
    _, settings = plan_configurations(f"--preset cpu --precision float32 {options}")
    assert settings == table2.make_configuration(table2.PRESETS["cpu"], "kf6", augment=False)


def test_stored_runs_keep_their_file_names():
    paths = [*RESULTS.glob("table[24]/*seed1.json")]
    assert len(paths) >= 14
    for path in paths:
        run = read_run(path, Settings)
        # A run of revision 1 may be read as revision 2, but its name has the stored revision.
        stored_constants = dict(run.record["settings"]["method"]["loss_constants"])
        constants = tuple(
            (name, stored_constants[name] if name == "revision" else value)
            for name, value in run.settings.method.loss_constants
        )
        method = replace(run.settings.method, loss_constants=constants)
        assert get_run_path(path.parent, replace(run.settings, method=method), 1) == path


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        (table2_mnist, "--kf-layers block1", "invalid choice: 'block1'.*layer6"),
        (table4_wrn, "--kf-layers 5", "invalid choice: '5'.*block4"),
        (table2_mnist, "--kf-layers 6 layer6", "each layer once"),
        (table2_mnist, "--kernel cubic", "invalid choice: 'cubic'.*laplacian"),
        (table2_mnist, "--kf-weight 1 2", r"1 for each of the layers \['layer6'\]"),
        (table2_mnist, "--kf-weight nan", "finite and 0 or more"),
        (table2_mnist, "--nugget 1 --methods bn do25", "--nugget needs a KF method"),
        (table2_mnist, "--batch-size 18", "at least 20.*10 classes"),
        (table4_wrn, "--batch-size 33", "must be even"),
        (table2_mnist, "--batch-size 20000", "at least --batch-size"),
        (table2_mnist, "--dataset usps", "fashion_mnist.*no file usps"),
    ],
)
def test_invalid_option_fails_before_training(
    script, options, message, plan_configurations, capsys
):
    with pytest.raises(SystemExit):
        plan_configurations(options, script)
    assert re.search(message, capsys.readouterr().err)


def test_minimum_image_size_is_enforced(plan_configurations, tmp_path):
    for size in (15, 16):
        np.savez(tmp_path / f"{size}.npz", x=np.zeros((200, size, 20)), y=np.arange(200) % 2)
    with pytest.raises(SystemExit, match="at least 16 pixels"):
        plan_configurations(f"--dataset {tmp_path}/15.npz")
    settings, _ = plan_configurations(f"--dataset {tmp_path}/16.npz")
    model = build_model(settings, Hardware(), np.zeros((1, 16, 20, 1)), seed=0)
    assert model.get_layer("pool6").output.shape[1:3] == (1, 2)
