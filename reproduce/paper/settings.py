"""The configuration of a training: everything that determines its result, except the seed.

The field names are keys of stored runs, and must not change.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from reproduce.common.method import Method
from reproduce.common.results import make_optional_field
from reproduce.paper.image_file import read_image_file

from kf_keras import data, losses

LAYER_OVERRIDE_PREFIX = "at "
"""The start of the label in `PaperMethod.overrides` that lists the user's KF layers."""

_HALF_BATCH_SIZE = 50


@dataclass(frozen=True)
class PaperMethod(Method):
    """One of the paper's regularization methods, which is one row of a table."""

    name: str
    dropout: tuple[tuple[int, float], ...] = ()
    """Pairs of a hidden layer's number and its rate. A WRN has one, for all residual units."""
    bandwidth: float = losses.DEFAULT_BANDWIDTH
    nugget: float = losses.DEFAULT_NUGGET
    warmup: int = 0
    objective: str = "l2"
    kernel: str = make_optional_field("gaussian")
    overrides: tuple[str, ...] = make_optional_field(())
    """A label for each KF setting that the user changed from those of the method `name`."""

    @property
    def key(self) -> str:
        """The identifier of this method's row in a table."""
        return ", ".join([self.name, *self.overrides])

    @property
    def has_layer_override(self) -> bool:
        return any(label.startswith(LAYER_OVERRIDE_PREFIX) for label in self.overrides)

    def apply_library_defaults(self) -> Self:
        """Return a copy with `KFRegularization`'s defaults, and a maximum weight of 1."""
        max_weight = max((weight for _, weight in self.kf_weights), default=1.0)
        weights = tuple((layer, weight / max_weight) for layer, weight in self.kf_weights)
        if self.objective == "literal":  # a sum over half a batch, where the default is a mean
            weights = tuple((layer, weight / _HALF_BATCH_SIZE) for layer, weight in weights)
        return replace(
            self,
            kf_weights=weights,
            bandwidth=losses.DEFAULT_BANDWIDTH,
            nugget=losses.DEFAULT_NUGGET,
            warmup=0,
        )


@dataclass(frozen=True)
class Settings:
    """The data, network, method and optimizer of one training."""

    preset: str
    dataset: str
    network: str
    """ "cnn" (Table 1) or "wrn" (Table 3)."""
    size: tuple[int, ...]
    """The CNN's two filter counts and two dense widths, or the WRN's depth and width."""
    epochs: int
    schedule: str
    """The argument of `schedules.make_optimizer`."""
    train_size: int
    test_size: int
    method: PaperMethod = PaperMethod("bn")
    augment: bool = False
    balanced: bool = True
    batch_size: int = 100
    precision: str = "float32"
    validation: bool = False
    """Whether to evaluate on the `test_size` training rows after the first `train_size`."""
    file_sizes: tuple[int, ...] = make_optional_field(())
    """The numbers of training and test images in a user's file. Empty for a catalog dataset."""
    dataset_path: str = field(default="", compare=False)
    """The path of that file. It is not stored, since `dataset` identifies the content."""

    def get_full_size(self, split: str) -> int:
        """Return the number of images in the dataset's "train" or "test" split."""
        if self.file_sizes:
            return self.file_sizes[split == "test"]
        return data.full_size(self.dataset, split)

    @property
    def max_train_size(self) -> int:
        """The number of training images that are not held out for validation."""
        return self.get_full_size("train") - self.test_size * self.validation

    @property
    def class_count(self) -> int:
        if self.file_sizes:
            return read_image_file(Path(self.dataset_path)).class_count
        return data.num_classes(self.dataset)

    @property
    def steps_per_epoch(self) -> int:
        return self.train_size // self.batch_size

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def label(self) -> str:
        return f"{self.dataset}-{self.method.name}{'-augmented' * self.augment}"

    @property
    def peak_gigabytes(self) -> float:
        """An upper estimate of a CPU process's peak memory, for libraries and activations."""
        if self.network == "cnn":
            activation_gigabytes = self.size[0] / 75
        else:
            activation_gigabytes = self.size[0] * self.size[1] / 20
        activation_gigabytes *= self.batch_size / 100
        if not self.file_sizes:
            return 1.5 + activation_gigabytes
        images = read_image_file(Path(self.dataset_path)).train.images
        activation_gigabytes *= math.prod(images.shape[1:3]) / 28**2
        return 1.5 + activation_gigabytes + 4 * images.nbytes / 2**30

    @property
    def has_reduced_evaluation(self) -> bool:
        """Whether to evaluate only what the claims need. Full evaluation doubles the run time."""
        return self.preset in ("cpu", "cpu-full")

    @property
    def evaluation_epochs(self) -> list[int]:
        """The numbers of completed epochs at which the training curves have a point."""
        if not self.has_reduced_evaluation and self.preset != "quick":
            return list(range(self.epochs + 1))
        percentages = 5, 10, 20, 40, 70, 100
        return sorted({math.ceil(self.epochs * percentage / 100) for percentage in percentages})

    @property
    def monitored_layers(self) -> tuple[str, ...]:
        """The layers whose statistics Figures 3 and 4 plot."""
        if self.network == "cnn":
            return ("layer3", "layer6")
        return ("block1", "block2", "block3", "block4")
