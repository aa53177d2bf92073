"""Writes the estimator pickles and the calibration of tests/fixtures/release-0.6.0.

Run this file with that release on the PYTHONPATH, and with the output directory as its argument.
The tests import the inputs and `compute_outputs` from it, so it must not import Keras.
"""

import pickle
import sys
from pathlib import Path

import joblib
import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kf_keras import kernel_methods
from kf_keras.kernels import Gaussian, Laplacian, Matern, Sinc
from kf_keras.two_sample import NPLM, Moved, Rate, Reweighted

# NumPy guarantees the stream of RandomState across versions.
X = np.random.RandomState(0).normal(size=(48, 3))
Y = np.sin(X[:, 0]) + X[:, 1] / 2
LABELS = np.array(["low", "middle", "high"])[np.digitize(Y, [-0.4, 0.4])]
TABLE = {
    "size": X[:, 0],
    "age": np.where(X[:, 2] > 1, np.nan, X[:, 1]),
    "city": np.array(["Oslo", "Rome", "007"] * 16, dtype=object),
}
X_NEW = X[:6] + 0.25
# The columns are in another order, and one category is not in the training table.
TABLE_NEW = {
    "city": np.array(["Rome", "007", "Bern", None, "Oslo", "Rome"], dtype=object),
    "size": X_NEW[:, 0],
    "age": np.r_[X_NEW[:5, 1], np.nan],
}
TABULAR_NAMES = ("KFRegressor", "KFClassifier", "tabular_pipeline")

REFERENCE = np.random.RandomState(1).normal(size=(600, 2))
SAMPLE = np.random.RandomState(2).normal([0.3, 0], size=(110, 2))
NUISANCES = {
    "rate": Rate(0.1),
    "shift": Moved(np.add(REFERENCE, [-0.2, 0]), np.add(REFERENCE, [0.2, 0])),
    "tilt": Reweighted(*np.exp(np.outer([-0.15, 0.15], REFERENCE[:, 1]))),
}


def fit_estimators():
    """Return a fitted instance of every estimator class, by class name."""
    parameters = {"penalty": 1e-3, "random_state": 0}
    flow_parameters = {"n_steps": 4, "batch_size": 12, "random_state": 0}
    two_outputs = np.c_[Y, X[:, 2]]
    regressor = kernel_methods.NystromRidge(n_centers=10, **parameters)
    estimators = [
        kernel_methods.KernelRidge(Matern([1.0, 2.0, 3.0], nu=2.5), penalty=1e-3).fit(
            X, two_outputs
        ),
        kernel_methods.RandomFeaturesRidge(Sinc(1.0), n_features=16, **parameters).fit(X, Y),
        kernel_methods.NystromRidge(Laplacian(2.0), centers=X[:8], **parameters).fit(X, Y),
        kernel_methods.Falkon(n_centers=12, random_state=np.random.RandomState(0)).fit(X, Y),
        kernel_methods.LogisticFalkon(Gaussian(2.0), n_centers=12, **parameters).fit(X, LABELS),
        kernel_methods.KernelFlow(regressor=regressor, **flow_parameters).fit(X, Y),
        kernel_methods.NonparametricKernelFlow(**flow_parameters).fit(X, LABELS),
        kernel_methods.KFRegressor(n_steps=5, n_centers=8, random_state=0).fit(TABLE, Y),
        kernel_methods.KFClassifier(n_steps=5, n_centers=8, random_state=0).fit(TABLE, LABELS),
    ]
    return {type(estimator).__name__: estimator for estimator in estimators}


def fit_meta_estimators():
    """Return fitted scikit-learn objects that contain the estimators, by name."""
    flow = kernel_methods.KernelFlow(n_steps=4, batch_size=12, random_state=0).set_output(
        transform="pandas"
    )
    falkon = kernel_methods.Falkon(Gaussian(1.0), n_centers=12, penalty=1e-3, random_state=0)
    search = GridSearchCV(falkon, {"kernel": [Gaussian(1.0), Matern(2.0)]}, cv=2)
    tabular_regressor = kernel_methods.KFRegressor(n_steps=5, n_centers=8, random_state=0)
    ridge = kernel_methods.NystromRidge(Gaussian(1.0), n_centers=6, penalty=1e-3, random_state=0)
    return {
        "pipeline": make_pipeline(StandardScaler(), flow, search).fit(X, Y),
        "tabular_pipeline": make_pipeline(tabular_regressor, ridge).fit(TABLE, Y),
    }


def compute_outputs(name, estimator):
    """Return the output of each public method and attribute, keyed by "name.member"."""
    inputs = TABLE_NEW if name in TABULAR_NAMES else X_NEW
    methods = ("predict", "predict_proba", "decision_function", "predict_interval", "transform")
    attributes = (
        *("classes_", "feature_names_in_", "n_features_in_", "feature_importances_", "coef_"),
        *("penalty_", "loss_curve_", "length_scales_", "centers_", "n_iter_", "residual_"),
    )
    outputs = {
        method: getattr(estimator, method)(inputs)
        for method in methods
        if hasattr(estimator, method)
    }
    outputs |= {
        attribute: getattr(estimator, attribute)
        for attribute in attributes
        if hasattr(estimator, attribute)
    }
    arrays = {f"{name}.{member}": np.asarray(output) for member, output in outputs.items()}
    return {
        key: array.astype(str) if array.dtype == object else array for key, array in arrays.items()
    }


def compute_test_outputs(nplm):
    """Return the statistic, the p-value and the pulls of `SAMPLE`."""
    result = nplm.test(SAMPLE)
    pulls = [tuple(result.pulls[name]) for name in NUISANCES]
    return np.r_[result.statistic, result.p_value, np.ravel(pulls)]


def write_fixtures(output_directory):
    estimators, meta_estimators = fit_estimators(), fit_meta_estimators()
    expected = {}
    for name, estimator in estimators.items():
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
    for name, estimator in meta_estimators.items():
        joblib.dump(estimator, output_directory / f"{name}.joblib")
    for name, estimator in (estimators | meta_estimators).items():
        expected |= compute_outputs(name, estimator)
    np.savez_compressed(output_directory / "estimator_outputs.npz", **expected)

    nplm = NPLM(n_centers=20, random_state=0).fit(REFERENCE, None, NUISANCES)
    nplm.calibrate(expected=100, n_toys=40).save(output_directory / "calibration.json")
    np.save(output_directory / "calibration_outputs.npy", compute_test_outputs(nplm))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
