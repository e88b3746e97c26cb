"""An append-only cache entry: rows of one shape, and a note on each key.

All data sets that are prepared alike share it, so a new file costs only itself, and work that was
interrupted resumes where it stopped.
"""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from raytrain.storage import cache

ROWS, NOTES = "rows.bin", "notes.jsonl"
Item: TypeAlias = tuple[str, dict[str, Any], NDArray[Any] | None]
"""A key, its note, and perhaps rows. The note of those gets the number of the `first`."""


def mapped(folder: Path, count: int, shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Return the first rows. A writer may be busy behind them."""
    return np.asarray(np.memmap(folder / ROWS, dtype, "r", shape=(count, *shape)))


class RowStore:
    def __init__(self, root: Path, kind: str) -> None:
        def create(folder: Path) -> None:
            for name in (ROWS, NOTES):
                (folder / name).touch()

        self.folder = cache.entry(root, kind, ROWS, create)
        self.notes: dict[str, dict[str, Any]] = {}
        self._read = self._end = 0
        self._catch_up()

    def _catch_up(self) -> None:
        with (self.folder / NOTES).open("rb") as file:
            file.seek(self._read)
            data = file.read()
        for line in data[: data.rfind(b"\n") + 1].splitlines(keepends=True):
            try:
                self._end, notes = json.loads(line)
            except ValueError:  # what a loss of power left of the last line
                return
            self.notes |= notes
            self._read += len(line)

    def add(self, items: Iterable[Item]) -> None:
        """Rows count once their line of notes is complete. What a crash left beyond that goes."""
        with (
            FileLock(self.folder / "lock"),
            (self.folder / ROWS).open("r+b") as file,
            (self.folder / NOTES).open("r+b") as lines,
        ):
            self._catch_up()
            file.truncate(file.seek(self._end))
            notes: dict[str, dict[str, Any]] = {}
            for key, note, rows in items:
                if key not in self.notes and key not in notes:
                    notes[key] = note
                    if rows is not None:
                        notes[key] = note | {"first": file.tell() // rows[0].nbytes}
                        file.write(rows.tobytes())
            file.flush()
            os.fsync(file.fileno())
            lines.truncate(lines.seek(self._read))
            lines.write(json.dumps([file.tell(), notes]).encode() + b"\n")
        self._catch_up()
