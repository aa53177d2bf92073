"""`load_texts` and `load_tagged_sentences` on synthetic, invalid and real files."""

import gzip

import numpy as np
import pandas as pd
import pytest

from kf_keras.data import DataError, DataMissing, load_tagged_sentences, load_texts
from kf_keras.data.text_catalog import CLASSIFICATION_SETS, TAGGING_SETS

CATALOG = CLASSIFICATION_SETS | TAGGING_SETS
BANKING_CONTENT = b'text,category\r\n"Lost, or\nstolen?",lost\r\nMy \xe2\x82\xac fee,fee\r\n'
CONLLU_CONTENT = (
    b"# text = Don't #\n1-2\tDon't\t_\t_\n1\tDo\tdo\tAUX\n2\tn't\tnot\tPART\n2.1\tgo\tgo\tVERB\n"
    b"3\t#\t#\tSYM\n\n# text = Yes\n1\tYes\tyes\tINTJ\n\n"
)


def serve_file(server, monkeypatch, name, split, content):
    """Serve `content` as the split's download, with its checksum in the catalog."""
    text_file = CATALOG[name][split]
    download = server.add_file(text_file.name, content)
    monkeypatch.setitem(CATALOG[name], split, text_file._replace(download=download))


def test_banking77_download_is_parsed_and_cached(server, monkeypatch):
    serve_file(server, monkeypatch, "banking77", "train", BANKING_CONTENT)
    for _ in range(2):
        texts, labels, class_names = load_texts("banking77", "train")
        assert (texts, class_names) == (["Lost, or\nstolen?", "My € fee"], ("fee", "lost"))
        np.testing.assert_array_equal(labels, np.array([1, 0], "int32"), strict=True)
    assert len(server.requested_names) == 1


def test_ag_news_text_joins_title_and_description(server, monkeypatch):
    serve_file(server, monkeypatch, "ag_news", "test", b'"2","Cup","A ""late""\\goal"\n')
    texts, labels, class_names = load_texts("ag_news", "test")
    assert (texts, class_names[labels[0]]) == (['Cup A "late" goal'], "Sports")


def test_tagged_sentences_omit_multiword_tokens_and_empty_nodes(server, monkeypatch):
    serve_file(server, monkeypatch, "ud_english_ewt", "dev", CONLLU_CONTENT)
    sentences, tags, tag_names = load_tagged_sentences("ud_english_ewt", "dev")
    assert sentences == [["Do", "n't", "#"], ["Yes"]]
    assert [[tag_names[tag] for tag in row] for row in tags] == [["AUX", "PART", "SYM"], ["INTJ"]]


def test_download_with_wrong_checksum_is_rejected(server, monkeypatch):
    serve_file(server, monkeypatch, "banking77", "train", BANKING_CONTENT)
    server.files["banking77_train.csv"] = BANKING_CONTENT.replace(b"fee", b"fie")
    with pytest.raises(DataError, match="has the wrong checksum"):
        load_texts("banking77", "train")


def test_data_directory_rejects_missing_and_modified_files(tmp_path):
    with pytest.raises(DataMissing, match=r"text.banking77_test\.csv is missing"):
        load_texts("banking77", "test", tmp_path)
    (tmp_path / "banking77_test.csv").write_bytes(BANKING_CONTENT)
    with pytest.raises(DataError, match=r"banking77_test\.csv does not match the checksum"):
        load_texts("banking77", "test", tmp_path)


@pytest.mark.parametrize(
    ("load", "name", "split", "message"),
    [
        (load_texts, "ud_english_ewt", "test", "banking77, ag_news. Received: name='ud_english"),
        (load_texts, "ag_news", "train", "must be test for ag_news. Received: split='train'"),
        (load_tagged_sentences, "ud_english_ewt", "train", "must be dev or test"),
    ],
)
def test_unknown_name_or_split_is_rejected(load, name, split, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(name, split, tmp_path)


def test_real_banking77_matches_pandas(real_data):
    for split, row_count in {"train": 10_003, "test": 3080}.items():
        texts, labels, class_names = load_texts("banking77", split, real_data)
        (path,) = real_data.glob(f"text/banking77_{split}.csv*")
        expected = pd.read_csv(path)
        assert (len(texts), len(class_names)) == (row_count, 77)
        assert texts == expected["text"].tolist()
        assert [class_names[label] for label in labels] == expected["category"].tolist()


def test_real_ag_news_has_balanced_classes(real_data):
    assert np.bincount(load_texts("ag_news", "test", real_data).labels).tolist() == [1900] * 4


@pytest.mark.parametrize(("split", "sentence_count"), [("dev", 2001), ("test", 2077)])
def test_real_treebank_downloads_with_catalog_checksum(
    split, sentence_count, real_data, server, monkeypatch
):
    text_file = CATALOG["ud_english_ewt"][split]
    content = gzip.decompress((real_data / "text" / f"{text_file.name}.gz").read_bytes())
    serve_file(server, monkeypatch, "ud_english_ewt", split, content)
    assert CATALOG["ud_english_ewt"][split].download.checksum == text_file.download.checksum
    sentences, tags, _ = load_tagged_sentences("ud_english_ewt", split)
    assert len(sentences) == sentence_count == content.count(b"# sent_id")
    assert list(map(len, sentences)) == list(map(len, tags))
