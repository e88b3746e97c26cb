"""Streaming the lines of a text file of any size."""

import io
import re
from collections.abc import Generator
from pathlib import Path

from raytrain.data.text import MAX_LINE, guess_encoding, open_bytes, too_long
from raytrain.errors import UsageError

_SURROGATE = re.compile("[\ud800-\udfff]")


def stream_lines(path: Path, encoding: str | None = None, newline: str = "\n") -> Generator[str]:
    """Yield lines without their ends. Only `newline` ends one, and a `\\r` before it goes too.

    Bytes that cannot be decoded stay as surrogates, for `undecodable` to find.
    """
    with open_bytes(path) as file:
        head = file.read(4096)
        file.seek(0)
        chosen = encoding or (guess_encoding(head, path) if head else "utf-8")
        wide = chosen.startswith(("utf-16", "utf-32"))
        text = io.TextIOWrapper(
            file, chosen, "surrogatepass" if wide else "surrogateescape", newline
        )
        number = 0
        try:
            while line := text.readline(MAX_LINE + 3):
                number += 1
                ended = line.endswith(newline)
                # Joined files have a byte-order mark at the start of each part.
                line = line.rstrip("\r\n").lstrip("\ufeff")
                if len(line) > MAX_LINE:
                    raise too_long(path, number)
                if ended or line.strip("\x1a\0"):
                    yield line if ended else line.removesuffix("\x1a")
        except UnicodeError:
            raise UsageError(f"{path}, after line {number}: not valid {chosen}.") from None


def undecodable(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


def mended(text: str) -> str:
    """Put the replacement character for what could not be decoded."""
    return _SURROGATE.sub("\ufffd", text)
