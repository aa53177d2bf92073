"""End-to-end tests of `kf-keras test`: its exit status, its output and the files that it writes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kf_keras.cli.main import main

COST_COLUMN = r"=cost $\x$"  # invalid as Matplotlib mathtext


def make_events(size, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    energy, city = scale * rng.gamma(20, size=size), rng.choice(["Oslo", "Rome"], size)
    return pd.DataFrame({"energy": energy, COST_COLUMN: rng.normal(size=size), "city": city})


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """A reference, a sample of its distribution and a shifted sample, in the working directory."""
    monkeypatch.chdir(tmp_path)
    make_events(2000, 0).to_parquet("reference.parquet")
    make_events(150, 1).assign(extra=1).to_csv("unchanged.csv", index=False)
    shifted_events = make_events(300, 2)
    shifted_events[COST_COLUMN] += 0.6
    shifted_events.to_parquet("shifted.parquet")


def run_command(arguments):
    return main(["test", *arguments.split(), "--toys", "120"])


def test_installed_command_reports_changed_column():
    executable = Path(sys.executable).with_name("kf-keras")
    inputs = ["reference.parquet", "unchanged.csv", "shifted.parquet"]
    options = ["--json", "out.json", "--plots", "out.pdf", "--toys", "120"]
    process = subprocess.run(
        [executable, "test", *inputs, *options], capture_output=True, text=True
    )
    unchanged_line, shifted_line = process.stdout.splitlines()
    assert process.returncode == 3
    assert unchanged_line.startswith("unchanged.csv: ok; p = ")
    assert shifted_line.startswith("shifted.parquet: CHANGED; p = ")
    assert f"moved: {COST_COLUMN!r}" in shifted_line
    reports = json.loads(Path("out.json").read_text())["files"]
    assert [report["changed"] for report in reports.values()] == [False, True]
    assert reports["shifted.parquet"]["findings"][0]["column"] == COST_COLUMN
    assert Path("out.pdf").read_bytes().startswith(b"%PDF")


def test_saved_calibration_is_reused_within_its_size_range(capsys):
    assert (
        run_command("reference.parquet unchanged.csv --calibration null.json --sizes 100 200") == 0
    )
    expected_calibration, expected_stdout = Path("null.json").read_bytes(), capsys.readouterr().out
    data_files = "missing.csv shifted.parquet unchanged.csv"
    assert run_command(f"reference.parquet {data_files} --calibration null.json") == 2
    stdout, stderr = capsys.readouterr()
    assert stdout == expected_stdout
    assert "missing.csv: ERROR" in stderr
    assert "samples of 100 to 200 rows" in stderr
    assert Path("null.json").read_bytes() == expected_calibration


def test_small_reference_uses_permutation_null():
    assert run_command("unchanged.csv shifted.parquet --columns energy city") == 0
    assert run_command("shifted.parquet unchanged.csv") == 3


def test_independent_option_accepts_autocorrelated_reference(capsys):
    rng = np.random.default_rng(0)
    random_walk = rng.normal(size=(1000, 2)).cumsum(axis=0)
    np.save("random_walk.npy", random_walk)
    np.save("subsample.npy", rng.permutation(random_walk)[:200])
    assert run_command("random_walk.npy subsample.npy") == 2
    assert "`reference` is autocorrelated" in capsys.readouterr().err
    assert run_command("random_walk.npy subsample.npy --independent") == 0


def test_nuisances_from_columns_and_files_give_same_result(capsys):
    reference = make_events(3000, 0).assign(w=2.0, w_down=1.9, w_up=2.1)
    variations = {"down": 0.9 * reference.energy, "up": 1.1 * reference.energy}
    reference.assign(**variations).to_parquet("mc.parquet")
    for direction, energy in variations.items():
        varied_reference = reference.assign(energy=energy, w=reference[f"w_{direction}"])
        varied_reference.to_parquet(f"{direction}.parquet")
    make_events(300, 3, scale=1.1).to_parquet("data.parquet")
    arguments = "mc.parquet data.parquet --weight w --expected 300 --rate lumi 0.05"
    assert run_command(f"{arguments} --columns energy city") == 3
    capsys.readouterr()

    column_options = "--moved scale energy down up --reweighted pdf w_down w_up"
    assert run_command(f"{arguments} {column_options} --json out.json") == 0
    file_names = "down.parquet up.parquet"
    file_options = f"--moved-files scale {file_names} --reweighted-files pdf {file_names}"
    assert run_command(f"{arguments} {file_options} --columns energy 1 city") == 0
    summary_from_columns, summary_from_files = capsys.readouterr().out.splitlines()
    assert summary_from_columns == summary_from_files
    pull = json.loads(Path("out.json").read_text())["files"]["data.parquet"]["pulls"]["scale"]
    assert pull["value"] == pytest.approx(1, abs=0.4)


def test_exclude_and_patterns_select_same_columns(capsys):
    files = "reference.parquet shifted.parquet"
    for selection in "--exclude *cost*", "--columns en* c?ty", "--columns * --exclude 1":
        assert run_command(f"{files} {selection}") == 0
    assert len(set(capsys.readouterr().out.splitlines())) == 1


def test_invalid_value_names_file_column_and_value_and_other_files_are_tested(capsys):
    events = make_events(150, 1).astype({"energy": object})
    events.loc[6, "energy"] = "high"
    events.to_csv("invalid.csv", index=False)
    assert run_command("reference.parquet invalid.csv unchanged.csv") == 2
    stdout, stderr = capsys.readouterr()
    assert stdout.startswith("unchanged.csv: ok")
    assert "Column 'energy' of `invalid.csv` must hold numbers" in stderr
    assert "'high' in row 7" in stderr


def test_partly_tested_columns_are_reported(capsys):
    events = make_events(750, 0).assign(id=[f"order-{index}" for index in range(750)], note=None)
    events[:600].to_parquet("orders.parquet")
    events[600:].assign(note=["a"] * 30 + [None] * 120).to_csv("new.csv")
    assert run_command("orders.parquet new.csv --json out.json") == 3
    stdout, stderr = capsys.readouterr()
    assert "moved: 'note'" in stdout
    assert "in 'id', nearly all values are distinct text" in stderr
    report = json.loads(Path("out.json").read_text())
    assert list(report["column_types"].values())[2:] == ["category", "text", "empty"]
    assert len(report["notes"]["orders.parquet"]) == 2


@pytest.mark.parametrize("template", ["${:.2f}", "{:.2f}%", "{:.0f}-01-31 10:00"])
def test_shift_in_formatted_column_is_detected(template):
    for name, size, mean in ("before.csv", 600, 2000), ("after.csv", 100, 2100):
        values = np.random.default_rng(size).normal(mean, 100, size)
        pd.Series(map(template.format, values), name="x").to_csv(name, index=False)
    assert run_command("before.csv after.csv") == 3


def test_wrongly_detected_code_page_is_an_error_and_not_a_change(capsys):
    events = make_events(750, 0).replace({"Oslo": "Łódź"})
    events[:600].to_csv("unicode.csv", index=False)
    events[600:].to_csv("windows.csv", index=False, encoding="cp1250")
    assert run_command("unicode.csv windows.csv") == 2
    assert "pass --encoding" in capsys.readouterr().err
    assert run_command("unicode.csv windows.csv --encoding cp1250") == 0


def test_each_file_is_parsed_once(monkeypatch):
    for name in "mc.csv", "down.csv", "up.csv":
        make_events(1000, 0).assign(w=2.0, w_down=1.9, w_up=2.1).to_csv(name, index=False)
    parsed_names, read_csv = [], pd.read_csv

    def record_read(path, **options):
        parsed_names.append(path.name)
        return read_csv(path, **options)

    monkeypatch.setattr(pd, "read_csv", record_read)
    options = "--weight w --reweighted pdf w_down w_up --data-weight extra"
    file_options = "--moved-files a down.csv up.csv --reweighted-files b down.csv up.csv"
    assert run_command(f"mc.csv unchanged.csv {options} {file_options}") == 0
    assert parsed_names == ["mc.csv", "unchanged.csv", "down.csv", "up.csv"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--columns mass", "no column 'mass'"),
        ("--exclude mass", "no column 'mass'"),
        ("--exclude *", "no column is left"),
        ("--categorical mass", "--categorical must name"),
        ("--delimiter ab", "--delimiter must be one"),
        ("--rate lumi 0.05", "--rate requires --expected"),
        ("--moved-files scale unchanged.csv unchanged.csv", "must have the reference's 2,000 rows"),
        ("--weight city", "must be one numeric column"),
        ("--plots out.txt", "must end in"),
        ("--calibration out.json", "would be overwritten"),
        ("--calibration unchanged.csv", "would be overwritten"),
        ("--level 1e-9 --toys 10", "--toys"),
    ],
)
def test_invalid_options_print_error_and_preserve_output_file(options, message, capsys):
    Path("out.json").write_text("previous content")
    assert main(f"test reference.parquet unchanged.csv --json out.json {options}".split()) == 2
    assert message in capsys.readouterr().err
    assert Path("out.json").read_text() == "previous content"
