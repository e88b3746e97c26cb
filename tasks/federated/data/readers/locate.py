"""Recognising the kind of data at a path, and the files of its splits."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from raytrain.data import files as shared
from raytrain.data.folders import entries, is_data_table, require_data, tables_among, walk
from raytrain.data.splits import SPLITS, is_held_out, likely_split
from raytrain.errors import UsageError, listing
from raytrain.storage import patterns

from ...config import LabelledData
from . import cifar, folders, idx, leaf, npz, sentiment140, snli, table
from .clients import by_client
from .images import is_image
from .source import Files, Found, found_in, sorted_into_splits

FINDERS = (idx.find, cifar.find, snli.find, sentiment140.find, leaf.find, folders.find, table.find)
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
MAX_DEPTH = 3
_ABOUT = re.compile(r"(classes|label\w*|meta\w*|config|info|stats)\.(txt|json)", re.I)
"""What describes the data in the folders beside it."""


def _is_data(file: Path) -> bool:
    return is_data_table(file) or npz.matches(file) or is_image(file) or idx.is_named(file)


def _by_content(splits: Files) -> Found:
    """Choose the reader by the first file. In a folder that was named, tables come first."""
    splits = {split: splits[split] for split in SPLITS if split in splits}
    first = next(iter(splits.values()))
    kinds: list[Callable[[Path], bool]] = [idx.is_named, npz.matches, is_image]
    listed = tables_among(first) and folders.are_listed([*{f.parent for f in first if is_image(f)}])
    kind = next((k for k in kinds if any(map(k, first)) and not (k is is_image and listed)), None)
    own = kind or (lambda file: not is_image(file))
    chosen = {split: list(filter(own, files)) for split, files in splits.items()}
    for split in (split for split, files in chosen.items() if not files):
        raise UsageError(f"{splits[split][0]} is not data of the kind of {first[0]}.")
    files = [file for each in chosen.values() for file in each]
    if kind is idx.is_named:
        return idx.found(chosen)
    if kind is is_image:
        return Found(files, partial(folders.read, chosen), chosen)
    if any(map(cifar.is_named, files)):
        raise UsageError("CIFAR's batches tell their own splits. Give their folder as data.path.")
    reader = next((r for r in (npz, snli, sentiment140, leaf) if r.matches(files[0])), table)
    return found_in(chosen, reader.read)


def _files(
    place: Path, files: list[Path], inner: list[Path], data: LabelledData | None
) -> Files | None:
    """Return the tables or else the .npz files of each split, of one owner or of several."""
    below = [file for each in inner for file in walk(each)]
    held = [file for file in files if is_held_out(file.name)]
    about = [file for file in files if _ABOUT.fullmatch(file.name)]
    own = [file for file in files if not is_held_out(file.name) and file not in about]
    for group, pool in ((own, files), (below, held + below), (about + held, files)):
        if accept := next((k for k in (is_data_table, npz.matches) if any(map(k, group))), None):
            pool, pattern = list(filter(accept, pool)), patterns.is_pattern(place)
            if splits := by_client(pool, data.per_client if data else None, pattern or not data):
                return splits
            if group is below and any(map(accept, held)):
                return sorted_into_splits(pool, place)
            if data and set(pool) <= set(held):  # as with SNLI, val can take the place of train
                return shared.by_split(pool, patterns.root(place), {}) or {"test": pool}
            if pattern or shared.in_folder(place, accept):
                return shared.find_splits(place, data, accept)
    return None


def _refuse_a_lone_test(found: Found, path: Path) -> None:
    """Readers take their only file for training. MNIST's test alone counts as a data set."""
    files = found.splits.get("train") or found.splits.get("val") or found.splits["test"]
    names = files[0].relative_to(path).parts[: -2 if is_image(files[0]) else None]
    held = [name for name in names if is_held_out(name) and likely_split(name) != "val"]
    if held and not idx.is_named(files[0]):
        others = tables_among(sorted(set(walk(path)) - set(found.files)))
        raise UsageError(
            f"data.path: {held[0]} in {path} is named like a test, so it is not trained on unasked."
            f"{' There is also:' * bool(others)}{listing(list(map(str, others)))}\n"
            "Name the training files with data.train_files."
        )


def _search(
    place: Path, files: list[Path], inner: list[Path], data: LabelledData | None
) -> Found | None:
    for find in FINDERS[:-2]:
        if found := find(place, files, inner):
            return found
    if place in files:
        return _by_content({"train": files})
    if patterns.is_pattern(place) and files and all(map(is_image, files)):
        return _by_content(folders.by_folders(files, patterns.root(place)) or {"train": files})
    near = [*files, *(file for each in inner for file in walk(each))]
    listed = any(is_data_table(f) or npz.matches(f) for f in near) and folders.are_listed(inner)
    if not listed and (found := folders.find(patterns.root(place), files, inner)):
        return found
    if splits := _files(place, files, inner, data):
        return _by_content(splits)
    return folders.find(patterns.root(place), files, inner) if listed else None


def _contents(place: Path) -> tuple[list[Path], list[Path]]:
    if not patterns.is_pattern(place):
        return entries(place) if place.is_dir() else ([place], [])
    matched = patterns.matches(place)
    return [each for each in matched if each.is_file()], [each for each in matched if each.is_dir()]


def _descend(place: Path, data: LabelledData | None, taken: set[Path], depth: int) -> Found | None:
    """Archives unpack into one folder, and repositories have theirs in `data`."""
    files, inner = _contents(place)
    files = [file for file in files if file not in taken]
    inner = [each for each in inner if not taken or not taken.issuperset(walk(each))]
    deeper = [each for each in inner if each.name.lower() == "data"] or inner
    steps = [partial(_search, place, files, inner, data)]
    if len(deeper) == 1 and depth < MAX_DEPTH:
        own = any(map(_is_data, files)) or any(likely_split(each.name) for each in inner)
        steps.insert(int(own), partial(_descend, deeper[0], data, taken, depth + 1))
    return next(filter(None, (step() for step in steps)), None)


def locate(path: Path, data: LabelledData | None = None) -> Found:
    """Look at a file, a pattern or a folder. New data has no `data`, and needs no train split."""
    require_data(path)
    if path.name.lower().endswith(ARCHIVES) and path.is_file():
        raise UsageError(f"{path} is an archive. Unpack it, and name its folder as data.path.")
    if "train" in (named := shared.named_files(data, _is_data)):
        return _by_content(named)
    if path in (taken := {file for each in named.values() for file in each}):
        raise UsageError(f"{path} is both data.path and named for validation or for the test.")
    if not (found := _descend(path, data, taken, 1)):
        raise UsageError(
            f"Found no data in {path}. data.path takes tables, .npz files, a folder of images for "
            "each class, such files or folders for each client, idx files, CIFAR batches, SNLI, "
            "Sentiment140 or LEAF JSON. Unpack archives, and name tables with other suffixes in "
            "data.train_files."
        )
    if data and path.is_dir():
        _refuse_a_lone_test(found, path)
    if not named:
        return found
    kept = {split: [f for f in files if f not in taken] for split, files in found.splits.items()}
    return _by_content({split: files for split, files in kept.items() if files} | named)
