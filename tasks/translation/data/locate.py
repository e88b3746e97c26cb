"""Finding a corpus's files, and the split that each set of them belongs to."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.data.files import MAX_DEPTH, are_shards, in_folder, matching, named_files, set_name
from raytrain.data.folders import entries, is_notes, require_data
from raytrain.data.splits import SPLITS, likely_split
from raytrain.data.usage import Usage, account, looks_like_data
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import patterns

from ..config import ParallelData
from .formats.detect import open_table, refuse_unread
from .formats.part import Part
from .languages import SIDES, code, pairs_in
from .names import ROLE_FOLDERS, is_side_folder, is_trainable, plain_split, split_in
from .sets import PairSet, Sets, as_side, holds_pairs, sets_among

MAX_FILES = 10_000


@dataclass(frozen=True)
class Corpus:
    languages: tuple[str, str]
    parts: Mapping[str, list[Part]]
    """By split. One that has no files is absent."""
    unused: list[str]
    """The names of other sets."""
    test_sets: Mapping[str, int] = field(default_factory=dict)
    """If `data.test_set` names several: how many of the test's parts each has, in order."""


@dataclass(frozen=True)
class _Search:
    root: Path
    data: ParallelData

    def accepts(self, file: Path) -> bool:
        return not is_notes(file) and bool(holds_pairs(file) or as_side(file, self.root, self.data))

    def _below(self, folders: list[Path]) -> list[Path]:
        """Return the folder of the two languages, as Hugging Face has one, or else `data`."""
        pair = code(self.data.source or ""), code(self.data.target or "")
        for wanted in (pair, pair[::-1]):
            if own := [folder for folder in folders if wanted in pairs_in(folder.name)]:
                return own
        return [folder for folder in folders if folder.name.lower() == "data"] or folders

    def files(self, folder: Path, depth: int = 0) -> list[Path]:
        """Return a folder's files with those of its splits' folders, or else look deeper."""
        own, folders = entries(folder)
        own = list(filter(self.accepts, own))
        inner = [
            each
            for each in folders
            if likely_split(each.name)
            or each.name.lower() in ROLE_FOLDERS
            or (not own and is_side_folder(each.name))
        ]
        if depth >= MAX_DEPTH:
            return own
        files = sorted([*own, *(file for each in inner for file in self.files(each, depth + 1))])
        deeper = self._below([each for each in folders if each not in inner])
        if len(deeper) == 1 and not any(split_in(str(f.relative_to(folder))) for f in files):
            below = self.files(deeper[0], depth + 1)
            # Hugging Face puts lists of languages and the like above its shards.
            if not files or any(set_name(file) != file.name for file in below):
                return below
        return files

    def sets(self, path: Path, taken: Sequence[Path] = ()) -> Sets:
        """Return the sets of a file, a folder or a pattern, without the files that are `taken`."""
        if path.exists() and not path.is_dir():
            if path in taken:
                raise UsageError(f"{path} is both data.path and a held-out split's file.")
            return {"": PairSet([path], [lambda: open_table(path, self.data)])}
        files = self.files(path) if path.is_dir() else matching(path, self.accepts)
        if len(files) > MAX_FILES:
            raise UsageError(f"{path} has more than the limit of {MAX_FILES:,} files.")
        real = set(map(Path.resolve, taken))
        sets = sets_among([f for f in files if f.resolve() not in real], self.root, self.data)
        if not sets and not taken:
            own, folders = entries(self.root)
            for file in in_folder(self.root, lambda file: not is_notes(file))[:20]:
                refuse_unread(file)
            names = [*(f"{each.name}/" for each in folders), *(file.name for file in own)]
            raise UsageError(
                f"{path} has no parallel text. Expected files like train.en and train.de, or a "
                f"table in TSV, CSV, JSON lines, Parquet or TMX. It has:{listing(names)}"
                + "\nName one folder as data.path."
                * bool(folders)
            )
        return sets


def _called(part: str, sets: Sets) -> list[str]:
    """Return the set of exactly this name, or else the best of those that have it in theirs."""
    names = [part] if part in sets else [name for name in sets if part in name]
    return _best(names, sets)


