"""Reading a data set's tables as questions, and telling what was used for what."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

from raytrain.data.files import Files
from raytrain.data.folders import entries
from raytrain.data.header import column_name
from raytrain.data.kinds import kind_of
from raytrain.data.loaded import Table, read_table, table_parts
from raytrain.data.splits import SPLITS, is_held_out, likely_split, pick_split
from raytrain.data.usage import account, looks_like_data, some
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote
from raytrain.storage import patterns

from ..config import VideoData
from .clips import Segment, Whole, whole_of
from .columns import (
    Columns,
    answer_warnings,
    check_kinds,
    expected,
    find_columns,
    names_of,
    passed_over,
    require_given,
)
from .embedded import Unpacker
from .layouts import flattened, with_answers
from .locate import EXTENSIONS, Locator, media_folders
from .public import FRAMEQA_TYPES, MAPPING, recognise
from .questions import Question, media_name, no_choices, read_question
from .tables import TGIF_FILE, Tables, holds_tables
from .vocabulary import plain


@dataclass(frozen=True)
class Source:
    name: str
    splits: dict[str, list[Question]]
    """Only the splits that are given."""
    first_choice: int | None
    counts: bool
    """Whether the format itself says that the answers are counts."""
    shares_media: bool
    """Whether its own splits divide the questions, and share the videos or images."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unit: str = ""
    """Of the times, if questions are about segments."""


