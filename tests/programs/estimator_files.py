"""Writes tests/fixtures/estimator-format-1, from the estimators that release 0.6.0 pickled.

Run it with `python -m`, and with the output directory as its argument. The outputs of these
estimators are those in tests/fixtures/release-0.6.0/estimator_outputs.npz.
"""

import sys
from pathlib import Path

import joblib

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "release-0.6.0"


def write_fixtures(output_directory):
    paths = sorted(RELEASE_DIRECTORY.glob("*.pickle"))
    estimators = {path.stem: joblib.load(path) for path in paths}
    for name, estimator in estimators.items():
        estimator.save(output_directory / f"{name}.npz")
    joblib.dump(estimators, output_directory / "estimators.joblib", compress=3)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
