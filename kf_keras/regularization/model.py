"""`KFModel`, which trains a model's KF layers and keeps the model's class."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from kf_keras import backend
from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.layer_tree import find_layer, list_all_layers
from kf_keras.keras_utils.model_copy import copy_model_as
from kf_keras.keras_utils.registry import register_class
from kf_keras.regularization import weights_layout
from kf_keras.regularization.attached_layer import AttachedKFLayer
from kf_keras.regularization.cloning import clone_attached_layer
from kf_keras.regularization.layer import KFRegularization
from kf_keras.regularization.metrics import KFMetrics
from kf_keras.regularization.model_classes import CopyMixin, make_copy_class, make_wrapper_class
from kf_keras.regularization.state import KFState
from kf_keras.regularization.targets import Targets, read_row_targets, select_output_labels
from kf_keras.regularization.training_mixins import OuterTrainingMixin, enter_train_step
from kf_keras.regularization.weight_lists import WeightListMixin
from kf_keras.regularization.wrapper_weights import load_wrapper_weights

_LEGACY_H5_MESSAGE = (
    "Keras cannot load a model with KF from its legacy .h5 format. Save to '.keras' or "
    "'.weights.h5', or save `kf_keras.strip(model)`."
)


@register_class("KFModel")
class KFModel(private_api.GraphCloneMixin, WeightListMixin):
    """Trains a model that contains `KFRegularization` layers, or models from `regularize`.

    The result is also an instance of the model's class, with the same layers and attributes, so
    its preprocessing, `compute_loss`, `train_step` and other methods still apply. If `model` is
    compiled, so is the result, with a new optimizer. A subclass of `KFModel` is a separate model
    instead, which holds `model` as `self.model`.

    Each training step draws class-balanced halves of the batch (under a strategy, of the global
    batch), solves the systems of all KF layers together, and adds one term for each layer. `fit`
    logs `kf_error`. Each epoch also logs one entry for each layer, `kf_gradient_ratio` (the norm of
    KF's gradient at the features, relative to the task's), `kf_scored` (the fraction of rows that
    were scored) and `kf_failures` (the number of terms that were skipped because their
    factorization failed). The logged `loss` excludes the KF terms, so it is comparable to
    `val_loss`.

    Args:
        model: A Functional, Sequential or subclassed model.
        targets: "classes" (ids), "probabilities" (one-hot or soft), "binary", "multilabel" or
            "regression", or a dict of those by output name. By default, it is inferred from the
            compiled loss.
        output: The name or index of the output whose targets KF uses, if there are several. A KF
            layer's own `output` takes precedence.
        seed: The seed of the splits. Keras's global seed is neither used nor advanced.
        taps: The KF layers that `regularize` attaches to the model with forward hooks.
        **kwargs: `name`, `trainable` or `dtype`, to override those of `model`.

    Raises:
        TypeError: `model` is not a Keras model, or is already a `KFModel`.
        ValueError: `model` is built and has no KF layer, or `targets` is not supported.

    Example:
        >>> import keras, kf_keras as kf
        >>> hidden = kf.KFRegularization(keras.layers.Dense(64, "relu"))
        >>> model = kf.KFModel(keras.Sequential([hidden, keras.layers.Dense(1)]))
        >>> model.compile("adam", "mse")
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not KFModel:
            return keras.Layer.__new__(_get_concrete_class(cls))
        model = args[0] if args else kwargs.get("model")
        check_model(model)
        user_class: Any = type(model)
        return copy_model_as(model, make_copy_class(KFModel, user_class))

    def __init__(
        self,
        model: keras.Model,
        *,
        targets: str | Mapping[str, str] | None = None,
        output: str | int | None = None,
        seed: int = 0,
        taps: Sequence[AttachedKFLayer] = (),
        **kwargs: Any,
    ) -> None:
        check_model(model)
        # Assigning through `__dict__` bypasses Keras's attribute tracking.
        self.__dict__[weights_layout.STATE_GROUP] = KFState(taps, targets, output, seed)
        super().__init__(model, **kwargs)  # That of `CopyMixin` or `WrapperMixin`.
        if hasattr(model, "output_names"):
            # Losses and metrics are keyed by these names, which must be the same as without KF.
            wrapped_names = {layer.name: layer.layer.name for layer in self.kf_layers}
            self.output_names = [wrapped_names.get(name, name) for name in model.output_names]
            if self.compiled and self.output_names != model.output_names:
                keras.Model.compile(self, **private_api.get_compile_arguments(self))
        if self.built:
            self._attach_kf_layers_by_path()
            self._ensure_kf_metrics()  # Their variable must be created in the strategy's scope.
            private_api.register_parameters(self)

    @property
    def kf_state(self) -> KFState:
        """The state that KF adds to the model. It is stored under its name in a weights file."""
        return vars(self)[weights_layout.STATE_GROUP]

    @property
    def kf_layers(self) -> list[KFRegularization]:
        """The KF layers, at any depth.

        Those that are attached to a frozen inner model are included only if there are no others.
        """
        all_layers = list_kf_layers(self)
        active_layers = [
            layer
            for layer in all_layers
            if layer.trainable
            or layer in self.kf_state.attached_layers
            or not isinstance(layer, AttachedKFLayer)
        ]
        return active_layers or all_layers

    @property
    def kf_logs(self) -> KFMetrics:
        """The KF metrics. They are created on first use, since `build` may create KF layers."""
        return self._ensure_kf_metrics()

    @property
    def variables(self) -> list[keras.Variable]:
        if weights_layout.STATE_GROUP not in vars(self):  # `__init__` has not run yet.
            return super().variables
        if self.built:
            self._ensure_kf_metrics()  # JAX lists the variables before it first calls the model.
        return [*super().variables, *self.kf_state.variables]

    @property
    def weights(self) -> list[keras.Variable]:
        return [*super().weights, *self.kf_state.weights]

    @keras.Model.trainable.setter
    def trainable(self, value: bool) -> None:
        super(KFModel, type(self)).trainable.fset(self, value)
        self.kf_state.trainable = value

    @contextlib.contextmanager
    def kf_step(self, y: Any, sample_weight: Any = None) -> Iterator[None]:
        """Open a context in which each forward pass adds the KF terms to `losses`.

        Args:
            y: The labels of the batch, as `fit` accepts them.
            sample_weight: The sample weights of the rows or of their positions, or `None`.

        Example:
            >>> import keras, numpy as np, kf_keras as kf
            >>> x, y = np.random.default_rng(0).random((8, 4), "float32"), np.arange(8) % 2
            >>> layers = [keras.Input((4,)), keras.layers.Dense(16), keras.layers.Dense(2)]
            >>> model = kf.regularize(keras.Sequential(layers), verbose=False)
            >>> with model.kf_step(y):  # A training loop also opens a gradient tape.
            ...     outputs = model(x, training=True)
            ...     print(len(model.losses))
            1
        """
        with enter_train_step(self, y, sample_weight) as context:
            context.labels.is_explicit = True
            yield

    def read_targets(self, y: Any, sample_weight: Any, outputs: Any) -> Targets:
        """Convert the labels of a batch to the targets of the KF loss.

        Args:
            y: The labels, as `fit` accepts them: (n,) or (n, k) for each output.
            sample_weight: The sample weights (n,), or `None`.
            outputs: The model's outputs for the batch.

        Returns:
            The targets of the output that KF uses.

        Raises:
            ValueError: The output or the target type is ambiguous, or `y` is not supported.
        """
        return read_row_targets(select_output_labels(self, y, sample_weight, outputs))

    def without_taps(self) -> keras.Model:
        """Return the model without the KF layers that `regularize` attached.

        Returns:
            An uncompiled copy that has the original class and the current attributes. For a
            subclass of `KFModel`, it is `self.model`.
        """
        return self._get_model_without_kf()

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Return a layer as Keras does, but also search wrappers and nested models for `name`.

        Args:
            name: The name of a layer, at any depth.
            index: The index of a layer in `layers`.

        Returns:
            The layer.

        Raises:
            ValueError: The arguments do not identify exactly one layer.
        """
        if name is None or index is not None or name in [layer.name for layer in self.layers]:
            return super().get_layer(name, index)
        return find_layer(self, name)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train with the model's `fit`, which receives all arguments.

        Returns:
            The training history, including the KF logs.

        Raises:
            ValueError: A variable was created outside the scope of the distribution strategy, or
                a `ModelCheckpoint` would write the legacy .h5 format.
        """
        if unscoped_paths := backend.find_unscoped_variable_paths(self):
            raise ValueError(
                f"'{unscoped_paths[0]}' was not created under the strategy that trains this model. "
                "Build the model, wrap it and compile it, all inside `with strategy.scope():`."
            )
        callbacks = kwargs.get("callbacks", args[5:6])
        for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
            is_checkpoint = isinstance(callback, keras.callbacks.ModelCheckpoint)
            if is_checkpoint and not callback.save_weights_only:
                _check_not_legacy_h5(callback.filepath)
        return super().fit(*args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Export `without_taps()`, which has no KF state. The arguments are those of Keras."""
        return self.without_taps().export(*args, **kwargs)

    def save(self, filepath: str | Path, *args: Any, **kwargs: Any) -> Any:
        _check_not_legacy_h5(filepath)
        return super().save(filepath, *args, **kwargs)

    def load_weights(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """Load weights that this model, or the same model without KF, saved in any release.

        Args:
            filepath: The path of the weights file.
            *args: Arguments of `keras.Model.load_weights`.
            **kwargs: Keyword arguments of `keras.Model.load_weights`.

        Raises:
            ValueError: The file does not match the model, or has KF state for other layers.
        """
        self.kf_state.has_found_wrapper_layout = False
        try:
            super().load_weights(filepath, *args, **kwargs)
        except ValueError:
            if not self.kf_state.has_found_wrapper_layout:
                raise
        if self.kf_state.has_found_wrapper_layout:
            self._attach_kf_layers_by_path()
            load_wrapper_weights(
                self,
                make_wrapper_class(KFModel),
                lambda wrapper: wrapper.load_weights(filepath, *args, **kwargs),
            )

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        weights_layout.check_stored_groups(
            private_api.list_variable_groups(store),
            attached_count=len(self.kf_state.attached_layers),
            kf_layer_count=len(list_kf_layers(self)),
        )

    def __dir__(self) -> list[str]:
        """Hide this class's properties, which Keras would use as paths in a weights file."""
        hidden_names = {
            name for name, member in vars(KFModel).items() if isinstance(member, property)
        }
        hidden_names -= {*dir(keras.Model), *self._stored_kf_properties}
        return [name for name in super().__dir__() if name not in hidden_names]

    def __reduce__(self) -> Any:
        """Use the loader of `keras.Model`, because pickle cannot import a dynamic class."""
        load_model, arguments = super().__reduce__()
        return getattr(keras.Model, load_model.__name__), arguments

    def get_config(self) -> dict[str, Any]:
        if private_api.is_saving_legacy_h5():
            raise ValueError(_LEGACY_H5_MESSAGE)
        state, base_model = self.kf_state, self.without_taps()
        # Keras identifies objects by `id` while it saves, so `base_model` must stay referenced.
        state.get_serialized_model = lambda: base_model
        model_config = keras.saving.serialize_keras_object(base_model)
        return self._get_kf_options() | self._make_kf_config(model_config)

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> "KFModel":
        if issubclass(cls, CopyMixin):
            user_class = cls._get_user_class()
            if "taps" not in config:  # `clone_model` resolves the name of `user_class` to `cls`.
                return user_class.from_config(config)
            custom_objects = {user_class.__name__: user_class} | (custom_objects or {})
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        config = config | {"model": model}
        if "taps" in config:  # Only the copy form stores this key.
            config["taps"] = list(map(AttachedKFLayer.from_config, config["taps"]))
            return KFModel(**config)
        return _get_concrete_class(cls)(**config)

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)
        self._attach_kf_layers_by_path()

    def _get_kf_options(self) -> dict[str, Any]:
        """Return the constructor's arguments that configure KF, except for the KF layers."""
        state = self.kf_state
        return {"targets": state.target_type, "output": state.target_output, "seed": state.seed}

    def _clone_graph(
        self,
        clone_graph: Callable[[keras.Model], keras.Model],
        get_layer_clone: Callable[[keras.Layer], keras.Layer],
    ) -> keras.Model:
        base_clone = clone_graph(self.without_taps())
        attached_layers = [
            clone_attached_layer(layer, self, base_clone, get_layer_clone)
            for layer in self.kf_state.attached_layers
        ]
        clone = KFModel(base_clone, taps=attached_layers, **self._get_kf_options())
        if self.compiled:
            clone.compile_from_config(self.get_compile_config())
        return clone

    def _attach_kf_layers_by_path(self) -> None:
        for layer in self.kf_state.attached_layers:
            if not layer.is_attached and layer.layer_path is not None:
                layer.attach_by_path(self)

    def _ensure_kf_metrics(self) -> KFMetrics:
        """Return the metrics, creating them if needed. Raise `ValueError` without a KF layer."""
        state = self.kf_state
        if state.kf_metrics is None:
            if not (layers := list_kf_layers(self)):
                raise ValueError(
                    f"'{self.name}' has no KF layer. Wrap a layer in `kf_keras.KFRegularization`, "
                    "or call `kf_keras.regularize(model)`."
                )
            state.kf_metrics = KFMetrics(layers)
        return state.kf_metrics


