"""What the name of a file or a set says: its language, its role and its split."""

import re
from pathlib import Path
from typing import NamedTuple

from raytrain.data.splits import is_held_out, likely_split, split_of

from ..config import ParallelData
from .languages import SIDES, code, matching, pairs_in

_SUFFIX = re.compile(r"(\.(txt|sgml?|xml))?(\.gz)?$", re.I)
_LAST = (r"(?:(?P<rest>.*)\.)?(?P<language>[^.]+)", r"(?P<rest>.*)[_-](?P<language>[^._-]+)")
_FIRST = r"(?P<language>[^._-]+)[._-](?P<rest>.*)"
_LABELLED = re.compile(r"(.*ref(?:erence)?)[._:-]?([A-Z])|(.*[^\W\d_])[._:-]?(\d\d?)")
_ROLE = re.compile(
    r"(?:^|\.|[_-](?=src|tgt|trg|ref))"
    r"(?:(src|source)|tgt|trg|target|ref(?:erence)?(?:[._:-]?(?:ref[_-]?)?([A-Z]|\d\d?))?)$"
)
ROLE_FOLDERS = {"sources": "source", "references": "target"}
"""As WMT publishes its test sets."""


class Side(NamedTuple):
    """A file of one language. `news.de-en.ref.A.en` has `news.de-en`, `en`, `target` and `A`."""

    file: Path
    stem: str
    """The name of its set."""
    language: str
    role: str
    """One of SIDES, if the name has `src`, `ref` or the like beside its language."""
    label: str
    """Tells one reference, or one shard, from the others."""
    implied: bool = False
    """Whether the name has only a role, from which the language follows."""


def is_side_folder(name: str) -> bool:
    return name.lower() in ROLE_FOLDERS or bool(code(name) and not pairs_in(name))


def _language_in(name: str, wanted: list[str]) -> tuple[str, str, str] | None:
    """Take `train.de-en.de`, `test.en.1` or `src-val` apart: the rest, a language, a label."""
    readings = [(pattern, name, "") for pattern in _LAST]
    if labelled := _LABELLED.fullmatch(name):
        base, label = filter(None, labelled.groups())
        readings += [(pattern, base, label) for pattern in _LAST]
    for pattern, text, label in [*readings, (_FIRST, name, "")]:
        if match := re.fullmatch(pattern, text):
            language = match["language"]
            if code(language) or any(matching(each, [language]) for each in wanted):
                return match["rest"] or "", language, label
    return None


def side_of(file: Path, root: Path, data: ParallelData) -> Side | None:
    """Return None if neither the file's name nor a folder below `root` gives a language."""
    folders = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else [str(file.parent)]
    name, wanted = _SUFFIX.sub("", file.name), [each for each in (data.source, data.target) if each]
    above = [ROLE_FOLDERS.get(each.lower(), each) for each in folders if is_side_folder(each)]
    if not (found := _language_in(name, wanted) or (above and (name, above[-1], ""))):
        return None
    (stem, language, label), role, implied = found, "", False
    if marked := _ROLE.search(stem):
        stem, role, label = stem[: marked.start()], SIDES[not marked[1]], marked[2] or label
    if wanted and code(language) in SIDES and not any(matching(w, [language]) for w in wanted):
        role, implied = code(language) or "", True
        language = next(iter(pairs_in(stem)), wanted)[SIDES.index(role)]
    stem = "/".join([*(each for each in folders if not is_side_folder(each)), stem])
    return Side(file, stem, language, role, label, implied)


def plain_split(name: str) -> str | None:
    """Tell a split from the usual names alone, which win over other spellings."""
    name = re.sub(r"news(discuss)?(?=test|dev)|dev(?=test)", "", name.lower().replace("/", "."))
    return split_of(Path(re.sub(r"\btst", "test", name) or "_"))


def split_in(name: str) -> str | None:
    """Held-out wins over training, and a folder over its file: `dev/newstest2013` validates."""
    told = [split for part in name.split("/") if (split := likely_split(part))]
    return next((split for split in told if split != "train"), told[0] if told else None)


def is_trainable(name: str) -> bool:
    """Whether no word of a name speaks of held-out data, or else the name says training."""
    words = (word for part in name.split("/") for word in (part, *re.split(r"[\W_]+", part)))
    return split_in(name) == "train" == plain_split(name) or not any(map(is_held_out, words))
