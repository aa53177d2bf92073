"""Conversion of the text datasets to arrays of token indices, in which 0 is padding."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kf_keras import data

_PADDING_LABEL = -1
_PADDING_INDEX, _UNKNOWN_INDEX = 0, 1
# Tokens that occur once in the training rows are unknown, so that the unknown index is trained.
_MIN_TOKEN_COUNT = 2
_SEQUENCE_LENGTHS = {"banking77": 32, "ag_news": 64, "ud_english_ewt": 32}
_SHUFFLE_SEED = 100

type SplitArrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The inputs and labels of the training rows and then the validation rows, and of the test rows."""


def encode_tokens(sequences: Sequence[Sequence[str]], train_size: int, length: int) -> np.ndarray:
    """Convert tokens to indices, with the vocabulary of the first `train_size` sequences.

    Returns:
        An array (n_sequences, `length`). Longer sequences are truncated, and shorter ones padded.
    """
    counts = Counter(token for sequence in sequences[:train_size] for token in sequence[:length])
    vocabulary = sorted(token for token, count in counts.items() if count >= _MIN_TOKEN_COUNT)
    index_by_token = {token: index for index, token in enumerate(vocabulary, _UNKNOWN_INDEX + 1)}
    indices = [[index_by_token.get(token, _UNKNOWN_INDEX) for token in row] for row in sequences]
    return _pad_rows(indices, length, _PADDING_INDEX)


def _pad_rows(rows: Sequence[Sequence[int]], length: int, padding_value: int) -> np.ndarray:
    return np.array([[*row, *[padding_value] * length][:length] for row in rows], "int32")


def _interleave_classes(labels: np.ndarray) -> np.ndarray:
    """Return a random permutation that cycles through the classes that have rows left."""
    shuffled_indices = np.random.default_rng(_SHUFFLE_SEED).permutation(len(labels))
    one_hot = labels[shuffled_indices, None] == np.unique(labels)
    ranks_in_class = one_hot.cumsum(axis=0)[one_hot]
    return shuffled_indices[np.argsort(ranks_in_class, kind="stable")]


def load_classification_arrays(
    dataset: str, train_size: int, validation_size: int, data_directory: str | None
) -> SplitArrays:
    """Load a text classification dataset, as inputs (n, length) and labels (n,).

    The training and validation rows are class-balanced samples. For "ag_news", they come from the
    publisher's test file, whose remaining rows are the test rows.
    """
    non_test_size = train_size + validation_size
    test_set = data.load_texts(dataset, "test", data_directory)
    has_train_file = dataset != "ag_news"
    source = data.load_texts(dataset, "train", data_directory) if has_train_file else test_set
    row_indices = _interleave_classes(source.labels)
    test_indices = range(len(test_set.texts)) if has_train_file else row_indices[non_test_size:]
    row_indices = row_indices[:non_test_size]
    texts = [source.texts[index] for index in row_indices]
    texts += [test_set.texts[index] for index in test_indices]
    sequences = [re.findall(r"\w+", text.lower()) for text in texts]
    x, x_test = np.split(
        encode_tokens(sequences, train_size, _SEQUENCE_LENGTHS[dataset]), [non_test_size]
    )
    return x, source.labels[row_indices], x_test, test_set.labels[test_indices]


def _get_word_shape(word: str) -> str:
    """Return the character classes of `word` without repetitions: "Aa" for "Paris"."""
    for pattern, symbol in (("[A-Z]+", "A"), ("[a-z]+", "a"), ("[0-9]+", "0")):
        word = re.sub(pattern, symbol, word)
    return word


def _load_segments(
    dataset: str, split: str, data_directory: str | None
) -> list[tuple[list[str], list[int]]]:
    """Return the words and tags of each sentence, with a long sentence divided into segments."""
    sentences, tags, _ = data.load_tagged_sentences(dataset, split, data_directory)
    length = _SEQUENCE_LENGTHS[dataset]
    return [
        (words[start : start + length], word_tags[start : start + length])
        for words, word_tags in zip(sentences, tags, strict=True)
        for start in range(0, len(words), length)
    ]


def load_tagging_arrays(
    dataset: str, train_size: int, validation_size: int, data_directory: str | None
) -> SplitArrays:
    """Load a tagging dataset, as inputs (n, length, 3) and labels (n, length), -1 at padding.

    A word's three inputs index its lowercase form, its last three letters and its shape. The
    training and validation rows are a random sample of the publisher's "dev" split.
    """
    non_test_size, length = train_size + validation_size, _SEQUENCE_LENGTHS[dataset]
    dev_segments = _load_segments(dataset, "dev", data_directory)
    row_indices = np.random.default_rng(_SHUFFLE_SEED).permutation(len(dev_segments))
    segments = [dev_segments[index] for index in row_indices[:non_test_size]]
    segments += _load_segments(dataset, "test", data_directory)
    feature_indices = [
        encode_tokens([list(map(get_feature, words)) for words, _ in segments], train_size, length)
        for get_feature in (str.lower, lambda word: word[-3:].lower(), _get_word_shape)
    ]
    x, x_test = np.split(np.stack(feature_indices, axis=-1), [non_test_size])
    labels = _pad_rows([tags for _, tags in segments], length, _PADDING_LABEL)
    return x, labels[:non_test_size], x_test, labels[non_test_size:]
