"""Data that has a file or a folder for each client: telling each file's client and split."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from raytrain.data import files as shared
from raytrain.data.splits import SPLITS, is_held_out, likely_split
from raytrain.errors import UsageError, listing

from ...config import LabelledData
from .source import Files

_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?)([-_]?(set|data))?(?![a-z])", re.I
)
_CLIENT = re.compile(
    r"(?<![a-z])(client|user|site|hospital|clinic|cent(er|re)|silo|party|device|node|worker"
    r"|institution|bank|patient|subject|participant|writer)",
    re.I,
)
_COPY = re.compile(
    r"^(data(set)?|features|labels)$|mnist|(?<![a-z])(all|full|combined|merged|pooled|total|copy"
    r"|backup|old|raw|clean(ed)?|final|v\d+|fold|sample|submission|small|augmented)(?![a-z])",
    re.I,
)
"""Names of versions, folds and unions, whose rows may be in the other files too."""


def named_like_clients(names: Iterable[str]) -> bool:
    return all(map(_CLIENT.search, names))


def common_folder(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in paths}))


def outer_name(parts: Iterable[str]) -> str:
    """Return the first of these names that says more than a split, without the split."""
    return next(filter(None, (_SPLIT.sub("", part).strip("_-. ") for part in parts)), "")


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _name(file: Path, root: Path) -> str:
    stem = Path(shared.set_name(file).removesuffix(".gz")).stem
    return outer_name([*file.relative_to(root).parts[:-1], stem])


def _held(file: Path, root: Path) -> bool:
    return any(map(is_held_out, file.relative_to(root).parts))


def _guess(train: Sequence[Path], root: Path) -> bool | None:
    """Whether these training files are those of several clients. None: it is doubtful."""
    names = {_name(file, root) for file in train}
    if len(names) < 2 or "" in names:
        return False
    numbered = all(re.fullmatch(r"0|[1-9]\d*", file.name.partition(".")[0]) for file in train)
    if named_like_clients(names) or numbered:
        return True
    if shared.are_shards(train) or all("=" in name for name in names):
        return False
    return None if any(map(_COPY.search, names)) else True


def by_client(files: Sequence[Path], asked: bool | None, chosen: bool) -> dict[str, list[Path]]:
    """Return the files of each split, if they are those of several clients.

    `asked` is `data.per_client`. Files that a pattern has `chosen` are read even in doubt.
    """
    if len(files) < 2:
        return {}
    root = common_folder(files)
    train = [file for file in files if not _held(file, root)]
    train = [f for f in train if f.parent == root and likely_split(f.name)] or train
    # Beside the clients' files, one in another format is a list of labels or the like.
    formats = Counter(map(_suffix, train))
    if not asked and sum(count > 1 for count in formats.values()) == 1:
        train = [f for f in train if formats[_suffix(f)] > 1 or _CLIENT.search(_name(f, root))]
    names = {_name(file, root) for file in train}
    guess = _guess(train, root) if asked is None else len(names) > 1
    if guess is None and not chosen:
        raise UsageError(
            f"Cannot tell whether each of these in {root} is a client's:"
            f"{listing([str(file.relative_to(root)) for file in train])}\nIf so, set "
            "data.per_client=true. If not, name the training files with data.train_files."
        )
    if not guess:
        return {}
    groups: dict[str, list[Path]] = {}
    for file in (*train, *(file for file in files if _held(file, root))):
        groups.setdefault(_name(file, root), []).append(file)
    splits: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for name, own in groups.items():
        if "train" not in (found := shared.by_split(own, root, {})) and name in names:
            raise UsageError(
                f"Cannot tell which of these {name} is to train on:"
                f"{listing([str(file) for file in own])}\nName the files with data.train_files."
            )
        for split, each in found.items():
            splits[split] += each
    return {split: shared.in_order(each) for split, each in splits.items() if each}


def owners(splits: Files, data: LabelledData) -> dict[Path, str]:
    """Return the client of each file. Those of a split that all clients share have none."""
    if data.user or data.per_client is False or len(train := splits.get("train", [])) < 2:
        return {}
    # A test that lies elsewhere must not move the folder from which the names count.
    root = common_folder(train)
    inside = root.parent if likely_split(root.name) else root
    if not (data.per_client or _guess(train, root)):
        return {}
    found, names = dict[Path, str](), {_name(file, root) for file in train}
    for files in splits.values():
        own = {f: _name(f, inside) for f in files if f.is_relative_to(inside)}
        own = {file: _name(file, root) for file in files} if files is train else own
        if len(own) == len(files) and names.intersection(own.values()):
            found |= own
    return found
