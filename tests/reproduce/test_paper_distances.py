"""The measurement of mean(D) in the paper's networks."""

import json
from dataclasses import replace

from reproduce import measure_paper_damping
from reproduce.common.results import get_run_path, write_run
from reproduce.paper import table2
from reproduce.paper.distances import measure_min_distances

import keras
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kf_keras as kf


def test_recorded_distances_match_pairwise_distances(monkeypatch, tmp_path):
    # One step on all 100 images, so the batch is known. Layer 3 starts below the threshold.
    settings = table2.make_configuration(table2.PRESETS["smoke"], "kf36", augment=False)
    settings = replace(settings, train_size=100, balanced=False, epochs=3)
    write_run(tmp_path, settings, 0, {"scores": {"test_error": 1.0}})
    expected = {}

    def compute_expected_and_measure(experiment, seed, max_step_count):
        experiment.reset_variables(seed)
        network = kf.strip(experiment.model)
        outputs = {name: network.get_layer(name).output for name in ("layer3", "layer6")}
        outputs = keras.Model(network.input, outputs)(experiment.train.images, training=True)
        for name, output in outputs.items():
            values = keras.ops.convert_to_numpy(output).astype(np.float64)
            features = values.reshape(len(values), -1, values.shape[-1]).mean(axis=1)
            expected[name] = cdist(features, features, "sqeuclidean").mean()
        return measure_min_distances(experiment, seed, max_step_count)

    monkeypatch.setattr(
        measure_paper_damping, "measure_min_distances", compute_expected_and_measure
    )
    monkeypatch.setattr(measure_paper_damping, "select_fastest_precision", lambda **_: "float32")
    run_path, output_directory = get_run_path(tmp_path, settings, 0), tmp_path / "damping"
    measure_paper_damping.main([str(run_path), "--out", str(output_directory)])

    name = run_path.name.removesuffix("-seed0.json")
    record = json.loads((output_directory / f"{name}.json").read_text())["configurations"][name]
    assert record["epoch_minima"] == {
        layer: [pytest.approx(distance, rel=1e-3)] for layer, distance in expected.items()
    }
    assert record["min_mean_distance"] == pytest.approx(min(expected.values()), rel=1e-3)
    assert (record["measured_steps"], record["total_steps"]) == (1, 3)
