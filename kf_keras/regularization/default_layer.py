"""Selects the default layer of `regularize`: a CNN's pooled features, or the last hidden ones.

The head is the last projection (a dense layer or a convolution) on the path to the model's output.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from kf_keras.backend import Tensor
from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.forward_hooks import HookPoint, register_forward_hook
from kf_keras.keras_utils.graph_copy import is_graph_model, iterate_operations
from kf_keras.keras_utils.layer_tree import list_all_layers, list_child_layers
from kf_keras.regularization.targets import select_output

_DROPOUT_CLASSES = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)
_PADDING_CLASSES = (
    keras.layers.ZeroPadding1D,
    keras.layers.ZeroPadding2D,
    keras.layers.ZeroPadding3D,
)
_PROJECTION_CLASSES = (
    keras.layers.Dense,
    keras.layers.EinsumDense,
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv3D,
    keras.layers.Conv1DTranspose,
    keras.layers.Conv2DTranspose,
    keras.layers.Conv3DTranspose,
    keras.layers.SeparableConv1D,
    keras.layers.SeparableConv2D,
)
_CONVOLUTION_CLASSES = (
    keras.layers.Conv2D,
    keras.layers.SeparableConv2D,
    keras.layers.DepthwiseConv2D,
)
_HEAD_LAYER_CLASSES = (
    *_DROPOUT_CLASSES,
    *_PROJECTION_CLASSES,
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
)


def find_in_graph(model: keras.Model, output: str | int | None) -> HookPoint | None:
    """Find the default layer in the graph of a Functional or Sequential model.

    Args:
        model: Any Keras model.
        output: The name or index of the output from which the search starts.

    Returns:
        The hook point, or `None` if the model has custom code that must be traced.

    Raises:
        ValueError: The model has only built-in layers, and no hidden layer before a head.
    """
    if not is_graph_model(model):
        return None
    operations = list(_iterate_upstream_operations(model, output))
    after_head = itertools.takewhile(lambda operation: not _is_projection(operation), operations)
    if any(map(_may_contain_head, after_head)):
        return None
    if hook_point := _select_hook_point(model, operations):
        return hook_point
    layers = [
        operation
        for operation in iterate_operations(model)
        if isinstance(operation, keras.Layer) and not is_graph_model(operation)
    ]
    if all(map(is_builtin_layer, layers)):
        raise _make_no_hidden_layer_error(model)
    return None


def find_by_tracing(
    model: keras.Model,
    call_model: Callable[..., Any],
    arguments: tuple[Sequence[Any], dict[str, Any]],
    output: str | int | None,
) -> HookPoint:
    """Find the default layer of a model with custom code, by tracing a symbolic forward pass.

    Args:
        model: Any Keras model.
        call_model: The model's `call` method, without the KF mixins.
        arguments: The `args` and `kwargs` of a call. Tensors provide only their shape and dtype.
        output: The name or index of the output from which the search starts.

    Returns:
        The hook point.

    Raises:
        ValueError: The model has no hidden layer before a head.
    """

    def call_with_tensors(tensors: Iterator[Tensor]) -> Any:
        args, kwargs = tree.map_structure(
            lambda argument: next(tensors) if ops.is_tensor(argument) else argument, arguments
        )
        return call_model(*args, **kwargs)

    tracer = _LayerCallTracer(model, call_with_tensors)
    tracer.compute_output_spec(
        [
            keras.KerasTensor(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))
            for tensor in filter(ops.is_tensor, tree.flatten(arguments))
        ]
    )
    output_names = list(tracer.model_outputs) if isinstance(tracer.model_outputs, dict) else []
    model_output = select_output(tracer.model_outputs, output, output_names)
    projection_outputs = [call.output for call in tracer.calls if _is_projection(call.layer)]
    # An operation that is not a layer, such as `ops.softmax`, may follow the head.
    for tensor in [model_output, *projection_outputs[-1:]]:
        if hook_point := _select_hook_point(model, tracer.iterate_upstream_layers(tensor)):
            return hook_point
    raise _make_no_hidden_layer_error(model)


def is_builtin_layer(layer: keras.Layer) -> bool:
    """Return whether Keras itself defines the class of `layer`."""
    return type(layer).__module__.startswith("keras.")


def _is_projection(operation: Any) -> bool:
    """Return whether `operation` is a projection, or applies one to each time step."""
    if isinstance(operation, keras.layers.TimeDistributed):
        return any(map(_is_projection, list_all_layers(operation)))
    return isinstance(operation, _PROJECTION_CLASSES)


def _is_dropout(operation: Any) -> bool:
    if isinstance(operation, keras.layers.TimeDistributed):
        return _is_dropout(operation.layer)
    return isinstance(operation, _DROPOUT_CLASSES)


def _may_contain_head(operation: keras.Operation) -> bool:
    """Return whether `operation` is a custom layer that has a projection, or may yet build one."""
    if not isinstance(operation, keras.Layer) or is_builtin_layer(operation):
        return False
    return not operation.built or any(map(_is_projection, list_all_layers(operation)))


def _iterate_upstream_operations(
    model: keras.Model, output: str | int | None
) -> Iterator[keras.Operation]:
    """Yield the operations from `output` back to an input, along one path of the graph."""
    if isinstance(model, keras.Sequential):
        operations = model.layers[::-1]
    else:
        output_names = list(model.output) if isinstance(model.output, dict) else model.output_names
        output_tensor = select_output(model.output, output, output_names)
        operations = []
        for tensor, operation in private_api.iterate_producers(output_tensor):
            if any(tensor is model_input for model_input in model.inputs):
                break
            operations.append(operation)
    for operation in operations:
        if is_graph_model(operation):
            yield from _iterate_upstream_operations(operation, 0)
        else:
            yield operation


def _select_hook_point(model: keras.Model, upstream_operations: Iterable[Any]) -> HookPoint | None:
    """Select the default among operations that are ordered from the output to the input."""
    operations = list(
        itertools.dropwhile(lambda operation: not _is_projection(operation), upstream_operations)
    )
    return _find_global_pooling(model, operations) or _find_last_hidden_features(operations)


def _find_global_pooling(model: keras.Model, operations: Sequence[Any]) -> HookPoint | None:
    """Find the global average pooling that several projections follow.

    It is selected only if the model has convolutions and all are trainable. `operations` starts at
    the head and runs toward the input.
    """
    head_layers = list(
        itertools.takewhile(lambda layer: isinstance(layer, _HEAD_LAYER_CLASSES), operations)
    )
    producer = next(iter(operations[len(head_layers) :]), None)
    projection_count = sum(map(_is_projection, head_layers))
    trainable_flags = {
        layer.trainable
        for layer in list_all_layers(model)
        if isinstance(layer, _CONVOLUTION_CLASSES)
    }
    is_global_pooling = isinstance(producer, keras.layers.GlobalAveragePooling2D)
    if is_global_pooling and projection_count > 1 and trainable_flags == {True}:
        return HookPoint(producer)
    return None


def _find_last_hidden_features(operations: Sequence[Any]) -> HookPoint | None:
    """Find the input, before any dropout or padding, of the head at which `operations` starts."""
    for consumer, producer in itertools.pairwise(operations):
        if not isinstance(producer, keras.Layer):  # An operation such as `x + y` has no hook.
            return HookPoint(consumer, is_input=True)
        if not (_is_dropout(producer) or isinstance(producer, _PADDING_CLASSES)):
            return HookPoint(producer)
    return None


class _LayerCall(NamedTuple):
    """One call of a layer, with its first input and its first output."""

    layer: keras.Layer
    input: Tensor
    output: Tensor


class _LayerCallTracer(keras.Operation):
    """Records the calls of a model's leaf layers. In `compute_output_spec`, no state changes."""

    def __init__(self, model: keras.Model, call_model: Callable[..., Any]) -> None:
        super().__init__(name="kf_trace")
        # KF cannot attach inside a `TimeDistributed` layer, so that layer counts as a leaf.
        self.layers = [
            layer
            for layer in list_all_layers(model)
            if isinstance(layer, keras.layers.TimeDistributed) or not list_child_layers(layer)
        ]
        self.call_model = call_model

    def call(self, tensors: list[Tensor]) -> Any:
        self.calls: list[_LayerCall] = []
        input_stack: list[Tensor] = []  # Calls are nested inside a `TimeDistributed` layer.

        def record_input(tensor: Tensor, mask: Tensor | None) -> None:
            input_stack.append(tensor)

        def record_call(layer: keras.Layer, tensor: Tensor, mask: Tensor | None) -> None:
            self.calls.append(_LayerCall(layer, input_stack.pop(), tensor))

        with contextlib.ExitStack() as exit_stack:
            for layer in self.layers:
                input_point = HookPoint(layer, is_input=True)
                output_hook = functools.partial(record_call, layer)
                exit_stack.enter_context(register_forward_hook(input_point, record_input))
                exit_stack.enter_context(register_forward_hook(HookPoint(layer), output_hook))
            self.model_outputs = self.call_model(iter(tensors))
        self.model_inputs = tensors
        return self.model_outputs

    def iterate_upstream_layers(self, tensor: Tensor) -> Iterator[keras.Layer | None]:
        """Yield the layers that produced `tensor`, then `None` unless they start at an input."""
        for call in reversed(self.calls):
            if call.output is tensor:
                is_shared = sum(other.layer is call.layer for other in self.calls) > 1
                if is_shared and not (_is_projection(call.layer) or _is_dropout(call.layer)):
                    break  # For example, one ReLU layer that the whole model reuses.
                yield call.layer
                tensor = call.input
        if not any(tensor is model_input for model_input in self.model_inputs):
            yield None


def _make_no_hidden_layer_error(model: keras.Model) -> ValueError:
    return ValueError(
        f"'{model.name}' has no hidden layer before a final dense or convolutional layer. "
        "Specify the layers to regularize with `regularize(model, layers=[...])`."
    )
