"""The options that replace the paper's KF settings, batch size and dataset."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from reproduce.common.command import UsageError, parse_positive_int
from reproduce.paper.image_file import read_image_file
from reproduce.paper.settings import LAYER_OVERRIDE_PREFIX, PaperMethod, Settings

from kf_keras import data
from kf_keras.data.catalog import IMAGE_SETS
from kf_keras.regularization.layer import KERNELS

TRAINING_SETS = [name for name, image_set in IMAGE_SETS.items() if "train" in image_set.sizes]
DATASET_HELP = f"{', '.join(TRAINING_SETS)}, or an .npz file of your images and labels"
_KF_OPTIONS = ("kf_weight", "kf_layers", "kernel", "nugget")
_MIN_IMAGE_SIZES = {"cnn": 16, "wrn": 5}
_MIN_SHUFFLED_BATCH_SIZE = 20


def _parse_non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and 0 or more, not {text}")
    return float(text)


def _parse_dataset(text: str) -> str | Path:
    """Return a catalog name, or the path of a file."""
    path = Path(text).expanduser()
    if text not in TRAINING_SETS and not path.is_file():
        raise argparse.ArgumentTypeError(f"must be {DATASET_HELP}; there is no file {text}")
    return text if text in TRAINING_SETS else path


def add_arguments(
    parser: argparse.ArgumentParser, layers: Sequence[str], allows_several_datasets: bool
) -> None:
    """Add the options of this module. `layers` are the names of the paper's layers 1, 2, ..."""
    names_by_number = {str(number): name for number, name in enumerate(layers, start=1)}
    description = "Any of these compares KF with batch norm alone, on enough seeds for an interval."
    group = parser.add_argument_group("custom settings", description)
    group.add_argument(
        "--kf-weight",
        nargs="+",
        type=_parse_non_negative,
        metavar="W",
        help="one weight for each KF layer, or one that replaces the largest and scales the others",
    )
    group.add_argument(
        "--kf-layers",
        nargs="+",
        type=lambda text: names_by_number.get(text, text),
        choices=layers,
        metavar="LAYER",
        help=f"numbers from 1 to {len(layers)}, or their names: {', '.join(layers)}",
    )
    group.add_argument("--kernel", choices=list(KERNELS), help="default: gaussian")
    group.add_argument(
        "--nugget", type=_parse_non_negative, help="added to the Gram matrix's diagonal"
    )
    group.add_argument(
        "--batch-size", type=parse_positive_int, help="even, with at least 2 images of each class"
    )
    group.add_argument(
        *("--dataset", "--datasets")[: 1 + allows_several_datasets],
        dest="datasets",
        nargs="+" if allows_several_datasets else 1,
        type=_parse_dataset,
        metavar="NAME|FILE",
        help=DATASET_HELP,
    )


def has_overrides(arguments: argparse.Namespace, paper_datasets: Sequence[str]) -> bool:
    """Return whether `arguments` request an experiment that is not in the paper's table."""
    has_other_dataset = not set(arguments.datasets or ()) <= set(paper_datasets)
    options = (*_KF_OPTIONS, "batch_size")
    return has_other_dataset or any(getattr(arguments, name) is not None for name in options)


def select_dataset(settings: Settings, dataset: str | Path) -> Settings:
    """Return `settings` for a catalog name or a file, with sizes clipped to its splits.

    A `train_size` of 0 becomes all rows.
    """
    if isinstance(dataset, Path):
        image_file = read_image_file(dataset)
        settings = replace(
            settings,
            dataset=image_file.name,
            dataset_path=str(dataset),
            file_sizes=(len(image_file.train.labels), len(image_file.test.labels)),
        )
        image_size = image_file.train.images.shape[1:3]
        if min(image_size) < (min_size := _MIN_IMAGE_SIZES[settings.network]):
            raise data.DataError(
                f"The images of {dataset} must be at least {min_size} pixels high and wide for "
                f"this network. Received: (height, width)={image_size}"
            )
    else:
        settings = replace(settings, dataset=dataset)
    settings = replace(settings, test_size=min(settings.test_size, settings.get_full_size("test")))
    return replace(
        settings,
        train_size=min(settings.train_size or settings.max_train_size, settings.max_train_size),
        # With more classes than half a batch, KF scores the rows whose class is in both halves.
        balanced=2 * settings.class_count <= settings.batch_size,
    )


