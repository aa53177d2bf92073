"""`compare` stores its runs in `output_directory`, and resumes only the same comparison."""

import json
import shutil

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

import kf_keras as kf
from kf_keras.comparison.descriptions import describe_model, describe_value
from kf_keras.comparison.fingerprints import fingerprint_dataset, hash_arrays, iterate_differences
from kf_keras.comparison.runner import MethodRunner
from tests.support import SPARSE_LOSS, make_blobs, require_backend

pytestmark = pytest.mark.usefixtures("without_grappler")

X, Y = make_blobs(80)


def build_model(activation="tanh", learning_rate=0.1, loss=SPARSE_LOSS):
    model = keras.Sequential(
        [keras.Input((5,)), layers.Dense(8, activation), layers.Dense(3, "softmax")]
    )
    model.compile(keras.optimizers.SGD(learning_rate), loss)
    return model


def run_comparison(directory, **options):
    defaults = {
        "build": build_model,
        "x": X,
        "y": Y,
        "settings": {"KF": {}},
        "seeds": 2,
        "metric": "accuracy",
        "batch_size": 16,
        "verbose": False,
    }
    return kf.compare(output_directory=directory, **defaults | options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished_comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    return directory, run_comparison(directory)


@pytest.fixture
def directory(finished_comparison, tmp_path):
    return shutil.copytree(finished_comparison[0], tmp_path / "copy")


@pytest.fixture
def trained_seeds(monkeypatch):
    """The seed of each run that is trained. A run with seed 99 is interrupted."""
    seeds, run = [], MethodRunner.run

    def record_run(self, seed, callbacks):
        if seed == 99:
            raise KeyboardInterrupt
        seeds.append(seed)
        return run(self, seed, callbacks)

    monkeypatch.setattr(MethodRunner, "run", record_run)
    return seeds


@pytest.mark.backends
def test_finished_comparison_is_reproduced_without_training(
    finished_comparison, directory, trained_seeds
):
    files = read_files(directory)
    result = run_comparison(directory, epochs=1)
    assert (trained_seeds, read_files(directory)) == ([], files)
    assert str(result) == str(finished_comparison[1])
    assert result.to_dataframe().equals(finished_comparison[1].to_dataframe())


def test_interrupted_comparison_resumes_with_same_scores(
    finished_comparison, tmp_path, trained_seeds
):
    with pytest.raises(KeyboardInterrupt):
        run_comparison(tmp_path, seeds=[1, 99])
    result = run_comparison(tmp_path)
    assert trained_seeds == [1, 1, 0, 0]
    assert result.difference("KF", "log_loss") == pytest.approx(
        finished_comparison[1].difference("KF", "log_loss"), abs=1e-5
    )


def test_added_seed_and_diverged_method_reuse_stored_runs(directory, trained_seeds):
    files = read_files(directory)
    options = {"settings": {}, "rivals": {"kf/..": lambda: build_model(learning_rate=np.inf)}}
    for _ in range(2):
        result = run_comparison(directory, seeds=3, **options)
        assert trained_seeds == [0, 1, 2, 2]
        assert result.get_verdict("kf/..") == "diverged"
    assert files.items() < read_files(directory).items()
    for path in directory.rglob("*.json"):
        assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, r"epochs=2 \(stored: 1\)"),
        ({"class_weight": {0: 2.0}}, "class_weight="),
        ({"x": X + (np.arange(400) == 7).reshape(80, 5).astype("float32")}, r"_data\.x="),
        ({"metric": "log_loss"}, r"metric=None \(stored: 'accuracy'\)"),
        ({"callbacks": [keras.callbacks.EarlyStopping()]}, "callbacks has 1 entries"),
        ({"build": lambda: build_model("relu")}, r"activation='relu' \(stored: 'tanh'\)"),
        ({"build": lambda: build_model(learning_rate=0.5)}, "optimizer.learning_rate=0.5"),
        ({"settings": {"new": {}, "KF": {"weight": 2}}}, r"Rename.*'KF'\].settings.weight=2"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_changed_comparison_names_difference_and_writes_nothing(directory, options, message):
    files = read_files(directory)
    with pytest.raises(ValueError, match=message):
        run_comparison(directory, **options)
    assert read_files(directory) == files


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("methods/KF*/seed-1.json", '{"format": "kf_ke', "Cannot read .*seed-1.json"),
        ("comparison.json", '{"format": "kf_keras.comparison", "version": 2}', "its format is"),
        ("comparison.json", None, "comparison.json, which is missing"),
    ],
    ids=["truncated", "newer_version", "missing"],
)
def test_invalid_file_raises_and_is_preserved(directory, pattern, content, message):
    (path,) = directory.glob(pattern)
    path.unlink() if content is None else path.write_text(content)
    files = read_files(directory)
    with pytest.raises(ValueError, match=message):
        run_comparison(directory)
    assert read_files(directory) == files


