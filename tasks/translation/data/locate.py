"""Finding a corpus's files: which belong together, and to which split."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from raytrain.data.folders import is_notes, is_table, require_data, visible
from raytrain.data.splits import SPLITS, split_of
from raytrain.data.text import read_start
from raytrain.errors import UsageError, listing, quote

from ..config import ParallelData
from .formats.aligned import aligned
from .formats.part import Part, known_languages, languages_of, require_sides
from .formats.table import table
from .formats.tmx import tmx
from .languages import SIDES, code, matching

MAX_FILES = 10_000
_NOT_DATA = re.compile(r"(_about|citation)(\..*)?|(dataset_(dict|infos?)|state)\.json", re.I)
"""What Tatoeba and Hugging Face put beside their data."""
Sets = Mapping[str, list[Callable[[], Part]]]
"""The parts of each set of sentences, by its name. A part is opened only if it is used."""


@dataclass(frozen=True)
class Corpus:
    languages: tuple[str, str]
    parts: Mapping[str, list[Part]]
    """By split. One that has no files is absent."""
    unused: list[str]


def open_table(path: Path, data: ParallelData) -> Part:
    """Tell a file's format from its contents."""
    is_xml = re.match(r"\s*<(\?xml|!DOCTYPE|tmx|!--)", read_start(path, 4096))
    return tmx(path, data) if is_xml else table(path, data)  # XML names its own encoding


def _files(folder: Path) -> list[Path]:
    """List the folder, and those of its folders that are named for a split."""
    files = []
    for entry in visible(folder):
        files += visible(entry) if entry.is_dir() and _split(entry.name) else [entry]
        if len(files) > MAX_FILES:
            raise UsageError(f"{folder} has more than the limit of {MAX_FILES:,} files.")
    return [f for f in files if not (f.is_dir() or is_notes(f) or _NOT_DATA.fullmatch(f.name))]


def _split(name: str) -> str | None:
    name = re.sub(r"news(discuss)?(?=test|dev)|dev(?=test)", "", name.lower().replace("/", "."))
    return split_of(Path(re.sub(r"\btst", "test", name) or "_"))


def _language_in(name: str, data: ParallelData) -> tuple[str, str] | None:
    """Take a name like `train.de-en.de.gz` or `src-val.txt` apart, into the rest and a language."""
    name = re.sub(r"(\.(txt|sgml?))?(\.gz)?$", "", name, flags=re.I)
    wanted = [each for each in (data.source, data.target) if each]
    for pattern in (r"(?:(.*)\.)?([^.]+)", r"(.*)[_-]([^._-]+)", r"([^._-]+)[._-](.*)"):
        if match := re.fullmatch(pattern, name):
            rest, language = match.groups("")[:: -1 if pattern.startswith("([") else 1]
            if code(language) or any(matching(each, [language]) for each in wanted):
                return re.sub(r"-(src|ref)$", "", rest), language
    return None


def _aligned_sets(folder: Path, files: list[Path], data: ParallelData) -> Sets:
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in files:
        named_table = _is_table(file) and ".txt" not in file.name.lower()
        if not named_table and (found := _language_in(file.name, data)):
            stem = f"{file.parent.name}/{found[0]}" if file.parent != folder else found[0]
            groups[stem].setdefault(found[1], file)
    if all(len(group) < 2 for group in groups.values()):
        return {}
    names = sorted({name for group in groups.values() for name in group})
    if not data.source and not all(matching(side, names) for side in SIDES):
        first, second, *_ = known_languages(names) or names
        raise UsageError(
            f"{folder} has text in {', '.join(names)}. Say what to translate, like "
            f"data.source={first} data.target={second}."
        )
    sides = require_sides(names, data, folder)
    sets: dict[str, list[Callable[[], Part]]] = {}
    for stem, group in sorted(groups.items()):
        found_files = [group[name] for side in sides for name in matching(side, group)[:1]]
        if len(found_files) == 2:
            languages = languages_of(sides, data)
            sets[stem] = [
                partial(aligned, found_files[0], found_files[1], languages, data.encoding)
            ]
        elif len(group) == 1 and found_files:
            other = sides[1] if matching(sides[0], group) else sides[0]
            raise UsageError(f"{found_files[0]} has no file in {other} beside it.")
    return sets


