"""Finding each split's tables of questions, and the tables that hold only their answers."""

import os
import re
from functools import cache
from itertools import chain
from pathlib import Path

from raytrain.data.files import Files, are_shards, find_splits, in_folder, matching
from raytrain.data.folders import entries, is_data_table, require_data, tables_among
from raytrain.data.header import column_name
from raytrain.data.splits import likely_split, pick_split
from raytrain.data.table import TableReader
from raytrain.errors import UsageError, quote
from raytrain.storage import patterns

from ..config import VideoData
from .columns import IDS, expected, names_of

TGIF_FILE = re.compile(r"(train|test|total)_(action|transition|frameqa|count)_question\..*", re.I)
_TABLE_FOLDER = re.compile(r"annotations?|questions?|answers?|qa|labels?|json|metadata", re.I)


def holds_tables(folder: Path) -> bool:
    """Whether its name says that it is a data set's folder of tables, beside that of its media."""
    return _TABLE_FOLDER.fullmatch(folder.name) is not None


def _split_of(file: Path) -> str:
    return likely_split(file.name) or likely_split(file.parent.name) or "train"


class Tables:
    """The tables at `path`. Their headers tell which have questions, and which have answers."""

    def __init__(self, path: Path, data: VideoData, training: bool) -> None:
        self.path, self.data, self.training = path, data, training
        self.unanswered: dict[Path, None] = {}
        """Tests whose answers are not published."""
        self._names = cache(self._read_names)
        self._beside = cache(lambda folder: tables_among(entries(folder)[0]))
        self._subset = ""

    def _read_names(self, file: Path) -> set[str]:
        try:
            batch = next(TableReader(file, expected(self.data), self.data.encoding).batches())
        except UsageError:  # which is reported if the file turns out to be needed
            return set()
        return {*map(column_name, batch.names)}

    def _has(self, file: Path, role: str) -> bool:
        return not self._names(file).isdisjoint(names_of(role, self.data))

    def _is_table(self, file: Path) -> bool:
        """A .txt file is far more often a read-me or a list of names."""
        if file.suffix.lower() == ".txt":
            return bool(likely_split(file.name)) and self._has(file, "question")
        return is_data_table(file)

    def _has_only_answers(self, file: Path) -> bool:
        keyed = not self._names(file).isdisjoint(IDS)
        return keyed and self._has(file, "answer") and not self._has(file, "question")

    def _is_extra(self, file: Path) -> bool:
        """Whether it has no questions, and lies beside the table that has those of its split."""
        if not self._names(file) or self._has(file, "question"):
            return False
        return any(
            _split_of(other) == _split_of(file)
            and not are_shards([file, other])
            and self._is_table(other)
            and self._has(other, "question")
            for other in self._beside(file.parent)
        )

    def _accept(self, file: Path) -> bool:
        if not self._is_table(file):
            return False
        if match := TGIF_FILE.fullmatch(file.name):
            return self._subset in ("", match[2].lower())
        named = self.data.train_files or self.data.test_files
        tested = self.training and not named and _split_of(file) == "test"
        if tested and self.data.test == "none":
            return False
        if len(self._beside(file.parent)) > 1 and self._is_extra(file):
            return False
        if tested and self._has(file, "question") and not self._is_answered(file):
            self.unanswered[file] = None
            return False
        return True

    def _is_answered(self, file: Path) -> bool:
        nested = "questions" in self._names(file)  # and their answers with them
        return nested or self._has(file, "answer") or bool(self.answers_for(file))

    def _folder(self) -> Path:
        """Return the folder of annotations or of questions, or else the data's own."""
        inner = sorted(filter(holds_tables, entries(self.path)[1]), key=lambda f: f.name.lower())
        own = [each for each in inner if each.name == "annotations"]
        folders = [*own, self.path, *inner] if inner else []
        found = [(folder, file) for folder in folders for file in in_folder(folder, self._is_table)]
        asking = (folder for folder, file in found if self._has(file, "question"))
        others = (folder for folder, file in found if not self._has_only_answers(file))
        return next(chain(asking, others), self.path)

    def _choose_subset(self, files: list[Path]) -> None:
        subset = self.data.subset
        found = dict.fromkeys(m[2].lower() for f in files if (m := TGIF_FILE.fullmatch(f.name)))
        if found and self.path.is_dir() and subset not in found and (subset or len(found) > 1):
            raise UsageError(
                f"{files[0].parent} has TGIF-QA's {', '.join(found)} questions. "
                f"Choose with data.subset, like data.subset={next(iter(found))}."
            )
        if subset and self.training and not any(subset in each.name.lower() for each in files):
            raise UsageError(
                f"data.subset={subset} is for TGIF-QA, and {self.path} has no such files."
            )
        self._subset = subset or ""

    def _find(self) -> Files:
        require_data(self.path)
        data = self.data if self.training else None
        if data and data.train_files:
            return find_splits(self.path, data, self._accept)
        folder = self._folder() if self.path.is_dir() else self.path
        files = (
            in_folder(folder, self._is_table)
            if folder.is_dir()
            else matching(folder, self._is_table)
        )
        self._choose_subset(files)
        return find_splits(folder, data, self._accept)

    def splits(self) -> Files:
        files = self._find()
        if self.data.test == "none":
            files.pop("test", None)
        return files

    def new(self, split: str) -> list[Path]:
        """Return the only table or shards, or else those of this split."""
        found = self._find()
        files = [file for each in found.values() for file in each]
        return files if len(files) == 1 else pick_split(found, split, self.path)

    def _named_answers(self) -> list[Path]:
        folder, files = patterns.folder_of(self.path), []
        for name in self.data.answer_files:
            places = (folder / name, Path(os.path.expanduser(name)).absolute())
            found = next(filter(None, (matching(each, is_data_table) for each in places)), [])
            if not found and self.training:
                raise UsageError(f"data.answer_files: {quote(name)} matches no data in {folder}.")
            files += found
        return files

    def answers_for(self, file: Path) -> list[Path]:
        """Return the tables with the answers to a table that has none."""
        named = self._named_answers()
        own = [each for each in named if _split_of(each) == _split_of(file)]
        if own or (named := [each for each in named if not likely_split(each.name)]):
            return own or named
        folders = [file.parent]
        if holds_tables(file.parent):
            folders += filter(holds_tables, entries(file.parent.parent)[1])
        near = (each for folder in dict.fromkeys(folders) for each in self._beside(folder))
        found = [each for each in near if self._is_table(each) and self._has_only_answers(each)]
        own = [each for each in found if _split_of(each) == _split_of(file)]
        own = own or [each for each in found if not likely_split(each.name)]
        if own[1:] and not are_shards(own):
            raise UsageError(
                f"Both {own[0].name} and {own[1].name} may have the answers to {file}. "
                "Choose with data.answer_files."
            )
        return own
