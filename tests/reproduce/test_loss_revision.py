"""Runs with different KF losses are never pooled, and released result files load."""

import hashlib
import json
import shutil
from dataclasses import replace

from reproduce.common import damping
from reproduce.common import method as method_module
from reproduce.common.provenance import RESULTS
from reproduce.common.results import (
    get_run_path,
    read_run,
    serialize_settings,
    write_run,
)
from reproduce.paper import table2
from reproduce.paper.error_tables import make_error_table
from reproduce.paper.settings import Settings
from reproduce.regularizers.methods import DENSE, NO_REGULARIZER, make_kf_method

import numpy as np
import pytest

import kf_keras as kf
from kf_keras.regularization import gradient_bound
from tests.programs import released_files
from tests.support import (
    FIXTURES,
    build_mlp,
    compile_model,
    flatten_weights,
    make_blobs,
    require_backend,
    to_numpy,
)


@pytest.mark.parametrize(("name", "error"), [("0.1", 1.15), ("0.1.1", 91.5), ("0.2", 89.5)])
def test_released_result_file_loads_completely(name, error):
    run = read_run(FIXTURES / f"result-{name}.json", Settings)
    stored = json.loads((FIXTURES / f"result-{name}.json").read_text())
    actual_settings = json.loads(json.dumps(serialize_settings(run.settings)))
    if stored["version"] == 1:
        del actual_settings["method"]["loss_constants"]
    assert (actual_settings, run.record, run.scores["test_error"]) == (
        stored["settings"],
        stored,
        error,
    )
    assert run.settings.method.has_outdated_loss


@pytest.mark.parametrize("name", ["0.1.1", "0.2"])
@pytest.mark.parametrize(
    ("min_distances", "has_current_loss"),
    [([1.0], True), ([0.99], False), ([5.0, 0.5], False), ([], False)],
)
def test_revision_1_run_has_current_loss_only_if_measured_undamped(
    name, min_distances, has_current_loss, monkeypatch
):
    path = FIXTURES / f"result-{name}.json"
    stored_settings = json.loads(path.read_text())["settings"]
    digest = hashlib.sha256(json.dumps(stored_settings).encode()).hexdigest()[:8]
    measurements = {"other-00000000": {"min_mean_distance": 9.0}} | {
        f"label{index}-{digest}": {"min_mean_distance": distance}
        for index, distance in enumerate(min_distances)
    }
    monkeypatch.setattr(damping, "read_distance_measurements", lambda: measurements)
    settings = read_run(path, Settings).settings
    assert settings.method.has_outdated_loss != has_current_loss
    if name == "0.1.1":
        new_settings = table2.make_configuration(table2.PRESETS["smoke"], "kf6", augment=False)
        assert (settings == new_settings) == has_current_loss


def test_loss_constant_changes_only_keys_of_kf_runs(monkeypatch, tmp_path):
    def get_paths():
        settings = table2.PRESETS["paper"]
        methods = replace(settings.method), replace(settings.method, kf_weights=(("layer6", 1.0),))
        return [get_run_path(tmp_path, replace(settings, method=method), 0) for method in methods]

    original_paths = get_paths()
    monkeypatch.setattr(
        method_module,
        "CURRENT_LOSS_CONSTANTS",
        (*method_module.CURRENT_LOSS_CONSTANTS[:-1], ("whole_up_to", 2)),
    )
    assert [old == new for old, new in zip(original_paths, get_paths(), strict=True)] == [
        True,
        False,
    ]
    assert NO_REGULARIZER.loss_constants == () != make_kf_method(DENSE).loss_constants


def test_runs_with_outdated_loss_are_not_pooled(tmp_path):
    for name in ("bn-40055d40", "kf6-a906f1fe", "kf36-7a7c1a73"):  # from commit a154c2a
        shutil.copy(RESULTS / "table2" / f"mnist-{name}-seed0.json", tmp_path)
    paper = replace(table2.PRESETS["paper"], precision="mixed_bfloat16")
    for method in ("bn", "kf6"):
        outcome = {"scores": {"test_error": 0.4}, "not_run": {}}
        write_run(tmp_path, table2.make_configuration(paper, method, False), 1, outcome)

    recipes = table2.TABLE.read_recipes(tmp_path)
    first, second = (
        make_error_table(table2.TABLE, recipes[name])[0] for name in ("paper", "paper/2")
    )
    original = [row[1] for row in first.rows]
    assert original == ["0.460 ± 0.085 (n=2)", "not run", "not run", "0.400 (n=1)", "0.290 (n=1) †"]
    assert second.rows[3][1] == "0.320 (n=1) †"
    assert any(note.startswith("†") and "a154c2a" in note for note in first.notes)


