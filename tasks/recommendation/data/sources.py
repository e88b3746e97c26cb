"""Finding the files of interactions that `data.path` stands for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raytrain.data.files import Files, find_splits, in_folder, named_files
from raytrain.data.folders import entries, is_data_table, is_notes, require_data
from raytrain.data.splits import SPLITS, is_held_out, likely_split, split_of
from raytrain.data.usage import Usage, account, looks_like_data
from raytrain.errors import UsageError, quote
from raytrain.storage import patterns

from ..config import InteractionData

USUAL = re.compile(r"u\.data|(ratings?|interactions?)\.\w+")
"""MovieLens has u.data (100k), ratings.dat (1M and 10M) or ratings.csv (all later ones)."""
_FOLDS = (".base", ".train", ".val", ".valid", ".dev", ".test")
_NEGATIVES = re.compile(r"[._-]negatives?(\.(txt|csv|tsv|dat))?$")
_SIDE = re.compile(
    r"(?<![a-z])(attributes|meta(data)?|features|(user|item)_?(list|map|info))(?![a-z])|_sample\."
)
"""Names of tables that lie beside the interactions, and describe users or items."""


@dataclass(frozen=True)
class Source:
    files: dict[str, Path]
    """The first of each split. A table that is not split yet is the only one, under `train`."""
    lists: dict[str, Path]
    """Atomic files that list the users or the items, by role."""
    more: Files = field(default_factory=dict)
    """The other files of a split that has several."""
    negatives: dict[str, Path] = field(default_factory=dict)
    """By split, the items among which its targets are ranked."""

    @classmethod
    def of(cls, tables: Files) -> "Source":
        first = {split: tables[split][0] for split in SPLITS if split in tables}
        return cls(first, {}, {split: tables[split][1:] for split in first})

    @property
    def presplit(self) -> bool:
        return len(self.files) > 1

    @property
    def tables(self) -> Files:
        return {split: [file, *self.more.get(split, ())] for split, file in self.files.items()}

    @property
    def used(self) -> Files:
        """Every file that is read, by its purpose."""
        lists = {f"listed {role}s": [file] for role, file in self.lists.items()}
        negatives = {f"{split} negatives": [file] for split, file in self.negatives.items()}
        return self.tables | lists | negatives


def _name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def holds_negatives(path: Path) -> bool:
    return _NEGATIVES.search(_name(path)) is not None


def _is_table(path: Path) -> bool:
    own = _name(path).endswith((".inter", ".dat", ".data", ".rating", ".ratings", *_FOLDS))
    usable = path.name[0] not in "_~" and not is_notes(path) and not holds_negatives(path)
    return usable and (own or is_data_table(path))


def _in_folder(folder: Path, data: InteractionData | None) -> Files:
    """Add what MovieLens and RecBole call their files to the search that all tasks share."""
    if "train" in (named := named_files(data, _is_table)):
        return named
    taken = {file for files in named.values() for file in files}
    found = [file for file in in_folder(folder, _is_table) if file not in taken]
    atomic = [file for file in found if _name(file).endswith(".inter")]
    tables = atomic or [file for file in found if not _name(file).endswith(_FOLDS)] or found
    parts = [file for file in atomic if re.search(r"\.part\d\.inter$", _name(file))]
    if len(parts) == len(SPLITS):
        return {split: [part] for split, part in zip(SPLITS, parts, strict=True)} | named
    usual = [file for file in tables if USUAL.fullmatch(_name(file))]
    told = set(filter(None, map(split_of, tables)))
    if len(usual) == 1 and not ("train" in told and len(told) > 1):
        names = usual[0].relative_to(folder).parts
        if not any(likely_split(name) or is_held_out(name) for name in names):
            return {"train": usual, **named}
    tables = [file for file in tables if split_of(file) or not _SIDE.search(_name(file))] or tables
    aside = set(found) - set(tables)
    return find_splits(folder, data, lambda file: _is_table(file) and file not in aside)


def _tables(path: Path, data: InteractionData | None) -> Files:
    require_data(path)
    if os.path.isdir(path):
        return _in_folder(path, data)
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"data.path={path} is not a regular file. Save the table to one.")
    tables = find_splits(path, data, _is_table)
    fold = path.suffix in (".base", ".train") and tables.get("train") == [path]
    if fold and path.with_suffix(".test").exists():  # as MovieLens has them
        tables.setdefault("test", [path.with_suffix(".test")])
    return tables


def negatives_beside(tables: Sequence[Path]) -> Path | None:
    """Return `x.test.negative` for `x.test.rating`, as NCF names them."""
    stems = _name(tables[0]), Path(_name(tables[0])).stem
    beside = filter(holds_negatives, entries(tables[0].parent)[0])
    own = (file for file in beside if file == tables[0] or _NEGATIVES.sub("", _name(file)) in stems)
    return next(own, None)


def _with_negatives(tables: Files, path: Path, data: InteractionData) -> Source:
    if (data.negatives or "").lower() == "none":
        return Source.of(tables)
    if "test" not in tables and not os.path.isfile(path):  # NCF's negatives name their targets too
        first = tables["train"][0]
        alone = first.with_name(first.name.replace(".train.rating", ".test.negative"))
        tables = tables | ({"test": [alone]} if alone != first and alone.exists() else {})
    found = {split: negatives_beside(tables[split]) for split in tables if split != "train"}
    if data.negatives:
        folder = patterns.folder_of(path)
        found["test"] = folder / data.negatives
        if not os.path.isfile(folder / data.negatives):
            raise UsageError(f"data.negatives: there is no {quote(data.negatives)} in {folder}.")
    scored = {s: file for s, file in found.items() if file and getattr(data, s) != "none"}
    return replace(Source.of(tables), negatives=scored)


def locate(path: Path, listed_only: bool, data: InteractionData | None = None) -> Source:
    """New data has no `data`, and may lack a training split."""
    tables = _tables(path, data)
    source = _with_negatives(tables, path, data) if data else Source.of(tables)
    if not listed_only or source.presplit:
        return source
    table = source.files["train"]
    lists = {role: table.with_suffix(f".{role}") for role in ("user", "item")}
    if not any(map(os.path.isfile, lists.values())):
        raise UsageError(
            f"data.listed_only needs {lists['user'].name} or {lists['item'].name} beside {table}."
        )
    return replace(source, lists={r: file for r, file in lists.items() if os.path.isfile(file)})


def usage(path: Path, used: Files, data: InteractionData | None = None) -> Usage:
    return account(path, used, data, is_data=lambda file: looks_like_data(file) or _is_table(file))
