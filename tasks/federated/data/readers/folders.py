"""Images in a folder for each class, with or without folders for splits and clients around them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from raytrain.data.folders import entries, walk
from raytrain.data.splits import SPLITS, is_held_out, likely_split, split_of
from raytrain.data.text import mended
from raytrain.errors import UsageError, listing
from raytrain.task import OnProgress

from ...config import LabelledData
from .clients import common_folder, named_like_clients, outer_name
from .images import decoded, is_image, undecoded
from .source import NO_TEST, Files, Found, Part, Source, named_splits, wanted

SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")
_LIST = re.compile(r"(labels|metadata)\.(csv|tsv|jsonl|parquet)", re.I)
_STORE = re.compile(r"(?<![a-z])(images?|imgs?)(?![a-z])", re.I)


def _no_classes(folders: list[Path]) -> str:
    return (
        f"data.path: the images lie directly in {' and '.join(map(str, folders))}, so they have "
        f"no labels. Each split needs a folder for each class, like {folders[0].name}/cat/1.png."
    )


def _outer(files: Sequence[Path], root: Path | None = None) -> dict[Path, str]:
    """For each folder of images, name the client or the class that holds it, if there is one."""
    folders = {file.parent for file in files}
    root = root or common_folder(folders)
    return {each: outer_name(each.relative_to(root).parts[:-1]) for each in folders}


def _are_clients(outer: Mapping[Path, str], asked: bool | None) -> bool:
    """Whether folders of folders are clients that have classes, or else classes that have parts."""
    if asked is not None:
        return asked
    pairs = {(name, folder.name) for folder, name in outer.items()}
    names, inner = ({pair[side] for pair in pairs} for side in (0, 1))
    alike = 1 < len(inner) < len(pairs) and not named_like_clients(inner)
    if alike or (len(inner) > 1 and named_like_clients(names)):
        return True
    raise UsageError(
        f"Cannot tell which folders in {common_folder(outer)} are the classes:"
        f"{listing(sorted(map('/'.join, pairs)), 6)}\nSet data.per_client=true if the outer ones "
        "are clients, and data.per_client=false if they are the classes."
    )


def read(splits: Files, data: LabelledData, progress: OnProgress) -> Source:
    splits = wanted(splits, data)
    train = splits.get("train") or next(iter(splits.values()))
    first = _outer(train)
    nested = len(names := set(first.values())) > 1
    root = common_folder({file.parent for files in splits.values() for file in files})
    root_of_all = root if _outer(train, root) == first else None
    clients = nested and _are_clients(first, data.per_client)
    parts = {}
    for split, files in splits.items():
        found = _outer(files, root_of_all)
        theirs = not names.isdisjoint(found.values())
        outer = [found[file.parent] if theirs else "" for file in files]
        own = outer if nested and not clients else [""] * len(files)
        labels = [mended(name or file.parent.name) for name, file in zip(own, files, strict=True)]
        parts[split] = Part(
            undecoded(files),
            [unicodedata.normalize("NFC", label) for label in labels],
            [
                str(Path(name * nested, *file.parts[-2:]))
                for name, file in zip(outer, files, strict=True)
            ],
            outer if clients and all(outer) and data.user != "none" else [],
        )
    name = "class folders" + ", in a folder for each client" * clients
    return decoded(Source(name, parts), data, progress)


def _checked(splits: Files, flat: list[Path], data: LabelledData, progress: OnProgress) -> Source:
    """`flat` are folders of splits that hold images and no classes."""
    for folder in flat:
        if not (test := split_of(folder) == "test") or data.test != "none":
            raise UsageError(_no_classes([folder]) + f" {NO_TEST}" * test)
    return read(splits, data, progress)


def _images(classes: list[Path]) -> list[Path]:
    return [file for each in classes for file in entries(each)[0] if is_image(file)]


def _are_splits(folders: list[Path]) -> bool:
    """Tell `train` and `test` from classes such as `train`, `car` and `test tube`."""
    splits = {split_of(each) for each in folders}
    exact = sum(each.name.lower() in SPLIT_NAMES for each in folders)
    return exact > 1 or (None not in splits and len(splits) == len(folders))


def by_folders(images: Sequence[Path], root: Path) -> dict[str, list[Path]]:
    """Sort images into splits by the folders above their class's."""

    @cache
    def told(folder: Path) -> str | None:
        *above, own = folder.relative_to(root).parts or [""]
        held = [name for name in above if is_held_out(name)]
        # Images that lie directly in a client's `test` have no class.
        if own.lower() in SPLIT_NAMES[2:] and not any(map(likely_split, above)):
            return None
        return likely_split(held[0]) if held else "train"

    splits = {split: [file for file in images if told(file.parent) == split] for split in SPLITS}
    return {split: files for split, files in splits.items() if files}


def are_listed(folders: list[Path]) -> bool:
    """Whether the folders' names are no classes, so that a table must give the images' labels."""
    files = [file for each in folders for file in walk(each)]
    holders = {file.parent for file in files if is_image(file)}
    if holders <= {file.parent for file in files if _LIST.fullmatch(file.name)}:
        return True
    names = {each.name for each in holders}
    stores = any(map(_STORE.search, names)) or named_like_clients(names)
    return len(names) < 2 or stores or all(map(likely_split, names))


def _found(splits: Files, flat: list[Path]) -> Found:
    images = [file for each in splits.values() for file in each]
    return Found(images, partial(_checked, splits, flat), splits)


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    # A class may be called "train", but only a split holds folders of images.
    nested = {each: _images(entries(each)[1]) for each in folders}
    own = {each: len(_images([each])) for each in folders}
    flat = [f for f in folders if own[f] > len(nested[f]) and not (nested[f] and split_of(f))]
    unlabelled = [each for each in flat if split_of(each)]
    train = [each for each in folders if likely_split(each.name) == "train" and each not in flat]
    if len(train) > 1 or (flat == unlabelled and not any(nested[each] for each in train)):
        chosen = [f for f in folders if not train or likely_split(f.name)]
        deep = [file for f in chosen if f not in flat for file in walk(f) if is_image(file)]
        splits = by_folders(deep, common_folder(folders)) if deep else {}
        outer = _outer(splits["train"]) if "train" in splits else {}
        wrapped = len({f.relative_to(path).parts[0] for f in outer}) < 2 and not train
        if len(set(outer.values())) > (not train) and not wrapped:
            return _found(splits, unlabelled)
    named = named_splits([each for each, images in nested.items() if images and each not in flat])
    if splits := {split: nested[folder] for split, folder in named.items()}:
        return _found(splits, [each for each in unlabelled if split_of(each) not in splits])
    if flat and _are_splits(flat):
        raise UsageError(_no_classes(flat))
    return _found({"train": _images(flat)}, []) if flat else None
