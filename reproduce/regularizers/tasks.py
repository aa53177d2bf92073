"""The tasks of the study, and their training, validation and test sets."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from reproduce.common.results import RetiredSettings, make_optional_field
from reproduce.regularizers import text_data

import numpy as np

from kf_keras import data

TASK_PREFIXES = ("cnn", "flat", "resnet", "mlp", "text")
"""The prefixes of the task names, one for each type of network."""
_REGRESSION_DATASETS = ("kin40k", "pol", "elevators")
_TABLE_SPLIT_SEED = 100
_TEXT_LOADERS = {
    "banking77": text_data.load_classification_arrays,
    "ag_news": text_data.load_classification_arrays,
    "ud_english_ewt": text_data.load_tagging_arrays,
}


@dataclass(frozen=True)
class Task:
    """A dataset, a network and a training budget. The field names are keys of stored runs.

    Attributes:
        name: The name in reports and file names.
        dataset: The name of the dataset in `kf_keras.data`.
        network: A key of `NETWORK_BUILDERS` or of `TEXT_NETWORK_BUILDERS`.
        train_size: The number of training rows.
        epochs: The number of epochs, or their maximum with early stopping.
        batch_size: The number of rows in a training batch.
        validation_size: The number of validation rows.
        test_size: The number of test images, or 0 for all of them.
        retired: The fields of a stored run that this class no longer has.
        learning_rate: The rate of Adam. The paper's CNN has its own schedule instead.
    """

    name: str
    dataset: str
    network: str
    train_size: int
    epochs: int = 0
    batch_size: int = 100
    validation_size: int = 0
    test_size: int = 0
    retired: RetiredSettings = ()
    learning_rate: float = make_optional_field(0.001)

    @property
    def is_tabular(self) -> bool:
        """Whether the inputs are table rows."""
        return self.network == "mlp"

    @property
    def is_text(self) -> bool:
        """Whether the inputs are sequences of token indices."""
        return self.dataset in _TEXT_LOADERS

    @property
    def is_tagging(self) -> bool:
        """Whether each position of a sequence has a label."""
        return self.network == "tagger"

    @property
    def is_paper_cnn(self) -> bool:
        """Whether the network has the architecture of the paper's Table 1."""
        return self.network in ("cnn", "small cnn")

    @property
    def is_regression(self) -> bool:
        """Whether the targets are real values and not class labels."""
        return self.dataset in _REGRESSION_DATASETS


_PAPER_CNN_TASKS = [
    Task(f"cnn-{dataset}", dataset, "cnn", 2000, 20, validation_size=4000)
    for dataset in ("mnist", "fashion_mnist", "cifar10")
]
_OTHER_TASKS = [
    *(replace(task, name=f"flat-{task.dataset}", network="flat cnn") for task in _PAPER_CNN_TASKS),
    Task("resnet-cifar10", "cifar10", "resnet", 300, 5, 50, 500, 2000),
    *(
        Task(f"mlp-{dataset}", dataset, "mlp", 3000, 200, 128, 1000)
        for dataset in ("higgs_sample", "phoneme", "letter", *_REGRESSION_DATASETS)
    ),
]
# Each task ends at about the epoch where an unregularized run had its lowest validation error.
_TEXT_TASKS = [
    Task(
        "text-banking77", "banking77", "embedding average", 3072, 25, 32, 1000, learning_rate=0.003
    ),
    Task("text-ag_news", "ag_news", "embedding average", 2048, 25, 32, 1000),
    Task("text-banking77-transformer", "banking77", "transformer", 3072, 15, 32, 1000),
    Task("text-ud_english-tagger", "ud_english_ewt", "tagger", 1728, 8, 32, 380),
]
PRESETS = {
    "cpu": [*_PAPER_CNN_TASKS, *_OTHER_TASKS, *_TEXT_TASKS],
    "gpu": [
        replace(task, name=f"{task.name}-10000", train_size=10_000) for task in _PAPER_CNN_TASKS
    ],
    "smoke": [Task("cnn-sample", "mnist_sample", "small cnn", 200, 2, 20, 100, 100)],
}


class LabeledSplit(NamedTuple):
    """The examples of one split.

    Attributes:
        inputs: Images, table rows or token indices, of shape (n_rows, ...).
        targets: One-hot labels of shape (n_rows, n_classes), or real values of shape (n_rows, 1).
            For tagging, one-hot labels of shape (n_rows, length, n_classes) that are 0 at padding.
    """

    inputs: np.ndarray
    targets: np.ndarray


class TaskSplits(NamedTuple):
    """The three disjoint splits of a task."""

    train: LabeledSplit
    validation: LabeledSplit
    test: LabeledSplit


@functools.cache
def load_splits(task: Task, data_directory: str | None) -> TaskSplits:
    """Load the data of a task.

    Args:
        task: Provides the dataset and the split sizes.
        data_directory: The directory of the data files, or None for the default.

    Returns:
        The splits. Table columns and regression targets are standardized with the mean and
        standard deviation of the training split.
    """
    train_size, non_test_size = task.train_size, task.train_size + task.validation_size
    if task.is_tabular:
        # This module imports pandas, which the image tasks do not require.
        from reproduce.common.tables import load_table_split

        x, x_test, y, y_test = map(
            np.asarray,
            load_table_split(task.dataset, non_test_size, _TABLE_SPLIT_SEED, data_directory),
        )
        x, x_test = _standardize_columns(x[:train_size], x, x_test)
    elif task.is_text:
        x, y, x_test, y_test = _TEXT_LOADERS[task.dataset](
            task.dataset, train_size, task.validation_size, data_directory
        )
    else:
        x, y = data.load(task.dataset, "train", data_directory, non_test_size)
        x_test, y_test = data.load(task.dataset, "test", data_directory, task.test_size or None)
    if task.is_regression:
        y, y_test = _standardize_columns(y[:train_size, None], y[:, None], y_test[:, None])
    else:
        classes = np.arange(y.max() + 1)
        y, y_test = ((labels[..., None] == classes).astype("float32") for labels in (y, y_test))
    return TaskSplits(
        train=LabeledSplit(x[:train_size], y[:train_size]),
        validation=LabeledSplit(x[train_size:], y[train_size:]),
        test=LabeledSplit(x_test, y_test),
    )


def _standardize_columns(train_rows: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    """Standardize `arrays` by the statistics of `train_rows`. Constant columns are only shifted."""
    scales = np.where(np.ptp(train_rows, axis=0) > 0, train_rows.std(axis=0), 1)
    return [((array - train_rows.mean(axis=0)) / scales).astype("float32") for array in arrays]