def _asked(key: str, given: str, sets: Sets, path: Path) -> dict[str, str]:
    """Return the sets that a setting names, by what their scores are called."""
    several = key == "test_set" and not _called(given, sets)
    parts = [each.strip() for each in given.split(",")] if several else [given]
    found: dict[str, str] = {}
    for part in parts:
        if len(names := _called(part, sets)) != 1:
            raise UsageError(
                f"data.{key}={quote(part)} must match one set in {path}, and matches "
                f"{len(names)}. The sets are:{listing(list(sets), 30)}"
            )
        label = re.sub(r"\W+", "_", part).lower()
        if label in found or names[0] in found.values():
            raise UsageError(f"data.{key} names {names[0]} twice, or two sets alike.")
        found[label] = names[0]
    return found


def _test_sets(data: ParallelData, sets: Sets, path: Path) -> dict[str, int]:
    asked = _asked("test_set", data.test_set, sets, path) if data.test_set else {}
    return {label: len(sets[name].parts) for label, name in asked.items() if len(asked) > 1}


def _best(names: list[str], sets: Sets) -> list[str]:
    """Prefer whole sets, aligned files to tables, and the direction that is asked for."""
    names = [name for name in names if not sets[name].lack] or names
    names = [name for name in names if sets[name].aligned] or names
    return [name for name in names if not sets[name].backward] or names


def _is_one(names: list[str], sets: Sets) -> bool:
    files = [file for name in names for file in sets[name].files]
    return len(names) == 1 or (not any(sets[name].aligned for name in names) and are_shards(files))


def _named_like(split: str, sets: Sets) -> list[str]:
    names = _best([name for name in sets if split_in(name) == split], sets)
    return [name for name in names if plain_split(name) == split] or names


def _without_strays(sets: Sets) -> Sets:
    """Beside aligned files, a table is a set if it is named as one, unlike `test_scores.csv`."""
    if not any(each.aligned and not each.lack and is_trainable(n) for n, each in sets.items()):
        return sets
    plain = re.compile(r"(.*/)?[^\W\d_]+\d*\.(?!txt|json$)\w+(\.gz)?|.*\.(xml|tmx|parquet)")
    return {n: s for n, s in sets.items() if s.aligned or pairs_in(n) or plain.fullmatch(n)}


def _training(sets: Sets, pattern: bool) -> list[str]:
    names = [name for name in sets if is_trainable(name)]
    names = [name for name in names if not sets[name].lack] or names
    if not pattern:
        names = [name for name in names if sets[name].aligned] or names
        names = [name for name in names if plain_split(name) == "train"] or names
        names = [name for name in names if not sets[name].several] or names  # NIST's are tests
    forms: dict[str, str] = {}
    for name in names:  # train.csv and train.jsonl have the same rows
        stem = name if sets[name].aligned else re.sub(r"\.\w+(\.gz)?$", "", name)
        forms.setdefault(stem, name)
    return list(forms.values())


def _assign(sets: Sets, needed: list[str], data: ParallelData, path: Path) -> dict[str, list[str]]:
    """Return the sets of each `needed` split. One that is named like a test is never trained on."""
    chosen: dict[str, list[str]] = {}
    for split, part in {"val": data.val_set, "test": data.test_set}.items():
        if part and split in needed:
            chosen[split] = [*_asked(f"{split}_set", part, sets, path).values()]
    if len(chosen) == 2 and chosen["val"][0] in chosen["test"]:
        raise UsageError(f"data.val_set and data.test_set both name {chosen['val'][0]}.")
    taken = {name for names in chosen.values() for name in names}
    free = _without_strays({n: s for n, s in sets.items() if n not in taken})
    for split in ("val", "test"):
        if split in chosen or split not in needed or (split == "test" and data.test == "none"):
            continue
        found = _named_like(split, free)
        if split == "val" and data.val == "none":  # it would be trained on
            found = [name for name in found if likely_split(Path(name).name) != "test"]
        if found and not _is_one(found, sets):
            raise UsageError(
                f"{path} has {len(found)} sets named like a {split} split:{listing(found)}\n"
                f"Pick one with data.{split}_set=NAME, or join several with data.{split}_files. "
                "The others are not trained on."
                + " data.test_set=ONE,OTHER scores several apart."
                * (split == "test")
            )
        chosen[split] = found
    if "train" in needed:
        chosen["train"] = _training(free, patterns.is_pattern(path))
        if not chosen["train"]:
            raise UsageError(
                f"{path} has nothing to train on. Its sets are:{listing(list(sets))}\nWhat is "
                "named like a test is trained on only if data.train_files names it."
            )
    return chosen


