"""Measure how much KF's defaults change the first epoch's weight update, on ten architectures."""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.architectures import ARCHITECTURES, Architecture
from reproduce.common.command import exit_on_input_error, make_argument_parser, record_result

import keras
import numpy as np

import kf_keras as kf
from kf_keras import backend

_BATCH_SIZE = 32


def measure_effect(architecture: Architecture, step_count: int) -> dict[str, float]:
    """Train one epoch with Adam from the same initial weights, without and with KF.

    Args:
        architecture: The network and its data.
        step_count: The number of batches in the epoch.

    Returns:
        "update_change", which is the norm of the difference between the two updates divided by
        the norm of the update without KF; the logged "gradient_ratio"; and the epoch's mean of
        mean(D), as "mean_squared_distance".
    """
    x, y = architecture.load_data(step_count * _BATCH_SIZE)
    keras.utils.set_random_seed(0)
    original = architecture.build_model(x)
    initial_weights, kf_model = original.get_weights(), kf.regularize(original, verbose=False)

    def flatten_weights() -> np.ndarray:
        weights = map(keras.ops.convert_to_numpy, original.trainable_weights)
        return np.concatenate([weight.ravel() for weight in weights])

    updates = []
    for model in (original, kf_model):
        original.set_weights(initial_weights)
        initial_vector = flatten_weights()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        history = model.fit(x, y, _BATCH_SIZE, shuffle=False, verbose=0).history
        updates.append(flatten_weights() - initial_vector)
    task_update, total_update = updates
    statistics = kf_model.kf_logs.read_statistics()
    return {
        "update_change": float(
            np.linalg.norm(total_update - task_update) / np.linalg.norm(task_update)
        ),
        "gradient_ratio": history["kf_gradient_ratio"][0],
        "mean_squared_distance": float(statistics.mean_distance_total[0] / step_count),
    }


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmark with the command-line arguments `argv`."""
    arguments = make_argument_parser(__doc__, "benchmarks").parse_args(argv)
    is_full = arguments.preset == "full"
    step_count, effects = 30 if is_full else 2, {}
    for name in ARCHITECTURES if is_full else ["Embedding average"]:
        effects[name] = measure_effect(ARCHITECTURES[name], step_count)
        print(name, effects[name])
    result = {"steps": step_count, "batch_size": _BATCH_SIZE, "architectures": effects}
    record_result(arguments, f"kf_effect_{backend.NAME}", result)


if __name__ == "__main__":
    main()
