"""Training and evaluation of one of the paper's networks, for any number of seeds."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reproduce.common.hardware import Hardware
from reproduce.common.schedules import make_optimizer
from reproduce.paper.checkpoint import Checkpoint
from reproduce.paper.datasets import load_run_data
from reproduce.paper.models import build_model, build_statistics_updater
from reproduce.paper.settings import Settings

import keras
import numpy as np

from kf_keras import backend, data
from kf_keras.comparison.scores import compute_classification_scores
from kf_keras.comparison.snapshot import VariableSnapshot
from kf_keras.data.sampler import IndexedBatches
from kf_keras.features import feature_model
from kf_keras.regularization.diagnostics import LayerStatistics
from kf_keras.regularization.targets import read_targets

_STATISTICS_BATCH_COUNT = 50  # at momentum 0.9, under 1% of the previous statistics remain


class PaperExperiment:
    """The runner's `Experiment` for one `Settings`. It compiles once, and resets for each seed."""

    def __init__(self, settings: Settings, hardware: Hardware, data_dir: str | None) -> None:
        self.settings, self.hardware = settings, hardware
        self.train, self.test_sets, self.skip_reasons = load_run_data(settings, data_dir)
        self.steps_per_execution = hardware.choose_steps_per_execution(settings.steps_per_epoch)
        with hardware.make_scope():
            self.model = build_model(settings, hardware, self.train.images, seed=0)
            self.model.compile(
                make_optimizer(settings.schedule, settings.steps, hardware.uses_fused_ops),
                keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                steps_per_execution=self.steps_per_execution,
            )
            self.snapshot = VariableSnapshot(self.model)
            self.feature_model = feature_model(
                self.model, settings.monitored_layers, outputs="logits"
            )
            # The authors compute the CNN's batch norm statistics without dropout. Dropout before
            # max pooling biases them, which would greatly increase the baseline's test error.
            self.statistics_updater = None
            if settings.network == "cnn" and settings.method.dropout:
                self.statistics_updater = build_statistics_updater(self.model)
        test_targets = read_targets(
            self.test_sets["test"].labels, target_type="classes", output_width=settings.class_count
        )
        self.compute_layer_statistics = LayerStatistics(test_targets)
        self.compile_seconds: float | None = None

    def reset_variables(self, seed: int) -> None:
        """Reset the optimizer, and initialize the model's variables from `seed`."""
        new_model = build_model(self.settings, self.hardware, self.train.images, seed)
        values = (variable.value for variable in new_model.variables)
        self.snapshot(zip(self.model.variables, values, strict=True))

    def fit_epoch(
        self,
        seed: int,
        epoch: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        steps: int | None = None,
    ) -> dict[str, float]:
        """Train for one epoch, or for `steps` steps, and return the logs.

        The batches depend only on `seed` and `epoch`.
        """
        images, labels = self.train
        batch_size, steps = self.settings.batch_size, steps or self.settings.steps_per_epoch
        if self.settings.balanced:
            indices = data.balanced_indices(
                labels, batch_size, steps, (seed, epoch), equal_classes=True
            )
        else:
            indices = np.random.default_rng((seed, epoch)).permutation(len(labels))
            indices = indices[: steps * batch_size].reshape(steps, batch_size)
        if self.hardware.uses_fused_ops:
            order = indices.ravel()
            batches = backend.make_untuned_dataset((images[order], labels[order]), batch_size)
        else:
            batches = IndexedBatches((images, labels), indices)
        history = self.model.fit(batches, shuffle=False, verbose=0, callbacks=list(callbacks))
        return {name: values[0] for name, values in history.history.items()}

    def run(
        self, seed: int, checkpoint_path: Path, callbacks: Sequence[keras.callbacks.Callback] = ()
    ) -> dict[str, Any]:
        """Train from `seed`, or resume from `checkpoint_path`, and return the run's record.

        Raises:
            FloatingPointError: The training loss is not finite.
        """
        if self.compile_seconds is None and self.hardware.has_gpu:
            # A separate first call excludes compilation from the training time.
            start_time = time.perf_counter()
            self.fit_epoch(seed, 0, steps=self.steps_per_execution)
            self.compile_seconds = time.perf_counter() - start_time
        self.reset_variables(seed)
        checkpoint = Checkpoint(checkpoint_path, self.snapshot.variables)
        state = checkpoint.restore() or {
            "epochs": 0,
            "seconds": 0.0,
            "failures": 0,
            "points": self._evaluate_if_scheduled(0),
        }
        try:
            for epoch in range(state["epochs"], self.settings.epochs):
                start_time = time.perf_counter()
                logs = self.fit_epoch(seed, epoch, callbacks)
                state["seconds"] += time.perf_counter() - start_time
                if not np.isfinite(logs["loss"]):
                    raise FloatingPointError(f"{self.settings.label} diverged with seed {seed}.")
                state["failures"] += round(logs.get("kf_failures", 0))
                state["points"] += self._evaluate_if_scheduled(epoch + 1)
                checkpoint.save(state | {"epochs": epoch + 1})
        finally:
            checkpoint.close()
        return self._make_record(state)

    def _evaluate_if_scheduled(self, completed_epochs: int) -> list[dict[str, float]]:
        """Return a list with the curves' point at `completed_epochs`, or an empty list."""
        if completed_epochs not in self.settings.evaluation_epochs:
            return []
        if self.statistics_updater is not None and completed_epochs:
            batch_size = self.settings.batch_size
            indices = np.arange(_STATISTICS_BATCH_COUNT * batch_size)
            images = self.train.images.take(indices, axis=0, mode="wrap")  # repeats a small set
            self._predict_batches(self.statistics_updater, images, batch_size)
        return [self._compute_curve_point()]

    def _make_record(self, state: dict[str, Any]) -> dict[str, Any]:
        """Evaluate on the full training set and the other test sets, and assemble the record."""
        scores = {"train_seconds": state["seconds"], "kf_failures": state["failures"]}
        scores |= {name: state["points"][-1][name] for name in ("test_error", "test_log_loss")}
        for name, split in {"train": self.train, **self.test_sets}.items():
            if name != "test":
                logits = self._predict_features(split.images)["logits"]
                scores |= _compute_scores(name, logits, split.labels)
        curves: dict[str, list[Any]] = defaultdict(list, epoch=self.settings.evaluation_epochs)
        for point in state["points"]:
            for name, value in point.items():
                curves[name].append(float(f"{value:.5g}"))
        execution = {
            "tuned_layers": self.hardware.has_gpu,
            "fused_layers": self.hardware.uses_fused_ops,
            "steps_per_execution": self.steps_per_execution,
            "replicas": len(self.hardware.devices) or 1,
            "compile_seconds": self.compile_seconds,
        }
        return {
            "scores": scores,
            "not_run": self.skip_reasons,
            "execution": execution,
            "curves": curves,
        }

    def _compute_curve_point(self) -> dict[str, float]:
        """Return one point of Figures 2 to 4: the errors, and layer statistics on the test set."""
        test = self.test_sets["test"]
        row_count = min(2000 if self.settings.has_reduced_evaluation else 5000, len(test.labels))
        train_logits = self._predict_features(self.train.images[:row_count])["logits"]
        test_outputs = self._predict_features(test.images)
        point = _compute_scores("train", train_logits, self.train.labels[:row_count])
        point |= _compute_scores("test", test_outputs["logits"], test.labels)
        for layer in self.settings.monitored_layers:
            statistics = self.compute_layer_statistics(test_outputs[layer])
            point |= {f"{layer}_{name}": value for name, value in statistics.items()}
        return point

    def _predict_features(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Return the "logits", and the pooled output of each monitored layer."""
        batch_size = self.settings.batch_size * (10 if self.hardware.has_gpu else 1)
        return self._predict_batches(self.feature_model, images, batch_size)

    def _predict_batches(self, model: keras.Model, images: np.ndarray, batch_size: int) -> Any:
        if self.hardware.uses_fused_ops:
            return model.predict(backend.make_untuned_dataset(images, batch_size), verbose=0)
        return model.predict(images, batch_size, verbose=0)


def _compute_scores(split_name: str, logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return the error in percent and the mean cross-entropy, with `split_name` as key prefix."""
    scores = compute_classification_scores(logits, labels).values
    return {f"{split_name}_{name}": round(float(scores[name]), 6) for name in ("error", "log_loss")}
