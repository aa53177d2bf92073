"""Wrappers for every private Keras name that the package uses.

`tests/keras_utils/test_private_api.py` tests each of them.
"""

import copy
import functools
import inspect
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import keras
import wrapt
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.models import cloning
from keras.src.saving.saving_lib import H5IOStore, ShardedH5IOStore

__all__ = ["get_keras_mask"]


def disable_input_conversion(layer: keras.Layer) -> None:
    """Stop Keras from converting a layer's call arguments to tensors, and from checking them.

    Args:
        layer: A wrapper, which leaves conversion and validation to the layer that it wraps.
    """
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def copy_tensor_metadata(source: Any, destination: Any) -> None:
    """Copy a tensor's mask, and the logits that a softmax or a sigmoid caches for the loss.

    Args:
        source: A tensor of the backend.
        destination: A tensor with the same values, which replaces `source`.
    """
    set_keras_mask(destination, get_keras_mask(source))
    if keras.config.backend() == "tensorflow" and hasattr(source, "_keras_logits"):
        destination._keras_logits = source._keras_logits


def iterate_producers(
    tensor: keras.KerasTensor,
) -> Iterator[tuple[keras.KerasTensor, keras.Operation]]:
    """Traverse a graph backward to an input, following one argument of each operation.

    That argument is the first one that is not an input of the graph, if there is one.

    Args:
        tensor: The symbolic tensor at which the traversal starts.

    Yields:
        Each tensor on the path, with the operation that produced it.
    """
    tensors = [tensor]
    while tensors:
        operation, node_index, _ = tensors[0]._keras_history
        yield tensors[0], operation
        tensors = sorted(
            operation._inbound_nodes[node_index].input_tensors,
            key=lambda argument: isinstance(argument._keras_history[0], keras.layers.InputLayer),
        )


def list_graph_calls(graph: keras.Function) -> list[tuple[keras.Operation, Any, Any]]:
    """List the calls that define a graph, in topological order.

    Args:
        graph: A Functional model.

    Returns:
        The operation of each call, its (args, kwargs), and its symbolic outputs.
    """
    return [
        (node.operation, (node.arguments.args, node.arguments.kwargs), node.outputs)
        for depth in sorted(graph._nodes_by_depth, reverse=True)
        for node in graph._nodes_by_depth[depth]
    ]


def get_metric_mode(metric: keras.Metric) -> str | None:
    """Return "max" or "min" as `EarlyStopping(mode="auto")` infers it, or `None` if it cannot."""
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def get_metric_function(metric: keras.Metric) -> functools.partial[Any] | None:
    """Return the function of (y_true, y_pred) whose mean is `metric`, or `None` if it has none."""
    if type(metric).update_state is not keras.metrics.MeanMetricWrapper.update_state:
        return None
    return functools.partial(metric._fn, **metric._fn_kwargs)


def move_callback_to_front(callback: keras.callbacks.Callback) -> None:
    """Run `callback` before the others of its `CallbackList`, so that they receive what it logs.

    A callback has no reference to its list, so call this from `set_params`, which the list calls.
    A preceding `SwapEMAWeights` remains first, because it determines the weights.

    Args:
        callback: The callback to move. Nothing happens if no `CallbackList` is on the call stack.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), keras.callbacks.CallbackList):
        frame = frame.f_back
    if frame is None or callback not in (callback_list := frame.f_locals["self"]).callbacks:
        return
    preceding = callback_list.callbacks[: callback_list.callbacks.index(callback)]
    front = [other for other in preceding if isinstance(other, keras.callbacks.SwapEMAWeights)]
    front.append(callback)
    # The caller is iterating over the old list, so it is replaced and not modified.
    callback_list.callbacks = front + [
        other for other in callback_list.callbacks if other not in front
    ]


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the arguments of `keras.Model.compile`, which `get_compile_config` would serialize.

    Args:
        model: Any Keras model.

    Returns:
        The arguments by name, or an empty dict if they were not recorded.
    """
    # A loaded model that overrides `compile` can be compiled without having this attribute.
    if not (model.compiled and hasattr(model, "_compile_config")):
        return {}
    # Keras does not record `auto_scale_loss`, but `model.optimizer` already reflects it.
    return model._compile_config.config | {"optimizer": model.optimizer, "auto_scale_loss": False}


def get_optimizer_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return `optimizer.get_config()`, without serializing a schedule or another callable.

    Args:
        optimizer: A Keras optimizer that wraps no other optimizer.

    Returns:
        The config, whose "learning_rate" is a number or the callable itself.
    """
    if not callable(learning_rate := optimizer._learning_rate):
        return optimizer.get_config()
    optimizer_copy = object.__new__(type(optimizer))  # `copy.copy` would serialize the optimizer.
    vars(optimizer_copy).update(vars(optimizer), _learning_rate=None)
    return optimizer_copy.get_config() | {"learning_rate": learning_rate}


def get_optimizer_map(optimizer: keras.optimizers.MultiOptimizer) -> Any:
    """Return the `optimizer_map` argument of a `MultiOptimizer`.

    Args:
        optimizer: The optimizer to read.

    Returns:
        An `OptimizerMap`, or a function that maps a variable to its optimizer.
    """
    return optimizer._optimizer_map


def get_weight_decay_exclusions(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return the state of `exclude_from_weight_decay`, which `get_config` omits.

    Args:
        optimizer: Any Keras optimizer.

    Returns:
        Shallow copies of the attributes that hold this state, by name.
    """
    return {
        name: copy.copy(value)
        for name, value in vars(optimizer).items()
        if name.startswith("_exclude_from_weight_decay")
    }