def _opened(sets: Sequence[PairSet], remedy: str = "") -> list[Part]:
    for each in (each for each in sets if each.lack):
        raise UsageError(each.lack + remedy)
    return [part() for each in sets for part in each.parts]


def locate_scored(path: Path, split: str, data: ParallelData) -> Corpus:
    """Return new pairs as a test: the only set at `path`, or its set of this split."""
    sets = _Search(patterns.folder_of(path), data).sets(path)
    names, wanted = list(sets), {"val": data.val_set, "test": data.test_set}.get(split)
    listed = (wanted or "").split(",")
    if split == "test" and wanted and listed[1:] and all(_called(e.strip(), sets) for e in listed):
        names = [*_asked("test_set", wanted, sets, path).values()]
        parts, unused = _opened([sets[n] for n in names]), [n for n in sets if n not in names]
        return Corpus(parts[0].languages, {"test": parts}, unused, _test_sets(data, sets, path))
    if len(names) > 1:
        names = (wanted and _called(wanted, sets)) or _named_like(split, _without_strays(sets))
    if not names or not (patterns.is_pattern(path) or _is_one(names, sets)):
        raise UsageError(
            f"Cannot tell which set of {path} to score:{listing(list(sets), 30)}\n"
            "Pick one with --split test and data.test_set=NAME."
        )
    parts = _opened([sets[name] for name in names])
    return Corpus(parts[0].languages, {"test": parts}, [n for n in sets if n not in names])


def locate(path: Path, data: ParallelData) -> Corpus:
    require_data(path)
    search = _Search(patterns.folder_of(path), data)
    named = named_files(data, search.accepts)
    taken = [file for files in named.values() for file in files]
    needed = [split for split in SPLITS if split not in named]
    if "train" in named:  # as in every task, names then decide nothing unasked
        needed = [split for split in needed if getattr(data, f"{split}_set")]
    sets = search.sets(path, taken) if needed else {}
    chosen = _assign(sets, needed, data, path)
    parts = {}
    for split in SPLITS:
        if split in named and (split != "test" or data.test != "none"):
            own = sets_among(named[split], search.root, data, named=True)
            parts[split] = _opened(list(own.values()), f" data.{split}_files must name both.")
            if not own:
                raise UsageError(f"data.{split}_files has no {data.source} and {data.target}.")
        elif chosen.get(split):
            parts[split] = _opened([sets[name] for name in chosen[split]])
        source, target = languages = parts["train"][0].languages
        if not data.source and languages != SIDES:  # so that every file is read the same way
            return locate(path, data.model_copy(update={"source": source, "target": target}))
    used = {name for names in chosen.values() for name in names}
    apart = _test_sets(data, sets, path) if chosen.get("test") and data.test != "none" else {}
    return Corpus(languages, parts, [name for name in sets if name not in used], apart)


def files_used(corpus: Corpus, path: Path, data: ParallelData, new: bool = False) -> Usage:
    """Tell which files at `path` are used for what, and which are not."""
    search = _Search(patterns.folder_of(path), data)
    used = {
        "scored" if new else split: [file for part in parts for file in part.files]
        for split, parts in corpus.parts.items()
    }

    def is_data(file: Path) -> bool:
        return looks_like_data(file) or search.accepts(file)

    return account(path, used, None if new else data, is_data=is_data)
