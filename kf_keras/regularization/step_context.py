"""The thread-local state of one training step: its labels, features and KF terms."""

import contextlib
import enum
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from kf_keras import backend
from kf_keras.backend import Tensor


class StepScope(enum.Enum):
    """The code that controls a training step."""

    CUSTOM_CODE = enum.auto()
    """The user's `train_step` or training loop, which may take the terms from `model.losses`."""
    BUILTIN_TRAIN_STEP = enum.auto()
    """Keras's `train_step`, which always trains on the result of `compute_loss`."""
    COMPUTE_LOSS = enum.auto()
    """The model's `compute_loss`, to whose result the terms are added."""


@dataclass
class StepLabels:
    """The labels of a training step.

    Attributes:
        y: The labels of all outputs, in any structure that `fit` accepts.
        sample_weight: The sample weights, or `None`.
        is_explicit: Whether the user set the labels with `KFModel.kf_step`.
    """

    y: Any = None
    sample_weight: Any = None
    is_explicit: bool = False

    @property
    def is_final(self) -> bool:
        """Whether `compute_loss` cannot replace the labels after a forward pass.

        On JAX they are always final. Variables are bound only inside the forward pass's
        `StatelessScope`, so the terms cannot be computed later.
        """
        return self.is_explicit or backend.NAME == "jax"


class ForwardPassSeed(keras.random.SeedGenerator):
    """One draw of a generator, which several calls of `keras.random` can use.

    Each forward pass draws once from the model's generator, whose state thus counts the steps.

    Args:
        value: The result (2,) of `SeedGenerator.next`: the seed, and the number of earlier draws.
    """

    def __init__(self, value: Tensor) -> None:  # The base class would create a variable.
        self.value = value

    @property
    def step_count(self) -> Tensor:
        """The number of earlier training steps, as an int32 scalar."""
        return ops.cast(self.value[1], "int32")

    def next(self, ordered: bool = True) -> Tensor:
        return self.value


class RecordedFeatures(NamedTuple):
    """The tensor that one call of a KF layer regularizes.

    Attributes:
        layer: The KF layer.
        tensor: The tensor (n, ...), before pooling.
        mask: Its Keras mask, or `None`.
        has_channels_first: Whether its channel axis is axis 1 instead of the last.
        channel: Its `Fork.channel`, or `None` if the tensor has no gradient.
    """

    layer: keras.Layer
    tensor: Tensor
    mask: Tensor | None
    has_channels_first: bool
    channel: Tensor | None


@dataclass
class ForwardPassRecord:
    """The results of one forward pass. A custom `train_step` may run several.

    Attributes:
        features: One entry for each call of a KF layer.
        outputs: The model's outputs.
        terms: The scalar KF terms, or `None` until they are computed.
        other_losses: This replica's other losses, copied just before the terms were computed.
        is_added_to_loss: Whether `compute_loss` has added the terms to its result.
    """

    features: list[RecordedFeatures] = field(default_factory=list)
    outputs: Any = None
    terms: list[Tensor] | None = None
    other_losses: list[Tensor] = field(default_factory=list)
    is_added_to_loss: bool = False


@dataclass
class TrainStepContext:
    """The state of one replica during `train_step` or `kf_step`.

    Attributes:
        model: The `KFModel` that is being trained.
        labels: The labels from which the terms are computed.
        scope: The code that controls the step.
        forward_passes: The passes in order. The first record collects the features of layers that
            the step calls without calling the model.
        is_differentiated: Whether the step is known to differentiate the terms.
        trained_layer_ids: The ids of the KF layers whose gradient flows to a trainable weight.
        hooked_layer_ids: The ids of the KF layers whose forward hooks are registered.
        gradient_norms: Updates `KFMetrics.gradient_norms` during `train_step`. Otherwise `None`.
        exit_stack: Removes those hooks when the step ends.
    """

    model: keras.Model
    labels: StepLabels = field(default_factory=StepLabels)
    scope: StepScope = StepScope.CUSTOM_CODE
    forward_passes: list[ForwardPassRecord] = field(default_factory=lambda: [ForwardPassRecord()])
    is_differentiated: bool = False
    trained_layer_ids: set[int] = field(default_factory=set)
    hooked_layer_ids: set[int] = field(default_factory=set)
    gradient_norms: backend.BackwardAccumulator | None = None
    exit_stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def find_forward_pass(self, outputs: Any) -> ForwardPassRecord:
        """Return the pass that produced `outputs`, or else the last, like Keras's `losses`."""
        output_ids = {id(output) for output in tree.flatten(outputs) if output is not None}
        matching_passes = [
            forward_pass
            for forward_pass in self.forward_passes
            if output_ids & set(map(id, tree.flatten(forward_pass.outputs)))
        ]
        return (matching_passes or self.forward_passes)[-1]

    def record_gradient_norms(self, layer: keras.Layer, norms: Tensor) -> None:
        """Record that a backward pass reached the features of `layer`, with `norms` (1, 2)."""
        self.trained_layer_ids.add(id(layer))
        if self.gradient_norms is not None:
            self.gradient_norms.add_value(self.model.kf_logs.sum_by_layer([layer], norms))

    def mark_differentiated(self) -> None:
        """Record that the step differentiates the terms."""
        self.is_differentiated = True


class _ThreadState(threading.local):
    """The active context. Each replica of a `tf.distribute` strategy runs in its own thread."""

    context: TrainStepContext | None = None


_thread_state = _ThreadState()


def get_active_context() -> TrainStepContext | None:
    """Return this thread's context, or `None` outside a step and during shape inference."""
    context = _thread_state.context
    return None if context is None or backend.is_in_symbolic_scope() else context


@contextlib.contextmanager
def activate_context(context: TrainStepContext) -> Iterator[TrainStepContext]:
    """Make `context` the active one in this thread, and remove its forward hooks on exit."""
    previous_context, _thread_state.context = _thread_state.context, context
    try:
        with context.exit_stack:
            yield context
    finally:
        _thread_state.context = previous_context
