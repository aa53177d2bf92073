"""The data and the networks of the text tasks of the regularizer study."""

from dataclasses import replace

from reproduce.common.hardware import Hardware
from reproduce.regularizers.experiment import RegularizerExperiment
from reproduce.regularizers.methods import DENSE, StudyConfiguration, make_kf_method
from reproduce.regularizers.tasks import PRESETS, load_splits
from reproduce.regularizers.text_data import encode_tokens
from reproduce.regularizers.text_models import TEXT_NETWORK_BUILDERS

import numpy as np
import pytest
from keras.callbacks import LambdaCallback

from kf_keras import data
from tests.support import to_numpy

TASKS = {task.name: task for task in PRESETS["cpu"] if task.is_text}


def test_vocabulary_has_only_repeated_training_tokens():
    sequences = [["b", "a", "b", "c"], ["a", "rare"], ["c", "c", "a"]]
    actual = encode_tokens(sequences, train_size=2, length=3)
    np.testing.assert_array_equal(actual, [[3, 2, 3], [2, 1, 0], [1, 1, 2]])


def test_ag_news_splits_partition_file_with_balanced_classes(real_data):
    splits = load_splits(TASKS["text-ag_news"], str(real_data))
    class_counts = [split.targets.sum(axis=0).tolist() for split in splits]
    assert class_counts == [[512] * 4, [250] * 4, [1900 - 512 - 250] * 4]
    train_rows, *other_rows = ({row.tobytes() for row in split.inputs} for split in splits)
    assert all(len(train_rows & rows) < 5 for rows in other_rows)  # The file has near duplicates.


def test_tagging_test_split_has_each_word_once(real_data):
    inputs, targets = load_splits(TASKS["text-ud_english-tagger"], str(real_data)).test
    is_word = targets.any(axis=-1)
    expected_tags = np.concatenate(data.load_tagged_sentences("ud_english_ewt", "test").tags)
    np.testing.assert_array_equal(targets[is_word].argmax(axis=-1), expected_tags)
    np.testing.assert_array_equal(inputs.all(axis=-1), is_word)


@pytest.mark.usefixtures("without_grappler")
def test_tagger_with_kf_outperforms_constant_predictor(real_data):
    task = replace(TASKS["text-ud_english-tagger"], train_size=320, epochs=2, learning_rate=0.005)
    configuration = StudyConfiguration.from_task(task, make_kf_method(DENSE))
    test_split, predictions = load_splits(task, str(real_data)).test, []
    experiment = RegularizerExperiment(configuration, Hardware(), str(real_data))

    def predict_test_split(logs):
        predictions.append(experiment.method_runner.model.predict_on_batch(test_split.inputs))

    record = experiment.run(0, None, [LambdaCallback(on_train_end=predict_test_split)])
    is_wrong = predictions[0].argmax(axis=-1) != test_split.targets.argmax(axis=-1)
    word_error = 100 * is_wrong[test_split.targets.any(axis=-1)].mean()
    assert record["scores"]["error"] == pytest.approx(word_error, abs=0.01)
    assert 10 < word_error < 70  # 16% of the words are nouns.
    assert record["kf_logs"]["kf_gradient_ratio"] > 0


@pytest.mark.parametrize(
    ("network", "averages_padding"), [("embedding average", False), ("transformer", True)]
)
def test_text_classifier_treats_padding_as_in_stored_runs(network, averages_padding):
    tokens = np.array([[2, 3, 0, 0], [4, 1, 2, 0]], "int32")
    model = TEXT_NETWORK_BUILDERS[network](tokens, 3)
    expected = to_numpy(model(tokens))
    embeddings = model.weights[0]
    embeddings.assign(
        to_numpy(embeddings) + (np.arange(5) == 0)[:, None] * np.arange(embeddings.shape[1])
    )
    assert np.allclose(to_numpy(model(tokens)), expected, atol=1e-5) != averages_padding
    assert not np.allclose(*expected)
