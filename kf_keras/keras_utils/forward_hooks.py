"""Forward hooks, which pass a layer's input or output to a callback."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import tree

from kf_keras.backend import Tensor
from kf_keras.keras_utils.private_api import copy_tensor_metadata, get_keras_mask

type ForwardHook = Callable[[Tensor, Tensor | None], Tensor | None]
"""A callback that receives a tensor and its mask. It may return a replacement with equal values."""


@dataclass(frozen=True)
class HookPoint:
    """The tensor that a forward hook receives.

    Args:
        layer: The layer to hook.
        is_input: Whether the hook receives the layer's first input instead of its first output.
    """

    layer: keras.Layer
    is_input: bool = False

    @property
    def name(self) -> str:
        """The layer's name, with the suffix "_input" if `is_input`."""
        return f"{self.layer.name}_input" if self.is_input else self.layer.name

    def __str__(self) -> str:
        return f"the {'input' if self.is_input else 'output'} of '{self.layer.name}'"


def call_with_mask(
    layer: keras.Layer, call_layer: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Tensor | None]:
    """Run a layer, and determine the mask of its first output.

    Args:
        layer: The layer whose `compute_mask` is used if the output has no attached mask.
        call_layer: A function that runs `layer`.
        args: The positional arguments of `call_layer`.
        kwargs: The keyword arguments of `call_layer`.

    Returns:
        The outputs of `call_layer`, and the mask of the first output or `None`.
    """
    input_mask = tree.map_structure(get_keras_mask, args[0]) if args else None
    outputs = call_layer(*args, **kwargs)
    mask = get_keras_mask(tree.flatten(outputs)[0])
    # Recurrent layers can compute the mask of their output, but do not attach it.
    can_compute_mask = (
        layer.supports_masking or type(layer).compute_mask is not keras.Layer.compute_mask
    )
    if mask is None and args and can_compute_mask:
        mask = tree.flatten(layer.compute_mask(args[0], kwargs.get("mask", input_mask)))[0]
    return outputs, mask


def apply_hook(hook: ForwardHook, structure: Any, mask: Tensor | None) -> Any:
    """Call `hook` on the first tensor of `structure`.

    Args:
        hook: The callback.
        structure: A tensor, or a nested structure of tensors.
        mask: The mask of the first tensor, or `None`.

    Returns:
        `structure`, in which the result of `hook`, unless it is `None`, replaces that tensor.
    """
    tensor, *other_tensors = tree.flatten(structure)
    if (replacement := hook(tensor, mask)) is None:
        return structure
    copy_tensor_metadata(tensor, replacement)
    return tree.pack_sequence_as(structure, [replacement, *other_tensors])


class _ForwardHookDispatcher:
    """Replacement for a layer's `call` method while at least one hook is registered.

    Replica threads share the dispatcher, and register and remove their hooks in any order.
    """

    lock = threading.Lock()

    def __init__(self, layer: keras.Layer) -> None:
        method_name = "quantized_call" if layer.quantization_mode else "call"
        self.layer = layer
        self.original_call = getattr(layer, method_name)
        # A hook cannot extract a tensor from a rematerialized function, so rematerialization is
        # disabled for this layer.
        self.overrides = {
            method_name: self,
            "rematerialized_call": lambda layer_call, *args, **kwargs: layer_call,
        }
        self.shadowed_attributes = {
            name: vars(layer)[name] for name in self.overrides.keys() & vars(layer)
        }
        self.registrations: list[tuple[int, HookPoint, ForwardHook]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hooks = [
            (hook_point.is_input, hook)
            for thread_id, hook_point, hook in list(self.registrations)
            if thread_id == threading.get_ident()
        ]
        for hook in (hook for is_input, hook in hooks if is_input):
            inputs = [*args, *kwargs.values()]
            inputs[0] = apply_hook(hook, inputs[0], get_keras_mask(tree.flatten(inputs)[0]))
            args, kwargs = (
                tuple(inputs[: len(args)]),
                dict(zip(kwargs, inputs[len(args) :], strict=True)),
            )
        outputs, mask = call_with_mask(self.layer, self.original_call, args, kwargs)
        for hook in (hook for is_input, hook in hooks if not is_input):
            outputs = apply_hook(hook, outputs, mask)
        return outputs


@contextlib.contextmanager
def register_forward_hook(hook_point: HookPoint, hook: ForwardHook) -> Iterator[None]:
    """Call `hook` whenever the current thread runs a layer, within the context.

    Args:
        hook_point: The layer, and whether to read its input or its output.
        hook: A callback that receives that tensor and its mask.
    """
    attributes, registration = vars(hook_point.layer), (threading.get_ident(), hook_point, hook)
    with _ForwardHookDispatcher.lock:
        dispatcher = _ForwardHookDispatcher(hook_point.layer)
        if isinstance(dispatcher.original_call, _ForwardHookDispatcher):
            dispatcher = dispatcher.original_call
        dispatcher.registrations.append(registration)
        attributes.update(dispatcher.overrides)
    try:
        yield
    finally:
        with _ForwardHookDispatcher.lock:
            dispatcher.registrations.remove(registration)
            if not dispatcher.registrations:
                for name in dispatcher.overrides:
                    del attributes[name]
                attributes.update(dispatcher.shadowed_attributes)
