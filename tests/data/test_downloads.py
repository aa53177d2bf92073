"""Downloads, tested against a server on loopback."""

import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest

from kf_keras.data import DataError, DataMissing, downloads, load, load_table
from kf_keras.data.catalog import IMAGE_SETS
from kf_keras.data.downloads import GITHUB_RAW_URL, Download, fetch_file
from kf_keras.data.table_catalog import TABLE_SETS
from tests.data.published_files import (
    assert_synthetic_split,
    make_published_files,
    pack_as_download,
    shrink_catalog,
)
from tests.data.server import serve_downloads

CONTENT = np.random.default_rng(0).bytes(100_000)


def fetch_content(download):
    return fetch_file(download, "dataset").read_bytes()


@pytest.mark.parametrize("name", [name for name in IMAGE_SETS if IMAGE_SETS[name].downloads])
def test_load_uses_cache_after_first_download(server, monkeypatch, name):
    shrink_catalog(monkeypatch, name)
    files = pack_as_download(name, make_published_files(name, "test"))
    serve_downloads(server, monkeypatch, name, files)
    assert_synthetic_split(load(name, "test"), name, "test")
    server.close()
    assert_synthetic_split(load(name, "test"), name, "test")


def test_catalog_urls_are_pinned_to_commits():
    for entry in (*IMAGE_SETS.values(), *TABLE_SETS.values()):
        for download in entry.downloads:
            assert re.match(rf"{GITHUB_RAW_URL}/[^/]+/[^/]+/[0-9a-f]{{40}}/", download.url)


@pytest.mark.parametrize("should_stall", [False, True], ids=["disconnect", "timeout"])
def test_download_retries_while_file_grows(server, monkeypatch, should_stall):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    server.should_stall = should_stall
    server.byte_limits = [10_000, 0, 0, 0, 1, 0, 0, 30_000]
    assert fetch_content(server.add_file("file", CONTENT)) == CONTENT
    assert server.bytes_sent == len(CONTENT)


def test_next_call_resumes_failed_download(server):
    download = server.add_file("file", CONTENT)
    server.byte_limits = [60_000, 0, 0, 0, 0]
    with pytest.raises(DataMissing, match="resumes at byte 60,000"):
        fetch_content(download)
    assert fetch_content(download) == CONTENT
    assert server.bytes_sent == len(CONTENT)


def test_download_without_range_support_restarts_up_to_attempt_limit(server):
    server.supports_ranges = False
    server.byte_limits = [60_000]
    assert fetch_content(server.add_file("file", CONTENT)) == CONTENT
    server.byte_limits = [60_000, 50_000] * 10
    with pytest.raises(DataMissing):
        fetch_content(server.add_file("other", CONTENT))
    assert server.requested_names.count("other") == 1 + downloads.MAX_ATTEMPTS_WITHOUT_PROGRESS


def test_complete_partial_file_is_not_downloaded_again(server):
    download = server.add_file("file", CONTENT)
    path = fetch_file(download, "dataset")
    path.rename(path.with_name("file.partial"))
    assert fetch_content(download) == CONTENT
    assert server.bytes_sent == len(CONTENT)


def test_download_retries_after_status_429_and_503(server):
    server.error_statuses = [503, 429]
    assert fetch_content(server.add_file("file", CONTENT)) == CONTENT


@pytest.mark.parametrize(
    ("status", "header", "expected"),
    [(429, "120", 120), (503, "date", 60), (503, "invalid", 2), (503, None, 2), (429, "0", 2)],
)
def test_retry_waits_for_retry_after(status, header, expected, server, monkeypatch):
    delays = []
    monkeypatch.setattr(downloads, "RETRY_DELAY_SECONDS", 2)
    monkeypatch.setattr(time, "sleep", delays.append)
    server.error_statuses = [status]
    server.retry_after = formatdate(time.time() + 60, usegmt=True) if header == "date" else header
    assert fetch_content(server.add_file("file", CONTENT)) == CONTENT
    assert delays == [pytest.approx(expected, rel=0.25)]


def test_long_retry_after_fails_without_another_request(server):
    server.error_statuses, server.retry_after = [429], "3600"
    with pytest.raises(DataMissing, match="Retry-After is 3,600 seconds"):
        fetch_content(server.add_file("file", CONTENT))
    assert server.requested_names == ["file"]


def test_concurrent_calls_download_file_once(server):
    download = server.add_file("file", CONTENT)
    server.byte_limits = [10_000] * 5
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(fetch_content, [download] * 4)) == {CONTENT}
    assert server.bytes_sent == len(CONTENT)


def test_download_prints_progress_without_terminal(server, capsys):
    fetch_content(server.add_file("file.gz", CONTENT))
    assert re.search(r"file\.gz: 100%.*100k/100k", capsys.readouterr().err)


def test_load_table_concatenates_downloads(server, monkeypatch):
    expected = np.array([[1, 0.5], [0, 1.5], [1, 2.5]])
    table_set = replace(
        TABLE_SETS["higgs_sample"],
        columns=("label", "x"),
        row_count=3,
        checksum=hashlib.sha256(expected.tobytes()).hexdigest(),
        downloads=(
            server.add_file("train", b"1\t.5\n0\t1.5\n"),
            server.add_file("test", b"1\t2.5\n"),
        ),
    )
    monkeypatch.setitem(TABLE_SETS, "higgs_sample", table_set)
    np.testing.assert_array_equal(load_table("higgs_sample").values, expected)


def test_corrupt_cached_file_is_downloaded_again(server):
    download = server.add_file("file", b"content")
    fetch_file(download, "dataset").write_bytes(b"co")
    assert fetch_content(download) == b"content"


def test_download_with_wrong_checksum_is_rejected_and_deleted(server, tmp_path):
    download = server.add_file("file", b"valid")
    server.files["file"] = b"wrong"
    with pytest.raises(DataError, match="/file has the wrong checksum"):
        fetch_content(download)
    assert not any(path.stat().st_size for path in tmp_path.rglob("file*"))


def test_status_404_and_refused_connection_raise_data_missing(server):
    download = Download(f"{server.url}/file", "")
    with pytest.raises(DataMissing, match=r"/file \(404.*Not Found.*--data-dir"):
        fetch_content(download)
    assert server.requested_names == ["file"]
    server.close()
    with pytest.raises(DataMissing, match=r"/file \(.*refused.*--data-dir"):
        fetch_content(download)


def test_download_times_out_on_unresponsive_server(server, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
    server.shutdown()
    with pytest.raises(DataMissing, match="timed out"):
        fetch_content(server.add_file("file", b""))
