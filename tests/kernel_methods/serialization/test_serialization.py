"""Estimator files and pickles: round trips, fixtures, renamed sources and invalid input."""

import io
import json
import pickle
import pickletools
import re
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from kf_keras import kernel_methods
from kf_keras.kernel_methods import load_estimator
from kf_keras.kernel_methods.serialization import stored_state
from kf_keras.kernels import Gaussian
from kf_keras.two_sample import NPLM
from tests.programs import stored_estimators
from tests.programs.stored_estimators import LABELS, X_NEW, X, Y, compute_outputs
from tests.renamed_package import run_with_renamed_package

ROOT = Path(__file__).parents[3]
RELEASE_DIRECTORY = ROOT / "tests" / "fixtures" / "release-0.6.0"
VERSION_1_DIRECTORY = ROOT / "tests" / "fixtures" / "estimator-format-1"
CLASS_NAMES = [
    name
    for name, member in vars(kernel_methods).items()
    if isinstance(member, type) and issubclass(member, BaseEstimator)
]


class RidgeSubclass(kernel_methods.KernelRidge):
    pass


class KernelSubclass(Gaussian):
    pass


def load_released_pickle(name):
    return pickle.loads((RELEASE_DIRECTORY / f"{name}.pickle").read_bytes())


def assert_released_outputs(name, estimator):
    actual = compute_outputs(name, estimator)
    with np.load(RELEASE_DIRECTORY / "estimator_outputs.npz") as outputs:
        expected = {key: outputs[key] for key in outputs if key.startswith(f"{name}.")}
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], values, rtol=1e-7, atol=1e-9, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], values, strict=True, err_msg=key)


def assert_all_fixtures_load():
    for name in CLASS_NAMES:
        assert_released_outputs(name, load_released_pickle(name))
        assert_released_outputs(name, load_estimator(VERSION_1_DIRECTORY / f"{name}.npz"))
    for name, estimator in joblib.load(VERSION_1_DIRECTORY / "estimators.joblib").items():
        assert_released_outputs(name, estimator)
    for name in ("pipeline", "tabular_pipeline"):
        assert_released_outputs(name, joblib.load(RELEASE_DIRECTORY / f"{name}.joblib"))


def save_and_load(estimator, directory):
    estimator.save(directory / "model.npz")
    return load_estimator(str(directory / "model.npz"))


def rewrite_archive(path, edit_document=None, replaced_members=()):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if edit_document:
        document = json.loads(members["estimator.json"])
        edit_document(document)
        members["estimator.json"] = json.dumps(document)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | dict(replaced_members)).items():
            archive.writestr(name, content)


@pytest.fixture
def saved_path(tmp_path):
    load_released_pickle("Falkon").save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


@pytest.fixture(scope="module")
def fitted_estimators():
    return stored_estimators.fit_estimators()


@pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_fixtures_load_with_expected_outputs():
    assert len(CLASS_NAMES) == 9
    assert_all_fixtures_load()
    memory_mapped_pipeline = joblib.load(RELEASE_DIRECTORY / "pipeline.joblib", mmap_mode="r")
    assert_released_outputs("pipeline", memory_mapped_pipeline)


def test_released_calibration_with_nuisances_reproduces_result():
    path, reference = RELEASE_DIRECTORY / "calibration.json", stored_estimators.REFERENCE
    nplm = NPLM.load(path, reference, None, stored_estimators.NUISANCES)
    expected = np.load(RELEASE_DIRECTORY / "calibration_outputs.npy")
    np.testing.assert_allclose(stored_estimators.compute_test_outputs(nplm), expected, rtol=1e-4)


def test_fixtures_load_after_private_names_are_renamed(tmp_path):
    class_names = "|".join(
        record_class.__name__ for record_class in stored_state._RECORD_CLASSES.values()
    )
    name_pattern = (
        rf"\b({class_names}|kernel_flow|solvers|tabular"
        r"|_schema|_basis|_permutation_importance|_calibration|_origin|_has_1d_targets|basis_"
        # A string before a colon is a stored key, which a refactoring must not change.
        r'|lower_edges|output_indices|warp_slopes|n_held_out|log_scale)\b(?!":)'
        r"|(?<=kernel_methods[./])(falkon|direct|nonparametric_flow)\b"
    )
    program = f"""
import pickle
regressor = pickle.load(open({str(RELEASE_DIRECTORY / "KFRegressor.pickle")!r}, "rb"))
assert ".tabular_renamed." in type(regressor).__module__
from tests.kernel_methods.serialization.test_serialization import assert_all_fixtures_load
assert_all_fixtures_load()
"""
    run_with_renamed_package(program, name_pattern, tmp_path)


