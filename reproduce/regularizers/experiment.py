"""Training and scoring of one method on one task, with the runner that `kf.compare` uses."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from reproduce.common.command import time_call
from reproduce.common.hardware import Hardware
from reproduce.regularizers import models
from reproduce.regularizers.methods import LEARNED_KERNEL, StudyConfiguration, get_default_layer
from reproduce.regularizers.tasks import LabeledSplit, load_splits

import keras
import numpy as np

from kf_keras import backend
from kf_keras.comparison.runner import ExperimentConfig, MethodRunner
from kf_keras.comparison.scores import (
    Scores,
    ValidationSet,
    compute_classification_scores,
    compute_regression_scores,
)
from kf_keras.data.sampler import IndexedBatches
from kf_keras.kernel_methods import KFClassifier, KFRegressor


class RegularizerExperiment:
    """Trains one configuration, and scores each run on the test split and the validation split.

    All model selection uses the validation scores.

    Args:
        configuration: The task and the method.
        hardware: The devices to train on.
        data_directory: The directory of the data files, or None for the default.
    """

    def __init__(
        self, configuration: StudyConfiguration, hardware: Hardware, data_directory: str | None
    ) -> None:
        self._task, self._method = configuration.task, configuration.method
        self._title = configuration.title
        self._hardware = hardware
        self._splits = load_splits(configuration.task, data_directory)

    @functools.cached_property
    def method_runner(self) -> MethodRunner:
        """The runner of the network, which is compiled once and reused for all seeds."""
        task, method, train_split = self._task, self._method, self._splits.train
        build_model = functools.partial(
            models.build_compiled_model, task, train_split, self._hardware
        )
        train_data: tuple[Any, Any] = train_split
        fit_options: dict[str, Any] = {"batch_size": task.batch_size}
        if task.is_tabular:
            early_stopping = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
            fit_options.update(epochs=task.epochs, callbacks=[early_stopping], validation_split=0.2)
        else:
            train_data = self._make_batches, None
            fit_options["shuffle"] = False

        def score_model(model: keras.Model) -> dict[str, float]:
            return self._score_splits(lambda split: ValidationSet(split, 100).score(model))

        validation_set = ValidationSet(self._splits.validation)
        config = ExperimentConfig(
            build_model, *train_data, validation_set, score_model, **fit_options
        )
        build_baseline = None
        if method.rival:
            build_baseline = functools.partial(build_model, **{method.rival: method.strength})
        if not method.kf_weights:
            return MethodRunner(config, build_baseline)
        layer, weight = method.kf_weights[0]
        layer_name = None if layer == get_default_layer(task) else models.LAYER_NAMES[layer]
        return MethodRunner(config, build_baseline, {"layers": layer_name, "weight": weight})

    def _make_batches(self, seed: int) -> Any:
        """Return the shuffled batches of all epochs as a single Keras epoch.

        On one core, TensorFlow stalls at the end of each epoch.
        """
        task, rng = self._task, np.random.default_rng(seed)
        row_indices = np.array([rng.permutation(task.train_size) for _ in range(task.epochs)])
        if task.network == "resnet":  # KerasHub models do not accept a `PyDataset`.
            return tuple(array[row_indices.ravel()] for array in self._splits.train)
        batch_indices = row_indices.reshape(-1, task.batch_size)
        x, y = self._splits.train
        # The sample weights of a tagger are 1 at words, and 0 at padding.
        arrays = (x, y, y.sum(axis=-1)) if task.is_tagging else (x, y)
        batches = IndexedBatches(arrays, batch_indices)
        return backend.make_untuned_stream(batches) if self._hardware.uses_fused_ops else batches

    def _score_splits(self, score_split: Callable[[LabeledSplit], Scores]) -> dict[str, float]:
        """Return the test scores, and the validation scores with the prefix "validation_".

        The regression error is the RMSE in percent of the standard deviation of the targets.
        """
        scores: dict[str, float] = {}
        splits_by_prefix = {"": self._splits.test, "validation_": self._splits.validation}
        for prefix, split in splits_by_prefix.items():
            values = score_split(split).values
            if self._task.is_regression:
                values = {"error": 100 * np.sqrt(values["mse"] / split.targets.var())}
            scores |= {prefix + name: value for name, value in values.items()}
        return scores

    def _evaluate_learned_kernel(self, seed: int) -> tuple[dict[str, float], float]:
        """Fit `KFRegressor` or `KFClassifier`, and return its scores and fit time in seconds."""
        x, y = self._splits.train
        model: Any
        if self._task.is_regression:
            model, seconds = time_call(KFRegressor(random_state=seed).fit, x, y[:, 0])
        else:
            model, seconds = time_call(KFClassifier(random_state=seed).fit, x, y.argmax(axis=1))

        def score_split(split: LabeledSplit) -> Scores:
            inputs, targets = split
            if self._task.is_regression:
                return compute_regression_scores(model.predict(inputs), targets[:, 0])
            probabilities = np.maximum(model.predict_proba(inputs), keras.config.epsilon())
            return compute_classification_scores(np.log(probabilities), targets.argmax(axis=1))

        return self._score_splits(score_split), seconds

    def run(
        self, seed: int, checkpoint_path: Path, callbacks: Sequence[keras.callbacks.Callback] = ()
    ) -> dict[str, Any]:
        """Train and score one run.

        Args:
            seed: The seed of the initial weights and of the batches.
            checkpoint_path: Unused: an interrupted run restarts from the beginning.
            callbacks: Additional callbacks for `model.fit`.

        Returns:
            The record of the run. Its "scores" include the training time, as "seconds".
            With KF, "kf_logs" has the means of KF's logged values over the last Keras epoch, which
            is the whole run except for a tabular task.

        Raises:
            FloatingPointError: The test error is not finite.
        """
        if self._method == LEARNED_KERNEL:
            scores, seconds = self._evaluate_learned_kernel(seed)
        else:
            run = self.method_runner.run(seed, callbacks)
            scores, seconds = dict(run.scores.values), run.seconds
        if not np.isfinite(scores["error"]):
            raise FloatingPointError(f"{self._title} diverged on {self._task.name}, seed {seed}.")
        scores["seconds"] = seconds
        record = {"scores": {name: round(float(value), 5) for name, value in scores.items()}}
        if self._method.kf_weights:
            history = self.method_runner.model.history.history
            record["kf_logs"] = {
                name: float(values[-1])
                for name, values in history.items()
                if name.startswith("kf_")
            }
        return record