def test_failed_first_run_does_not_bind_directory(tmp_path, trained_seeds):
    with pytest.raises(KeyboardInterrupt):
        run_comparison(tmp_path, seeds=[99, 0])
    assert not list(tmp_path.rglob("*.json"))


def list_differences(stored, current):
    return list(iterate_differences(json.loads(json.dumps(stored)), current, ""))


def describe_custom_model(scale=2.0, has_skip=True, bias=0.0, decay=0.5):
    class Scaling(keras.Layer):
        def call(self, inputs):
            return scale * inputs

    class Schedule(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self, decay):
            self.decay = decay

        def __call__(self, step):
            return self.decay ** keras.ops.cast(step, "float32")

    keras.utils.set_random_seed(0)
    inputs = keras.Input((3, 4))
    features = layers.Bidirectional(layers.GRU(2, return_sequences=True))(inputs)
    scaled = Scaling()(layers.Lambda(lambda tensor: tensor + 1)(features))
    head = layers.Dense(2, lambda tensor: tensor**2)
    model = keras.Model(inputs, head(scaled + (inputs if has_skip else features)))
    head.bias.assign([bias, 0])
    model.compile(keras.optimizers.SGD(Schedule(decay)), keras.losses.Huber())
    return describe_model(model, model.get_weights())


def test_model_description_ignores_names_and_detects_code_graph_weights_and_schedule():
    stored = describe_custom_model()
    assert list_differences(stored, describe_custom_model()) == []
    changes = {
        "scale": "Scaling.call",
        "has_skip": "graph",
        "bias": "initial_weights",
        "decay": "decay",
    }
    for name, expected in changes.items():
        value = False if name == "has_skip" else 0.25
        assert expected in list_differences(stored, describe_custom_model(**{name: value}))[0]


def test_callback_description_depends_on_schedule_function():
    stored, same, other = (
        describe_value(keras.callbacks.LearningRateScheduler(schedule))
        for schedule in (lambda epoch: 0.1, lambda epoch: 0.1, lambda epoch: 0.2)
    )
    assert stored == same != other


def test_function_description_depends_on_arrays_and_slices_but_not_on_counter():
    def make_score(data):
        call_count = 0

        def score(model):
            nonlocal call_count
            call_count += 1
            return data

        return score

    called_score = make_score(X)
    called_score(None)
    assert describe_value(called_score) == describe_value(make_score(X))
    assert describe_value(called_score) != describe_value(make_score(2 * X))
    assert describe_value(lambda x: x[:2]) != describe_value(lambda x: x[:3])


def test_array_hash_depends_on_strings_and_sparse_entries():
    for make_array in (
        lambda value: np.array(["a", str(value)], object),
        lambda value: scipy.sparse.csr_array(np.diag([1.0, value])),
    ):
        assert (
            hash_arrays(make_array(2)) == hash_arrays(make_array(2)) != hash_arrays(make_array(3))
        )


@require_backend("tensorflow")
@pytest.mark.parametrize("pipeline", ["shuffled", "remainder_dropped", "augmented", "infinite"])
def test_dataset_fingerprint_ignores_random_state_and_detects_other_rows(pipeline):
    import tensorflow as tf

    def compute_fingerprint(seed, x=X, y=Y, batch_size=25):
        dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(80, seed)
        dataset = dataset.repeat() if pipeline == "infinite" else dataset
        dataset = dataset.batch(batch_size, drop_remainder=pipeline == "remainder_dropped")
        if pipeline == "augmented":
            dataset = dataset.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))
        return fingerprint_dataset(lambda: dataset, 3, "x")

    stored = compute_fingerprint(0)
    assert list_differences(stored, compute_fingerprint(1)) == []
    assert list_differences(stored, compute_fingerprint(1, y=Y + 3))[0].startswith("y has other")
    assert "batch_size=20" in list_differences(stored, compute_fingerprint(1, batch_size=20))[0]
    if pipeline != "augmented":
        assert list_differences(stored, compute_fingerprint(1, x=2 * X))[0].startswith(
            "x has other"
        )
