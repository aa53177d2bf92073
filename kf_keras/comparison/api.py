"""The `compare` function: argument validation, and the loop over seeds and methods."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kf_keras.comparison.metrics import resolve_metric
from kf_keras.comparison.result import Comparison
from kf_keras.comparison.runner import ExperimentConfig, MethodRunner, ModelFactory, Run
from kf_keras.comparison.scores import ValidationSet
from kf_keras.comparison.store import RunStore
from kf_keras.comparison.validation_data import infer_class_weight, split_arrays
from kf_keras.data.batches import is_dataset, iterate_batches
from kf_keras.keras_utils import private_api
from kf_keras.regularization.model import list_kf_layers
from kf_keras.utils.progress import make_progress_bar

BASELINE_NAME = "plain"
DEFAULT_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "KF": {},
    "KF, weight=0.25": {"weight": 0.25},
    "KF, weight=4": {"weight": 4.0},
}


def compare(
    build: ModelFactory,
    x: Any,
    y: Any = None,
    *,
    validation_data: Any = None,
    settings: Mapping[str, Mapping[str, Any]] = DEFAULT_SETTINGS,
    rivals: Mapping[str, ModelFactory] | None = None,
    seeds: int | Iterable[int] = 5,
    metric: str | keras.Metric | Callable[..., Any] | None = None,
    mode: str = "auto",
    score: Callable[[keras.Model], Mapping[str, float]] | None = None,
    targets: str | None = None,
    output: str | int | None = None,
    output_directory: str | Path | None = None,
    verbose: bool = True,
    **fit_options: Any,
) -> Comparison:
    """Train a model with and without KF on paired seeds, and recommend a setting if one is better.

    For each seed, all methods have the same initial weights and the same batches. Each method is
    compiled once. This function sets the global random seeds, and returns no trained model.

    Args:
        build: A function that builds and compiles a new model without KF. This model is the
            baseline, and has the name "plain" in the result.
        x: The training inputs, as for `fit`, or a function from the seed to a dataset or (x, y).
        y: The training targets, as for `fit`.
        validation_data: The data to score: (x, y), (x, y, weights), or a dataset of batches.
            Callbacks also monitor it, unless `validation_split` is passed too. By default, rows of
            `x` and `y` are held out: the last `validation_split` of them, or else a random fifth.
        settings: The arguments of `regularize` for each KF method, by method name.
        rivals: A function like `build` for each other method, by method name.
        seeds: The number of seeds, or the seeds themselves. At least two are required.
        metric: The score that determines the recommendation: the name of a score, of a compiled
            metric or of a Keras metric, a `keras.Metric`, or a function of (y_true, y_pred). By
            default, the first score. Classification has "error", "log_loss" and "calibration",
            with "log_loss" first if the targets are soft. Regression has "mse" and "mae".
        mode: "max" if a higher `metric` is better, or "min" if a lower one is. "auto" takes the
            direction of a Keras metric from Keras, and minimizes any other score.
        score: A function from a trained model to custom scores by name, which replace the default
            scores.
        targets: The target type. See `KFModel`.
        output: The model output that KF uses and that is scored. See `KFModel`.
        output_directory: A directory in which each finished run is stored. A later call trains
            only the seeds and methods that the directory lacks.
        verbose: Whether to show a progress bar and print the result.
        **fit_options: Arguments of `fit`, such as `epochs`, `batch_size` and `callbacks`.
            `class_weight` also weights the scores, unless the validation data has weights.

    Returns:
        The scores of all runs, and each method's difference from the baseline.

    Raises:
        TypeError: `build` or a value of `rivals` is not a function, `settings` is not a dict of
            dicts, `score` does not return a dict, or the data is an iterator.
        ValueError: `seeds`, a method name, `metric`, `mode`, `validation_data`, a callback or a
            built model is invalid, or `output_directory` has runs with other data, models or
            options.
        FloatingPointError: The scores of the trained baseline are NaN.

    Example:
        >>> import keras, numpy as np, kf_keras as kf
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> y = np.sin(x[:, 0])
        >>> def build_model():
        ...     model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
        ...     model.compile("adam", "mse")
        ...     return model
        >>> result = kf.compare(
        ...     build_model,
        ...     x[:100],
        ...     y[:100],
        ...     validation_data=(x[100:], y[100:]),
        ...     settings={"KF": {}},
        ...     verbose=False,
        ... )
        >>> result.scores("KF").shape
        (5,)
    """
    rivals = rivals or {}
    seeds = _resolve_seeds(seeds)
    _check_methods(settings, rivals)
    if mode not in ("auto", "min", "max"):
        raise ValueError(f"`mode` must be 'auto', 'min' or 'max'. Received: mode={mode!r}")
    notes = []
    if validation_data is None:
        sample_weight = fit_options.pop("sample_weight", None)
        validation_split = fit_options.pop("validation_split", None)
        (x, y, *weights), validation_data = split_arrays(x, y, sample_weight, validation_split)
        fit_options |= {"sample_weight": weights[0]} if weights else {}
        row_count = keras.tree.flatten(validation_data)[0].shape[0]
        notes.append(f"The scores are those of {row_count:,} rows that were held out of `x`.")

    batch_size = fit_options.get("validation_batch_size") or fit_options.get("batch_size") or 32
    steps = fit_options.get("validation_steps")
    validation_set = ValidationSet(validation_data, batch_size, steps, targets, output)
    config = ExperimentConfig(build, x, y, validation_set, score, **fit_options)
    metric_name = _configure_scores(config, metric)
    is_maximized = _resolve_mode(mode, config) == "max"
    if config.validation_set.class_weight:
        notes.append("The scores weight each class as the training does.")
    runners = {BASELINE_NAME: MethodRunner(config)}
    for name, kf_options in settings.items():
        runners[name] = MethodRunner(config, kf_options=kf_options)
    for name, build_model in rivals.items():
        runners[name] = MethodRunner(config, build_model)

    store = None if output_directory is None else RunStore(output_directory, config, runners)
    runs = _train_methods(runners, seeds, store, verbose)
    maximized_names = frozenset([metric_name] if is_maximized else [])
    result = Comparison(
        {
            name: [
                run._replace(scores=run.scores._replace(maximized_names=maximized_names))
                for run in method_runs
            ]
            for name, method_runs in runs.items()
        },
        metric_name,
        notes,
    )
    if verbose:
        print(result)
    return result


def _resolve_seeds(seeds: int | Iterable[int]) -> list[int]:
    """Validate `seeds` and return them as a list. An integer n stands for `range(n)`."""
    seeds = [int(seed) for seed in (seeds if isinstance(seeds, Iterable) else range(seeds))]
    if len(set(seeds)) < max(len(seeds), 2) or not 0 <= min(seeds) <= max(seeds) < 2**32:
        raise ValueError(
            "`seeds` must specify two or more distinct integers from 0 to 2**32 - 1. "
            f"Received: seeds={seeds}"
        )
    return seeds


def _check_methods(
    settings: Mapping[str, Mapping[str, Any]], other_methods: Mapping[str, ModelFactory]
) -> None:
    if not isinstance(settings, Mapping) or not all(
        isinstance(kf_options, Mapping) for kf_options in settings.values()
    ):
        raise TypeError(
            "`settings` must map method names to arguments of `regularize`, as in "
            f"{{'strong': {{'weight': 4.0}}}}. Received: settings={settings}"
        )
    names = [BASELINE_NAME, *settings, *other_methods]
    if len(set(names)) < max(len(names), 2):
        raise ValueError(
            "`settings` and `rivals` must specify at least one method, with unique names other "
            f"than '{BASELINE_NAME}'. Received: names={names[1:]}"
        )


def _configure_scores(config: ExperimentConfig, metric: Any) -> str:
    """Set the metric and the class weights of `config`, and return the name of the deciding score.

    The untrained baseline is scored, so that invalid input fails before any training.
    """
    model, validation_set = config.baseline_model, config.validation_set
    if list_kf_layers(model):
        raise ValueError("`build` must return a model without KF. Pass a KF model in `rivals`.")
    scores = config.score_model(model).values
    if metric is None and not scores:
        batch = next(validation_set.iterate_predictions(model))
        raise ValueError(
            "The default scores require one output for each target value; otherwise pass `metric` "
            f"or `score`. Received: y.shape={batch.original_y.shape}, "
            f"outputs.shape={batch.original_outputs.shape}"
        )
    if config.custom_score is None and scores and _is_all_nan(scores):
        raise ValueError(
            "The scores of the untrained model are NaN. Check `validation_data` for NaN values."
        )
    if metric is not None and not (isinstance(metric, str) and metric in scores):
        batch = next(validation_set.iterate_predictions(model))
        compiled_metrics = validation_set.list_compiled_metrics(model)
        config.keras_metric = resolve_metric(metric, compiled_metrics, batch, list(scores))
        validation_set.score(model, config.keras_metric)
        metric = config.keras_metric.name
    if config.custom_score is None or config.keras_metric:
        class_weight = _find_class_weight(config)
        config.validation_set = dataclasses.replace(validation_set, class_weight=class_weight)
    return metric or next(iter(scores))


def _find_class_weight(config: ExperimentConfig) -> Mapping[int, float] | None:
    """Return the class weights of the training, unless the validation data has its own weights."""
    if next(config.validation_set.iterate_batches())[2] is not None:
        return None
    x, y, *_ = *config.get_fit_arguments(0), None
    sample_weight = config.fit_options.get("sample_weight")
    if is_dataset(x):
        sample_weight = next(iterate_batches(x, 1, 1, "x"), [None])[-1]
    if sample_weight is None:
        return config.fit_options.get("class_weight")
    task = next(config.validation_set.iterate_predictions(config.baseline_model)).task
    return infer_class_weight(y if task == "single_label" else None, sample_weight)


def _resolve_mode(mode: str, config: ExperimentConfig) -> str:
    """Return "min" or "max", given the `mode` argument."""
    if mode != "auto" or config.keras_metric is None:
        return "min" if mode == "auto" else mode
    if keras_mode := private_api.get_metric_mode(config.keras_metric.metric):
        return keras_mode
    raise ValueError(
        "Keras does not define the direction of `metric`. Pass `mode='max'` if higher values are "
        f"better, or else `mode='min'`. Received: metric={config.keras_metric.name!r}, mode='auto'"
    )


def _is_all_nan(scores: Mapping[str, float]) -> bool:
    return bool(np.isnan(list(scores.values())).all())


def _train_methods(
    runners: Mapping[str, MethodRunner], seeds: list[int], store: RunStore | None, verbose: bool
) -> dict[str, list[Run]]:
    """Return the runs of each method by name, after training those that `store` lacks."""
    keys = [(name, seed) for seed in seeds for name in runners]
    runs = {key: run for key in keys if store and (run := store.load_run(*key))}
    if verbose and runs:
        print(f"Reusing {len(runs)} of {len(keys)} runs from `output_directory`.")
    missing_keys = [key for key in keys if key not in runs]
    fit_options = runners[BASELINE_NAME].config.fit_options
    epochs_per_run = fit_options.get("epochs", 1) - fit_options.get("initial_epoch", 0)
    total_epochs = len(missing_keys) * epochs_per_run
    with make_progress_bar("Comparing", " epochs", total_epochs, verbose) as update_progress:
        for name, seed in missing_keys:
            history = keras.callbacks.History()
            progress_callback = keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_: update_progress(1)
            )
            runs[name, seed] = run = runners[name].run(seed, [history, progress_callback])
            # Count the epochs that early stopping skipped.
            update_progress(epochs_per_run - len(history.epoch))
            if name == BASELINE_NAME and _is_all_nan(run.scores.values):
                raise FloatingPointError(
                    f"The scores of the baseline are NaN with seed {seed}. Check the data for NaN "
                    "values, or lower the learning rate."
                )
            if store:
                store.save_run(name, seed, run)
    return {name: [runs[name, seed] for seed in seeds] for name in runners}