def _is_table(file: Path) -> bool:
    return is_table(file) or file.name.lower().removesuffix(".gz").endswith(".tmx")


def _table_sets(folder: Path, files: list[Path], data: ParallelData) -> Sets:
    sets: dict[str, list[Callable[[], Part]]] = defaultdict(list)
    for file in filter(_is_table, files):
        if file.suffix == ".gz" and file.with_suffix("") in files:
            continue  # unpacked beside itself
        whole = re.sub(r"-\d+-of-\d+(-\w+)?", "", str(file.relative_to(folder)))
        sets[whole].append(partial(open_table, file, data))
    return sets


def _called(part: str, names: list[str]) -> list[str]:
    """Return the set of exactly this name, or else all that have it in theirs."""
    return [part] if part in names else [name for name in names if part in name]


def _assign(names: list[str], data: ParallelData, folder: Path) -> dict[str, list[str]]:
    """Return each split's sets. A set that is named like a test is never trained on."""
    chosen: dict[str, list[str]] = {}
    wanted = {"val": data.val_set, "test": data.test_set}
    for split, part in wanted.items():
        if part:
            chosen[split] = _called(part, names)
            if len(chosen[split]) != 1:
                raise UsageError(
                    f"data.{split}_set={quote(part)} must match one set in {folder}, and matches "
                    f"{len(chosen[split])}. The sets are:{listing(names, 30)}"
                )
    if len(chosen) == 2 and chosen["val"] == chosen["test"]:
        raise UsageError(f"data.val_set and data.test_set both name {chosen['val'][0]}.")
    free = [name for name in names if [name] not in chosen.values()]
    for split in wanted:
        found = [name for name in free if _split(name) == split]
        if split in chosen or (split == "test" and data.test == "none"):
            continue
        if len(found) > 1:
            raise UsageError(
                f"{folder} has {len(found)} sets named like a {split} split:{listing(found)}\n"
                f"Pick one with data.{split}_set=NAME. The others are not trained on."
            )
        chosen[split] = found
    plain = [name for name in free if not re.search(r"(?<![a-z])(news)?(test|dev)", name.lower())]
    chosen["train"] = [name for name in free if _split(name) == "train"] or [
        name for name in plain if _split(name) is None
    ]
    if not chosen["train"]:
        raise UsageError(f"{folder} has nothing to train on. Its sets are:{listing(names)}")
    return chosen


def _sets(folder: Path, data: ParallelData) -> Sets:
    files = _files(folder)
    sets = _aligned_sets(folder, files, data) or _table_sets(folder, files, data)
    if not sets:
        raise UsageError(
            f"{folder} has no parallel text. Expected files like train.en and train.de, or a table "
            f"in TSV, CSV, JSON lines, Parquet or TMX. It has:{listing([f.name for f in files])}"
        )
    return sets


def locate_scored(path: Path, split: str, data: ParallelData) -> Corpus:
    """Return new pairs as a test: a table, a folder's only set, or its set of this split."""
    sets = _sets(path, data) if path.is_dir() else {"": [partial(open_table, path, data)]}
    names = list(sets)
    if len(names) > 1:
        wanted = {"val": data.val_set, "test": data.test_set}.get(split)
        names = (wanted and _called(wanted, names)) or [n for n in names if _split(n) == split]
    if len(names) != 1:
        raise UsageError(
            f"Cannot tell which set of {path} to score:{listing(list(sets), 30)}\n"
            "Pick one with --split test and data.test_set=NAME."
        )
    parts = [each() for each in sets[names[0]]]
    return Corpus(parts[0].languages, {"test": parts}, [])


def locate(path: Path, data: ParallelData) -> Corpus:
    require_data(path)
    if not path.is_dir():
        part = open_table(path, data)
        return Corpus(part.languages, {"train": [part]}, [])
    sets = _sets(path, data)
    chosen = _assign(list(sets), data, path)
    first = sets[chosen["train"][0]][0]()
    if not data.source and first.languages != SIDES:  # so that every file is read the same way
        source, target = first.languages
        return locate(path, data.model_copy(update={"source": source, "target": target}))
    parts = {
        split: [each() for name in chosen[split] for each in sets[name]]
        for split in SPLITS
        if chosen.get(split)
    }
    used = {name for names in chosen.values() for name in names}
    return Corpus(first.languages, parts, [name for name in sets if name not in used])