def get_tracker(layer: keras.Layer) -> Any:
    """Return the object that adds a layer's attributes to its variables, layers and metrics.

    Args:
        layer: Any Keras layer.

    Returns:
        The layer's `Tracker`.
    """
    return layer._tracker


def register_parameters(layer: keras.Layer) -> None:
    """Register a layer's current variables with torch, for `parameters` and `zero_grad`.

    Args:
        layer: A layer whose variables changed after it was built.
    """
    layer._post_build()


def reset_compile_state(model: keras.Model) -> None:
    """Reinitialize a model's `Trainer`, which is the first base class of `keras.Model`.

    Args:
        model: The model to mark as uncompiled.
    """
    keras.Model.__bases__[0].__init__(model)


def is_saving_legacy_h5() -> bool:
    """Return whether Keras is currently saving a model in the legacy `.h5` format."""
    return bool(get_global_attribute("use_legacy_config"))


def list_variable_groups(store: Any) -> set[str]:
    """Return the groups of a weights file that hold variables, below the layer being loaded.

    Args:
        store: The argument of the layer's `load_own_variables`. A dict has no groups.

    Returns:
        Paths relative to the layer's group, without the final "/vars".
    """
    if not isinstance(store, H5IOStore):
        return set()
    prefix = posixpath.join("/", store._h5_entry_path, "")
    paths: list[str] = []
    if isinstance(store, ShardedH5IOStore):
        paths += store.sharding_config["weight_map"]
    elif prefix in store.h5_file:
        store.h5_file[prefix].visit(lambda name: paths.append(posixpath.dirname(prefix + name)))
    relative_paths = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return {path.removesuffix("/vars") for path in relative_paths if path.endswith("/vars")}


class GraphCloneMixin(keras.Model):
    """Hook for `keras.models.clone_model`, which ignores a Functional or Sequential model's config.

    Keras has no such hook, so this module wraps its two functions that clone a graph. They are
    unchanged for all other models.
    """

    def _clone_graph(
        self,
        clone_graph: Callable[[keras.Model], keras.Model],
        get_layer_clone: Callable[[keras.Layer], keras.Layer],
        /,
    ) -> keras.Model:
        """Return the result of `clone_model`.

        Args:
            clone_graph: Keras's implementation, bound to the other arguments of `clone_model`.
            get_layer_clone: The `clone_function`, which caches its result for each layer.
        """
        raise NotImplementedError


def _dispatch_graph_clone(clone_graph: Any, instance: None, args: Any, kwargs: Any) -> keras.Model:
    if not (args and isinstance(args[0], GraphCloneMixin)):
        return clone_graph(*args, **kwargs)
    return args[0]._clone_graph(
        lambda model: clone_graph(model, **kwargs), kwargs["clone_function"]
    )


wrapt.wrap_function_wrapper(cloning, "_clone_sequential_model", _dispatch_graph_clone)
wrapt.wrap_function_wrapper(cloning, "_clone_functional_model", _dispatch_graph_clone)


class EpochLogsMixin(keras.Model):
    """Hook for extending the logs after an epoch's last step, before validation resets them."""

    def _get_epoch_logs(self, last_logs: Any, get_default_logs: Callable[[Any], Any], /) -> Any:
        """Return the logs of the epoch.

        Args:
            last_logs: The logs of the last step.
            get_default_logs: Keras's implementation, which maps `last_logs` to the epoch's logs.
        """
        raise NotImplementedError

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        return self._get_epoch_logs(logs, super()._get_metrics_result_or_logs)

    def _select_listed_logs(self, logs: dict[str, Any], /) -> dict[str, Any]:
        """Return the `logs` whose values `train_on_batch` returns unless `return_dict` is set."""
        raise NotImplementedError

    def _flatten_metrics_in_order(self, logs: Any) -> Any:
        return super()._flatten_metrics_in_order(self._select_listed_logs(logs))


class CustomMomentsBatchNorm(keras.layers.BatchNormalization):
    """Batch normalization whose batch statistics are computed by a subclass."""

    def compute_moments(self, inputs: Any) -> tuple[Any, Any]:
        """Compute the statistics by which a training batch is normalized.

        Args:
            inputs: A tensor of shape (n, ..., channels).

        Returns:
            The mean and the variance, each of shape (channels,).
        """
        raise NotImplementedError

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        return self.compute_moments(inputs)