def test_preset_name_selects_latest_loss_unless_variants_are_current(tmp_path):
    def write_variant(loss_constants=(), **changes):
        settings = table2.make_configuration(table2.PRESETS["cpu"], "kf6", augment=False)
        method = replace(settings.method, loss_constants=loss_constants)
        settings = replace(settings, method=method, **changes)
        write_run(tmp_path, settings, 0, {"scores": {"test_error": 1.0}})
        return settings

    def read_settings_by_name():
        recipes = table2.TABLE.read_recipes(tmp_path)
        return {name: next(iter(recipe)) for name, recipe in recipes.items()}

    oldest, older = write_variant((("commit", "a154c2a"),)), write_variant((("revision", 1),))
    assert read_settings_by_name() == {"cpu": older, "cpu/2": oldest}
    current = write_variant()
    assert read_settings_by_name() == {"cpu": current, "cpu/2": older, "cpu/3": oldest}
    write_variant(epochs=3)
    assert list(read_settings_by_name()) == ["cpu/1", "cpu/2", "cpu/3", "cpu/4"]


REVISION_1_VALUES = {
    ("l2", 1.0): [0.72737, 0.20448],
    ("l2", 0.1): [1.0067, 0.12863],
    ("l2", 0.01): [1.0265, 0.0026911],
    ("literal", 1.0): [8.8946, 0.84006],
    ("literal", 0.1): [7.9186, 0.43856],
}
PINNED_VALUES = {1: REVISION_1_VALUES, 2: REVISION_1_VALUES | {("l2", 0.01): [1.0265, 0.0027435]}}
"""The KF error and the norm of one weight update, by revision, objective and weight scale."""


@require_backend("tensorflow")  # each backend draws its own split
@pytest.mark.parametrize(("objective", "scale"), REVISION_1_VALUES)
def test_loss_values_match_pinned_revision(objective, scale):
    network, rng, (x, y) = build_mlp(), np.random.default_rng(0), make_blobs()
    network.set_weights([scale * rng.normal(size=weight.shape) for weight in network.weights])
    mean_distance = 2 * to_numpy(network.get_layer("hidden")(x)).var(axis=0).sum()
    assert (mean_distance >= 1) == (scale == 1)
    model = compile_model(kf.regularize(network, objective=objective))
    initial_weights = flatten_weights(network)
    logs = model.train_on_batch(x, y, return_dict=True)
    actual = [logs["kf_error"], float(np.linalg.norm(flatten_weights(model) - initial_weights))]
    expected = pytest.approx(PINNED_VALUES[method_module.LOSS_REVISION][objective, scale], rel=1e-3)
    assert actual == expected, "If the loss was meant to change, increment `LOSS_REVISION`."
    if mean_distance >= 1:  # `reproduce.common.damping` keeps such runs of revision 1 in use.
        assert actual == pytest.approx(REVISION_1_VALUES[objective, scale], rel=1e-4)


@require_backend("tensorflow")
@pytest.mark.parametrize("name", released_files.PAPER_NETWORKS)
def test_paper_network_step_matches_release_0_1_1_without_gradient_bound(name, monkeypatch):
    def compute_revision_1_factor(squared_norms, channel):
        return channel[0], squared_norms**0.5

    if name == "cnn":  # Only its layer 3 has a mean(D) below 1.
        monkeypatch.setattr(gradient_bound, "_compute_factor", compute_revision_1_factor)
    logs, update = released_files.run_paper_train_step(name)
    with np.load(FIXTURES / "release-0.1.1" / "expected.npz") as expected:
        np.testing.assert_allclose(logs, expected[f"{name}_logs"], rtol=1e-4)
        relative_error = np.linalg.norm(update - expected[f"{name}_moved"]) / np.linalg.norm(update)
    assert relative_error < 1e-3
