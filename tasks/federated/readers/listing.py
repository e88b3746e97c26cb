"""Looking at folders and files, before any is read in full."""

from collections.abc import Sequence
from pathlib import Path

from raytrain.data.splits import files_by_split
from raytrain.data.text import guess_encoding, open_bytes
from raytrain.errors import UsageError

from .source import MAX_BYTES


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's files and folders, in order, without those that systems hide there."""
    try:
        found = sorted(
            p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "~$"))
        )
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from None
    return [each for each in found if each.is_file()], [each for each in found if each.is_dir()]


def by_split(files: Sequence[Path]) -> dict[str, Path]:
    """A file on its own is training data, whatever its name."""
    return {"train": files[0]} if len(files) == 1 else files_by_split(files)


def head(path: Path, size: int = 1 << 16) -> str:
    """Return the start of a file, well enough decoded to recognise it. Empty if it is not text."""
    with open_bytes(path) as file:
        start = file.read(size)
    try:
        return start.decode(guess_encoding(start[:4096], path), "replace")
    except UsageError:
        return ""


def read_bytes(path: Path) -> bytes:
    chunks: list[bytes] = []
    size = path.stat().st_size
    with open_bytes(path) as file:
        while max(size, len(chunks) << 24) <= MAX_BYTES and (chunk := file.read(1 << 24)):
            chunks.append(chunk)
    if max(size, len(chunks) << 24) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 20:,} MB.")
    return b"".join(chunks)