def list_kf_layers(model: keras.Model) -> list[KFRegularization]:
    """Return all KF layers of `model`, at any depth and frozen or not, the attached ones first."""
    layers = list_all_layers(model)
    kf_models = [layer for layer in (model, *layers) if isinstance(layer, KFModel)]
    return [
        *(layer for kf_model in kf_models for layer in kf_model.kf_state.attached_layers),
        *(layer for layer in layers if isinstance(layer, KFRegularization)),
    ]


def check_model(model: Any) -> None:
    """Raise `TypeError` unless `model` is a Keras model other than a `KFModel`."""
    is_torch_module = any(base.__module__.startswith("torch.nn") for base in type(model).__mro__)
    if is_torch_module and not isinstance(model, keras.Layer):
        raise TypeError(
            f"`model` must be a Keras model, but {type(model).__name__} is a torch module. In a "
            "torch training loop, add `kf_keras.kf_error(features, y, "
            "kf_keras.balanced_halves(y, step))` to the loss. See docs/own-training.md."
        )
    if not isinstance(model, keras.Model) or isinstance(model, KFModel):
        raise TypeError(
            f"`model` must be a Keras model other than a `KFModel`. Received: model={model}"
        )


def _get_concrete_class(kf_class: Any) -> Any:
    """Return `kf_class` if it has the training mixins, and otherwise its wrapper class."""
    return kf_class if issubclass(kf_class, OuterTrainingMixin) else make_wrapper_class(kf_class)


def _check_not_legacy_h5(filepath: str | Path) -> None:
    if str(filepath).endswith((".h5", ".hdf5")):
        raise ValueError(f"{_LEGACY_H5_MESSAGE} Received: filepath={filepath}")
