"""Measure the MNIST error of Falkon on pixels, and on network features trained without and with KF.

The network is a small CNN that trains on a CPU. All kernel methods use their default settings.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from reproduce.common.command import (
    exit_on_input_error,
    make_argument_parser,
    parse_positive_int,
    record_result,
)
from reproduce.common.feature_network import FEATURE_LAYER_NAME, train_feature_network

import numpy as np

from kf_keras import data
from kf_keras.bridge import kernel_classifier
from kf_keras.kernel_methods import Falkon, LogisticFalkon


@exit_on_input_error()
def main(argv: list[str] | None = None) -> None:
    """Run the experiment with the command-line arguments `argv`."""
    parser = make_argument_parser(__doc__, "kernel_methods", reads_data=True)
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help="number of seeds")
    arguments = parser.parse_args(argv)
    is_smoke = arguments.preset == "smoke"
    dataset_name, size = ("mnist_sample", 300) if is_smoke else ("mnist", None)
    train_set = data.load(dataset_name, "train", arguments.data_dir, size)
    x, y = train_set
    x_test, y_test = data.load(dataset_name, "test", arguments.data_dir, size)
    one_hot_labels = np.eye(10)[y]
    errors: dict[str, dict[str, list[float]]] = {}

    def record_error(input_type: str, method: str, class_scores: np.ndarray) -> None:
        error = round(100 * float(np.mean(class_scores.argmax(axis=1) != y_test)), 3)
        errors.setdefault(input_type, {}).setdefault(method, []).append(error)
        print(f"{input_type:16}{method:16}{error:6.2f}%")

    pixels, test_pixels = x.reshape(len(x), -1), x_test.reshape(len(x_test), -1)
    for seed in range(1 if is_smoke else arguments.seeds):
        ridge, logistic = Falkon(random_state=seed), LogisticFalkon(random_state=seed)
        for input_type in ("plain features", "KF features"):
            model = train_feature_network(input_type == "KF features", seed, train_set)
            logits = model.predict(x_test, batch_size=256, verbose=0)
            record_error(input_type, "softmax head", logits)
            pipeline = kernel_classifier(
                model, x, one_hot_labels, FEATURE_LAYER_NAME, estimator=ridge
            )
            record_error(input_type, "Falkon", pipeline.predict(x_test))
            pipeline = kernel_classifier(model, x, y, FEATURE_LAYER_NAME, estimator=logistic)
            record_error(input_type, "LogisticFalkon", pipeline.predict_proba(x_test))
        record_error("pixels", "Falkon", ridge.fit(pixels, one_hot_labels).predict(test_pixels))
        record_error("pixels", "LogisticFalkon", logistic.fit(pixels, y).predict_proba(test_pixels))
    record_result(arguments, "bridge", {"rows": len(x), "test_error_percent": errors})


if __name__ == "__main__":
    main()
