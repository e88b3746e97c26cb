"""Finding the files of each split: in a folder, by a pattern, or as the settings name them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from raytrain.config import FileData
from raytrain.data.folders import entries, is_data_table, require_data, walk
from raytrain.data.splits import SPLITS, is_held_out, likely_split, split_of
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import patterns

Accept = Callable[[Path], bool]
Files = dict[str, list[Path]]
"""By split. The files of one split are read in order, as one table."""
MAX_DEPTH = 3
_OF = re.compile(r"(\d+)[-_]of[-_](\d+)(-[0-9a-f]{8,})?")
_PART = re.compile(r"(?<![a-z])(part|shard|chunk)[-_.]?\d+(-[0-9a-f-]{36}(-c\d+)?)?", re.I)


def in_order(files: Iterable[Path]) -> list[Path]:
    """Sort by name, with part2 before part10."""
    return sorted(set(files), key=lambda file: (re.sub(r"\d+", _padded, str(file)), file))


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def set_name(file: Path) -> str:
    """Return what the shards of one set have in common: their name, without the shard's number."""
    return _PART.sub(r"\1", _OF.sub("", file.name))


def are_shards(files: Sequence[Path]) -> bool:
    """Plain numbers count only if they start with a zero. Others may be folds, years, versions."""
    if len({file.parent for file in files}) > 1:
        return False
    if len(set(map(set_name, files))) == 1:
        return True
    numbered = {re.sub(r"\d+(?=\D*$)", "", file.name) for file in files}
    return len(numbered) == 1 and any(re.search(r"(?<!\d)0\d*\D*$", f.name) for f in files)


def missing_shards(files: Sequence[Path]) -> list[str]:
    """Return a warning if the names, like `train-00000-of-00008`, tell of more files."""
    totals = [int(found[2]) for file in files if (found := _OF.search(file.name))]
    if not totals or len(totals) >= totals[0]:
        return []
    return [f"{files[0]} is one of {totals[0]:,} shards, and only {len(totals):,} are read."]


def matching(path: Path, accept: Accept) -> list[Path]:
    """Return the files that a pattern matches, and those in the folders that it matches."""
    found = patterns.matches(path)
    inside = (file for each in found if each.is_dir() for file in walk(each))
    if not patterns.is_pattern(path) and found and not found[0].is_dir():
        return found
    return in_order(filter(accept, [*filter(os.path.isfile, found), *inside]))


def named_files(data: FileData | None, accept: Accept = is_data_table) -> Files:
    """Return the files that `data.train_files`, `data.val_files` and `data.test_files` name."""
    named: Files = {}
    for split in SPLITS if data and data.path else ():
        assert data and data.path
        for name in getattr(data, f"{split}_files"):
            folder = patterns.folder_of(data.path)
            if not (found := matching(folder / name, accept)):
                raise UsageError(f"data.{split}_files: {quote(name)} matches no data in {folder}.")
            for other, files in named.items():
                if other != split and (
                    both := {*map(Path.resolve, found)} & {*map(Path.resolve, files)}
                ):
                    raise UsageError(
                        f"{min(both)} is in both data.{other}_files and data.{split}_files."
                    )
            named[split] = list(dict.fromkeys([*named.get(split, []), *found]))
    return named


def in_folder(folder: Path, accept: Accept = is_data_table, depth: int = 0) -> list[Path]:
    """Return a folder's own files, or else those of its splits' folders, `data`, or only folder."""
    files, folders = entries(folder)
    own = list(filter(accept, files))
    if any(map(split_of, own)):
        return own
    inner = [file for each in folders if likely_split(each.name) for file in walk(each)]
    inner = list(filter(accept, inner))
    deeper = [each for each in folders if each.name.lower() == "data"] or folders
    if not inner and len(deeper) == 1 and depth < MAX_DEPTH:
        inner = in_folder(deeper[0], accept, depth + 1)
    # Hugging Face puts lists of labels and the like above its shards.
    return inner if not own or any(_OF.search(file.name) for file in inner) else own


def _folders(file: Path, root: Path) -> Sequence[str]:
    return file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()


def _split(file: Path, root: Path) -> str | None:
    """The name of a file or of a folder above it may tell. Where they differ, none is trained."""
    told = [split for name in (file.name, *_folders(file, root)) if (split := likely_split(name))]
    return max(told, key=SPLITS.index, default=None)


def _one_set(files: list[Path], split: str, root: Path) -> list[Path]:
    plain = [file for file in files if split_of(file) == split] or files
    together = {_folders(file, root)[:1] for file in files}
    stems = {file.with_name(file.name.removesuffix(".gz")).with_suffix("") for file in files}
    in_its_folder = len(together) == 1 and any(map(likely_split, _folders(files[0], root)))
    if in_its_folder and len(stems) == len(files):  # and not the same rows in two formats
        return files
    if are_shards(plain):
        return plain
    raise UsageError(
        f"Both {plain[0].relative_to(root)} and {plain[1].relative_to(root)} in {root} look like "
        f"the {split} split. Name its files with data.{split}_files."
    )


def by_split(
    files: Iterable[Path], root: Path, named: Mapping[str, list[Path]], pattern: bool = False
) -> Files:
    """Sort the files below `root` into splits by their names. `named` splits are settled.

    A name that tells nothing is for training if no other is, or if a `pattern` chose the files.
    """
    taken = {file.resolve() for each in named.values() for file in each}
    groups: dict[str | None, list[Path]] = {}
    for file in in_order(each for each in files if each.resolve() not in taken):
        groups.setdefault(_split(file, root), []).append(file)
    unnamed = [
        file
        for file in groups.pop(None, [])
        if not any(map(is_held_out, (file.name, *_folders(file, root))))
    ]
    found = dict(named)
    if pattern and (chosen := in_order([*groups.pop("train", []), *unnamed])):
        found["train"] = chosen
    elif unnamed and "train" not in groups and are_shards(unnamed):
        found["train"] = unnamed
    for split in (each for each in SPLITS if each in groups and each not in found):
        found[split] = _one_set(groups[split], split, root)
    return {split: found[split] for split in SPLITS if split in found}


def find_splits(path: Path, data: FileData | None = None, accept: Accept = is_data_table) -> Files:
    """Return the files of each split that has any. A file that is named alone is for training.

    `accept` tells which files of a folder may be data. New data has no `data`, and may lack train.
    """
    require_data(path)
    if "train" in (named := named_files(data, accept)):
        return named
    if os.path.exists(path) and not path.is_dir():
        for split in (split for split, files in named.items() if path in files):
            raise UsageError(f"{path} is in both data.path and data.{split}_files.")
        return {"train": [path], **named}
    pattern = patterns.is_pattern(path)
    files = matching(path, accept) if pattern else in_folder(path, accept)
    found = by_split(files, root := patterns.root(path), named, pattern)
    if not found and data is None and len(files) == 1:
        return {"test": files}
    if found and ("train" in found or data is None):
        return found
    names = [str(file.relative_to(root)) for file in files]
    if not files:
        names = [f"{each.name}{'/' * each.is_dir()}" for part in entries(root) for each in part]
        raise UsageError(f"{path} holds no table.{' It has:' * bool(names)}{listing(names)}")
    raise UsageError(
        f"Cannot tell which table of {path} is for {'training' if data else 'scoring'}:"
        f"{listing(names)}\n"
        + ("Name it with data.train_files." if data else "Name that file.")
        + " What is named like a test is never trained on unasked." * bool(found and data)
    )