class _Reader:
    """Reads the tables of one data set, and keeps what there is to tell of them."""

    def __init__(self, tables: Tables, root: Path | None, answered: bool = True) -> None:
        self.tables, self.data, self.root, self.answered = tables, tables.data, root, answered
        self.locator = cache(Locator)
        self.used: dict[str, list[Path]] = {"answers": [], "video names": []}
        self.notes: dict[str, None] = {}
        self.warnings: list[str] = []
        self.name = self.unit = ""
        self.has_choices = False
        self._answers = cache(self._table)

    def _table(self, file: Path, unpacker: Unpacker | None = None) -> Table:
        names, lighten = expected(self.data), unpacker or (lambda batch: batch)
        table = read_table(file, names, self.data.encoding, lighten=lighten)
        self.warnings += table.warnings
        return table

    def _roots(self, table: Table) -> list[Path]:
        """Return the table's folder, and those above it that belong to the data set."""
        folder, top = table.path.parent, patterns.folder_of(self.tables.path)
        roots = [folder, *(each for each in folder.parents if each.is_relative_to(top))]
        last = roots[-1]
        beside = last.name == "annotations" or (holds_tables(last) and not entries(last)[1])
        return roots + [last.parent] * beside

    def _locator(self, roots: list[Path]) -> Locator:
        """New data that lies elsewhere has its own media, before those that the run names."""
        media, home = self.data.media, self.data.path and patterns.folder_of(self.data.path)
        if media and not os.path.isdir(media):
            if self.tables.training:
                raise UsageError(f"data.media: there is no folder {media}.")
            media = None
        here = roots[-1].resolve()
        if media and (self.tables.training or here == home or media.is_relative_to(here)):
            roots = [media]
        elif media:
            roots = [*roots, media]
        return self.locator(tuple(roots), media is not None)

    def _finder(
        self, table: Table, columns: Columns, held: Unpacker
    ) -> tuple[str, Callable[[str], tuple[str, Whole | None]]]:
        roots = self._roots(table)
        own = self._locator(roots)
        name, renamed = recognise(table, roots, own)
        if name == "MSVD-QA":
            self.used["video names"] = [f for root in roots if (f := root / MAPPING).is_file()][:1]
        names = {}
        for row in table.rows:
            with suppress(UsageError):
                cell = media_name(row, columns)
                names[cell] = renamed.get(plain(cell), cell) if renamed else cell
        split = likely_split(table.path.name) or likely_split(table.path.parent.name)
        files = own.find_all([each for each in names.values() if each not in held.media], split)
        found: dict[str, Whole | None] = {**files, **held.media}
        # A table with nothing beside it, as one from a pipe is, may name files from here.
        if not self.answered and len(list(islice(roots[0].iterdir(), 2))) == 1:
            here = self.locator((Path.cwd(),))
            found |= {each: here.find(each) for each, file in files.items() if not file}
        if self.answered and not any(found.values()) and kind_of(found) == "URLs":
            raise UsageError(
                f"{table.path}: the column {quote(columns.media[0])} holds URLs, which are not "
                "fetched. Download the files, and name their folder with data.media."
            )
        return name, lambda cell: (names[cell], found[names[cell]])

    def _joined(self, table: Table) -> tuple[Table, list[str]]:
        if not self.answered or {*names_of("answer", self.data)} & {*map(column_name, table.names)}:
            return table, []
        if not (files := self.tables.answers_for(table.path)):
            return table, []
        self.used["answers"] += [each for each in files if each not in self.used["answers"]]
        table, key, spare = with_answers(table, [*map(self._answers, files)], self.data)
        if spare:
            told = f"{spare:,} answers in {files[0].name} are for no question of {table.path.name}."
            self.notes[told] = None
        return table, [key]

    def read(self, file: Path, split: str, divided: bool = False) -> dict[str, list[Question]]:
        """Return a table's questions as this split, or as its column `split` has `divided` them."""
        held = Unpacker(names_of("video", self.data), self.root)
        return self._questions(self._table(file, held), held, split, divided)

    def stream(self, file: Path) -> Iterator[list[Question]]:
        """Yield a table that is to be answered in parts, each of which holds only its own media."""
        held = Unpacker(names_of("video", self.data), None)
        for part in table_parts(file, expected(self.data), self.data.encoding, lighten=held):
            yield self._questions(part, held, "test", divided=False).get("test", [])
            held.media.clear()
            self.warnings.clear()

    def _questions(
        self, table: Table, held: Unpacker, split: str, divided: bool
    ) -> dict[str, list[Question]]:
        table, layout = flattened(table, self.data)
        table, keys = self._joined(table)
        if split == "train":
            require_given(table, self.data)
        self.warnings += passed_over(table, self.data)
        columns = find_columns(table, self.data, self.answered, held.columns)
        if self.answered:
            check_kinds(table, columns, self.data, held.columns)
            self.warnings += answer_warnings(table, columns)
        name, find = self._finder(table, columns, held)
        self.name, self.unit = self.name or name, self.unit or columns.unit * any(columns.times)
        self.has_choices |= bool(columns.listed or columns.choices)
        marks = _marks(table) if divided else []
        questions: dict[str, list[Question]] = {}
        for row, mark in zip(table.rows, marks or [split] * len(table.rows), strict=True):
            each = read_question(row, table, columns, find, self.data.frame_rate)
            if name == "TGIF-QA":
                each = replace(each, kind=FRAMEQA_TYPES.get(each.kind, each.kind))
            questions.setdefault(mark, []).append(each)
        if layout:
            self.notes[f"The questions are {layout}."] = None
        more = {"id": keys, "split": ["split"] * bool(marks)}
        self.notes[columns.note(table.columns, more)] = None
        return questions

    def source(self, files: Files, splits: dict[str, list[Question]]) -> Source:
        data, questions = self.data, [each for split in splits.values() for each in split]
        media = {whole_of(each.file) for each in questions if each.file}
        tables = [file for each in (*files.values(), *self.used.values()) for file in each]
        folders, loose = media_folders({each for each in media if isinstance(each, Path)}, tables)
        usage = account(
            self.tables.path,
            {**files, **self.used, "media": folders},
            data if self.tables.training else None,
            quiet=loose,
            is_data=self._is_lost,
        )
        if unanswered := [] if "test" in splits else [each.name for each in self.tables.unanswered]:
            self.warnings.append(
                f"{some(unanswered)}: no answers are found, so this is not the test split. Name "
                "them with data.answer or data.answer_files, or use `raytrain predict` on it."
            )
        notes = [*usage.notes, *self.notes]
        if segments := sum(isinstance(each.file, Segment) for each in questions):
            notes.append(
                f"{segments:,} questions see only the segment between their start and end. With "
                "data.segments=false they see the whole video."
            )
        elif self.unit:
            notes.append(
                "The start and end times are not used: no question has both times and a video."
            )
        if most := max(len(each.answers) for each in questions):
            notes.append(
                f"Questions have up to {most} answers, so accuracy is VQA's soft accuracy."
            )
        match = TGIF_FILE.fullmatch(next(iter(files.values()))[0].name)
        tgif_order = self.name == "TGIF-QA" and data.first_choice is None
        return Source(
            name=f"{self.name} ({match[2].lower()})" if match else self.name,
            splits=splits,
            first_choice=0 if tgif_order else data.first_choice,
            counts=bool(match and match[2].lower() == "count"),
            shares_media=self.name == "VQA-RAD",
            warnings=(*usage.warnings, *self.warnings),
            notes=tuple(notes),
            unit=self.unit if segments else "",
        )

    def _is_lost(self, file: Path) -> bool:
        told = file in self.tables.unanswered or TGIF_FILE.fullmatch(file.name)
        return looks_like_data(file) and not told


