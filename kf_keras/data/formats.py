"""Parsers of the publishers' binary formats.

The message of a parser's `ValueError` has no subject, because the caller prepends the file name.
"""

import io
import math

import numpy as np
from numpy.typing import NDArray

_CIFAR_IMAGE_BYTES = 3 * 32 * 32
_IDX_DTYPE_BY_MAGIC: dict[bytes, np.dtype] = {
    b"\0\0\x08": np.dtype("u1"),
    b"\0\0\x0c": np.dtype(">i4"),
}


def parse_idx(content: bytes) -> NDArray:
    """Parse an IDX file.

    Args:
        content: Four bytes for the dtype and the rank, four bytes for the length of each axis, and
            then the values.

    Returns:
        A read-only array of the shape in the header.

    Raises:
        ValueError: The header is invalid, or does not match the length of `content`.
    """
    if len(content) < 4 or content[:3] not in _IDX_DTYPE_BY_MAGIC:
        raise ValueError("is not an IDX file")
    dtype, header_bytes = _IDX_DTYPE_BY_MAGIC[content[:3]], 4 + 4 * content[3]
    shape = [int.from_bytes(content[offset : offset + 4]) for offset in range(4, header_bytes, 4)]
    expected_bytes = header_bytes + math.prod(shape) * dtype.itemsize
    if len(content) != expected_bytes:
        raise ValueError(f"has {len(content):,} bytes, but its header specifies {expected_bytes:,}")
    return np.frombuffer(content, dtype, offset=header_bytes).reshape(shape)


def serialize_idx(array: NDArray) -> bytes:
    """Serialize an array in the IDX format.

    Args:
        array: An array of any shape, of uint8 or big-endian int32.

    Returns:
        The content of the IDX file.
    """
    magic = {dtype: magic for magic, dtype in _IDX_DTYPE_BY_MAGIC.items()}[array.dtype]
    return magic + bytes([array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def parse_npy(content: bytes) -> NDArray:
    """Parse a .npy file without unpickling.

    Args:
        content: The content of the file.

    Returns:
        The stored array.

    Raises:
        ValueError: The file is truncated, has another format, or contains Python objects.
    """
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except ValueError as error:
        raise ValueError("is not a complete .npy file with a numeric dtype") from error


def parse_cifar(content: bytes, label_byte_count: int) -> tuple[NDArray, NDArray]:
    """Parse a CIFAR batch file.

    Args:
        content: n records, each of label bytes followed by three color planes.
        label_byte_count: The number of labels in a record. The last one is the fine label.

    Returns:
        The images (n, 32, 32, 3) and their fine labels (n,), both uint8.

    Raises:
        ValueError: The length of `content` is not a multiple of the record size.
    """
    record_bytes = label_byte_count + _CIFAR_IMAGE_BYTES
    if len(content) % record_bytes:
        raise ValueError(
            f"has {len(content):,} bytes, which is not a multiple of the record size, "
            f"{record_bytes:,}"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, record_bytes)
    planes = records[:, label_byte_count:].reshape(-1, 3, 32, 32)
    return planes.transpose(0, 2, 3, 1), records[:, label_byte_count - 1]
