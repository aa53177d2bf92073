"""`KFRegularization`, the wrapper that adds a KF term for a layer's output."""

import functools
import math
from typing import Any, SupportsFloat

import keras
from keras import ops

from kf_keras import backend, kernels, losses
from kf_keras.backend import Tensor
from kf_keras.features import Pooling, check_pooling, is_channels_first
from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.forward_hooks import HookPoint, apply_hook, call_with_mask
from kf_keras.keras_utils.registry import register_class
from kf_keras.kernels import Gaussian, Laplacian, Matern, RadialKernel
from kf_keras.regularization.gradient_bound import fork_tensor
from kf_keras.regularization.guard import MissingLabelsGuard
from kf_keras.regularization.objectives import OBJECTIVES, TermInput, compute_group_bandwidths
from kf_keras.regularization.step_context import (
    RecordedFeatures,
    TrainStepContext,
    get_active_context,
)

type Weight = float | keras.optimizers.schedules.LearningRateSchedule

BANDWIDTH_RANGE = (0.3, 10.0)
KERNELS: dict[str, RadialKernel] = {
    "gaussian": Gaussian(),
    "laplacian": Laplacian(),
    "matern": Matern(nu=1.5),
    "matern52": Matern(nu=2.5),
}


class _ClipConstraint(keras.constraints.Constraint):
    """Clips a variable to [`min_value`, `max_value`]."""

    def __init__(self, min_value: float, max_value: float) -> None:
        self.min_value, self.max_value = min_value, max_value

    def __call__(self, value: Tensor) -> Tensor:
        return ops.clip(value, self.min_value, self.max_value)


