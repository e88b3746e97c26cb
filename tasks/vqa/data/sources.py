"""Recognising a data set from its contents: TGIF-QA, MSVD-QA, MSRVTT-QA, VQA-RAD or a user's."""

import os
import re
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from raytrain.data.folders import entries, require_data, tables_among
from raytrain.data.loaded import Table, read_table
from raytrain.data.splits import files_by_split, pick_split, split_of
from raytrain.data.text import read_text
from raytrain.data.values import as_text
from raytrain.errors import UsageError

from ..config import VideoData
from .locate import EXTENSIONS, Locator
from .questions import (
    Columns,
    Question,
    expected,
    find_columns,
    no_choices,
    passed_over,
    read_question,
    require_given,
)
from .vocabulary import plain

MAPPING = "youtube_mapping.txt"
TGIF_FILE = re.compile(r"(train|test|total)_(action|transition|frameqa|count)_question\..*", re.I)
FRAMEQA_TYPES = {"0": "object", "1": "number", "2": "colour", "3": "location"}


@dataclass(frozen=True)
class Source:
    name: str
    splits: dict[str, list[Question]]
    """Only the splits that have a file."""
    first_choice: int | None
    counts: bool
    """Whether the format itself says that the answers are counts."""
    shares_media: bool
    """Whether its own splits divide the questions, and share the videos or images."""
    warnings: tuple[str, ...] = ()


def _tables_in(folder: Path) -> list[Path]:
    files = tables_among(entries(folder)[0])
    # A .txt file is far more often a read-me or a list of names than the table.
    return [path for path in files if path.suffix.lower() != ".txt"] or [
        path for path in files if split_of(path)
    ]


def _tgif_files(files: list[Path], subset: str | None) -> list[Path]:
    by_subset: dict[str, list[Path]] = {}
    for path in files:
        if match := TGIF_FILE.fullmatch(path.name):
            by_subset.setdefault(match[2].lower(), []).append(path)
    if subset is None and len(by_subset) == 1:
        [subset] = by_subset
    if subset not in by_subset:
        raise UsageError(
            f"{files[0].parent} has TGIF-QA's {', '.join(by_subset)} questions. "
            f"Choose with data.subset, like data.subset={next(iter(by_subset))}."
        )
    return by_subset[subset]  # the Total file names no split, and so is left out


def _folder_tables(path: Path, subset: str | None) -> list[Path]:
    annotations = path / "annotations"
    files = (_tables_in(annotations) if annotations.is_dir() else []) or _tables_in(path)
    tgif = any(TGIF_FILE.fullmatch(each.name) for each in files)
    return _tgif_files(files, subset) if tgif else files


def find_tables(path: Path, subset: str | None) -> dict[str, Path]:
    require_data(path)
    files = _folder_tables(path, subset) if path.is_dir() else [path]
    if subset and not any(subset in each.name.lower() for each in files):
        raise UsageError(f"data.subset={subset} is for TGIF-QA, and {path} has no such files.")
    if not path.is_dir():
        return {"train": path}
    found = files_by_split(files)
    if not found and len(files) == 1:
        return {"train": files[0]}
    if "train" not in found:
        have = ", ".join(each.name for each in files[:10]) or "no CSV, TSV, JSON or Parquet file"
        raise UsageError(
            f"{path} has no training table, such as train.csv: found {have}. "
            "To split one table, give that file as data.path."
        )
    return found


def _msvd_names(roots: list[Path]) -> dict[str, str] | None:
    """Read lines of `<name> vid<number>`."""
    for root in roots:
        if (file := root / MAPPING).is_file():
            pairs = re.findall(r"^\s*(\S+)\s+vid(\d+)\s*$", read_text(file, 1 << 26), re.MULTILINE)
            if not pairs:
                raise UsageError(f"{file} has no lines like `-4wsuPCjDBc_5_15 vid1`.")
            return {number: name for name, number in pairs}
    for root in roots:
        if (root / "idx-video-mapping.pkl").exists():
            raise UsageError(
                f"{root} maps ids to videos with a pickle, which could run code if opened. "
                f"Put MSVD-QA's {MAPPING} there."
            )
    return None


