"""Loading of the datasets for text classification and part-of-speech tagging."""

import csv
import hashlib
import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kf_keras.data.downloads import fetch_file
from kf_keras.data.errors import make_invalid_file_error
from kf_keras.data.files import StrPath, read_file, read_files, resolve_data_directory
from kf_keras.data.text_catalog import CLASSIFICATION_SETS, TAGGING_SETS, TextFile

_AG_NEWS_CLASS_NAMES = ("World", "Sports", "Business", "Sci/Tech")
_UNIVERSAL_POS_TAGS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)


class Texts(NamedTuple):
    """Texts with one class each.

    Attributes:
        texts: The n strings.
        labels: The indices (n,) into `class_names`.
        class_names: The names of the classes, which are the same for all splits.
    """

    texts: list[str]
    labels: NDArray[np.int32]
    class_names: tuple[str, ...]


class TaggedSentences(NamedTuple):
    """Sentences with one part-of-speech tag for each word.

    Attributes:
        sentences: The words of each of the n sentences.
        tags: For each sentence, the index into `tag_names` of each word's tag.
        tag_names: The 17 universal part-of-speech tags.
    """

    sentences: list[list[str]]
    tags: list[list[int]]
    tag_names: tuple[str, ...]


def _read_verified_text(
    catalog: Mapping[str, Mapping[str, TextFile]], name: str, split: str, data_dir: StrPath | None
) -> str:
    """Read or download the file `catalog[name][split]`, and verify its checksum."""
    if name not in catalog:
        raise ValueError(f"`name` must be one of {', '.join(catalog)}. Received: name={name!r}")
    if split not in catalog[name]:
        raise ValueError(
            f"`split` must be {' or '.join(catalog[name])} for {name}. Received: split={split!r}"
        )
    file_name, download = catalog[name][split]
    if directory := resolve_data_directory(data_dir):
        (file,) = read_files(directory, "text", [file_name])
    else:
        file = read_file(fetch_file(download, name))
    if hashlib.sha256(file.content).hexdigest() != download.checksum:
        raise make_invalid_file_error(
            file.source_name, f"does not match the checksum of {download.url}"
        )
    return file.content.decode()


def load_texts(name: str, split: str, data_dir: StrPath | None = None) -> Texts:
    """Load a text classification dataset, in the publisher's row order.

    Args:
        name: "banking77" or "ag_news". An AG News text is the title, followed by the description.
        split: "train" or "test". For "ag_news", only "test" is available.
        data_dir: As for `load`. The files are in its subdirectory `text`.

    Returns:
        The texts, their labels and the class names.

    Raises:
        ValueError: `name` or `split` is unknown.
        DataMissing: The file is missing or cannot be downloaded.
        DataError: The file has the wrong checksum.
    """
    content = _read_verified_text(CLASSIFICATION_SETS, name, split, data_dir)
    rows = list(csv.reader(io.StringIO(content, newline="")))
    if name == "ag_news":
        # The file numbers its classes from 1, and has a backslash for each line break.
        texts = [f"{title} {description}".replace("\\", " ") for _, title, description in rows]
        return Texts(texts, np.array([row[0] for row in rows], np.int32) - 1, _AG_NEWS_CLASS_NAMES)
    class_names, labels = np.unique([category for _, category in rows[1:]], return_inverse=True)
    return Texts(
        [text for text, _ in rows[1:]], labels.astype(np.int32), tuple(class_names.tolist())
    )


def load_tagged_sentences(
    name: str, split: str, data_dir: StrPath | None = None
) -> TaggedSentences:
    """Load a part-of-speech tagging dataset, in the publisher's sentence order.

    Args:
        name: "ud_english_ewt", the English Web Treebank of Universal Dependencies.
        split: "dev" or "test".
        data_dir: As for `load`. The files are in its subdirectory `text`.

    Returns:
        The syntactic words of each sentence ("don't" is "do" and "n't"), their tags and the tag
        names.

    Raises:
        ValueError: `name` or `split` is unknown.
        DataMissing: The file is missing or cannot be downloaded.
        DataError: The file has the wrong checksum.
    """
    content = _read_verified_text(TAGGING_SETS, name, split, data_dir)
    sentences, tags = [], []
    for block in content.strip().split("\n\n"):
        rows = [line.split("\t") for line in block.split("\n")]
        # Comments, multiword tokens ("3-4") and empty nodes ("8.1") have no integer ID.
        word_rows = [row for row in rows if row[0].isdigit()]
        sentences.append([row[1] for row in word_rows])
        tags.append([_UNIVERSAL_POS_TAGS.index(row[3]) for row in word_rows])
    return TaggedSentences(sentences, tags, _UNIVERSAL_POS_TAGS)
