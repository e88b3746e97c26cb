"""Finding the image that a cell of a table, or an x of LEAF, holds or names."""

import base64
import os
import re
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from raytrain.data.kinds import embedded, literal
from raytrain.data.splits import likely_split
from raytrain.data.values import as_text
from raytrain.errors import quote
from raytrain.storage import patterns

from ...config import LabelledData
from .images import Encoded, is_image

DEPTH, FOLDERS = 4, 20_000
"""How far a search goes, and how many folders it looks into."""
REMEDY = "Name the images' folder with data.images."
_BASE64 = re.compile(r"(?:data:[\w/+.-]+;base64,|(?=iVBORw0K|/9j/|R0lGOD|UklGR))([\w+/=\s]+)", re.A)


def unpacked(cell: Any) -> Any:
    """Return the bytes that a cell holds in Hugging Face's object, in base64 or as Python's."""
    cell = embedded(literal(cell))
    if isinstance(cell, str) and (found := _BASE64.fullmatch(cell)):
        with suppress(ValueError):
            return base64.b64decode(found[1])
    if isinstance(cell, str) and re.match(r"b['\"].*\\x", cell):
        with suppress(ValueError):
            return cell[2:-1].encode().decode("unicode_escape").encode("latin-1")
    return cell


def _below(folder: Path) -> list[Path]:
    found: list[Path] = []
    for place, inner, files in islice(os.walk(folder, followlinks=True), FOLDERS):
        deeper = len((here := Path(place)).relative_to(folder).parts) < DEPTH
        inner[:] = sorted(each for each in inner if deeper and not each.startswith((".", "__")))
        found += filter(is_image, (here / name for name in files if not name.startswith(".")))
    return found


def _index(folder: Path, split: str | None) -> dict[str, list[Path]]:
    """Return the images below a folder by name and by stem: the split's own, if it has any."""
    files, told = _below(folder), cache(lambda each: likely_split(str(each.relative_to(folder))))
    index: dict[str, list[Path]] = {}
    for file in [each for each in files if split and told(each.parent) == split] or files:
        for key in (file.name, file.stem):
            index.setdefault(key, []).append(file)
    return index


class ImageFinder:
    """Looks from a table's folder, from the data's, and then in the folders below those.

    Training takes only `data.images` if that is given. New data, which has no `data.path`, takes
    it last, because a file of the same name there may be a training image.
    """

    def __init__(self, data: LabelledData) -> None:
        self.data, self._index, self._places = data, cache(_index), cache(self._places_of)
        self.found: dict[Path, None] = {}

    def _places_of(self, table: Path) -> tuple[list[list[Path]], str | None]:
        data, split = self.data, likely_split(table.parent.name)
        near = [table.parent, *[table.parent.parent] * bool(split)]
        near += [patterns.folder_of(data.path)] if data.path else []
        named = [[data.images]] if data.images else []
        return named if named and data.path else [near, *named], likely_split(table.name) or split

    def _search(self, name: str, folders: list[Path], split: str | None) -> list[Path]:
        for file in (folder / name for folder in folders):
            if os.path.isfile(file):
                return [file]
        index = next(filter(None, (self._index(folder, split) for folder in folders)), {})
        path = PurePosixPath(name)
        above = [part for part in path.parent.parts if part != ".."]
        same = index.get(path.name, [])
        # The path may be from another machine, or from before its folder was renamed.
        ending = [file for file in same if above and file.parent.name == above[-1]]
        return ending or [f for f in same if not above or f.parent == self.data.images]

    def find(self, cell: Any, table: Path) -> Encoded | str:
        """Return the image, or else what is wrong."""
        if isinstance(cell := unpacked(cell), bytes):
            return cell
        name, (places, split) = as_text(cell).replace("\\", "/"), self._places(table)
        problem = f"there is no image {quote(name)}" if name else "it has no image"
        for found in (self._search(name, folders, split) for folders in places if name):
            if len(found) == 1:
                self.found[found[0]] = None
                return found[0]
            if found:
                problem = f"{quote(name)} could be {found[0]} or {found[1]}"
        return problem
