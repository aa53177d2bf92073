"""Creates the concrete classes of `KFModel` instances, which have one of two forms.

    copy:     OuterTrainingMixin, KFModel, CopyMixin, the user's class, InnerTrainingMixin
    wrapper:  OuterTrainingMixin, a subclass of KFModel, WrapperMixin, InnerTrainingMixin

`CopyMixin` and `WrapperMixin` implement the same members, to which `KFModel` delegates everything
that differs between the forms.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.model_copy import copy_model_as
from kf_keras.regularization.site_record import SiteRecord
from kf_keras.regularization.training_mixins import InnerTrainingMixin, OuterTrainingMixin
from kf_keras.regularization.weights_layout import (
    SITE_RECORD_GROUP,
    SPLIT_SEED_KEY,
    STATE_GROUP,
    WRAPPER_LAYERS_GROUP,
)

# A wrapper runs its own versions of these methods, and never those of the inner model.
_BYPASSED_METHOD_NAMES = (
    *("fit", "evaluate", "predict", "train_step", "test_step", "predict_step"),
    *("compute_loss", "compute_metrics"),
)


class CopyMixin(keras.Model):
    """The form of `KFModel(model)`: a shallow copy of `model` that is an instance of its class."""

    trainable: bool
    _stored_kf_properties = frozenset({STATE_GROUP})
    """The properties of `KFModel` that are groups in a weights file."""

    def __init__(
        self,
        model: keras.Model,
        name: str | None = None,
        trainable: bool | None = None,
        dtype: Any = None,
    ) -> None:
        # `KFModel.__new__` has copied the attributes of `model`, so no base class is initialized.
        if name is not None:
            self.name = name
        if trainable not in (None, self.trainable):
            self.trainable = trainable
        if dtype is not None:
            self.dtype_policy = dtype
        self.kf_state.trainable = self.trainable
        self.__dict__[SITE_RECORD_GROUP] = SiteRecord(self)

    def _get_model_without_kf(self) -> keras.Model:
        """Return an uncompiled copy that has the user's class and no KF state."""
        base_model = copy_model_as(self, self._get_user_class(), keep_compiled=False)
        del vars(base_model)[STATE_GROUP], vars(base_model)[SITE_RECORD_GROUP]
        return base_model

    def _make_kf_config(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """Return the config entries of this form, given the serialized base model."""
        # On loading, Keras builds and compiles the copy instead of the base model.
        model_config = {
            key: value
            for key, value in model_config.items()
            if key not in ("build_config", "compile_config")
        }
        layer_configs = [layer.get_config() for layer in self.kf_state.attached_layers]
        return {"model": model_config, "taps": layer_configs}

    def load_own_variables(self, store: Any) -> None:
        if SPLIT_SEED_KEY in set(store.keys()):
            self.kf_state.has_found_wrapper_layout = True
            raise ValueError(
                "The weights file has the layout of a `KFModel` subclass. "
                "Load it with `model.load_weights`."
            )
        super().load_own_variables(store)


def _make_inner_model_property(name: str) -> property:
    return property(lambda self: getattr(self.model, name), doc=f"The inner model's `{name}`.")


class WrapperMixin(keras.Model):
    """The form of a `KFModel` subclass, which holds the user's model as `self.model`.

    All files of releases 0.1 and 0.2 also have this form. Its weights files differ from those of
    other models by a top-level entry `SPLIT_SEED_KEY`.
    """

    _stored_kf_properties = frozenset({STATE_GROUP, WRAPPER_LAYERS_GROUP})
    """The properties of `KFModel` that are groups in a weights file."""

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        # Without the inner model's dtype policy, `compile` would skip loss scaling.
        defaults = {"name": f"kf_{model.name}", "dtype": model.dtype_policy}
        super().__init__(**defaults | kwargs, autocast=False)
        private_api.disable_input_conversion(self)
        self.model, self.built = model, model.built

    input = _make_inner_model_property("input")
    inputs = _make_inner_model_property("inputs")
    input_shape = _make_inner_model_property("input_shape")
    output = _make_inner_model_property("output")
    outputs = _make_inner_model_property("outputs")
    output_shape = _make_inner_model_property("output_shape")
    layers = _make_inner_model_property("layers")
    summary = _make_inner_model_property("summary")

    @property
    def compute_dtype(self) -> str:
        """The variable dtype, because the inner layers cast their own inputs."""
        return self.variable_dtype

    def _get_model_without_kf(self) -> keras.Model:
        return self.model

    def _make_kf_config(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """Return the config entries of this form, given the serialized base model."""
        return {
            "model": model_config,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
        }

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Run Keras's `fit`, or raise `TypeError` if it would bypass the inner model's methods."""
        inner_class = type(self.model)
        overridden_names = [
            name
            for name in _BYPASSED_METHOD_NAMES
            if getattr(inner_class, name) is not getattr(keras.Model, name)
        ]
        if overridden_names:
            raise TypeError(
                f"{type(self).__name__} would bypass the methods {overridden_names} of "
                f"{inner_class.__name__}. Put all overrides in a subclass of "
                f"{inner_class.__name__}, and train `KFModel(model)` itself."
            )
        return super().fit(*args, **kwargs)

    def get_build_config(self) -> dict[str, Any]:
        """Return a config without shapes, which the inner model saves itself."""
        return {"built": True} if self.built else {}

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        self.kf_state.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if SPLIT_SEED_KEY not in keys:
            raise ValueError(
                f"The weights file has no '{SPLIT_SEED_KEY}' entry, so no `KFModel` subclass saved "
                "it. Load it with `model.model.load_weights` or `strip(model).load_weights`; both "
                "models share their weights with this one."
            )
        self.kf_state.load_own_variables(store)
        if other_entries := {key: store[key] for key in keys - {SPLIT_SEED_KEY}}:
            super().load_own_variables(other_entries)


@functools.cache
def make_copy_class(kf_class: Any, user_class: Any) -> Any:
    """Return the class of the copy form, for `KFModel` as `kf_class` and a model's `user_class`."""
    copy_class = _make_model_class(user_class.__name__, kf_class, CopyMixin, user_class)
    copy_class._get_user_class = staticmethod(lambda: user_class)
    if hasattr(user_class, "save_to_preset"):  # KerasHub loads a preset only as its own class.
        copy_class.save_to_preset = _save_base_model_to_preset
    return copy_class


@functools.cache
def make_wrapper_class(kf_class: Any) -> Any:
    """Return the class of the wrapper form, for `KFModel` or a subclass as `kf_class`."""
    return _make_model_class(kf_class.__name__, kf_class, WrapperMixin)


def _make_model_class(name: str, kf_class: Any, *base_classes: Any) -> Any:
    """Create a class with the training mixins, which Keras saves under the name of `kf_class`."""
    bases = OuterTrainingMixin, kf_class, *base_classes, InnerTrainingMixin
    model_class: Any = type(name, bases, {"__module__": kf_class.__module__})
    # Keras inspects these two signatures for `training` and `mask` parameters.
    for method_name in ("call", "compute_loss"):
        mixin_method = getattr(OuterTrainingMixin, method_name)
        overridden_method = getattr(super(OuterTrainingMixin, model_class), method_name)
        setattr(model_class, method_name, _copy_with_signature(mixin_method, overridden_method))
    package, _, stored_name = keras.saving.get_registered_name(kf_class).rpartition(">")
    if package:
        register = keras.saving.register_keras_serializable(package, stored_name)
        register(model_class)
        register(kf_class)  # The stored name resolves to the class that was registered last.
    return model_class


def _copy_with_signature(
    method: Callable[..., Any], signature_source: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a new method that calls `method` and has the signature of `signature_source`."""
    return functools.wraps(signature_source)(
        lambda self, *args, **kwargs: method(self, *args, **kwargs)
    )


def _save_base_model_to_preset(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    return model.without_taps().save_to_preset(*args, **kwargs)
