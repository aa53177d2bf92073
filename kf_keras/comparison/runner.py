"""Paired training runs, in which the seed determines the initial weights and the batches."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from kf_keras import backend
from kf_keras.comparison.metrics import KerasMetric
from kf_keras.comparison.scores import Scores, ValidationSet
from kf_keras.comparison.snapshot import VariableSnapshot
from kf_keras.keras_utils.layer_tree import list_all_layers
from kf_keras.regularization.api import regularize
from kf_keras.regularization.model import list_kf_layers

type ModelFactory = Callable[[], keras.Model]
"""A function that builds and compiles a new model."""

_FILE_WRITING_CALLBACKS = (
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.BackupAndRestore,
    keras.callbacks.CSVLogger,
)


class Run(NamedTuple):
    """The result of training one method with one seed.

    Attributes:
        scores: The scores of the trained model.
        seconds: The duration of `fit`.
        includes_compilation: Whether this was the first run of its model in a process.
    """

    scores: Scores
    seconds: float
    includes_compilation: bool = False


def _list_non_kf_weights(model: keras.Model) -> list[keras.Variable]:
    """Return the weights of `model`, except those that its KF layers add."""
    kf_layers = list_kf_layers(model)
    wrapped_ids = {id(weight) for kf_layer in kf_layers for weight in kf_layer.layer.weights}
    kf_ids = {id(weight) for kf_layer in kf_layers for weight in kf_layer.weights} - wrapped_ids
    return [weight for weight in model.weights if id(weight) not in kf_ids]


def _describe_initialization(model: keras.Model) -> list[Any]:
    """Return the weight shapes of `model`, and its initializers' types and non-seed arguments."""
    initializers = [
        attribute
        for layer in list_all_layers(model)
        for attribute in vars(layer).values()
        if isinstance(attribute, keras.Initializer)
    ]
    description: list[Any] = [tuple(weight.shape) for weight in _list_non_kf_weights(model)]
    for initializer in initializers:
        arguments = [value for name, value in vars(initializer).items() if "seed" not in name]
        description.append((type(initializer), repr(arguments)))
    return description


