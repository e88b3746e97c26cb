"""Telling a split from a name, and holding out the splits that have none."""

import hashlib
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from raytrain.config import DataConfig
from raytrain.errors import UsageError

T = TypeVar("T")
SPLITS = ("train", "val", "test")
_WORDS = {
    "train": r"train(ing)?",
    "val": r"val|valid|validation|dev",
    "test": r"test(ing)?",
}

_LOOSE = {
    "test": r"test(?!ament|imon|os|i[cs]|ud).*|.*test(s|set|ing|data|split|[a-z])?|tst"
    r"|pruebas?|тест.*|.*(测试|測試|テスト|테스트).*",
    "val": r"(news[a-z]*|wmt)dev|dev(el(opment)?|data)|validat(e|ion.+)|val(id)?data"
    r"|.*(验证|検証).*",
    "train": r"train(ing)?(data|split)|.*(训练|訓練).*",
}
_NO_TEST = re.compile(
    r"(la|con|pro|at|de|grea|fas|shor|hot|smar|ligh|brigh|tigh|cu|swee|sof|fit|quie|whi|stric|nea"
    r"|fat|wet|flat|sligh)test.*"
)
"""Words like latest and contest."""
_HELD = re.compile(r"(?<![a-z])(eval(uation)?(set)?|h[eo]ld[-_ ]?out|unseen)(?![a-z])", re.I)


def split_of(path: Path) -> str | None:
    """Tell the split from a name such as `train.csv`, `val_qa.json` or `testset.json`."""
    name = path.name.lower()
    found = [
        s for s, words in _WORDS.items() if re.search(rf"(?<![a-z])({words})(set)?(?![a-z])", name)
    ]
    return found[0] if len(found) == 1 else None


def likely_split(name: str) -> str | None:
    """Like `split_of`, and also for other spellings: `wmttest2022`, `testA`, `tst2010`, `devtest`.

    Val with test counts as test. Train with either says nothing: such a file holds both.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [word for word in re.findall(r"[^\W\d_]+", spaced) if not _NO_TEST.fullmatch(word)]
    if plain := split_of(Path(name.replace("/", ".") + "_")):
        words.append(plain)
    found = {
        split
        for split in SPLITS
        if any(re.fullmatch(f"({_WORDS[split]})(set)?|{_LOOSE[split]}", each) for each in words)
    }
    if plain == "train" or found == {"train"}:
        return "train"
    return None if "train" in found else max(found, key=SPLITS.index, default=None)


def is_held_out(name: str) -> bool:
    """Whether a name says that it is not for training, even if not what for, like `eval.csv`."""
    split = likely_split(name)
    return split != "train" and bool(split or _HELD.search(name))


def files_by_split(
    paths: Iterable[Path], tell: Callable[[Path], str | None] = split_of
) -> dict[str, Path]:
    """Return the one file of each split. Those for which `tell` gives none are left out."""
    files: dict[str, Path] = {}
    for path in sorted(paths):
        if split := tell(path):
            if split in files:
                raise UsageError(
                    f"Both {files[split].name} and {path.name} in {path.parent} look like the "
                    f"{split} split. Move or rename one."
                )
            files[split] = path
    return files


def _is_train(path: Path) -> bool:
    return split_of(path) == "train"


def pick_split(found: Mapping[str, T], split: str, path: Path) -> T:
    """Return the part of some new data that is to be scored: its only one, or else this split."""
    if [*found] == ["train"] != [split] and path.is_dir() and any(map(_is_train, path.iterdir())):
        raise UsageError(
            f"Only training data is recognised in {path}. Name the file that is to be scored, or "
            "give --split train."
        )
    if len(found) == 1:
        return next(iter(found.values()))
    if split not in found:
        raise UsageError(f"{path} has no {split} split. Choose {' or '.join(found)} with --split.")
    return found[split]


def hold_out_order(group: str, seed: int) -> bytes:
    """Groups are held out in the order of this key."""
    return hashlib.sha256(f"{seed} {group}".encode()).digest()


def held_out(
    given: Container[str], total: int, data: DataConfig, unit: str
) -> tuple[dict[str, slice], list[str]]:
    """Return which of training's groups, in their order, each missing split takes, and notes."""
    held, notes, start = {}, [], 0
    for split, share in (("test", data.test), ("val", data.val)):
        if not isinstance(share, str) and split not in given and total:
            size = max(1, round(share * total))
            if size >= total - start:
                raise UsageError(
                    f"Too few {unit} ({total}) to hold out a {split} split and still train. "
                    f"Add more, lower data.{split}, or set data.{split}=none."
                )
            held[split] = slice(start, start := start + size)
            notes.append(f"Held out {size:,} of {total:,} {unit} as the {split} split.")
    return held, notes


def complete_splits(
    given: Mapping[str, Sequence[T]], group: Callable[[T], str], data: DataConfig, unit: str
) -> tuple[dict[str, list[T]], list[str]]:
    """Return all three splits, and notes on what was held out.

    A missing split takes whole groups (such as videos) from the training split. The choice
    follows `data.seed` and the groups' names, and the test split is the same whatever `data.val`.
    """
    splits = {split: list(given.get(split, ())) for split in SPLITS}
    names = {group(item) for item in splits["train"]}
    groups = sorted(names, key=lambda name: hold_out_order(name, data.seed))
    held, notes = held_out(given, len(groups), data, unit)
    for split, taken in ((split, set(groups[places])) for split, places in held.items()):
        splits[split] = [item for item in splits["train"] if group(item) in taken]
        splits["train"] = [item for item in splits["train"] if group(item) not in taken]
    if isinstance(data.val, str):
        splits["train"], splits["val"] = splits["train"] + splits["val"], []
    if isinstance(data.test, str):
        splits["test"] = []
    return splits, notes
