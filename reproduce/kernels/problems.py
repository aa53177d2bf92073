"""The problems on which the kernel methods are evaluated."""

from typing import NamedTuple

import numpy as np

from kf_keras import data

DEVELOPMENT_TABLES = (
    *("kin40k", "pol", "pumadyn32nm", "elevators", "cpu_act", "protein", "concrete"),
    *("letter", "phoneme", "higgs_sample", "adult", "spambase"),
)
"""The estimators' defaults were tuned on other splits of these tables."""
HELD_OUT_TABLES = ("airfoil", "sml", "energy", "waveform", "segment", "sick", "optdigits")
"""These tables were never used for tuning."""
TABLES = (*DEVELOPMENT_TABLES, *HELD_OUT_TABLES)
KF_METHOD_NAME = "KF"


class RegressionProblem(NamedTuple):
    """A training set and a test set.

    Attributes:
        x: Training inputs of shape (n_rows, n_features).
        y: Training targets of shape (n_rows,) or (n_rows, n_targets).
        x_test: Test inputs of shape (n_test_rows, n_features).
        y_test: Test targets of shape (n_test_rows,) or (n_test_rows, n_targets).
    """

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def compute_test_mse(self, predictions: np.ndarray) -> float:
        """Compute the mean squared error on the test set.

        Args:
            predictions: Predictions for `x_test`, with the shape of `y_test`.

        Returns:
            The mean over all rows and targets.
        """
        return float(np.mean((predictions - self.y_test) ** 2))


def make_waves_problem(n_rows: int, n_test_rows: int = 20_000, seed: int = 0) -> RegressionProblem:
    """Generate a synthetic problem with 20 standard normal features.

    The target is the sum of eight plane waves, a product of two features, and noise of variance
    0.01. The target function and the test set do not depend on `n_rows`, so that errors are
    comparable across training set sizes.

    Args:
        n_rows: The number of training rows.
        n_test_rows: The number of test rows.
        seed: The seed of the target function and of all rows.

    Returns:
        The problem, with targets of shape (n_rows,).
    """
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(20, 8)) / np.sqrt(20)

    def sample_examples(size: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(size, 20))
        y = np.sin(x @ directions + np.arange(8)).sum(axis=1) / 2 + x[:, 0] * x[:, 1] / 4
        return x, y + 0.1 * rng.normal(size=size)

    test_set = sample_examples(n_test_rows)
    return RegressionProblem(*sample_examples(n_rows), *test_set)


def load_table_problem(
    table_name: str, target_index: int, n_test_rows: int, data_directory: str | None
) -> RegressionProblem:
    """Load a numeric table, and standardize its features with the statistics of the training rows.

    Args:
        table_name: A name that `kf_keras.data.load_table` accepts.
        target_index: The index of the target column.
        n_test_rows: The number of rows at the end of the table that form the test set.
        data_directory: The directory of the data files, or None for the default.

    Returns:
        The problem, with targets of shape (n_rows,).
    """
    values = data.load_table(table_name, data_directory).values
    x, y = np.delete(values, target_index, axis=1), values[:, target_index]
    train, test = slice(-n_test_rows), slice(-n_test_rows, None)
    x = (x - x[train].mean(axis=0)) / x[train].std(axis=0)
    return RegressionProblem(x[train], y[train], x[test], y[test])


def load_mnist_problem(data_directory: str | None) -> RegressionProblem:
    """Load MNIST as a regression on one-hot labels.

    Args:
        data_directory: The directory of the data files, or None for the default.

    Returns:
        The problem, with inputs in [0, 1] of shape (n_rows, 784) and targets of shape (n_rows, 10).
    """

    def load_split(split: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = data.load("mnist", split, data_directory)
        return images.reshape(len(images), -1) / 255, np.eye(10)[labels]

    return RegressionProblem(*load_split("train"), *load_split("test"))