class _ReseedCallback(keras.callbacks.Callback):
    """A callback that resets the global seed before each epoch, to pair the batches on torch.

    torch shuffles with the global generator, which dropout and model building also advance.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        keras.utils.set_random_seed(self.seed + epoch)


class ExperimentConfig:
    """The baseline model, the data and the options that all methods share.

    Args:
        build: A function that builds and compiles a new baseline model.
        x: The training inputs, as for `compare`.
        y: The training targets, as for `compare`.
        validation_set: The data that is scored by default, and that callbacks monitor.
        score: A custom scoring function, as for `compare`.
        **fit_options: Arguments of `fit`.

    Attributes:
        keras_metric: A metric that is computed in addition to the other scores, or `None`.

    Raises:
        TypeError: The data is an iterator, or `build` is not a function.
        ValueError: A callback writes files, or `create_model` rejects the baseline.
    """

    def __init__(
        self,
        build: ModelFactory,
        x: Any,
        y: Any,
        validation_set: ValidationSet,
        score: Callable[[keras.Model], Mapping[str, float]] | None = None,
        **fit_options: Any,
    ) -> None:
        for name, data in {"x": x, "validation_data": validation_set.data}.items():
            if isinstance(data, Iterator):
                raise TypeError(
                    f"`{name}` must not be an iterator, which the first run would exhaust. Pass "
                    "arrays or a dataset. `x` may also be a function from the seed to an iterator."
                )
        self.callbacks = tree.flatten(fit_options.pop("callbacks", None) or [])
        for callback in self.callbacks:
            if isinstance(callback, _FILE_WRITING_CALLBACKS):
                raise ValueError(
                    f"`callbacks` must not include {type(callback).__name__}, because each run "
                    "would overwrite its files. To score the best epoch, use "
                    "`EarlyStopping(restore_best_weights=True)`."
                )
        # Only callbacks read the validation metrics of `fit`.
        if self.callbacks and not fit_options.get("validation_split"):
            fit_options["validation_data"] = validation_set.data
        self.build_baseline, self.x, self.y, self.fit_options = build, x, y, fit_options
        self.validation_set, self.custom_score = validation_set, score
        self.keras_metric: KerasMetric | None = None
        # Consecutive methods usually request the same weights, so one cache entry suffices.
        self.get_initial_weights = functools.lru_cache(1)(self._draw_initial_weights)
        self.baseline_model = self.create_model(build)

    def create_model(self, build: ModelFactory) -> keras.Model:
        """Call `build`, and create the model's weights if it has none yet.

        Args:
            build: A function that builds and compiles a new model.

        Returns:
            The built and compiled model.

        Raises:
            TypeError: `build` is a model, or is not callable.
            ValueError: `build` does not return a compiled model with exactly one optimizer.
        """
        if isinstance(build, keras.Model) or not callable(build):
            raise TypeError(
                "`build` and each value of `rivals` must be a function that builds and compiles a "
                f"new model, because each seed needs new initial weights. Received: {build}"
            )
        model = build()
        if not isinstance(model, keras.Model) or getattr(model, "optimizer", None) is None:
            raise ValueError(
                "`build` and each value of `rivals` must return a model that is compiled with an "
                f"optimizer. Received: {model}"
            )
        optimizer_ids = {
            id(value) for value in vars(model).values() if isinstance(value, keras.Optimizer)
        }
        if len(optimizer_ids) > 1:
            raise ValueError(
                f"The model '{model.name}' must have one optimizer, because only `model.optimizer` "
                f"is reset between runs. Received: {len(optimizer_ids)} optimizers"
            )
        if not model.built:
            model.predict_on_batch(next(self.validation_set.iterate_batches())[0])
        return model

    def _draw_initial_weights(self, build: ModelFactory, seed: int) -> list[np.ndarray]:
        """Set the global seed, build a new model, and return its non-KF weights."""
        keras.utils.set_random_seed(seed)
        if (model := self.create_model(build)) is self.baseline_model:
            raise ValueError(
                "`build` and each value of `rivals` must create a new model at each call. "
                "Received: a function that returns an existing model"
            )
        return [np.array(weight.numpy()) for weight in _list_non_kf_weights(model)]

    def _probe_initial_weights(self, build: ModelFactory) -> list[tuple[np.ndarray, bool]]:
        """Return each initial weight for seed 0, and whether seed 1 gives the same value."""
        weights_by_seed = [self._draw_initial_weights(build, seed) for seed in (0, 1)]
        return [
            (weight, np.array_equal(weight, reseeded_weight))
            for weight, reseeded_weight in zip(*weights_by_seed, strict=True)
        ]

    @functools.cached_property
    def _baseline_weight_probe(self) -> list[tuple[np.ndarray, bool]]:
        return self._probe_initial_weights(self.build_baseline)

    def has_baseline_initialization(self, model: keras.Model, build: ModelFactory) -> bool:
        """Return whether a model's initial weights differ from the baseline's only by random draws.

        Only such a model may use the baseline's initial weights. Another initializer, or other
        pretrained weights, may be the subject of the comparison.

        Args:
            model: A model that `build` returned.
            build: The function that builds the model of another method.

        Returns:
            True if the shapes and the initializers are equal, and each weight is either equal in
            both models or seed-dependent in both.
        """
        if _describe_initialization(model) != _describe_initialization(self.baseline_model):
            return False
        probes = zip(self._probe_initial_weights(build), self._baseline_weight_probe, strict=True)
        return all(
            np.array_equal(weight, baseline_weight) or not (is_constant or is_baseline_constant)
            for (weight, is_constant), (baseline_weight, is_baseline_constant) in probes
        )

    def score_model(self, model: keras.Model) -> Scores:
        """Score `model` with the custom function if there is one, and else on the validation set.

        Args:
            model: The model to score.

        Returns:
            Its scores, including `keras_metric`.

        Raises:
            TypeError: The custom function does not return a nonempty dict.
            ValueError: As for `ValidationSet.score`.
        """
        if self.custom_score is None:
            return self.validation_set.score(model, self.keras_metric)
        if not isinstance(values := self.custom_score(model), Mapping) or not values:
            raise TypeError(
                f"`score` must return a nonempty dict of names and numbers. Received: {values}"
            )
        scores = Scores({name: float(value) for name, value in values.items()})
        if self.keras_metric is None:
            return scores
        all_scores, name = (
            self.validation_set.score(model, self.keras_metric),
            self.keras_metric.name,
        )
        row_values = {name: all_scores.row_values[name]} if name in all_scores.row_values else {}
        return scores.merge(Scores({name: all_scores.values[name]}, row_values))

    def get_fit_arguments(self, seed: int) -> tuple[Any, ...]:
        """Return the positional arguments of `fit`, (x, y) or (x,), for the run with `seed`."""
        if callable(self.x):
            data = self.x(seed)
            return data if isinstance(data, tuple) else (data,)
        # A `PyDataset` may change its state after each epoch, so each run gets a copy.
        is_stateful = isinstance(self.x, keras.utils.PyDataset)
        return copy.copy(self.x) if is_stateful else self.x, self.y


class MethodRunner:
    """The trainer of one method, which compiles once and resets the variables for each seed.

    Args:
        config: The data and the options that all methods share.
        build: A function that builds the method's model. By default, the baseline model is used.
        kf_options: Arguments of `regularize`, or `None` to add no KF.

    Attributes:
        model: The model that is trained.
        original_model: That model before `kf_options` are applied.
    """

    def __init__(
        self,
        config: ExperimentConfig,
        build: ModelFactory | None = None,
        kf_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.config, self.kf_options, self._has_run = config, kf_options, False
        self.model = config.create_model(build) if build else config.baseline_model
        self.original_model = self.model
        # The models that this function builds supply the initial weights.
        self._build_initial_model = config.build_baseline
        if build and not config.has_baseline_initialization(self.model, build):
            self._build_initial_model = build
        if kf_options is not None:
            options: dict[str, Any] = {
                "targets": config.validation_set.target_type,
                "output": config.validation_set.output,
                "verbose": False,
                **kf_options,
            }
            self.model = regularize(self.model, **options)
        self._restore_variables = VariableSnapshot(self.model)

    def get_initial_weights(self, seed: int) -> list[np.ndarray]:
        """Return the weights from which the run with `seed` starts, except those of KF."""
        return self.config.get_initial_weights(self._build_initial_model, seed)

    def run(self, seed: int, callbacks: Sequence[keras.callbacks.Callback] = ()) -> Run:
        """Train and score the model, then restore its variables, which other methods may share.

        Args:
            seed: The seed of the initial weights, the batch order and the layers' random states.
            callbacks: Callbacks in addition to those of the experiment.

        Returns:
            The scores and the training time.
        """
        config, model = self.config, self.model
        initial_weights = self.get_initial_weights(seed)
        # This stream must differ from that of `seed`, which generated the initial weights.
        rng = np.random.default_rng((seed, 1))
        shuffle_seed = int(rng.integers(2**30))
        seed_variables = [
            variable for variable in model.variables if variable.name == "seed_generator_state"
        ]
        seed_states = [np.array([rng.integers(2**30), 0]) for _ in seed_variables]
        try:
            variables = [*_list_non_kf_weights(model), *seed_variables]
            self._restore_variables(zip(variables, [*initial_weights, *seed_states], strict=True))
            # Each run gets copies, because callbacks keep their best value between calls of `fit`.
            callbacks = [*map(copy.copy, config.callbacks), *callbacks]
            if backend.NAME == "torch":
                callbacks.append(_ReseedCallback(shuffle_seed))
            keras.utils.set_random_seed(shuffle_seed)
            fit_arguments = config.get_fit_arguments(seed)
            start_time = time.perf_counter()
            model.fit(*fit_arguments, callbacks=callbacks, verbose=0, **config.fit_options)
            seconds = time.perf_counter() - start_time
            includes_compilation, self._has_run = not self._has_run, True
            return Run(config.score_model(model), seconds, includes_compilation)
        finally:
            self._restore_variables()
