"""The catalog of text datasets: their files, checksums and download URLs."""

from typing import NamedTuple

from kf_keras.data.downloads import GITHUB_RAW_URL, Download


class TextFile(NamedTuple):
    """The file of one split.

    Attributes:
        name: The file's name in the subdirectory `text` of the data directory.
        download: The publisher's URL, and the SHA-256 digest of the uncompressed file.
    """

    name: str
    download: Download


_BANKING77_URL = (
    f"{GITHUB_RAW_URL}/PolyAI-LDN/task-specific-datasets/"
    "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
)
_AG_NEWS_URL = (
    f"{GITHUB_RAW_URL}/mhjabreel/CharCnn_Keras/"
    "555590db4219b1243abb1918effd6a7425a2d75f/data/ag_news_csv"
)
_UD_ENGLISH_URL = (
    f"{GITHUB_RAW_URL}/UniversalDependencies/UD_English-EWT/"
    "491be069d36e378f67c29f183699eea88308ea42"
)

CLASSIFICATION_SETS = {
    "banking77": {
        "train": TextFile(
            "banking77_train.csv",
            Download(
                f"{_BANKING77_URL}/train.csv",
                "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
            ),
        ),
        "test": TextFile(
            "banking77_test.csv",
            Download(
                f"{_BANKING77_URL}/test.csv",
                "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
            ),
        ),
    },
    "ag_news": {
        "test": TextFile(
            "ag_news_test.csv",
            Download(
                f"{_AG_NEWS_URL}/test.csv",
                "521465c2428ed7f02f8d6db6ffdd4b5447c1c701962353eb2c40d548c3c85699",
            ),
        ),
    },
}
"""The files of each dataset that has one label for each text, by split."""

TAGGING_SETS = {
    "ud_english_ewt": {
        "dev": TextFile(
            "en_ewt-ud-dev.conllu",
            Download(
                f"{_UD_ENGLISH_URL}/en_ewt-ud-dev.conllu",
                "ebd876f58675824910a380e1c28145739856a0d595fc44851d577d0e7047f356",
            ),
        ),
        "test": TextFile(
            "en_ewt-ud-test.conllu",
            Download(
                f"{_UD_ENGLISH_URL}/en_ewt-ud-test.conllu",
                "5b5df91ca23677345b941dc58d81617753e0d2d8bee12094e2a25cead3c18973",
            ),
        ),
    },
}
"""The CoNLL-U files of each dataset that has one label for each word, by split."""
