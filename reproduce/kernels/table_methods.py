"""The methods of the benchmark on real tables: the learned-kernel estimators and the baselines."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from reproduce.kernels.problems import KF_METHOD_NAME

import joblib
import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.model_selection import train_test_split

from kf_keras import kernel_methods


class TableMethod(NamedTuple):
    """A supervised method for tables.

    Attributes:
        module_name: The module that must be installed.
        fit_model: Takes a data frame and targets of shape (n_rows,), and returns a fitted
            estimator: a regressor for floating-point targets, and otherwise a classifier.
    """

    module_name: str
    fit_model: Callable[[pd.DataFrame, np.ndarray], Any]


def _make_estimator(module: Any, class_prefix: str, y: np.ndarray, **options: Any) -> Any:
    """Instantiate `<class_prefix>Regressor` if `y` is floating-point, else `...Classifier`."""
    class_suffix = "Regressor" if y.dtype.kind == "f" else "Classifier"
    return getattr(module, class_prefix + class_suffix)(random_state=0, **options)


def _fit_with_defaults(module: Any, class_prefix: str, x: pd.DataFrame, y: np.ndarray) -> Any:
    return _make_estimator(module, class_prefix, y).fit(x, y)


def _fit_catboost(x: pd.DataFrame, y: np.ndarray) -> Any:
    model = _make_estimator(
        importlib.import_module("catboost"),
        "CatBoost",
        y,
        cat_features=list(x.select_dtypes("category")),
        verbose=0,
        allow_writing_files=False,
        thread_count=joblib.cpu_count(),
    )
    return model.fit(x, y)


def _fit_lightgbm(x: pd.DataFrame, y: np.ndarray) -> Any:
    """Fit LightGBM with early stopping on 20% of the rows."""
    lightgbm = importlib.import_module("lightgbm")
    x, x_validation, y, y_validation = train_test_split(x, y, test_size=0.2, random_state=0)
    model = _make_estimator(
        lightgbm, "LGBM", y, n_estimators=5000, verbose=-1, n_jobs=joblib.cpu_count()
    )
    early_stopping = lightgbm.early_stopping(50, verbose=False)
    return model.fit(x, y, eval_set=[(x_validation, y_validation)], callbacks=[early_stopping])


def _fit_pytabkit(class_prefix: str, x: pd.DataFrame, y: np.ndarray) -> Any:
    pytabkit = importlib.import_module("pytabkit")
    return _make_estimator(pytabkit, class_prefix, y, n_threads=joblib.cpu_count()).fit(x, y)


METHODS = {
    KF_METHOD_NAME: TableMethod("kf_keras", partial(_fit_with_defaults, kernel_methods, "KF")),
    "CatBoost": TableMethod("catboost", _fit_catboost),
    "LightGBM": TableMethod("lightgbm", _fit_lightgbm),
    "HistGB": TableMethod("sklearn", partial(_fit_with_defaults, ensemble, "HistGradientBoosting")),
    "RealMLP": TableMethod("pytabkit", partial(_fit_pytabkit, "RealMLP_TD_")),
    "xRFM": TableMethod("xrfm", partial(_fit_pytabkit, "XRFM_D_")),
}


def preprocess_table(method_name: str, x: pd.DataFrame, x_train: pd.DataFrame) -> pd.DataFrame:
    """Convert a table to a form that a method accepts.

    Args:
        method_name: A key of `METHODS`.
        x: The table to convert.
        x_train: The training table, which determines the empty columns and the medians.

    Returns:
        `x` itself for the KF estimators. For a baseline, a copy without the empty columns, in
        which missing categorical values form a category. For RealMLP and xRFM, medians replace
        missing numbers.
    """
    if method_name == KF_METHOD_NAME:
        return x
    x = x[x_train.dropna(axis=1, how="all").columns].copy()
    for column in x.select_dtypes("category"):
        x[column] = x[column].cat.add_categories("?").fillna("?")
    if method_name in ("RealMLP", "xRFM"):
        x = x.fillna(x_train.median(numeric_only=True))
    # LightGBM rejects column names that contain special characters.
    return x.set_axis([f"x{index}" for index in range(x.shape[1])], axis=1)
