"""Loading through TensorFlow Datasets, tested against a server on loopback."""

import sys

import pytest

from kf_keras.data import DataError, DataMissing, downloads, load
from kf_keras.data.catalog import IMAGE_SETS
from tests.data.published_files import (
    ROW_COUNT,
    assert_synthetic_split,
    make_published_files,
    pack_as_download,
    shrink_catalog,
)
from tests.data.server import serve_to_tfds


@pytest.fixture
def serve_image_set(server, empty_tfds, monkeypatch):
    """A function that serves a synthetic image set to TFDS, and returns the file names."""
    from tensorflow_datasets.image_classification import mnist

    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", ROW_COUNT)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", ROW_COUNT)

    def serve_files(name):
        shrink_catalog(monkeypatch, name)
        files = pack_as_download(
            name, make_published_files(name, "train") | make_published_files(name, "test")
        )
        serve_to_tfds(server, monkeypatch, name, files)
        return list(files)

    return serve_files


@pytest.mark.parametrize("name", [name for name in IMAGE_SETS if IMAGE_SETS[name].tfds_name])
def test_tfds_load_has_published_order_and_then_works_offline(
    server, serve_image_set, capsys, name
):
    file_names = serve_image_set(name)
    assert_synthetic_split(load(name, "test"), name, "test")
    assert server.requested_names == file_names  # one request each, and none from TFDS's downloader
    assert capsys.readouterr().out == ""
    server.close()
    for split in IMAGE_SETS[name].sizes:
        assert_synthetic_split(load(name, split, size=7), name, split, 7)


def test_tfds_load_raises_data_missing_without_network(server, serve_image_set):
    file_name = serve_image_set("mnist")[0]
    server.close()
    with pytest.raises(DataMissing, match=f"{file_name}.*--data-dir"):
        load("mnist", "test")


def test_tfds_load_raises_data_missing_on_status_404(server, serve_image_set):
    file_name = serve_image_set("mnist")[-1]
    del server.files[file_name]
    with pytest.raises(DataMissing, match=f"{file_name}.*--data-dir"):
        load("mnist", "test")


def test_tfds_load_resumes_after_timeout_and_deletes_archive(
    server, serve_image_set, monkeypatch, tmp_path
):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    (archive_name,) = serve_image_set("cifar10")
    server.should_stall = True
    server.byte_limits = [50_000, 0, 0, 0, 0]
    with pytest.raises(DataMissing, match=f"{archive_name}.*timed out"):
        load("cifar10", "test")
    assert_synthetic_split(load("cifar10", "test"), "cifar10", "test")
    assert server.bytes_sent == len(server.files[archive_name])
    assert not list((tmp_path / "cache").rglob(archive_name))


def test_tfds_load_recovers_after_checksum_mismatch(server, serve_image_set):
    file_name = serve_image_set("mnist")[-1]
    valid_content, server.files[file_name] = server.files[file_name], b"<html>"
    with pytest.raises(DataError, match=f"{file_name}.*wrong checksum"):
        load("mnist", "test")
    server.files[file_name] = valid_content
    assert_synthetic_split(load("mnist", "test"), "mnist", "test")


@pytest.mark.parametrize("pattern", ["*test.tfrecord*", "dataset_info.json"])
@pytest.mark.parametrize("byte_count", [0, 100])
def test_truncated_tfds_file_error_includes_directory(
    serve_image_set, tmp_path, pattern, byte_count
):
    serve_image_set("cifar100")
    load("cifar100", "test")
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(DataError, match=r"cifar100.* are corrupt\. Delete"):
        load("cifar100", "test")


def test_load_raises_data_missing_if_tfds_is_not_installed(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(DataMissing, match=r"requires tensorflow_datasets.*--data-dir"):
        load("mnist", "test")