def apply_overrides(
    configurations: Sequence[Settings], arguments: argparse.Namespace, layers: Sequence[str]
) -> list[Settings]:
    """Return `configurations` with the batch size and KF settings of `arguments`.

    Raises:
        UsageError: An option conflicts with the methods or the dataset.
    """
    specified_options = [name for name in _KF_OPTIONS if getattr(arguments, name) is not None]
    if specified_options and not any(settings.method.kf_weights for settings in configurations):
        raise UsageError(
            f"--{specified_options[0].replace('_', '-')} needs a KF method among --methods"
        )
    return [
        replace(
            settings,
            method=_override_method(settings.method, arguments, layers),
            batch_size=_check_batch_size(settings, arguments.batch_size),
        )
        for settings in configurations
    ]


def _check_batch_size(settings: Settings, batch_size: int | None) -> int:
    """Return `batch_size` if both halves can be balanced, or the preset's for `None`."""
    if batch_size is None:
        return settings.batch_size
    min_size = 2 * settings.class_count if settings.balanced else _MIN_SHUFFLED_BATCH_SIZE
    if batch_size % 2 or batch_size < min_size:
        raise UsageError(
            f"--batch-size must be even and at least {min_size}, so that both halves of a batch "
            f"can be balanced over the {settings.class_count} classes of {settings.dataset}. "
            f"Received: {batch_size}"
        )
    return batch_size


def _override_method(
    method: PaperMethod, arguments: argparse.Namespace, layers: Sequence[str]
) -> PaperMethod:
    """Return `method` with the KF options applied, and a label for each changed setting."""
    if not method.kf_weights:
        return method
    original_weights = dict(method.kf_weights)
    weights = _override_weights(original_weights, arguments.kf_layers, arguments.kf_weight)
    weights = {layer: weights[layer] for layer in layers if layer in weights}
    kernel = arguments.kernel or method.kernel
    nugget = method.nugget if arguments.nugget is None else arguments.nugget
    changes = {
        f"{LAYER_OVERRIDE_PREFIX}{'/'.join(weights)}": weights.keys() != original_weights.keys(),
        f"weight {'/'.join(f'{weight:.12g}' for weight in weights.values())}": weights
        != original_weights,
        f"{kernel} kernel": kernel != method.kernel,
        f"nugget {nugget:.12g}": nugget != method.nugget,
    }
    return replace(
        method,
        kf_weights=tuple(weights.items()),
        kernel=kernel,
        nugget=nugget,
        overrides=tuple(label for label, is_changed in changes.items() if is_changed),
    )


def _override_weights(
    weights: Mapping[str, float], layers: Sequence[str] | None, values: Sequence[float] | None
) -> Mapping[str, float]:
    """Return `weights` with the `layers` of `--kf-layers` and the `values` of `--kf-weight`."""
    max_weight = max(weights.values())
    if layers:
        if len(set(layers)) < len(layers):
            raise UsageError(f"--kf-layers must name each layer once. Received: {layers}")
        is_unchanged = set(layers) == weights.keys()
        weights = {layer: weights[layer] if is_unchanged else max_weight for layer in layers}
    if values is None or values == [max_weight]:
        return weights
    if len(values) == len(weights):
        return dict(zip(weights, values, strict=True))
    if len(values) == 1:
        return {layer: values[0] * (weight / max_weight) for layer, weight in weights.items()}
    raise UsageError(
        f"--kf-weight takes 1 value, or 1 for each of the layers {list(weights)}. "
        f"Received: {values}"
    )
