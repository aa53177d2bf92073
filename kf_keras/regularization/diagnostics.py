"""Measures how well a model's layers separate the classes of held-out data during training."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops, tree

from kf_keras.data.batches import is_dataset, iterate_batches
from kf_keras.features import Pooling, feature_model
from kf_keras.keras_utils import private_api
from kf_keras.keras_utils.forward_hooks import HookPoint
from kf_keras.keras_utils.layer_tree import find_layer
from kf_keras.regularization.holdout_rows import sample_holdout_rows
from kf_keras.regularization.layer import KFRegularization
from kf_keras.regularization.layer_statistics import LayerStatistics
from kf_keras.regularization.model import KFModel
from kf_keras.regularization.targets import (
    OutputLabels,
    Targets,
    check_target_type,
    read_row_targets,
    select_output_labels,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXIS_LABELS = {
    "kf_error": "KF error",
    "distance_ratio": "Between-class / within-class distance",
    "bandwidth": "Bandwidth s",
}
_OUTPUTS_KEY = "/outputs"  # No layer name contains a slash.
# Positions are sampled from each batch, so small batches give more of them, and need less memory.
_SAMPLING_BATCH_SIZE = 16


class KFDiagnostics(keras.callbacks.Callback):
    """Records each layer's KF error, distance ratio and bandwidth, initially and after each epoch.

    It works on any model, with or without KF. `history[layer][quantity]` holds one value for each
    entry of `epochs`. The quantities are "kf_error", "distance_ratio" (the mean distance between
    classes divided by that within classes) and, for regularized layers, "bandwidth".

    Each epoch's values are also added to its logs, as "holdout_kf_error_<layer>",
    "holdout_distance_ratio_<layer>" and "bandwidth_<layer>". The other callbacks receive them
    regardless of their order.

    With labels for each token or pixel, the rows are a fixed sample of the positions of the first
    batches, without masked or ignored ones.

    Args:
        x: Held-out inputs of n rows, in any form that `predict` accepts, or a dataset of (x, y) or
            (x, y, weights) batches: a `tf.data.Dataset`, a `PyDataset` or a torch `DataLoader`.
        y: The labels, as for `fit`, unless `x` is a dataset that includes them.
        layers: Layer names, at any depth. The default is the regularized layers.
        batch_size: The size of the class-balanced batches in which the features are compared.
        pooling: See `KFRegularization`.
        targets: See `KFModel`.
        steps: The maximum number of batches that are read from a labeled dataset. By default, all.

    Raises:
        TypeError: `x` is an iterator.
        ValueError: `targets` is not supported, or `y` is `None` although `x` is not a dataset.

    Example:
        >>> import keras, numpy as np, kf_keras as kf
        >>> x = np.random.default_rng(0).normal(size=(300, 2))
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, name="hidden")])
        >>> y = (x[:, 0] > 0).astype(int)
        >>> model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        >>> diagnostics = kf.KFDiagnostics(x[200:], y[200:], layers=["hidden"])
        >>> history = model.fit(x[:200], y[:200], epochs=2, callbacks=[diagnostics], verbose=0)
        >>> diagnostics.epochs
        [0, 1, 2]
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        layers: str | Sequence[str] | None = None,
        *,
        batch_size: int = 100,
        pooling: Pooling = "average",
        targets: str | None = None,
        steps: int | None = None,
    ) -> None:
        super().__init__()
        check_target_type(targets)
        if isinstance(x, Iterator):
            raise TypeError(
                "`x` must not be an iterator, which the first epoch would exhaust. Pass arrays or "
                f"a dataset. Received: x of type {type(x).__name__}"
            )
        if y is None and not is_dataset(x):
            raise ValueError(
                "`y` is required unless `x` is a dataset of (x, y) batches. "
                f"Received: y=None, x of type {type(x).__name__}"
            )
        self.x, self.y, self.targets, self.steps = x, y, targets, steps
        self.layers = [layers] if isinstance(layers, str) else layers
        self.batch_size, self.pooling = batch_size, pooling
        self.epochs: list[int] = []
        self.history: dict[str, dict[str, list[float]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the models, which the next `fit` sets again."""
        return vars(self) | {
            "_model": None,
            "_feature_model": None,
            "_kf_layer_by_name": {},
            "_sampled_layers": {},
        }

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        private_api.move_callback_to_front(self)

    def on_train_begin(self, logs: Any = None) -> None:
        kf_layers = self.model.kf_layers if isinstance(self.model, KFModel) else []
        if not (self.layers or kf_layers):
            raise ValueError(
                f"`layers` is required if the model has no KF layer. Received: layers={self.layers}"
            )
        is_attached = all(getattr(layer, "is_attached", True) for layer in kf_layers)
        if not self.model.built or not is_attached:
            self._predict_first_batch(self.model)
            kf_layers = getattr(self.model, "kf_layers", [])
        self._kf_layer_by_name = {
            name: layer for layer in kf_layers for name in (layer.name, layer.site.name)
        }
        hook_points = {layer.site.name: layer.site for layer in kf_layers}
        if self.layers:
            hook_points = {name: HookPoint(find_layer(self.model, name)) for name in self.layers}
        self._feature_model = feature_model(
            self.model, hook_points, self.pooling, outputs=_OUTPUTS_KEY
        )
        self._output_by_name = {
            name: getattr(self._kf_layer_by_name.get(name), "target_output", None)
            for name in hook_points
        }
        outputs = self._predict_first_batch(self._feature_model)[_OUTPUTS_KEY]
        self._sampled_layers: dict[str, tuple[HookPoint, KFRegularization]] = {}
        if any(
            ops.ndim(self._select_labels(None, None, outputs, output).predictions) > 2
            for output in self._output_by_name.values()
        ):
            if self.y is not None and is_dataset(self.x):
                raise ValueError(
                    "With labels for each token or pixel, a dataset `x` must include the labels, "
                    f"and `y` must be None. Received: y of type {type(self.y).__name__}"
                )
            for name, point in hook_points.items():
                output = self._output_by_name[name]
                kf_layer = KFRegularization(point.layer, pooling=self.pooling, output=output)
                self._sampled_layers[name] = point, kf_layer

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self.epochs:
            self._record_statistics(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        epoch_logs = self._record_statistics(self.epochs[-1] + 1)
        if logs is not None:
            logs.update(epoch_logs)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Plot each quantity against the epoch.

        Args:
            path: The file to which the figure is saved, or `None` not to save it.

        Returns:
            A Matplotlib figure with one subplot for each quantity.

        Raises:
            ValueError: No epoch has been recorded.
        """
        from matplotlib.figure import Figure  # The import is slow, and most runs do not plot.

        if not self.epochs:
            raise ValueError("No epoch has been recorded. Pass this callback to `fit` first.")
        quantities = [
            quantity
            for quantity in _AXIS_LABELS
            if any(quantity in layer_history for layer_history in self.history.values())
        ]
        figure = Figure(figsize=(4 * len(quantities), 3.2), layout="constrained")
        for axes, quantity in zip(figure.subplots(1, len(quantities)), quantities, strict=True):
            for index, (name, layer_history) in enumerate(self.history.items()):
                if quantity in layer_history:
                    axes.plot(self.epochs, layer_history[quantity], f"C{index % 10}.-", label=name)
            axes.set(xlabel="Epoch", ylabel=_AXIS_LABELS[quantity])
        for text in figure.axes[0].legend(figure.axes[0].lines, list(self.history)).get_texts():
            text.set_parse_math(False)
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def _iterate_batches(self) -> Iterator[tuple[Any, Any, Any]]:
        data, steps = (self.x, self.steps) if self.y is None else ((self.x, self.y), None)
        batch_count = 0
        for batch in iterate_batches(data, _SAMPLING_BATCH_SIZE, steps, "x"):
            if batch[1] is None:
                break
            batch_count += 1
            yield batch
        if not batch_count:
            raise ValueError(
                "`x` must yield (x, y) batches if `y` is None. Received: a dataset that is empty "
                "or without labels"
            )

    def _predict_first_batch(self, model: keras.Model) -> Any:
        if self.y is None:
            return model.predict_on_batch(next(self._iterate_batches())[0])
        return model.predict(self.x, batch_size=self.batch_size, steps=1, verbose=0)

    def _select_labels(self, y: Any, weights: Any, outputs: Any, output: Any) -> OutputLabels:
        """Select the labels of `output`, or of the first output of a model without KF."""
        if isinstance(self.model, KFModel):
            labels = select_output_labels(self.model, y, weights, outputs, output)
            return labels._replace(target_type=self.targets or labels.target_type)
        loss = None if tree.is_nested(outputs) else tree.flatten(self.model.loss)[0]
        y = y if y is None or ops.is_tensor(y) else np.asarray(y)
        return OutputLabels(y, weights, tree.flatten(outputs)[0], loss, None, self.targets)

    def _predict_rows(self) -> dict[str, tuple[np.ndarray, Targets]]:
        """Return the pooled features (n, d) of each layer by name, with their targets."""
        if self.y is None:
            # The labels are read in the same pass as the inputs, because a dataset may shuffle.
            batches = [
                (self._feature_model.predict_on_batch(x), y, weights)
                for x, y, weights in self._iterate_batches()
            ]
            predictions, y, weights = tree.map_structure(_concatenate_batches, *batches)
        else:
            predictions = self._feature_model.predict(self.x, batch_size=self.batch_size, verbose=0)
            y, weights = self.y, None
        rows, outputs = {}, predictions.pop(_OUTPUTS_KEY)
        for name, features in predictions.items():
            labels = self._select_labels(y, weights, outputs, self._output_by_name[name])
            targets = read_row_targets(labels)
            if len(features) != targets.row_count:
                raise ValueError(
                    "`x` and `y` must have the same number of rows. "
                    f"Received: len(x)={len(features)}, len(y)={targets.row_count}"
                )
            rows[name] = features, targets
        return rows

    def _record_statistics(self, epoch: int) -> dict[str, float]:
        """Append the current values to `history`, and return them by their names in the logs."""
        if self._sampled_layers:
            batches = self._iterate_batches()
            rows = sample_holdout_rows(
                self.model, self._sampled_layers, batches, self._select_labels
            )
        else:
            rows = self._predict_rows()
        self.epochs.append(epoch)
        logs = {}
        for name, (features, targets) in rows.items():
            statistics = LayerStatistics(targets, self.batch_size)(features)
            logs[f"holdout_kf_error_{name}"] = statistics["kf_error"]
            if targets.classes is not None:
                logs[f"holdout_distance_ratio_{name}"] = statistics["distance_ratio"]
            if name in self._kf_layer_by_name:
                bandwidth = float(ops.stop_gradient(self._kf_layer_by_name[name].bandwidth))
                statistics["bandwidth"] = logs[f"bandwidth_{name}"] = bandwidth
            for quantity, value in statistics.items():
                self.history.setdefault(name, {}).setdefault(quantity, []).append(value)
        return logs


def _concatenate_batches(*batches: Any) -> np.ndarray | None:
    if batches[0] is None:
        return None
    return np.concatenate([ops.convert_to_numpy(batch) for batch in batches])
