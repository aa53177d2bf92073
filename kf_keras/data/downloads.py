"""Cached downloads, with checksums, retries and resumption of partial files."""

import hashlib
import os
import sys
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import requests
import tenacity
import urllib3
from filelock import FileLock
from tqdm import tqdm

from kf_keras.data.errors import DataError, DataMissing
from kf_keras.utils.progress import get_progress_intervals

GITHUB_RAW_URL = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 10
RETRY_DELAY_SECONDS = 2
MAX_ATTEMPTS_WITHOUT_PROGRESS = 4
MAX_RETRY_AFTER_SECONDS = 300
DATA_DIRECTORY_HINT = (
    "put the publisher's files in a directory and pass it as `data_dir` (--data-dir, KF_KERAS_DATA)"
)
_CHUNK_BYTES = 2**20
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)


class Download(NamedTuple):
    """The URL of a file, its hexadecimal checksum, and the checksum's `hashlib` algorithm."""

    url: str
    checksum: str
    algorithm: str = "sha256"

    def matches_file(self, path: Path) -> bool:
        """Return whether the file at `path` has the expected checksum."""
        with path.open("rb") as file:
            return hashlib.file_digest(file, self.algorithm).hexdigest() == self.checksum


def get_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/kf_keras`, which defaults to `~/.cache/kf_keras`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kf_keras"


def _resume_download(url: str, partial_path: Path) -> None:
    """Send one request for the bytes that `partial_path` lacks, and append them."""
    offset = partial_path.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file is already complete
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0  # the server ignores `Range` and sends the complete file
        remaining_bytes = response.raw.length_remaining
        with (
            partial_path.open("ab" if offset else "wb") as file,
            tqdm(
                desc=partial_path.stem,
                initial=offset,
                total=remaining_bytes and offset + remaining_bytes,
                unit="B",
                unit_scale=True,
                **get_progress_intervals(),
            ) as progress_bar,
        ):
            # On a timeout, `read` would discard the bytes that it has buffered; `read1` does not.
            while chunk := response.raw.read1(_CHUNK_BYTES):
                progress_bar.update(file.write(chunk))


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
    return isinstance(error, _NETWORK_ERRORS)


def _get_retry_after(error: BaseException | None) -> float:
    """Return the response's `Retry-After` header in seconds, or 0 if it is absent or invalid."""
    if not isinstance(error, requests.HTTPError) or error.response is None:
        return 0
    try:
        return urllib3.Retry().get_retry_after(error.response.raw) or 0
    except urllib3.exceptions.InvalidHeader:
        return 0


def _compute_retry_delay(retry_state: tenacity.RetryCallState) -> float:
    """Return the seconds until the next attempt. Raise `DataMissing` if `Retry-After` is long."""
    url = retry_state.args[0]
    error = retry_state.outcome.exception() if retry_state.outcome else None
    seconds = _get_retry_after(error)
    if seconds > MAX_RETRY_AFTER_SECONDS:
        raise DataMissing(
            f"Cannot download {url}: the server's Retry-After is {seconds:,.0f} seconds. "
            f"Retry after that time, or {DATA_DIRECTORY_HINT}."
        ) from error
    if seconds > RETRY_DELAY_SECONDS:
        print(f"Retrying {url} in {seconds:.0f} seconds (Retry-After).", file=sys.stderr)
    return max(seconds, RETRY_DELAY_SECONDS)


def _find_root_cause(error: BaseException) -> BaseException:
    """Return the first exception of the chain, whose message omits the wrappers' details."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _download_with_retries(url: str, partial_path: Path) -> None:
    """Download `url` to `partial_path`, and retry transient errors while the file grows."""
    partial_path.touch()
    # The running maximum of the file size: initially, and after each failed attempt.
    max_sizes = [partial_path.stat().st_size]

    def should_stop(_: tenacity.RetryCallState) -> bool:
        max_sizes.append(max(max_sizes[-1], partial_path.stat().st_size))
        return max_sizes.count(max_sizes[-1]) > MAX_ATTEMPTS_WITHOUT_PROGRESS

    call_with_retries = tenacity.Retrying(
        stop=should_stop,
        wait=_compute_retry_delay,
        retry=tenacity.retry_if_exception(_is_retryable),
        reraise=True,
    )
    try:
        call_with_retries(_resume_download, url, partial_path)
    except _NETWORK_ERRORS as error:
        resume_note = f" The next call resumes at byte {max_sizes[-1]:,}." if max_sizes[-1] else ""
        raise DataMissing(
            f"Cannot download {url} ({_find_root_cause(error)}).{resume_note} "
            f"Check the network, or {DATA_DIRECTORY_HINT}."
        ) from error


def make_file_lock(path: Path) -> FileLock:
    """Return an inter-process lock for `path`, which the shards of an experiment may all need."""
    return FileLock(f"{path}.lock")


def fetch_file(download: Download, dataset_name: str) -> Path:
    """Download a file into the cache, unless the cached copy has the expected checksum.

    Args:
        download: The file's URL and checksum.
        dataset_name: The file's subdirectory in the cache.

    Returns:
        The path of the cached file.

    Raises:
        DataMissing: The download failed. The next call resumes it.
        DataError: The downloaded file has the wrong checksum, and was deleted.
    """
    path = get_cache_directory() / dataset_name / download.url.rpartition("/")[2]
    if path.is_file() and download.matches_file(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with make_file_lock(path):
        # Another process may have downloaded the file while this one waited for the lock.
        if path.is_file() and download.matches_file(path):
            return path
        partial_path = path.with_name(f"{path.name}.partial")
        _download_with_retries(download.url, partial_path)
        if not download.matches_file(partial_path):
            partial_path.unlink()
            raise DataError(
                f"The download of {download.url} has the wrong checksum. "
                f"Retry, or {DATA_DIRECTORY_HINT}."
            )
        return partial_path.replace(path)