@register_class("KFRegularization")
class KFRegularization(keras.layers.Wrapper):
    """Trains a layer so that kernel regression on half of a batch predicts the other half.

    The output is that of the wrapped layer. Inside a `KFModel`, each training step also adds
    `weight * kf_error(pooled output, labels, halves)` to the loss.

    Args:
        layer: Any layer or model. If it has several outputs, KF uses the first.
        weight: The coefficient of the KF term in the loss, or a schedule from
            `keras.optimizers.schedules` that maps the number of earlier training steps to it.
        bandwidth: The initial value of s in K = exp(-s D / mean(D)), where D is the matrix of
            squared distances between the pooled outputs.
        learn_bandwidth: Whether s is trained. It is then constrained to `BANDWIDTH_RANGE`.
        nugget: Added to the diagonal of the Gram matrix.
        kernel: "gaussian", "laplacian", "matern" (ν = 3/2) or "matern52", or any `RadialKernel`
            from `kf_keras.kernels` without a `sigma`.
        pooling: "average" over the spatial or time axes, "flatten", or a function of the layer's
            output. The result has shape (batch_size, feature_count). With labels for each token or
            pixel, "average" samples positions as rows instead.
        objective: "l2", "rho" (equation 1.2), or "literal" (equation 2.4: one direction, raw
            labels, a sum, and an unconstrained γ that starts at s / mean(D) of the first batch).
        warmup: The number of initial training steps in which the term is 0.
        output: The name or index of the model output whose targets this layer uses. The default is
            the `output` of the `KFModel`.
        **kwargs: Arguments of `keras.Layer`, such as `name`.

    Raises:
        ValueError: A numeric argument is out of range, or `kernel`, `pooling` or `objective` is
            not supported.

    Example:
        >>> import keras, kf_keras as kf
        >>> inputs = keras.Input((784,))
        >>> hidden = kf.KFRegularization(keras.layers.Dense(256, activation="relu"))(inputs)
        >>> model = kf.KFModel(keras.Model(inputs, keras.layers.Dense(10, "softmax")(hidden)))

    Reference:
        Yoo and Owhadi, arXiv 2002.08335.
    """

    def __init__(
        self,
        layer: keras.Layer,
        weight: Weight = 1.0,
        *,
        bandwidth: float = losses.DEFAULT_BANDWIDTH,
        learn_bandwidth: bool = True,
        nugget: float = losses.DEFAULT_NUGGET,
        kernel: str | RadialKernel = "gaussian",
        pooling: Pooling = "average",
        objective: str = "l2",
        warmup: int = 0,
        output: str | int | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(layer, keras.Layer):
            kwargs.setdefault("name", f"kf_{layer.name}")
        super().__init__(layer, **{"dtype": "float32", **kwargs}, autocast=False)
        for name, value in {"nugget": nugget, "warmup": warmup}.items():
            if not 0 <= value < math.inf:
                raise ValueError(
                    f"`{name}` must be finite and non-negative. Received: {name}={value}"
                )
        if objective not in OBJECTIVES:
            raise ValueError(
                f"`objective` must be one of {list(OBJECTIVES)}. Received: objective={objective!r}"
            )
        is_constrained = learn_bandwidth and objective != "literal"
        min_bandwidth, max_bandwidth = BANDWIDTH_RANGE if is_constrained else (1e-30, 1e30)
        if not min_bandwidth <= bandwidth <= max_bandwidth:
            raise ValueError(
                f"`bandwidth` must be positive and finite, and within {BANDWIDTH_RANGE} if it is "
                f"learned. Received: bandwidth={bandwidth}"
            )
        check_pooling(pooling)

        self.weight, self.nugget, self.warmup = _check_weight(weight), float(nugget), int(warmup)
        self.initial_bandwidth, self.learn_bandwidth = float(bandwidth), learn_bandwidth
        self.kernel, self.target_output = _resolve_kernel(kernel), output
        self.pooling, self.objective = pooling, objective
        self.supports_masking = True
        private_api.disable_input_conversion(self)
        self.guard = MissingLabelsGuard(self.name)
        if learn_bandwidth:
            # This is log(s / initial s), so weight decay only moves s toward its initial value.
            self.log_bandwidth = self.add_weight(
                shape=(),
                initializer="zeros",
                constraint=_ClipConstraint(
                    math.log(min_bandwidth / bandwidth), math.log(max_bandwidth / bandwidth)
                ),
                autocast=False,
                regularizer=self.guard,
                name="log_bandwidth",
            )
        if objective == "literal":
            # This is mean(D) of the first batch, and 0 before that batch.
            self.first_spread = self.add_weight(
                shape=(),
                initializer="zeros",
                trainable=False,
                autocast=False,
                aggregation="only_first_replica",
                name="first_spread",
            )

    @property
    def site(self) -> HookPoint:
        """The layer whose output, or input, provides the features."""
        return HookPoint(self.layer)

    @property
    def bandwidth(self) -> Tensor:
        """The current value of s, as a scalar tensor."""
        initial_value = ops.convert_to_tensor(self.initial_bandwidth, "float32")
        if not self.learn_bandwidth:
            return initial_value
        return initial_value * ops.exp(self.log_bandwidth)

    @property
    def kernel_name(self) -> str | None:
        """The key of `kernel` in `KERNELS`, or `None` if it has none."""
        return next((name for name, kernel in KERNELS.items() if kernel == self.kernel), None)

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, except `layer` and those of `keras.Layer`."""
        return {
            "weight": self.weight,
            "bandwidth": self.initial_bandwidth,
            "learn_bandwidth": self.learn_bandwidth,
            "nugget": self.nugget,
            "kernel": self.kernel_name or self.kernel,
            "pooling": self.pooling,
            "objective": self.objective,
            "warmup": self.warmup,
            "output": self.target_output,
        }

    def bandwidth_for(self, spreads: Tensor) -> Tensor:
        """Compute s for each group of rows. It depends on `spreads` only for "literal".

        Args:
            spreads: mean(D) of each group, with shape (group_count, 1, 1).

        Returns:
            The bandwidths, with a shape that broadcasts to that of `spreads`.
        """
        return compute_group_bandwidths(self.bandwidth, _get_first_spread(self), spreads)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only the wrapped layer can interpret the arguments, so it builds itself when it is called.
        self.built = True
        return super().__call__(*args, **kwargs)

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if (context := get_active_context()) is None:
            return self.guard.guard_outputs(self.layer(*args, **kwargs), training, self.trainable)
        outputs, mask = call_with_mask(self.layer, self.layer, args, kwargs)
        return apply_hook(functools.partial(record_features, context, self), outputs, mask)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("training", None)
        return self.layer(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """Return `None`, because the wrapped layer has already attached its output's mask."""

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | serialize_options(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KFRegularization":
        layer = keras.saving.deserialize_keras_object(config["layer"])
        return cls(**deserialize_options(config) | {"layer": layer})


def serialize_options(layer: KFRegularization) -> dict[str, Any]:
    """Return `layer.options` in the form that a Keras config stores."""
    return layer.options | {
        "weight": keras.saving.serialize_keras_object(layer.weight),
        "kernel": layer.kernel_name or kernels.to_config(layer.kernel),
        "pooling": keras.saving.serialize_keras_object(layer.pooling),
    }


def deserialize_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config`, with the options that `serialize_options` converted as objects."""
    kernel = config["kernel"]
    return config | {
        "weight": keras.saving.deserialize_keras_object(config["weight"]),
        "kernel": kernel if isinstance(kernel, str) else kernels.from_config(kernel),
        "pooling": keras.saving.deserialize_keras_object(config["pooling"]),
    }


def record_features(
    context: TrainStepContext, layer: KFRegularization, tensor: Tensor, mask: Tensor | None
) -> Tensor | None:
    """Store `tensor` in the current forward pass of `context`. This is a `ForwardHook`.

    Args:
        context: The active training step.
        layer: The KF layer that regularizes `tensor`.
        tensor: The tensor (n, ...) at `layer.site`.
        mask: The Keras mask of `tensor`, or `None`.

    Returns:
        The tensor that the rest of the model must receive instead of `tensor`, or `None`.
    """
    if backend.is_in_symbolic_scope():
        return None
    layer.guard.has_unlabeled_pass = False
    if layer.weight == 0 or not backend.is_dense_float(tensor):
        task_branch, kf_branch, channel = None, ops.stop_gradient(tensor), None
    else:
        record_norms = functools.partial(context.record_gradient_norms, layer)
        task_branch, kf_branch, channel = fork_tensor(tensor, record_norms)
    forward_pass = context.forward_passes[-1]
    # A model may call one Dropout layer several times. KF uses only the input of its last call.
    retained_features = [
        features
        for features in forward_pass.features
        if not (layer.site.is_input and features.layer is layer)
    ]
    has_channels_first = is_channels_first(layer.site.layer, context.model)
    forward_pass.features = [
        *retained_features,
        RecordedFeatures(layer, kf_branch, mask, has_channels_first, channel),
    ]
    return task_branch


def make_term_input(layer: KFRegularization, rows: Tensor, channel: Tensor | None) -> TermInput:
    """Combine the feature `rows` (n, d) of one call of `layer` with the layer's settings."""
    return TermInput(
        features=rows,
        channel=channel,
        source_description=str(layer.site),
        objective=layer.objective,
        kernel=layer.kernel,
        bandwidth=layer.bandwidth,
        first_spread=_get_first_spread(layer),
        nugget=layer.nugget,
        weight=layer.weight,
        warmup_steps=layer.warmup,
    )


def _get_first_spread(layer: KFRegularization) -> keras.Variable | None:
    return layer.first_spread if layer.objective == "literal" else None


def _check_weight(weight: Any) -> Weight:
    """Return `weight` as a float or a schedule, or raise `ValueError`."""
    if isinstance(weight, keras.optimizers.schedules.LearningRateSchedule):
        return weight
    if not isinstance(weight, SupportsFloat) or not 0 <= float(weight) < math.inf:
        raise ValueError(
            "`weight` must be finite and non-negative, or a schedule from "
            f"`keras.optimizers.schedules`. Received: weight={weight!r}"
        )
    return float(weight)


def _resolve_kernel(kernel: Any) -> RadialKernel:
    """Return the kernel that `kernel` is or names, or raise `ValueError`."""
    if isinstance(kernel, str) and kernel in KERNELS:
        return KERNELS[kernel]
    if not isinstance(kernel, RadialKernel):
        raise ValueError(
            f"`kernel` must be one of {list(KERNELS)}, or a radial kernel from `kf_keras.kernels`, "
            f"because KF computes only distances. Received: kernel={kernel!r}"
        )
    if kernel.sigma is not None:
        raise ValueError(
            "`kernel` must have no `sigma`, because `bandwidth` sets its width relative to the "
            f"features. Received: kernel={kernel!r}"
        )
    return kernel
