"""The KF layer that `regularize` attaches to a model's layer with a forward hook."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import keras

from kf_keras.backend import Tensor
from kf_keras.keras_utils.forward_hooks import HookPoint, register_forward_hook
from kf_keras.keras_utils.layer_tree import (
    check_not_recurrent,
    find_layer,
    find_layer_lineage,
    list_child_layers,
)
from kf_keras.keras_utils.registry import pin_class_name
from kf_keras.regularization.layer import (
    KFRegularization,
    deserialize_options,
    record_features,
    serialize_options,
)
from kf_keras.regularization.step_context import TrainStepContext
from kf_keras.regularization.weights_layout import ATTACHED_LAYER_CLASS_NAME

# Saved configs contain these keys, which must never change.
_LAYER_PATH_KEY = "place"
_IS_INPUT_KEY = "entering"


@pin_class_name(ATTACHED_LAYER_CLASS_NAME)
class AttachedKFLayer(KFRegularization):
    """A KF layer outside the model's graph, which reads a target layer through a forward hook.

    Args:
        layer_path: The target layer's name, or its index at each nesting depth. `None` selects the
            default layer.
        *args: Arguments of `KFRegularization`, after `layer`.
        is_input: If `layer_path` holds indices, whether to read the layer's input, not its output.
        verbose: Whether to print the target layer when it is resolved.
        **kwargs: Keyword arguments of `KFRegularization`.
    """

    def __init__(
        self,
        layer_path: str | Sequence[int] | None,
        *args: Any,
        is_input: bool = False,
        verbose: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(keras.layers.Identity(name="features"), *args, **kwargs)
        self.layer_path: Any = layer_path
        self.is_input, self.verbose = is_input, verbose
        self._hook_point: HookPoint | None = None
        self._ancestor_hook_points: list[HookPoint] = []
        self.built = self.layer.built = True

    @property
    def is_attached(self) -> bool:
        """Whether the target layer is resolved."""
        return self._hook_point is not None

    @property
    def site(self) -> HookPoint:
        if self._hook_point is None:
            raise ValueError(
                "The layer to regularize is resolved in the first forward pass. "
                "Call the model once first."
            )
        return self._hook_point

    def attach_by_path(self, model: keras.Model) -> None:
        """Attach to the layer of `model` that `layer_path` identifies."""
        if isinstance(self.layer_path, str):
            self.attach_to_layer(model, HookPoint(find_layer(model, self.layer_path)))
            return
        layer = model
        for index in self.layer_path:
            layer = list_child_layers(layer)[index]
        self.attach_to_layer(model, HookPoint(layer, self.is_input))

    def attach_to_layer(self, model: keras.Model, hook_point: HookPoint) -> None:
        """Make `hook_point` the source of the features.

        Args:
            model: The model that contains the layer of `hook_point`, at any depth.
            hook_point: The target layer, and whether its input or its output is read.

        Raises:
            ValueError: The target is an input layer, or runs once for each time step.
        """
        lineage = find_layer_lineage(model, hook_point.layer)
        *ancestors, _ = lineage
        if isinstance(hook_point.layer, keras.layers.InputLayer):
            raise ValueError(
                f"KF cannot regularize '{hook_point.name}': an input layer depends on no weights."
            )
        check_not_recurrent(
            hook_point.name, ancestors, keras.layers.RNN, keras.layers.TimeDistributed
        )
        if self.verbose:
            print(f"KF regularizes {hook_point}.")
        # Auto-generated layer names differ between processes, so a saved model stores indices.
        self.layer_path = tuple(
            list_child_layers(parent).index(child) for parent, child in itertools.pairwise(lineage)
        )
        self._ancestor_hook_points = [HookPoint(layer) for layer in ancestors[1:]]
        self._hook_point, self.is_input = hook_point, hook_point.is_input
        self.guard.layer_name = f"kf_{hook_point.name}"
        # Bypass attribute tracking, so that only the model tracks and saves the target layer.
        self.__dict__["layer"] = hook_point.layer

    def register_hooks(self, context: TrainStepContext) -> None:
        """Record the target layer's features in `context` until the step ends. Idempotent."""
        if id(self) in context.hooked_layer_ids:
            return
        context.hooked_layer_ids.add(id(self))
        hook = functools.partial(record_features, context, self)
        context.exit_stack.enter_context(register_forward_hook(self.site, hook))
        # A hook disables rematerialization, which would keep the features inside an ancestor.
        for hook_point in self._ancestor_hook_points:
            context.exit_stack.enter_context(register_forward_hook(hook_point, lambda *_: None))

    def __dir__(self) -> list[str]:
        """Hide the target layer, which Keras would otherwise save under this layer's path."""
        return [name for name in super().__dir__() if name != "layer"]

    def add_loss(self, loss: Tensor) -> None:
        """Add `loss` to the target layer. Keras collects and clears only tracked layers' losses."""
        keras.Layer.add_loss(self.site.layer, loss)

    def load_own_variables(self, store: Any) -> None:
        if store.keys():  # The file of a model without KF has no entries for this layer.
            super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        config = {"name": self.name, _LAYER_PATH_KEY: self.layer_path, _IS_INPUT_KEY: self.is_input}
        return config | serialize_options(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AttachedKFLayer":
        options = deserialize_options(config)
        layer_path, is_input = options.pop(_LAYER_PATH_KEY), options.pop(_IS_INPUT_KEY, False)
        return cls(layer_path, is_input=is_input, **options)
