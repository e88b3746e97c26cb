"""Taking embedded images and videos out of a table while it is read, so that it fits the memory."""

import ast
import base64
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.data.kinds import embedded, kind_of, literal
from raytrain.data.table import Batch
from raytrain.data.values import as_text, cells_of
from raytrain.storage import disk

from .clips import Stored, digest_of
from .rowstore import ROWS, RowStore

LOOKED_AT = 8
"""Cells of each batch, which tell whether a column has media."""


def _only(cell: Any) -> Any:
    cell = literal(cell)
    return cell[0] if isinstance(cell, list) and len(cell) == 1 else cell


def _bytes(cell: Any) -> bytes | None:
    """Return the media that a cell holds: as bytes, in base64, or as Python prints bytes."""
    held = embedded(_only(cell))
    if isinstance(held, str) and kind_of([held]) == "bytes":
        with suppress(ValueError, SyntaxError):
            printed = held.startswith(("b'", 'b"'))
            held = ast.literal_eval(held) if printed else base64.b64decode(held.split(",")[-1])
    if not isinstance(held, bytes):
        return None
    with suppress(UnicodeDecodeError):  # some writers of Parquet do not mark text as such
        return held if "\0" in held.decode() else None
    return held


def _is_binary(kind: pa.DataType) -> bool:
    return "binary" in str(kind)


class Unpacker:
    """Puts names in place of the media in one table's batches, and finds them by these names.

    They go into the cache at `root`, each distinct one once. Without it they stay in memory.
    """

    def __init__(self, names: Collection[str], root: Path | None) -> None:
        """Text is looked into only in the columns of these `names`."""
        self.names, self.root, self._measured = names, root, False
        self.media: dict[str, Stored | bytes] = {}
        self.columns: list[str] = []

    @cached_property
    def _store(self) -> RowStore | None:
        return RowStore(self.root, "vqa-embedded") if self.root else None

    def __call__(self, batch: Batch) -> Batch:
        columns = list(batch.columns)
        for number, (key, column) in enumerate(zip(batch.keys, batch.columns, strict=False)):
            if _is_binary(column.type) or key in self.names:
                first = column if _is_binary(column.type) else column[:LOOKED_AT]
                if key in self.columns or any(map(_bytes, cells_of(first))):
                    columns[number] = self._named(cells_of(column), batch.path)
                    self.columns += [key] * (key not in self.columns)
        return replace(batch, columns=columns)

    def _named(self, cells: list[Any], table: Path) -> pa.Array:
        contents = list(map(_bytes, cells))
        digests = [content and digest_of(content) for content in contents]
        kept = self._keep({d: c for d, c in zip(digests, contents, strict=True) if c and d}, table)
        names = []
        for cell, digest in zip(map(_only, cells), digests, strict=True):
            if not digest:
                several = isinstance(cell, list)
                names.append(str([""] * len(cell)) if several else as_text(embedded(cell)))
                continue
            name = as_text(cell.get("path")) if isinstance(cell, dict) else ""
            if not name or self.media.get(name, kept[digest]) != kept[digest]:
                name = f"{name or 'embedded'}#{digest[:12]}"
            self.media[name] = kept[digest]
            names.append(name)
        return pa.array(names, pa.string())

    def _keep(self, contents: dict[Any, bytes], table: Path) -> dict[Any, Stored | bytes]:
        if (store := self._store) is None:
            return dict(contents)
        if new := [digest for digest in contents if digest not in store.notes]:
            if not self._measured:
                what = f"The cache of the media in {table.name}"
                disk.require_room(store.folder, table.stat().st_size, what)
            self._measured = True
            store.add((each, {}, np.frombuffer(contents[each], np.uint8)) for each in new)
        return {
            digest: Stored(digest, store.folder / ROWS, store.notes[digest]["first"], len(content))
            for digest, content in contents.items()
        }
