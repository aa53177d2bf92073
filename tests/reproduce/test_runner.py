"""The runner's scheduling and result files, with a stub experiment."""

import json
import shutil
from dataclasses import dataclass

from reproduce.common import runner
from reproduce.common.report import ReportTable, compute_mean_interval, write_csv
from reproduce.common.results import ResultError, get_run_path, read_runs_by_settings

import numpy as np
import pytest
from scipy import stats


@dataclass(frozen=True)
class StubExperiment:
    label: str
    widths: tuple[int, ...] = (1, 2)
    steps: int = 1
    batch_size: int = 1

    def run(self, seed, checkpoint_path, callbacks):
        TRAINED_RUNS.append((self.label, seed))
        callbacks[0].on_train_batch_end(0)
        return {"scores": {"error": seed / 10}}


CONFIGURATIONS, TRAINED_RUNS = [StubExperiment("a"), StubExperiment("b")], []


def run_stubs(directory, seeds=(0, 1), configurations=CONFIGURATIONS, **options):
    TRAINED_RUNS.clear()
    runner.train_missing_runs(
        configurations, seeds, directory, lambda settings, hardware: settings, **options
    )
    return list(TRAINED_RUNS)


def read_seeds(directory):
    return {
        settings: sorted(runs)
        for settings, runs in read_runs_by_settings(directory, StubExperiment).items()
    }


def test_repeated_command_trains_only_missing_runs(tmp_path):
    assert run_stubs(tmp_path) == [("a", 0), ("b", 0), ("a", 1), ("b", 1)]
    assert run_stubs(tmp_path) == []
    assert run_stubs(tmp_path, range(3)) == [("a", 2), ("b", 2)]
    assert read_seeds(tmp_path) == {settings: [0, 1, 2] for settings in CONFIGURATIONS}


def test_different_settings_are_stored_separately(tmp_path):
    run_stubs(tmp_path)
    assert run_stubs(tmp_path, [0], [StubExperiment("a", (1, 3))]) == [("a", 0)]
    assert len(read_seeds(tmp_path)) == 3


def test_shards_partition_runs_and_directories_merge(tmp_path):
    shards = [run_stubs(tmp_path / str(index), range(4), shard=(index, 3)) for index in range(3)]
    assert [len(shard) for shard in shards] == [3, 3, 2]
    shutil.copytree(tmp_path / "0", tmp_path / "copy")
    assert read_seeds(tmp_path) == {settings: [0, 1, 2, 3] for settings in CONFIGURATIONS}
    assert run_stubs(tmp_path, range(4)) == []


@pytest.mark.parametrize(
    "corrupt_text",
    [
        lambda text: text[:40],
        lambda text: "[1, 2]",
        lambda text: text.replace('"version": 2', '"version": 99'),
        lambda text: text.replace('"error": 0.0', '"error": NaN'),
        lambda text: text.replace('"error": 0.0', '"error": "low"'),
        lambda text: text.replace('"widths"', '"heights"'),
    ],
)
def test_invalid_file_is_skipped_and_not_overwritten(corrupt_text, tmp_path, capsys):
    run_stubs(tmp_path)
    path = get_run_path(tmp_path, CONFIGURATIONS[0], 0)
    path.write_text(corrupted_text := corrupt_text(path.read_text()))

    assert read_seeds(tmp_path)[CONFIGURATIONS[0]] == [1]
    assert path.name in capsys.readouterr().err
    with pytest.raises(ResultError, match=path.name):
        run_stubs(tmp_path)
    assert path.read_text() == corrupted_text


def test_result_records_environment(tmp_path):
    run_stubs(tmp_path)
    environment = json.loads(get_run_path(tmp_path, CONFIGURATIONS[0], 0).read_text())[
        "environment"
    ]
    assert {"keras", "numpy"} <= environment["versions"].keys()
    assert environment["hardware"]
    assert environment["commit"]


def test_mean_interval_matches_paired_t_test():
    errors, baseline_errors = np.array([0.3, 0.28, 0.35, 0.4]), np.array([0.45, 0.5, 0.41, 0.52])
    expected = tuple(stats.ttest_rel(errors, baseline_errors).confidence_interval())
    assert compute_mean_interval(errors - baseline_errors) == pytest.approx(expected)
    assert compute_mean_interval([0.1]) is None


def test_deadline_interrupts_run_and_keeps_run_counts_balanced(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner.time, "monotonic", lambda: len(TRAINED_RUNS))
    assert run_stubs(tmp_path, range(4), deadline=3.5) == [("a", 0), ("b", 0), ("a", 1), ("b", 1)]
    assert read_seeds(tmp_path) == {CONFIGURATIONS[0]: [0, 1], CONFIGURATIONS[1]: [0]}
    assert "5 runs left" in capsys.readouterr().out
    assert run_stubs(tmp_path, range(2)) == [("b", 1)]


def test_table_escapes_markup_and_formulas(tmp_path, capsys):
    table = ReportTable("", ["name"], [["a|b <i> [bold]c"]])
    table.show()
    assert "[bold]c" in capsys.readouterr().out
    assert r"| a\|b \<i> \[bold]c |" in str(table)
    write_csv(tmp_path / "table.csv", [{"name": "=1+1"}])
    assert (tmp_path / "table.csv").read_text() == "name\n'=1+1\n"
