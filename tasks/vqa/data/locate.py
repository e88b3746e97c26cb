"""Finding the media file that a table names."""

import os
import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path

FOLDERS = ("", "video", "videos", "gifs", "images", "image", "clips", "media", "YouTubeClips")
EXTENSIONS = (
    *(".gif", ".mp4", ".avi", ".webm", ".mov", ".mkv", ".m4v", ".mpg", ".mpeg"),
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"),
)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Locator:
    """Looks beside the table, then in the usual sub-folders.

    An exact path wins. Otherwise, as on the system that wrote the table, a backslash separates
    folders and case does not count; and a name may lack its extension.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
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

    def _find(self, name: str) -> Path | None:
        if os.path.isfile(exact := self.folders[0] / os.path.expanduser(name)):
            return self._resolved(exact)
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts or name.startswith("/"):
            return None
        *parents, last = parts
        for folder in self.folders:
            if parent := self._walk(folder, parents):
                listing, folded = self._listing(parent), _fold(last)
                for extension in ("", *EXTENSIONS):
                    found = folded + extension in listing and self._walk(parent, [last + extension])
                    if found and found.is_file():
                        return self._resolved(found)
        return None
