"""Files from before schemas had types give the results that their own code recorded."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kf_keras.cli.main import main
from kf_keras.kernel_methods import load_estimator
from kf_keras.two_sample import NPLM

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "untyped-schema"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
REFERENCE = pd.read_parquet(FIXTURE_DIRECTORY / "reference.parquet")
DATA = pd.read_parquet(FIXTURE_DIRECTORY / "data.parquet")
DATA["rate"] = DATA["rate"].astype(float).round(3)


def test_version_4_calibration_gives_recorded_result_also_after_saving_again(tmp_path):
    nplm = NPLM.load(FIXTURE_DIRECTORY / "frame.json", REFERENCE)
    nplm.save(tmp_path / "copy.json")
    unpickled_nplm = pickle.loads((FIXTURE_DIRECTORY / "nplm.pickle").read_bytes())
    for test in nplm, NPLM.load(tmp_path / "copy.json", REFERENCE), unpickled_nplm:
        result = test.test(DATA)
        assert result.p_value == EXPECTED["frame"]["p_value"]
        np.testing.assert_allclose(result.statistics, EXPECTED["frame"]["statistics"], rtol=1e-8)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_command_gives_recorded_result_with_version_4_calibration(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURE_DIRECTORY)
    arguments = f"test reference.{suffix} data.{suffix} --calibration {suffix}.json --level 0.05"
    assert main([*arguments.split(), "--json", str(tmp_path / "out.json")]) == 0
    actual = json.loads((tmp_path / "out.json").read_text())["files"][f"data.{suffix}"]
    assert (actual["p_value"], actual["findings"]) == (EXPECTED[suffix]["p_value"], [])


@pytest.mark.parametrize("class_name", ["KFRegressor", "KFClassifier"])
def test_version_1_estimator_gives_recorded_predictions(class_name, tmp_path):
    model = load_estimator(FIXTURE_DIRECTORY / f"{class_name}.npz")
    model.save(tmp_path / "copy.npz")
    for copy in model, load_estimator(tmp_path / "copy.npz"), pickle.loads(pickle.dumps(model)):
        is_regressor = class_name == "KFRegressor"
        actual = copy.predict(DATA) if is_regressor else copy.predict_proba(DATA)[:, 1]
        np.testing.assert_allclose(actual, EXPECTED[class_name], rtol=1e-9)
