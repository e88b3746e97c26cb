"""Finding the media file that a table names."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

from raytrain.data.folders import walk
from raytrain.data.splits import likely_split
from raytrain.errors import UsageError, quote

from .clips import PICTURES, pictures_in

FOLDERS = (
    *("", "video", "videos", "gifs", "images", "image", "clips", "media", "YouTubeClips"),
    "frames",
)
EXTENSIONS = (
    *(".gif", ".mp4", ".avi", ".webm", ".mov", ".mkv", ".m4v", ".mpg", ".mpeg"),
    *PICTURES,
)
MAX_SEARCHED = 2_000_000
_ELSEWHERE = re.compile(r"/|[a-z]:[\\/]|[a-z][a-z0-9+]*://", re.I)
"""An absolute path or a URL."""
_PREFIX = re.compile(r"^(v_|coco_[a-z]+\d{4}_|abstract_v002_[a-z]+\d{4}_)")
"""What the files of ActivityNet, COCO and VQA's abstract scenes have before their ids."""


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def _stem(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in EXTENSIONS else name


def _key(name: str) -> str:
    """The same for `COCO_val2014_000000000042.jpg` and `42`."""
    bare = _PREFIX.sub("", _stem(_fold(name)))
    return bare.lstrip("0") if bare.isdecimal() else bare


class Locator:
    """Looks in the roots, then in their usual sub-folders. `find_all` may look deeper.

    An exact path wins. Otherwise, as on the system that wrote the table, a backslash separates
    folders and case does not count; and a name may lack its extension. It may be a
    folder of frames. In a root that the user has `named`, the end of a path from another machine
    or of a URL is enough.
    """

    def __init__(self, roots: Sequence[Path], named: bool = False) -> None:
        self.roots, self.named = roots, named
        self._named_split = cache(likely_split)
        self._listing = cache(self._list)
        self._real = cache(os.path.realpath)
        self.find = cache(self._find)
        candidates = (
            self._walk(root, [name] if name else []) for root in roots for name in FOLDERS
        )
        self.folders = [folder for folder in candidates if folder and folder.is_dir()]

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        listing: dict[str, list[str]] = {}
        for path in folder.iterdir() if os.path.isdir(folder) else ():
            listing.setdefault(_fold(path.name), []).append(path.name)
        return listing

    def _walk(self, folder: Path, parts: Sequence[str]) -> Path | None:
        for part in parts:
            names = [part] if part == ".." else self._listing(folder).get(_fold(part), [])
            if part not in names and len(names) != 1:
                return None
            folder /= part if part in names else names[0]
        return folder

    def _resolved(self, file: Path) -> Path:
        """Like `resolve`, which would follow the folder's path anew for each of its files."""
        folder, name = os.path.split(file)
        return file.resolve() if file.is_symlink() else Path(self._real(folder), name)

    def _in(self, folder: Path, parts: Sequence[str]) -> Path | None:
        *parents, last = parts
        if parent := self._walk(folder, parents):
            listing, folded = self._listing(parent), _fold(last)
            for extension in ("", *EXTENSIONS):
                found = folded + extension in listing and self._walk(parent, [last + extension])
                if found and found.is_file():
                    return self._resolved(found)
        return None

    def _frames_in(self, folder: Path, parts: Sequence[str]) -> Path | None:
        found = self._walk(folder, parts)
        if found and found not in self.folders and found.is_dir() and pictures_in(found):
            return found.resolve()
        return None

    def _find(self, name: str) -> Path | None:
        exact = self.folders[0] / os.path.expanduser(name)
        if os.path.isfile(exact):
            return self._resolved(exact)
        parts = _parts(name)
        if _ELSEWHERE.match(name):
            if os.path.isdir(exact) and pictures_in(exact):
                return exact.resolve()
            tails = [parts[start:] for start in range(len(parts))] if self.named else []
        else:
            tails = [parts] if parts else []
        found = (
            look(folder, tail)
            for tail in tails
            for look in (self._in, self._frames_in)
            for folder in self.folders
        )
        return next(filter(None, found), None)

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        """All media below the roots by the `_key` of their names, and the folders of pictures."""
        index: dict[str, list[Path]] = {}
        tops = [
            r for r in self.roots if not any(r != o and r.is_relative_to(o) for o in self.roots)
        ]
        folders = set(self.folders)
        for count, file in enumerate(chain.from_iterable(map(walk, tops))):
            if count > MAX_SEARCHED and not self.named:
                raise UsageError(f"{tops[0]} has too many files to search. Set data.media.")
            if (suffix := file.suffix.lower()) in EXTENSIONS:
                index.setdefault(_key(file.name), []).append(file)
                if suffix in PICTURES and (folder := file.parent) not in folders:
                    folders.add(folder)
                    index.setdefault(_key(folder.name), []).append(folder)
        return index

    def _split_of(self, file: Path) -> str | None:
        root = next(root for root in self.roots if file.is_relative_to(root))
        return next(filter(None, map(self._named_split, file.relative_to(root).parts[:-1])), None)

    @cached_property
    def _splits_share_names(self) -> bool:
        several = (files for files in self._index.values() if files[1:])
        return any(len({*map(self._split_of, files)} - {None}) > 1 for files in several)

    def _candidates(self, name: str, split: str | None) -> list[Path]:
        if _ELSEWHERE.match(name) or not (parts := [*map(_fold, _parts(name))]):
            return []
        *parents, last = parts
        found = [
            each
            for each in self._index.get(_key(last), ())
            if [*map(_fold, each.parts[-len(parts) : -1])] == parents
            and (_stem(last) == last or _fold(each.name).endswith(last))
        ]
        if split and self._splits_share_names:  # so another split's file is another picture
            return [each for each in found if self._split_of(each) in (split, None)]
        return found

    def _choose(self, name: str, found: list[Path], split: str | None) -> Path | None:
        stem, together = _stem(_fold(_parts(name)[-1])), len({each.parent for each in found}) == 1
        for better in (
            lambda each: each.is_file(),
            lambda each: together and each.suffix.lower() not in PICTURES,  # not its thumbnail
            lambda each: _stem(_fold(each.name)) == stem,
            lambda each: self._split_of(each) == split,
        ):
            found = [*filter(better, found)] or found if found[1:] else found
        places = {self._resolved(each): each for each in found}
        if len(places) > 1:
            first, second, *_ = places.values()
            raise UsageError(
                f"{quote(name)} could be {first} or {second}. Name the folder with data.media."
            )
        return next(iter(places), None)

    def find_all(self, names: Collection[str], split: str | None) -> dict[str, Path | None]:
        """Find a table's media, if need be at any depth. The folder of its `split` is preferred.

        If most are in their place, the others are missing, and their namesakes are not them.
        """
        found = {name: self.find(name) for name in names}
        lost = [name for name, file in found.items() if not file]
        if not lost or not (self.named or 2 * len(lost) > len(found)):
            return found
        # An id can match both a folder and a picture. What most ids match tells which is meant.
        folders = {name: [file] for name, file in found.items() if file and file.is_dir()}
        options = {name: self._candidates(name, split) for name in (*lost, *folders)}
        framed = sum(name in folders or any(map(Path.is_dir, options[name])) for name in options)
        present = len(found) - sum(not options[name] for name in lost)
        if 2 * framed > present:
            options = {n: [f for f in options[n] if f.suffix.lower() not in PICTURES] for n in lost}
        else:
            options = {name: [*filter(Path.is_file, each)] for name, each in options.items()}
        chosen = {name: self._choose(name, each, split) for name, each in options.items() if each}
        return found | chosen


def media_folders(media: set[Path], tables: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the folders that hold media and no table, and the media that lie beside tables."""
    shared = {up for table in tables for up in (table.parent.resolve() / "_").parents}

    @cache
    def top(folder: Path) -> Path:
        return folder if folder.parent in shared else top(folder.parent)

    loose = [each for each in media if each.parent in shared]
    groups: dict[Path, set[Path]] = {}
    for folder in {each.parent for each in media} - shared:
        groups.setdefault(top(folder), set()).add(folder)
    return sorted(Path(os.path.commonpath(list(each))) for each in groups.values()), loose
