"""Telling which files and columns were used for what, and which were not used."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from raytrain.config import FileData
from raytrain.data.files import missing_shards
from raytrain.data.folders import is_data_table, is_notes, visible, walk
from raytrain.data.splits import is_held_out, likely_split
from raytrain.data.summary import Summary
from raytrain.errors import listing
from raytrain.storage import patterns

LISTED = 20
COUNTED = 10_000
"""Files of an unused folder that are looked at."""
_DATA = re.compile(
    r"(\.(np[yz]|xml|sgml?|tmx|xl(if)?f|po|xls[xb]?|ods|zip|t(ar|gz)|bz2|xz|zst|pkl|h(df)?5|mat"
    r"|data?|inter|tfrecords?|avro|orc|sqlite|db)|ubyte)(\.gz)?$",
    re.I,
)
_MEDIA = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|gif|mp4|avi|webm|mov|mkv|wav|flac|mp3)$", re.I)


class Usage(NamedTuple):
    notes: list[str]
    warnings: list[str]

    def add_to(self, summary: Summary) -> None:
        summary.notes[:0] = self.notes
        summary.warnings += self.warnings


def looks_like_data(file: Path) -> bool:
    named = likely_split(file.name) and not re.search(r"\.(py|sh|md|ya?ml|ipynb|log)$", file.name)
    data = is_data_table(file) or _DATA.search(file.name) or (named and not is_media(file))
    return bool(data) and not is_notes(file)


def is_media(file: Path) -> bool:
    return _MEDIA.search(file.name) is not None


def some(names: Sequence[str], limit: int = LISTED) -> str:
    """Return the first names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _unused(folder: Path, used: Collection[str], above: Collection[str]) -> Iterator[Path]:
    """Yield what is not used. A folder in which nothing is used stands for all its files."""
    real = os.path.realpath(folder)
    for entry in visible(folder):
        linked = entry.is_symlink()
        place = os.path.realpath(entry) if linked else str(Path(real, entry.name))
        if place in used or (linked and Path(real).is_relative_to(place)):
            continue
        if entry.is_dir() and (place in above or _links_to(entry, used)):
            yield from _unused(entry, used, above)
        else:
            yield entry


def _links_to(folder: Path, used: Collection[str]) -> bool:
    """Hugging Face's cache has folders of links to files that lie elsewhere."""
    links = filter(Path.is_symlink, islice(walk(folder), COUNTED))
    return any(os.path.realpath(link) in used for link in links)


def _described(entry: Path, root: Path, is_data: Callable[[Path], bool]) -> tuple[str, bool]:
    name = os.path.relpath(entry, root)
    if not entry.is_dir():
        return name, is_data(entry)
    files = list(islice(walk(entry), COUNTED + 1))
    count = f"over {COUNTED:,}" if len(files) > COUNTED else f"{len(files):,}"
    holds_data = any(is_data(file) or is_media(file) for file in files)
    return f"{name}/ ({count} file{'s' * (len(files) != 1)})", holds_data


def account(
    path: Path,
    used: Mapping[str, Iterable[Path]],
    data: FileData | None = None,
    *,
    quiet: Iterable[Path] = (),
    is_data: Callable[[Path], bool] = looks_like_data,
) -> Usage:
    """Tell what became of all at `path`. Call it outside the cache, as unused files change no key.

    `used` has files, or whole folders, by their purpose. `quiet` ones are used and not listed.
    New data has no `data`, and no warning of its other splits.
    """
    root = patterns.folder_of(path)
    files = {purpose: found for purpose, each in used.items() if (found := list(each))}

    def name(file: Path) -> str:
        inside = file.is_relative_to(root)
        return f"{file.relative_to(root) if inside else file}{'/' * file.is_dir()}"

    lines = [f"{purpose}: {some([*map(name, each)], 6)}" for purpose, each in files.items()]
    warnings = [told for each in files.values() for told in missing_shards(each)]
    if data and (held := [f for f in files.get("train", ()) if is_held_out(f.name)]):
        warnings.append(f"{held[0]} is named like held-out data, and is trained on as asked.")

    real = {os.path.realpath(file) for each in (*files.values(), quiet) for file in each}
    above = {str(up) for each in {*map(os.path.dirname, real)} for up in Path(each, "_").parents}
    if os.path.isdir(path) and os.path.realpath(path) not in real:
        unused = [_described(entry, root, is_data) for entry in _unused(root, real, above)]
    elif patterns.is_pattern(path):
        matched = (each for each in patterns.matches(path) if not each.is_dir())
        unused = [_described(f, root, is_data) for f in matched if os.path.realpath(f) not in real]
    else:
        unused = []
    unused.sort(key=lambda each: not each[1])
    lines += [f"not used: {some([text for text, _ in unused])}"] * bool(unused)
    untested = data and data.test == "none"
    lost = [
        t for t, doubtful in unused if doubtful and not (untested and likely_split(t) == "test")
    ]
    if lost and data and not data.train_files:
        warnings.append(
            f"{root} has what looks like data and is not used: {some(lost)}. To use a file, name "
            "it in data.train_files, data.val_files or data.test_files."
        )
    return Usage([f"Files in {root}:{listing(lines, len(lines))}"], warnings)


def columns_note(
    columns: Sequence[str], roles: Mapping[str, str | Sequence[str]], title: str = "Columns"
) -> str:
    """Tell the columns of each role, and name the others."""
    taken = {role: [each] if isinstance(each, str) else each for role, each in roles.items()}
    used = {column for each in taken.values() for column in each}
    told = ", ".join(
        f"{role} = {each[0] if len(each) == 1 else f'({some(each)})'}"
        for role, each in taken.items()
        if each
    )
    unused = [column for column in columns if column and column not in used]
    return f"{title}: {told}." + (f" Not used: {some(unused)}." if unused else "")
