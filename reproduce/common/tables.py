"""The real tabular datasets, split into training and test rows."""

from typing import Any

import numpy as np
import pandas as pd

from kf_keras import data

_DATASETS_WITH_FLOAT_LABELS = ("higgs_sample", "phoneme")


def load_table_split(name: str, max_rows: int | None, seed: int, data_dir: str | None) -> list[Any]:
    """Load the table `name`, and split it at random into x_train, x_test, y_train and y_test.

    The test set has a fifth of the rows, up to 5,000, and the training set at most `max_rows`.
    Class labels are converted to integers.
    """
    x = pd.DataFrame(data.load_columns(name, data_dir))
    y = x.pop("label" if name == "higgs_sample" else x.columns[-1])
    if name in _DATASETS_WITH_FLOAT_LABELS or y.dtype.kind != "f":
        y = pd.Series(pd.factorize(y, sort=True)[0])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    test_indices, train_indices = np.split(
        np.random.default_rng(seed).permutation(len(x)), [min(len(x) // 5, 5000)]
    )
    train_indices = train_indices[:max_rows]
    return [
        x.iloc[train_indices],
        x.iloc[test_indices],
        y.to_numpy()[train_indices],
        y.to_numpy()[test_indices],
    ]
