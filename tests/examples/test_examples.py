"""Each example trains with KF and prints its accuracy, on data that needs no download."""

import re

import keras
import numpy as np
import pytest

import kf_keras as kf
from examples import tagging, text_classification, transfer_learning, unet
from tests.support import fail_on_warnings

CLASS_NAMES = ("a", "b", "c")
LABELS = np.arange(64, dtype="int32") % 3


def load_synthetic_texts(name, split):
    return kf.data.Texts([f"about {CLASS_NAMES[label]}" for label in LABELS], LABELS, CLASS_NAMES)


def load_synthetic_sentences(name, split):
    tags = [LABELS[index : index + 5].tolist() for index in range(len(LABELS))]
    sentences = [[CLASS_NAMES[tag] for tag in sentence_tags] for sentence_tags in tags]
    return kf.data.TaggedSentences(sentences, tags, CLASS_NAMES)


@fail_on_warnings
@pytest.mark.usefixtures("without_grappler")
@pytest.mark.parametrize(
    ("example", "options", "min_accuracy"),
    [
        (text_classification, {"epochs": 8}, 0.9),
        (tagging, {"epochs": 8}, 0.6),
        (transfer_learning, {"epochs": 2, "pretraining_size": 160}, 0.25),
        (unet, {"epochs": 1, "train_size": 32}, 0),
    ],
    ids=["text_classification", "tagging", "transfer_learning", "unet"],
)
def test_example_trains_with_kf(example, options, min_accuracy, monkeypatch, capsys):
    monkeypatch.setattr(kf.data, "load_texts", load_synthetic_texts)
    monkeypatch.setattr(kf.data, "load_tagged_sentences", load_synthetic_sentences)
    keras.utils.set_random_seed(0)
    example.main(**options)
    output = capsys.readouterr().out
    assert 0 < float(re.findall(r"kf_error: (\S+)", output)[-1]) < 2
    assert min_accuracy <= float(re.search(r"Test accuracy: (\S+)\n$", output)[1]) <= 1
