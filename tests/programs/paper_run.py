"""The `paper` presets from download to table, on two logical CPUs that are mocked as GPUs.

The real data come from a server on loopback. Only QMNIST's images and CIFAR-10.1 are synthetic.
"""

import csv
import gzip

from reproduce import table2_mnist, table4_wrn
from reproduce.common.results import read_runs_by_settings
from reproduce.paper.settings import Settings

import numpy as np
import pytest

from kf_keras import data
from tests.data.published_files import (
    encode_idx,
    make_published_files,
    pack_as_download,
    shrink_catalog,
)
from tests.data.server import serve_downloads, serve_to_tfds
from tests.programs.logical_devices import PRECISION, mock_gpu_detection

SHORT_RUN_OPTIONS = ["--preset", "paper", "--runs", "1", "--epochs", "1", "--test-size", "100"]


@pytest.fixture(autouse=True)
def mocked_gpu_environment(real_data, server, empty_tfds, monkeypatch):
    mock_gpu_detection(monkeypatch)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_single_run(directory, table, method):
    """Check the only run in `directory`, and return it with its mean error for each column."""
    ((run,),) = (runs.values() for runs in read_runs_by_settings(directory, Settings).values())
    assert (run.record["not_run"], run.settings.precision) == ({}, PRECISION)
    assert (run.record["execution"]["replicas"], run.scores["kf_failures"]) == (2, 0)
    with (directory / f"{table}.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["method"] == method]
    return run, {row["column"]: float(row["mean"]) for row in rows if row["runs"] == "1"}


def assert_download_matches(dataset, split, data_directory):
    downloaded, local = data.load(dataset, split), data.load(dataset, split, data_directory)
    for actual, expected in zip(downloaded, local, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_table_2_runs_from_downloaded_data(real_data, qmnist_labels, server, monkeypatch, tmp_path):
    serve_to_tfds(server, monkeypatch, "mnist", read_files(real_data / "mnist"))
    serve_downloads(server, monkeypatch, "usps", read_files(real_data / "usps"), ["zip.test.gz"])
    # QMNIST starts with MNIST's test images, so its first rows must score as those do.
    images = np.resize(data.load("mnist", "test", real_data).images, (60_000, 28, 28))
    labels_name = "qmnist-test-labels-idx2-int.gz"
    files = {
        "qmnist-test-images-idx3-ubyte.gz": gzip.compress(encode_idx(images), 1),
        labels_name: qmnist_labels,
    }
    serve_downloads(server, monkeypatch, "qmnist", files, [labels_name])
    server.byte_limits = [500_000]

    options = ["--methods", "kf36", "--columns", "augmented", "--train-size", "200"]
    table2_mnist.main([*SHORT_RUN_OPTIONS, *options, "--out", str(tmp_path / "out")])

    run, row = read_single_run(tmp_path / "out", "table2", "BN+KF 3,6")
    assert run.settings.size == (150, 300, 1200, 300)
    assert row == dict.fromkeys(["Data augmented", "QMNIST"], run.scores["test_error"])
    assert run.scores["qmnist_log_loss"] == run.scores["test_log_loss"]
    assert run.scores["usps_log_loss"] != run.scores["test_log_loss"]
    assert server.bytes_sent == sum(map(len, server.files.values()))
    assert_download_matches("mnist", "train", real_data)


def test_table_4_runs_from_downloaded_data(real_data, server, monkeypatch, tmp_path):
    directory = real_data / "cifar-10-batches-bin"
    batches = {
        f"{directory.name}/{name}": content for name, content in read_files(directory).items()
    }
    serve_to_tfds(server, monkeypatch, "cifar10", pack_as_download("cifar10", batches))
    shrink_catalog(monkeypatch, shifted_name := "cifar10_1_v6")
    serve_downloads(
        server,
        monkeypatch,
        shifted_name,
        pack_as_download(shifted_name, make_published_files(shifted_name, "test")),
    )

    options = ["--methods", "do-kf", "--datasets", "cifar10", "--train-size", "100"]
    size_options = ["--depth", "10", "--width", "1"]
    table4_wrn.main([*SHORT_RUN_OPTIONS, *options, *size_options, "--out", str(tmp_path / "out")])

    run, row = read_single_run(tmp_path / "out", "table4", "BN+DO+KF")
    scores = run.scores["test_error"], run.scores["cifar10_1_v6_error"]
    assert row == dict(zip(["CIFAR-10", "CIFAR-10.1"], scores, strict=True))
    assert_download_matches("cifar10", "test", real_data)
