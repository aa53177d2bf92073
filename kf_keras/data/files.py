"""Lookup and decompression of a publisher's files in the data directory."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kf_keras.data.errors import DataMissing, make_invalid_file_error

StrPath = str | os.PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"


class DataFile(NamedTuple):
    """A file's name for error messages, and its decompressed content."""

    source_name: str
    content: bytes


def resolve_data_directory(data_dir: StrPath | None) -> Path | None:
    """Determine the directory of the publishers' files.

    Args:
        data_dir: The directory, or `None` to use `$KF_KERAS_DATA`.

    Returns:
        The directory, or `None` if neither is set, in which case the data must be downloaded.

    Raises:
        DataMissing: The path is not a directory.
    """
    configured_path = data_dir or os.environ.get("KF_KERAS_DATA")
    if not configured_path:
        return None
    directory = Path(configured_path).expanduser()
    if not directory.is_dir():
        raise DataMissing(
            f"{directory} is not a directory. Correct `data_dir` (--data-dir, KF_KERAS_DATA), or "
            "omit it to download the data."
        )
    return directory


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert decompression errors to `DataError`, and other I/O errors to `DataMissing`."""
    try:
        yield
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise make_invalid_file_error(path, "is a truncated or corrupt archive") from error
    except OSError as error:
        raise DataMissing(
            f"{path} cannot be read ({error.strerror}). Check its permissions."
        ) from error


def read_file(path: Path) -> DataFile:
    """Read a file, and decompress it if it starts with the gzip magic number.

    The suffix is ignored, because browsers decompress a download without renaming it.

    Args:
        path: The file.

    Returns:
        Its name and decompressed content.

    Raises:
        DataMissing: The file cannot be read.
        DataError: The gzip stream is truncated or corrupt.
    """
    with _translate_read_errors(path):
        content = path.read_bytes()
        is_compressed = content.startswith(_GZIP_MAGIC)
        return DataFile(str(path), gzip.decompress(content) if is_compressed else content)


def _find_file(directory: Path, subdirectory: str, name: str) -> Path | None:
    # Some tools restore the name in MNIST's gzip header, such as "train-images.idx3-ubyte".
    name_variants = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    parents = (directory / subdirectory, directory)
    paths = (parent / variant for parent in parents for variant in name_variants)
    return next(filter(os.path.isfile, paths), None)


def _read_archive_members(archive_path: Path, names: Sequence[str]) -> list[DataFile]:
    """Read the members of a tar archive that have the base names `names`, in that order."""
    files = {}
    with _translate_read_errors(archive_path), tarfile.open(archive_path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (stream := archive.extractfile(member)):
                files[name] = DataFile(f"{name} in {archive_path}", stream.read())
            if len(files) == len(names):
                return [files[name] for name in names]
    missing_names = [name for name in names if name not in files]
    raise make_invalid_file_error(archive_path, f"lacks {', '.join(missing_names)}")


def read_files(
    directory: Path, subdirectory: str, names: Sequence[str], archive_name: str = ""
) -> list[DataFile]:
    """Find and read files in `directory / subdirectory`, or else in `directory`.

    Args:
        directory: The data directory.
        subdirectory: The dataset's subdirectory.
        names: The file names, without ".gz".
        archive_name: The name of a tar archive to read instead if any file is missing.

    Returns:
        The decompressed files, in the order of `names`.

    Raises:
        DataMissing: A file is missing or unreadable.
        DataError: An archive is corrupt, or lacks one of `names`.
    """
    paths = [_find_file(directory, subdirectory, name) for name in names]
    if all(paths):
        return [read_file(path) for path in paths if path]
    if archive_name and (archive_path := _find_file(directory, subdirectory, archive_name)):
        return _read_archive_members(archive_path, names)
    missing_path = directory / subdirectory / names[paths.index(None)]
    alternative = f"or {archive_name}.gz in {directory}" if archive_name else "optionally gzipped"
    raise DataMissing(
        f"{missing_path} is missing. Put the publisher's file there ({alternative}), or omit the "
        "data directory (--data-dir, KF_KERAS_DATA) to download it."
    )