def _marks(table: Table) -> list[str]:
    """Return each row's split, if a column of that name divides the table."""
    cells = [as_text(row.cells.get("split")) for row in table.rows] * ("split" in table.columns)
    told = {
        cell: likely_split(cell) or ("test" if is_held_out(cell) else "train") for cell in {*cells}
    }
    return [told[cell] for cell in cells] if len({*told.values()}) > 1 else []


def find_tables(path: Path, subset: str | None) -> dict[str, Path]:
    """Return each split's only table. `Tables` also finds shards."""
    found = Tables(path, VideoData.model_validate({"subset": subset}), training=True).splits()
    for split in (split for split, files in found.items() if files[1:]):
        raise UsageError(f"The {split} split of {path} has several files.")
    return {split: files[0] for split, files in found.items()}


def stream_unanswered(path: Path, data: VideoData, with_choices: bool) -> Iterator[Question]:
    """Yield all questions, in order. One that cannot be made out has a flaw."""
    if path.suffix.lower() in EXTENSIONS and os.path.isfile(path):
        raise UsageError(f'{path} is not a table. To ask about it, add --question "...".')
    reader = _Reader(tables := Tables(path, data, training=False), None, answered=False)
    files = tables.new("test") if path.is_dir() or patterns.is_pattern(path) else [path]
    for questions in (part for file in files for part in reader.stream(file)):
        if with_choices and not reader.has_choices:
            raise no_choices(path)
        yield from questions


def read_unanswered(path: Path, data: VideoData, with_choices: bool) -> list[Question]:
    return list(stream_unanswered(path, data, with_choices))


def read_source(path: Path, data: VideoData, root: Path | None = None) -> Source:
    """Embedded media go into the cache at `root`."""
    reader = _Reader(tables := Tables(path, data, training=True), root)
    files, splits = tables.splits(), dict[str, list[Question]]()
    for split, file in ((split, file) for split, each in files.items() for file in each):
        for name, questions in reader.read(file, split, divided=split == "train").items():
            splits.setdefault(name, []).extend(questions)
    if "train" not in splits:
        raise UsageError(f"The column 'split' of {files['train'][0]} marks no row for training.")
    unwanted = ["test"] * (data.test == "none")
    return reader.source(files, {s: splits[s] for s in SPLITS if s in splits and s not in unwanted})


def read_new(path: Path, split: str, data: VideoData, root: Path | None = None) -> Source:
    """Read a table, or the `split` of a folder or of a divided table, as the test split."""
    reader = _Reader(tables := Tables(path, data, training=False), root)
    files, found = tables.new(split), dict[str, list[Question]]()
    for file in files:
        for name, questions in reader.read(file, "test", divided=True).items():
            found.setdefault(name, []).extend(questions)
    return reader.source({"scored": files}, {"test": pick_split(found, split, files[0])})