@pytest.mark.backends
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_file_and_pickle_restore_every_attribute(name, fitted_estimators, tmp_path):
    estimator = fitted_estimators[name]
    expected = compute_outputs(name, estimator)
    for restored in (save_and_load(estimator, tmp_path), pickle.loads(pickle.dumps(estimator))):
        assert type(restored) is type(estimator)
        assert (
            vars(restored).keys()
            == vars(estimator).keys()
            == vars(load_released_pickle(name)).keys()
        )
        assert re.sub("0x\\w+", "", repr(restored)) == re.sub("0x\\w+", "", repr(estimator))
        for key, actual in compute_outputs(name, restored).items():
            np.testing.assert_array_equal(actual, expected[key], strict=True, err_msg=key)


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_pickle_contains_only_public_names(name):
    estimator = load_released_pickle(name)
    compute_outputs(name, estimator)  # fills the caches
    operations = pickletools.genops(pickle.dumps(estimator))
    strings = {argument for _, argument, _ in operations if isinstance(argument, str)}
    package_modules = {string for string in strings if string.startswith("kf_keras.")}
    assert package_modules == {"kf_keras.kernel_methods", "kf_keras.kernels"}
    # The pickle of an array or a generator refers to private functions of NumPy.
    numpy_name_pattern = r"_reconstruct|_frombuffer|__\w+_ctor|__pyx\w+"
    private_names = {string for string in strings if string.startswith("_")}
    assert all(re.fullmatch(numpy_name_pattern, string) for string in private_names)


@pytest.mark.parametrize(
    "labels",
    [
        Y > 0,
        np.where(Y > 0, 2**40, -7),
        np.where(Y > 0, 1.0, 3.0),
        np.where(Y > 0, "größer", "007"),
        pd.Series(LABELS, dtype="category"),
    ],
    ids=["bool", "int", "float", "unicode", "object"],
)
def test_file_preserves_values_and_dtype_of_class_labels(labels, tmp_path):
    estimator = kernel_methods.LogisticFalkon(Gaussian(1.0), penalty=1e-6).fit(X, labels)
    predictions = save_and_load(estimator, tmp_path).predict(X)
    np.testing.assert_array_equal(predictions, np.asarray(labels), strict=True)


