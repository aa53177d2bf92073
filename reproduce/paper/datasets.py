"""The training and test images of one run."""

import functools
import multiprocessing
import sys
from pathlib import Path
from typing import NamedTuple

from reproduce.paper.image_file import read_image_file
from reproduce.paper.settings import Settings

from kf_keras import data
from kf_keras.data.files import resolve_data_directory

SHIFTED_TEST_SETS = {
    "mnist": ("qmnist", "usps"),
    "mnist_sample": ("qmnist", "usps"),
    "cifar10": ("cifar10_1_v6",),
}
"""The additional test sets of each training set. The paper does not use USPS."""


class RunData(NamedTuple):
    """The images of one run."""

    train: data.Images
    test_sets: dict[str, data.Images]
    """The test set under the key "test", each corruption of it, and the shifted test sets."""
    skip_reasons: dict[str, str]
    """For each shifted test set that is missing from `test_sets`, the reason."""


def load_run_data(settings: Settings, data_dir: str | None) -> RunData:
    """Load the images for `settings`. `data_dir` is the argument of `data.load`.

    Raises:
        DataError: The training set or the main test set is missing or invalid.
    """
    if settings.file_sizes:
        return _load_image_file(settings)
    return _load_catalog_dataset(
        settings.dataset,
        settings.train_size,
        settings.test_size,
        uses_validation=settings.validation,
        includes_corruptions=not settings.has_reduced_evaluation,
        data_directory=resolve_data_directory(data_dir),
    )


def _slice_rows(split: data.Images, start: int, count: int) -> data.Images:
    return data.Images(split.images[start : start + count], split.labels[start : start + count])


def _hold_out_validation(train: data.Images, train_size: int, test_size: int) -> RunData:
    validation = _slice_rows(train, train_size, test_size)
    return RunData(_slice_rows(train, 0, train_size), {"test": validation}, {})


def _load_image_file(settings: Settings) -> RunData:
    name, train, test, _ = read_image_file(Path(settings.dataset_path))
    if name != settings.dataset:
        raise data.DataError(f"{settings.dataset_path} changed after the command started.")
    if settings.validation:
        return _hold_out_validation(train, settings.train_size, settings.test_size)
    test_sets = {"test": _slice_rows(test, 0, settings.test_size)}
    return RunData(_slice_rows(train, 0, settings.train_size), test_sets, {})


@functools.cache
def _load_catalog_dataset(
    dataset: str,
    train_size: int,
    test_size: int,
    uses_validation: bool,
    includes_corruptions: bool,
    data_directory: Path | None,
) -> RunData:
    if uses_validation:
        train = data.load(dataset, "train", data_directory, train_size + test_size)
        return _hold_out_validation(train, train_size, test_size)

    train = data.load(dataset, "train", data_directory, train_size)
    test = data.load(dataset, "test", data_directory, test_size)
    test_sets = {"test": test}
    for corruption in data.CORRUPTIONS if includes_corruptions else ():
        test_sets[corruption] = data.Images(data.corrupt(test.images, corruption), test.labels)
    skip_reasons, is_subset = {}, test_size < data.full_size(dataset, "test")
    for name in SHIFTED_TEST_SETS.get(dataset, ()):
        if dataset == "mnist_sample" and not data_directory:
            skip_reasons[name] = "a run on the shipped sample downloads nothing; see --data-dir"
            continue
        try:
            size = min(test_size, data.full_size(name, "test")) if is_subset else None
            test_sets[name] = data.load(name, "test", data_directory, size)
        except data.DataMissing as error:
            # The main process loads the data before the workers do, so only it prints.
            if multiprocessing.parent_process() is None:
                print(f"Not run on {name}: {error}", file=sys.stderr)
            skip_reasons[name] = "its files were not available; see docs/data.md"
    return RunData(train, test_sets, skip_reasons)
