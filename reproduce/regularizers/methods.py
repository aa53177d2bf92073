"""The regularization methods of the study, and the configuration that identifies a run."""

import math
from dataclasses import dataclass, replace
from typing import Self

from reproduce.common.method import OUTDATED_LOSS_MARK, REGRESSION_LOSS_CONSTANTS, Method
from reproduce.common.results import RetiredSettings, format_retired_settings
from reproduce.regularizers.tasks import Task

# The layers that KF can regularize, as the keys of stored runs name them.
DENSE, CONVOLUTIONAL, FLATTENED = "last hidden", "last convolutional", "flattened"


@dataclass(frozen=True)
class Regularizer(Method):
    """A baseline regularizer, KF, both or neither. The field names are keys of stored runs.

    Attributes:
        rival: The name of the baseline, or "" for none.
        strength: The dropout rate, or the label smoothing factor.
        retired: The fields of a stored run that this class no longer has.
    """

    rival: str = ""
    strength: float = 0.0
    retired: RetiredSettings = ()


@dataclass(frozen=True)
class StudyConfiguration:
    """One method on one task. The field names are keys of stored runs.

    Attributes:
        task: The dataset and network.
        method: The regularizer.
        retired: The fields of a stored run that this class no longer has.
    """

    task: Task
    method: Regularizer
    retired: RetiredSettings = ()

    @classmethod
    def from_task(cls, task: Task, method: Regularizer) -> Self:
        """Create the configuration of a new run.

        Args:
            task: The dataset and network.
            method: The regularizer.

        Returns:
            A configuration whose key includes the current KF loss constants for `task`.
        """
        if method.kf_weights and task.is_regression:
            method = replace(
                method, loss_constants=method.loss_constants + REGRESSION_LOSS_CONSTANTS
            )
        return cls(task, method)

    @property
    def steps(self) -> int:
        """The number of training steps, without early stopping."""
        return self.task.epochs * math.ceil(self.task.train_size / self.batch_size)

    @property
    def batch_size(self) -> int:
        """The number of rows in a training batch."""
        return self.task.batch_size

    @property
    def has_outdated_loss(self) -> bool:
        """Whether a new run of this task and method would have other KF loss constants."""
        current_method = self.from_task(self.task, replace(self.method, loss_constants=())).method
        return self.method != current_method

    @property
    def title(self) -> str:
        """The name of the method in reports. "KF" denotes `regularize` with its defaults."""
        method, components = self.method, []
        for layer, weight in method.kf_weights:
            kf_title = "KF" if layer == get_default_layer(self.task) else f"KF on the {layer} layer"
            components.append(kf_title if weight == 1 else f"{kf_title}, weight {weight:g}")
        if method.rival:
            strength_suffix = f" {method.strength:g}" if method.strength else ""
            components.append(method.rival + strength_suffix)
        title = (" + ".join(components) or "none") + format_retired_settings(method.retired)
        return f"{title} {OUTDATED_LOSS_MARK}" if self.has_outdated_loss else title

    @property
    def label(self) -> str:
        """The prefix of the names of the result files."""
        components = ["kf"] if self.method.kf_weights else []
        if self.method.rival:
            components.append(self.method.rival.replace(" ", "-"))
        return f"{self.task.name}-{'-'.join(components) or 'none'}"


NO_REGULARIZER = Regularizer()
SMOOTHING, DROPOUT = Regularizer("smoothing", 0.1), Regularizer("dropout", 0.25)
LEARNED_KERNEL = Regularizer("learned kernel")
"""Fits `KFClassifier` or `KFRegressor` instead of the network."""


def get_default_layer(task: Task) -> str:
    """Return the layer that `regularize` selects by default, as the key of a run names it.

    Args:
        task: Provides the network.

    Returns:
        `CONVOLUTIONAL` or `DENSE`.
    """
    return CONVOLUTIONAL if task.is_paper_cnn else DENSE


def make_kf_method(
    layer: str, weight: float = 1.0, baseline: Regularizer = NO_REGULARIZER
) -> Regularizer:
    """Create a method that applies KF to one layer.

    Args:
        layer: `DENSE`, `CONVOLUTIONAL` or `FLATTENED`.
        weight: The weight of the KF loss term.
        baseline: A regularizer to combine with KF.

    Returns:
        A copy of `baseline` with the KF term.
    """
    return replace(baseline, kf_weights=((layer, weight),))


def list_baselines(task: Task) -> list[Regularizer]:
    """List the baseline regularizers that apply to a task.

    Args:
        task: Determines which baselines apply.

    Returns:
        Label smoothing except for regression, then dropout except for text.
    """
    if task.is_text:
        return [SMOOTHING]
    return [DROPOUT] if task.is_regression else [SMOOTHING, DROPOUT]


def list_configurations(task: Task) -> list[StudyConfiguration]:
    """List the configurations that use at most one regularizer.

    KF is combined with the best baseline in a second stage, which needs the results of these.

    Args:
        task: Determines the baselines and the KF variants.

    Returns:
        No regularizer, the baselines, KF with its defaults, and the variants for `task.network`.
    """
    variants_by_network = {
        "cnn": [make_kf_method(DENSE)],
        "flat cnn": [make_kf_method(CONVOLUTIONAL), make_kf_method(FLATTENED)],
        "mlp": [make_kf_method(DENSE, 0.25), make_kf_method(DENSE, 4.0), LEARNED_KERNEL],
    }
    methods = [
        NO_REGULARIZER,
        *list_baselines(task),
        make_kf_method(get_default_layer(task)),
        *variants_by_network.get(task.network, []),
    ]
    return [StudyConfiguration.from_task(task, method) for method in methods]
