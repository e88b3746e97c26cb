"""Finding the files of interactions that `data.path` stands for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from raytrain.data.folders import is_notes, is_table, require_data, visible
from raytrain.data.splits import SPLITS, files_by_split
from raytrain.errors import UsageError, listing

USUAL = re.compile(r"u\.data|(ratings?|interactions?)\.\w+")
"""MovieLens has u.data (100k), ratings.dat (1M and 10M) or ratings.csv (all later ones)."""


@dataclass(frozen=True)
class Source:
    files: dict[str, Path]
    """By split. A table that is not split yet is the only one, under `train`."""
    lists: dict[str, Path]
    """Atomic files that list the users or the items, by role."""

    @property
    def presplit(self) -> bool:
        return len(self.files) > 1


def _name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _in_folder(folder: Path, depth: int = 0) -> dict[str, Path]:
    entries = [path for path in visible(folder) if path.name[0] not in "_~"]
    files = [path for path in entries if os.path.isfile(path) and not is_notes(path)]
    atomic = [path for path in files if _name(path).endswith(".inter")]
    tables = atomic or [p for p in files if is_table(p) or _name(p).endswith((".dat", ".data"))]
    splits = files_by_split(tables)
    if "train" in splits and len(splits) > 1:
        return {split: splits[split] for split in SPLITS if split in splits}
    parts = [path for path in atomic if re.search(r"\.part\d\.inter$", _name(path))]
    if len(parts) == len(SPLITS):
        return dict(zip(SPLITS, parts, strict=True))
    usual = [path for path in tables if USUAL.fullmatch(_name(path))] or tables
    if len(usual) == 1:
        return {"train": usual[0]}
    inner = list(filter(os.path.isdir, entries))
    if not tables and len(inner) == 1 and depth < 2:  # as an archive unpacks
        return _in_folder(inner[0], depth + 1)
    found = f"several tables:{listing([path.name for path in usual])}\n" if usual else "no table. "
    raise UsageError(
        f"{folder} holds {found}Set data.path to the file of interactions, or to a folder whose "
        "tables have train, val and test in their names."
    )


def locate(path: Path, listed_only: bool) -> Source:
    require_data(path)
    if os.path.isdir(path):
        files = _in_folder(path)
    elif not os.path.isfile(path):
        raise UsageError(f"data.path={path} is not a regular file. Save the table to one.")
    elif path.suffix in (".base", ".train") and path.with_suffix(".test").exists():
        files = {"train": path, "test": path.with_suffix(".test")}  # a fold of MovieLens
    else:
        files = {"train": path}
    if not listed_only or len(files) > 1:
        return Source(files, {})
    table = files["train"]
    lists = {role: table.with_suffix(f".{role}") for role in ("user", "item")}
    if not any(map(os.path.isfile, lists.values())):
        raise UsageError(
            f"data.listed_only needs {lists['user'].name} or {lists['item'].name} beside {table}."
        )
    return Source(files, {role: file for role, file in lists.items() if os.path.isfile(file)})
