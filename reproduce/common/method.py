"""The regularized layers and the loss constants of a training. Both are part of a run's key."""

from dataclasses import dataclass
from typing import Any

import keras

import kf_keras as kf
from kf_keras.losses.split import MAX_UNGROUPED_BATCH_SIZE
from kf_keras.regularization.gradient_bound import GRADIENT_DAMPING_THRESHOLD
from kf_keras.regularization.layer import BANDWIDTH_RANGE

LossConstants = tuple[tuple[str, Any], ...]

LOSS_REVISION = 2
"""Increment it with any change to the loss's formula. A test pins the values of each revision."""

OUTDATED_LOSS_MARK = "†"
"""Marks the runs of an earlier KF loss in reports."""

# The names are keys of stored runs, and must not change.
CURRENT_LOSS_CONSTANTS: LossConstants = (
    ("revision", LOSS_REVISION),
    ("fade_below", GRADIENT_DAMPING_THRESHOLD),
    ("bandwidth_range", BANDWIDTH_RANGE),
    ("whole_up_to", MAX_UNGROUPED_BATCH_SIZE),
)

REGRESSION_LOSS_CONSTANTS: LossConstants = (("unit", "compiled loss"),)
"""The additional key of a regression run whose KF term is scaled to the unit of its targets."""

_RELEASE_0_1_1_LOSS_CONSTANTS: LossConstants = (
    ("revision", 1),
    ("fade_below", 1.0),
    ("bandwidth_range", (0.3, 10.0)),
    ("whole_up_to", 1024),
)
_RELEASE_0_1_1_COMMITS = ("a96594f", "b6108fd", "15d8d82")


def get_commit_loss_constants(commit: str) -> LossConstants:
    """Return the loss constants of a version 1 result file, which records only its `commit`.

    An unknown commit is its own key, so that its runs are pooled with no others.
    """
    is_release = commit.startswith(_RELEASE_0_1_1_COMMITS) and not commit.endswith("-dirty")
    return _RELEASE_0_1_1_LOSS_CONSTANTS if is_release else (("commit", commit),)


@dataclass(frozen=True, kw_only=True)
class Method:
    """The KF settings of a training. Each study subclasses it with the fields of its baselines."""

    kf_weights: tuple[tuple[str, float], ...] = ()
    """Pairs of a layer name and the weight of its KF term."""
    loss_constants: LossConstants = ()
    """The current ones by default. Empty without KF, so that a change of the loss keeps the key."""

    def __post_init__(self) -> None:
        constants = (self.loss_constants or CURRENT_LOSS_CONSTANTS) if self.kf_weights else ()
        object.__setattr__(self, "loss_constants", constants)

    @property
    def has_outdated_loss(self) -> bool:
        return self.loss_constants not in ((), CURRENT_LOSS_CONSTANTS)

    def apply_to(self, model: keras.Model, **options: Any) -> keras.Model:
        """Return `kf.regularize(model, **options)` with `kf_weights`, or `model` without any."""
        weights = dict(self.kf_weights)
        return kf.regularize(model, weight=weights, **options) if weights else model
