"""Only training imports Keras, and Keras's registry has every class of the package."""

import importlib
import json
import pkgutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import kf_keras
from kf_keras.keras_utils import registry
from kf_keras.solvers import devices
from tests.support import require_backend

ROOT = Path(__file__).parent.parent
FIXTURE_DIRECTORY = ROOT / "tests" / "fixtures" / "release-0.6.0"

NUMPY_PROGRAM = """
import contextlib, json, pickle, sys
from pathlib import Path

fixture_directory, output_directory = map(Path, sys.argv[1:])
imported = {}

def record_imports(stage):
    names = ("numpy", "scipy.stats", "keras", "tensorflow", "jax", "torch")
    imported[stage] = [name for name in names if name in sys.modules]

from kf_keras.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--version"])
record_imports("version")

import numpy as np
from kf_keras import kernel_methods
x = np.random.default_rng(0).normal(size=(2500, 2))
table = {"size": x[:, 0], "age": x[:, 1], "city": ["Oslo"] * len(x)}
pickle.loads((fixture_directory / "KFRegressor.pickle").read_bytes()).save(output_directory / "r")
kernel_methods.load_estimator(output_directory / "r").predict(table)
record_imports("prediction")

np.save(output_directory / "reference.npy", x[:600])
np.save(output_directory / "data.npy", x[600:700] + 2)
arguments = ["test", *(str(output_directory / name) for name in ("reference.npy", "data.npy"))]
assert main([*arguments, "--toys", "20", "--level", "0.05"]) == 3  # the samples differ
import kf_keras
from kf_keras.solvers import devices
devices._GPU_DRIVER_PATHS, sys.platform = (), "linux"
kf_keras.data.load_table, kf_keras.data.load("mnist_sample", "test", size=10)
kf_keras.kernels.Matern(1.0)(x[:3], x[:3], np)
falkon = kernel_methods.Falkon(kf_keras.kernels.Laplacian(1.0), penalty=1e-3).fit(x, x[:, 0])
falkon.predict(x)
kernel_methods.KernelRidge().fit(x[:50], x[:50, 0])
for name in ("KernelFlow", "NonparametricKernelFlow"):
    pickle.loads((fixture_directory / f"{name}.pickle").read_bytes()).transform(np.ones((1, 3)))
record_imports("solvers")
print(json.dumps(imported))
"""


def test_numpy_workflows_import_no_backend(tmp_path):
    command = [sys.executable, "-c", NUMPY_PROGRAM, FIXTURE_DIRECTORY, tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    imported = json.loads(process.stdout.splitlines()[-1])
    assert imported["version"] == []
    assert imported["prediction"] == ["numpy"]
    assert set(imported["solvers"]) <= {"numpy", "scipy.stats"}


def test_registry_table_lists_every_registered_class():
    import keras

    for module in pkgutil.walk_packages(kf_keras.__path__, "kf_keras."):
        importlib.import_module(module.name)
    registered = {
        name: registered_class.__module__
        for name, registered_class in keras.saving.get_custom_objects().items()
        if name.startswith("kf_keras>")
    }
    assert registered == {
        f"kf_keras>{name}": module for name, module in registry.CLASS_MODULES.items()
    }


@pytest.mark.commands
@require_backend("tensorflow")
def test_startup_benchmark_measures_each_command_in_a_fresh_process(tmp_path):
    from benchmarks import startup

    startup.main(["--preset", "smoke", "--out", str(tmp_path)])
    medians = json.loads((tmp_path / "startup.json").read_text())["medians"]["current"]
    assert medians.keys() == {"version", "stored_calibration", "load_and_predict"}
    # This process has imported a backend, which alone takes more than 400 MB.
    assert all(10 < usage["peak_megabytes"] < 300 for usage in medians.values())


@pytest.mark.parametrize(
    ("platform", "has_driver", "expected"),
    [("linux", False, False), ("linux", True, True), ("darwin", False, True)],
)
def test_backend_is_queried_if_gpu_may_exist(platform, has_driver, expected, monkeypatch, tmp_path):
    backend = importlib.import_module("kf_keras.backend")
    monkeypatch.setattr(backend, "has_gpu", lambda: True)
    assert devices.has_accelerator()  # always queried once Keras is imported

    driver_path = tmp_path if has_driver else tmp_path / "absent"
    monkeypatch.setattr(devices, "_GPU_DRIVER_PATHS", (driver_path,))
    monkeypatch.setattr(devices, "sys", types.SimpleNamespace(platform=platform, modules={}))
    assert devices.has_accelerator() is expected
