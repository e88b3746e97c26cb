"""Reading text files: detecting their encoding, unpacking gzip, and limiting their size."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from raytrain.errors import UsageError

MAX_LINE = 1 << 20
"""Characters in one line."""
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF": "a PDF",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, through gzip if it is compressed. Any failure to read it is a UsageError."""
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is a damaged gzip file: {error}.") from None
    except OSError as error:
        if error.filename != str(path):
            raise
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def guess_encoding(head: bytes, path: Path) -> str:
    """Tell the encoding from a byte-order mark or from zero bytes, and else take UTF-8."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for start, kind in _NOT_TEXT.items():
        if head.startswith(start):
            raise UsageError(f"{path} is {kind}, not text. Unpack it, or save it as CSV.")
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) and max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(head) / 50 or re.search(rb"\0.*[\1-\6]|[\1-\6].*\0", head, re.DOTALL):
        raise UsageError(f"{path} is not a text file.")
    return "utf-8"


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    """Decode a whole file. Unless told, what is not UTF-8 is Windows-1252, if it looks so."""
    chosen = encoding or guess_encoding(data[:4096], path)
    try:
        return data.decode(chosen).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if not encoding and chosen == "utf-8" and (text := _western(data)) is not None:
            return text
        raise UsageError(
            f"{path}, line {line}: not valid {chosen.removesuffix('-sig')}. "
            "Save the file as UTF-8, or name the data's encoding, like data.encoding=gbk."
        ) from None


def _western(data: bytes) -> str | None:
    """Western text has its accents one or two at a time, and almost never forms UTF-8."""
    high = bytes(byte > 127 for byte in range(256))
    flags = data.translate(high)
    if (
        4 * flags.count(b"\1\1\1") * 3 > flags.count(1)
        or not data.decode(errors="ignore").isascii()
    ):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None


def read_start(path: Path, size: int, encoding: str | None = None) -> str:
    """Return a file's first bytes, decoded well enough to recognise it. Empty if it is not text."""
    with open_bytes(path) as file:
        start = file.read(size)
    try:
        text = start.decode(encoding or guess_encoding(start[:4096], path), "replace")
    except UsageError:
        return ""
    return text.lstrip("\ufeff")


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file of at most `limit` bytes, counted after it is unpacked."""
    with open_bytes(path) as file:
        plain_size = 0 if isinstance(file, gzip.GzipFile) else path.stat().st_size
        buffer = io.BytesIO()
        while plain_size <= limit and buffer.tell() <= limit and (chunk := file.read(1 << 22)):
            buffer.write(chunk)
    if max(plain_size, buffer.tell()) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20:,} MB.")
    return buffer.getvalue()


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """Read a file of at most `limit` bytes, with `\\n` for every kind of line end."""
    text = decode(read_bytes(path, limit), path, encoding).removesuffix("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\0", "")  # the padding of fixed-width exports
    if fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL):  # pasted from Markdown
        text = fenced[1]
    if not text or text.isspace():
        raise UsageError(f"{path} is empty.")
    return text


def split_lines(text: str, path: Path) -> list[str]:
    """Split at `\\n` alone, which `str.splitlines` does not, and refuse an over-long line."""
    lines = text.removesuffix("\n").split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise too_long(path, number)
    return lines


def too_long(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: longer than the limit of {MAX_LINE:,} characters.")
