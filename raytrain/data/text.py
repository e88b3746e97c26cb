"""Reading text files: unpacking gzip, decoding, and limiting their size."""

import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, cast

from raytrain.errors import UsageError

MAX_LINE = 1 << 20
"""Characters in one line."""
SEARCHED_MB = 1024
"""Of a gzip file, for what is not ASCII. A small one may unpack for minutes."""
WESTERN = ("cp1252",)
MAX_MESS = 0.65
"""Russian or Chinese, read as Windows-1252, is messier than this to charset_normalizer."""
UNDECODABLE = "not valid text. Save it as UTF-8, or name its encoding, like data.encoding=gbk."
_SURROGATE = re.compile("[\ud800-\udfff]")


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


def _sample(file: IO[bytes], size: int, search: bool) -> bytes:
    """Return about `size` bytes of whole words. A `search` skips ASCII, which tells nothing."""
    limit = SEARCHED_MB if isinstance(file, gzip.GzipFile) else None
    blocks = islice(iter(partial(file.read, 1 << 20), b""), limit)
    block = next((each for each in blocks if not search or not each.isascii()), b"")
    first = search and re.search(rb"[\0\x80-\xff]", block)
    start = first.start() // 4 * 4 if first else 0
    file.seek(file.tell() - len(block) + start if block else 0)
    data = file.read(size + 4096)
    return data[: next((n for n in range(size, len(data), 4) if data[n - 1] in b"\0\n ,;"), None)]


def find_encoding(path: Path, legacy: Sequence[str] = WESTERN, size: int = 2048) -> str:
    with open_bytes(path) as file:
        return _encoding_of(file, path, legacy, size)


def _encoding_of(
    file: IO[bytes], path: Path, legacy: Sequence[str] = WESTERN, size: int = 2048
) -> str:
    """Ask charset_normalizer which of Unicode's encodings, or of the `legacy` ones, a file has."""
    sample = _sample(file, size, search=bool(legacy))
    if sample.isascii() and b"\0" not in sample:  # nothing to choose by
        return "utf_8"
    from charset_normalizer import from_bytes

    ranks = {name: rank for rank, name in enumerate(["utf_8", *legacy], -1 - len(legacy))}
    wide = ["utf_16", "utf_32", *["utf_16_le", "utf_16_be"] * (b"\0" in sample)]
    found = from_bytes(
        sample, threshold=2, cp_isolation=[*ranks, *wide], preemptive_behaviour=False
    )
    # Its own first choice takes some short UTF-8 tables for UTF-16, and Chinese for Windows-1252.
    likely = (each for each in found if each.encoding not in WESTERN or each.chaos < MAX_MESS)
    best = min(likely, key=lambda each: ranks.get(each.encoding, 0), default=None)
    if best is None and b"\0" in sample:
        raise UsageError(f"{path} is not a text file. Unpack an archive, and save Excel as CSV.")
    return best.encoding if best else "utf_8"


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """Bytes that cannot be decoded stay as surrogates, for `undecodable` to find."""
    codec = "utf-8-sig" if encoding in ("utf_8", "utf-8") else encoding
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, codec, "surrogateescape", newline)
        except UnicodeDecodeError:
            raise UsageError(f"{path} is {UNDECODABLE}") from None


def undecodable(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def mended(text: str) -> str:
    """Put the replacement character for what could not be decoded."""
    return _SURROGATE.sub("\ufffd", text)


def read_start(path: Path, size: int, encoding: str | None = None) -> str:
    """Return a file's start, decoded well enough to recognise it. Empty if it is not text."""
    try:
        with open_text(path, encoding or find_encoding(path, ()), "") as file:
            return file.read(size).lstrip("\ufeff")
    except UsageError:
        return ""


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file of at most `limit` bytes, counted after it is unpacked."""
    with open_bytes(path) as file:
        size = 0 if isinstance(file, gzip.GzipFile) else path.stat().st_size
        buffer = io.BytesIO()
        while max(size, buffer.tell()) <= limit and buffer.write(file.read(1 << 22)):
            pass
    if max(size, buffer.tell()) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20:,} MB.")
    return buffer.getvalue()


def read_text(path: Path, limit: int, encoding: str | None = None) -> str:
    """Read a file of at most `limit` bytes, with `\\n` for every kind of line end."""
    data = read_bytes(path, limit)  # once, since it may be a pipe
    try:
        text = data.decode(encoding or _encoding_of(io.BytesIO(data), path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: {UNDECODABLE}") from None
    if not (text := re.sub(r"\r\r?\n|\r", "\n", text.strip("\ufeff\0\x1a"))).strip():
        raise UsageError(f"{path} is empty.")
    return text


def split_lines(text: str, path: Path) -> list[str]:
    """Split at `\\n` alone, which `str.splitlines` does not, and refuse an over-long line."""
    lines = text.removesuffix("\n").split("\n")
    if long := next((n for n, line in enumerate(lines, 1) if len(line) > MAX_LINE), 0):
        raise too_long(path, long)
    return lines


def stream_lines(path: Path, encoding: str | None = None, newline: str = "\n") -> Generator[str]:
    """Yield the lines of a Unicode file of any size, without their ends."""
    with open_text(path, encoding or find_encoding(path, ()), newline) as file:
        for number, whole in enumerate(iter(partial(file.readline, MAX_LINE + 3), ""), 1):
            # Joined files have a byte-order mark at the start of each part.
            if len(line := whole.rstrip("\r\n\x1a").lstrip("\ufeff")) > MAX_LINE:
                raise too_long(path, number)
            if whole.strip("\x1a\0"):
                yield line


def checked_lines(path: Path, encoding: str | None = None) -> Generator[str]:
    """Yield the lines that `read_text` would give, and with its errors, of a file of any size."""
    codec, filled = encoding or find_encoding(path), False
    newline = "\n" if "\r\r\n" in read_start(path, 1 << 16, codec) else ""  # or else any line end
    with closing(stream_lines(path, codec, newline)) as lines:
        for number, line in enumerate(lines, 1):
            if undecodable(line):
                raise UsageError(f"{path}, line {number}: {UNDECODABLE}")
            filled = filled or bool(line.strip())
            yield line.strip("\0")
    if not filled:
        raise UsageError(f"{path} is empty.")


def too_long(path: Path, line: int) -> UsageError:
    return UsageError(f"{path}, line {line}: longer than the limit of {MAX_LINE:,} characters.")
