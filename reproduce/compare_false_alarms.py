"""Measure how often `kf.compare` recommends KF, when it has no effect and when it has a known gain.

In the "idle" scenario the KF weight is too small to regularize, and the learning rate is so high
that the run still diverges from the run without KF. In the "planted" scenario the gradient of the
task loss is stopped before the first layer, so only KF trains that layer. Both scenarios train a
small MLP on scikit-learn's digits.
"""

import functools
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import make_argument_parser, record_result

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import kf_keras as kf

_SEEDS_PER_TRIAL = 5
_NO_EFFECT_SETTINGS = {f"{weight:g}": {"weight": weight} for weight in (1e-4, 3e-4, 1e-3)}
_GAIN_SETTINGS = {
    f"{weight:g}": {"weight": weight, "layers": "first"} for weight in (0.25, 1.0, 4.0)
}


def _build_mlp(stops_gradient: bool) -> keras.Model:
    """Build a compiled MLP. If `stops_gradient`, the task loss does not train its first layer."""
    connector = layers.Lambda(keras.ops.stop_gradient) if stops_gradient else layers.Identity()
    hidden_layers = [layers.Dense(32, "relu", name="first"), connector, layers.Dense(32, "relu")]
    model = keras.Sequential([keras.Input((64,)), *hidden_layers, layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
    return model


def _run_trials(has_gain: bool, split_count: int, trials_per_split: int) -> list[kf.Comparison]:
    """Call `kf.compare` once per random data split, and partition its seeds into trials."""
    x, y = load_digits(return_X_y=True)
    seeds_per_split = trials_per_split * _SEEDS_PER_TRIAL
    trials = []
    for split_index in range(split_count):
        permutation = np.random.default_rng(split_index).permutation(len(x))
        train_set, validation_set = (
            (x[indices] / 16, y[indices]) for indices in (permutation[:640], permutation[640:1140])
        )
        runs_by_method = kf.compare(
            functools.partial(_build_mlp, has_gain),
            *train_set,
            validation_data=validation_set,
            settings=_GAIN_SETTINGS if has_gain else _NO_EFFECT_SETTINGS,
            seeds=range(split_index * seeds_per_split, (split_index + 1) * seeds_per_split),
            verbose=False,
            epochs=10,
            batch_size=64,
            validation_batch_size=500,
        ).runs
        for start in range(0, seeds_per_split, _SEEDS_PER_TRIAL):
            stop = start + _SEEDS_PER_TRIAL
            trial_runs = {method: runs[start:stop] for method, runs in runs_by_method.items()}
            trials.append(kf.Comparison(trial_runs))
    return trials


def _summarize_trials(trials: list[kf.Comparison]) -> dict[str, Any]:
    """Count the recommendations in `trials`, and summarize the paired error differences."""
    differences = [
        trial.scores(method) - trial.scores(trial.baseline)
        for trial in trials
        for method in trial.methods
    ]
    best_differences = [
        min(trial.difference(method).mean for method in trial.methods) for trial in trials
    ]
    return {
        "trials": len(trials),
        "recommended": sum(trial.recommended is not None for trial in trials),
        "best_looks_better": sum(difference < 0 for difference in best_differences),
        "mean_change": float(np.mean(differences)),
        "deviation": float(np.std(differences)),
    }


def main(argv: list[str] | None = None) -> None:
    """Run the experiment with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "compare").parse_args(argv)
    if arguments.preset == "smoke":
        trials = {"idle": _run_trials(has_gain=False, split_count=1, trials_per_split=1)}
    else:
        trials = {
            "idle": _run_trials(has_gain=False, split_count=4, trials_per_split=10),
            "planted": _run_trials(has_gain=True, split_count=2, trials_per_split=5),
        }
    result = {scenario: _summarize_trials(trials[scenario]) for scenario in trials}
    print(result)
    record_result(arguments, "false_alarms", result)


if __name__ == "__main__":
    main()
