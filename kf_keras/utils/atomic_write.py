"""Atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file, which replaces `path` if the context exits without an exception.

    Readers never observe a partial file, and a failed write preserves the existing file.

    Args:
        path: The destination. Its directory must exist.

    Yields:
        The temporary file, open for binary writing.
    """
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            # Without `fsync`, a system crash after the rename could leave an empty file.
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