def test_file_preserves_column_names_and_output_container(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    ridge = kernel_methods.NystromRidge(Gaussian(1.0), centers=frame[:5], penalty=np.float32(0.5))
    loaded = save_and_load(ridge.fit(frame, Y), tmp_path)
    np.testing.assert_allclose(clone(loaded).fit(frame, Y).coef_, ridge.coef_, rtol=1e-10)
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(frame[["b", "a", "c"]])

    regressor = save_and_load(
        load_released_pickle("KFRegressor").set_output(transform="polars"), tmp_path
    )
    assert isinstance(regressor.transform(stored_estimators.TABLE_NEW), pl.DataFrame)


@pytest.mark.parametrize(
    "random_state",
    [np.random.RandomState(0), np.random.default_rng(0), np.random.Generator(np.random.Philox(0))],
)
def test_file_preserves_random_generator_state(random_state, tmp_path):
    parameters = {"n_features": 4, "penalty": 1.0, "random_state": random_state}
    estimator = kernel_methods.RandomFeaturesRidge(Gaussian(1.0), **parameters).fit(X, Y)
    random_state.normal()  # leaves a cached variate in a RandomState
    loaded = save_and_load(estimator, tmp_path).random_state
    assert type(loaded) is type(random_state)
    np.testing.assert_array_equal(loaded.normal(size=3), random_state.normal(size=3))


def test_pickle_preserves_subclasses_and_added_attributes():
    estimator = RidgeSubclass(KernelSubclass(1.0), penalty=0.1).fit(X, Y)
    estimator.note = {"owner": estimator}
    restored = pickle.loads(pickle.dumps(estimator))
    assert (type(restored), type(restored.kernel_)) == (RidgeSubclass, KernelSubclass)
    assert restored.note["owner"] is restored
    np.testing.assert_array_equal(restored.predict(X_NEW), estimator.predict(X_NEW))
    assert vars(pickle.loads(pickle.dumps(kernel_methods.Falkon(tol=-1)))) == vars(
        kernel_methods.Falkon(tol=-1)
    )


def test_failed_save_leaves_existing_file_unchanged(saved_path, monkeypatch):
    expected_content = saved_path.read_bytes()
    failures = [
        (kernel_methods.KFRegressor(), NotFittedError, "Call `fit`"),
        (RidgeSubclass(penalty=0.1).fit(X, Y), TypeError, "use pickle.*RidgeSubclass"),
        (
            kernel_methods.KernelRidge(KernelSubclass(1.0), penalty=0.1).fit(X, Y),
            ValueError,
            "KernelSubclass",
        ),
        (
            load_released_pickle("KernelFlow").set_params(regressor=Ridge()),
            TypeError,
            "Received: Ridge",
        ),
        (load_released_pickle("KernelRidge"), OSError, "No space left"),
    ]

    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    for estimator, error_type, message in failures:
        with pytest.raises(error_type, match=message):
            estimator.save(saved_path)
    assert list(saved_path.parent.iterdir()) == [saved_path]
    assert saved_path.read_bytes() == expected_content


def test_load_rejects_truncated_or_corrupted_file(saved_path):
    content = saved_path.read_bytes()
    index = content.index(load_estimator(saved_path).intercept_.tobytes())
    flipped_content = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
    for invalid_content in (
        flipped_content,
        *(content[:size] for size in (0, 3, 100, len(content) // 2, -1)),
    ):
        saved_path.write_bytes(invalid_content)
        with pytest.raises(ValueError, match=r"model\.npz is truncated or corrupted"):
            load_estimator(saved_path)


@pytest.mark.parametrize(
    "filename", ["Falkon.pickle", "calibration.json", "estimator_outputs.npz", "to_keras.keras"]
)
def test_load_rejects_other_file_formats(filename):
    with pytest.raises(ValueError, match=f"{filename} is not an estimator file"):
        load_estimator(RELEASE_DIRECTORY / filename)


def test_load_rejects_newer_format_version(saved_path, monkeypatch):
    estimator = load_estimator(saved_path)
    with monkeypatch.context() as patch:
        patch.setattr(stored_state, "FORMAT_VERSION", 99)
        estimator.save(saved_path)
        pickled = pickle.dumps(estimator)
    for load_stored in (lambda: load_estimator(saved_path), lambda: pickle.loads(pickled)):
        with pytest.raises(ValueError, match=r"version 99, which is newer.*Upgrade kf-keras"):
            load_stored()


@pytest.mark.parametrize(
    "edit_estimator",
    [
        lambda content: content.update({"class": "as_layer"}),
        lambda content: content["parameters"].update(unknown=1),
        lambda content: content["parameters"].update(tol={"$type": "eval", "value": "1"}),
        lambda content: content["fitted"].update(predict=1),
        lambda content: content["fitted"].pop("intercept"),
        lambda content: content["fitted"]["basis"].pop("origin"),
        lambda content: content["fitted"]["intercept"].update(value="absent"),
    ],
    ids=["class", "parameter", "type", "extra_field", "missing_field", "record", "array"],
)
def test_load_rejects_invalid_estimator_content(edit_estimator, saved_path):
    rewrite_archive(saved_path, lambda document: edit_estimator(document["estimator"]["value"]))
    with pytest.raises(ValueError, match="is corrupted: its estimator is invalid"):
        load_estimator(saved_path)


def test_load_does_not_unpickle_object_arrays(saved_path):
    marker_path = saved_path.with_name("unpickled")

    class MarkerFileCreator:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    np.save(buffer := io.BytesIO(), np.array([MarkerFileCreator()]), allow_pickle=True)
    rewrite_archive(saved_path, replaced_members={"array_0.npy": buffer.getvalue()})
    with pytest.raises(ValueError, match="allow_pickle"):
        load_estimator(saved_path)
    assert not marker_path.exists()
