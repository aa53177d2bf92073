"""The bytes of a text file, which pandas decompresses, and the encoding that chardet detects."""

import codecs
from pathlib import Path

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
ENCODING_NOTE = "decoded as {}; --encoding selects another code page"
MAX_TEXT_BYTES = 4_000_000_000
_BLOCK_BYTES = 2**16
# Among all code pages, chardet takes a few accented letters for Hebrew or Thai.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "cp1252",
    "mac-roman",
)


def read_text_bytes(path: Path, code_page: str | None, notes: list[str]) -> tuple[bytes, str]:
    """Read a text file, which may be compressed.

    Args:
        path: The file.
        code_page: Its encoding unless it is UTF-8 or UTF-16, or `None` to detect that too.
        notes: Receives a note if the detected encoding is not one of Unicode.

    Returns:
        The content and its encoding.

    Raises:
        ValueError: The file is too large, or is not text.
    """
    import chardet
    from pandas.io.common import get_handle

    content = b""
    if path.stat().st_size <= MAX_TEXT_BYTES:
        # pandas would open some relative names as URLs.
        with get_handle(path.absolute(), "rb", compression="infer", is_text=False) as handles:
            content = handles.handle.read()
    if (size := max(len(content), path.stat().st_size)) > MAX_TEXT_BYTES:
        raise ValueError(
            f"a text file must have at most {MAX_TEXT_BYTES:,} bytes. Received: {size:,} bytes"
        )
    # chardet examines only the start of its input, where a large file may be plain ASCII.
    starts = range(0, len(content), _BLOCK_BYTES)
    start = next((i for i in starts if not content[i : i + _BLOCK_BYTES].isascii()), 0)
    sample = content[start : start + 2 * _BLOCK_BYTES]
    if not (detected := chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]):
        raise ValueError("it is not text, and its suffix is not that of a supported format")
    if (detected := codecs.lookup(detected).name).startswith("utf"):
        return content, detected
    if detected != "ascii" and code_page is None:
        notes.append(ENCODING_NOTE.format(detected))
    return content, code_page or ("utf-8" if detected == "ascii" else detected)