def _recognise(table: Table, roots: list[Path], locator: Locator) -> tuple[str, dict[str, str]]:
    """Return the data set's name, and the file names of any numbered videos."""
    columns = set(table.columns)
    if "gif_name" in columns:
        return "TGIF-QA", {}
    if {"image_name", "image_organ", "answer_type", "phrase_type"} <= columns:
        return "VQA-RAD", {}
    if "video_id" in columns and not columns & {"video", "image"}:
        if names := _msvd_names(roots):
            return "MSVD-QA", names
        ids = {plain(as_text(row.cells.get("video_id"))) for row in table.rows}
        names = {each: f"video{each}" for each in ids if each.isdigit()}
        if any(map(locator.find, names.values())) or (names and "category_id" in columns):
            return "MSRVTT-QA", names
    return "a table of questions", {}


def _questions(table: Table, columns: Columns) -> tuple[str, list[Question]]:
    folder = table.path.parent
    roots = [folder, *([folder.parent] if folder.name == "annotations" else [])]
    if not columns.answer and len(list(islice(folder.iterdir(), 2))) == 1:
        roots.append(Path.cwd())  # a table with nothing beside it, as one from a pipe is
    locator = Locator(roots)
    name, renamed = _recognise(table, roots, locator)

    def find(cell: str) -> tuple[str, Path | None]:
        cell = renamed.get(plain(cell), cell) if renamed else cell
        return cell, locator.find(cell)

    questions = [read_question(row, table, columns, find) for row in table.rows]
    if name == "TGIF-QA":
        questions = [replace(q, kind=FRAMEQA_TYPES.get(q.kind, q.kind)) for q in questions]
    return name, questions


def read_unanswered(path: Path, data: VideoData, with_choices: bool) -> list[Question]:
    """Return a question for every row, in order. One that cannot be made out has a flaw."""
    if path.suffix.lower() in EXTENSIONS and os.path.isfile(path):
        raise UsageError(f'{path} is not a table. To ask about it, add --question "...".')
    table = read_table(path, expected(data), data.encoding, lenient=True)
    columns = find_columns(table, data, answered=False)
    if with_choices and not (columns.listed or columns.choices):
        raise no_choices(path)
    return _questions(table, columns)[1]


def read_source(path: Path, data: VideoData) -> Source:
    files = find_tables(path, data.subset)
    if data.test == "none":
        files.pop("test", None)
    return _source(files, "train", data)


def read_new(path: Path, split: str, data: VideoData) -> Source:
    """Read a table, or a folder's `split`, as the test split."""
    if path.is_dir():
        files = _folder_tables(path, data.subset)
        if not (found := {split: files[0]} if len(files) == 1 else files_by_split(files)):
            raise UsageError(f"{path} has no table such as {split}.csv. Name the file itself.")
        path = pick_split(found, split, path)
    return _source({"test": path}, "test", data)


def _source(files: dict[str, Path], main: str, data: VideoData) -> Source:
    read, warnings = {}, []
    for split, file in files.items():
        table = read_table(file, expected(data), data.encoding)
        if split == "train":
            require_given(table, data)
        warnings += table.warnings + passed_over(table, data)
        read[split] = _questions(table, find_columns(table, data, answered=True))
    name, match = read[main][0], TGIF_FILE.fullmatch(files[main].name)
    first_choice = 0 if name == "TGIF-QA" and data.first_choice is None else data.first_choice
    return Source(
        name=f"{name} ({match[2].lower()})" if match else name,
        splits={split: questions for split, (_, questions) in read.items()},
        first_choice=first_choice,
        counts=bool(match and match[2].lower() == "count"),
        shares_media=name == "VQA-RAD",
        warnings=tuple(warnings),
    )
