"""The JSON of LEAF (Caldas et al. 2018), which lists each user's examples."""

import json
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from raytrain.data.folders import entries
from raytrain.data.kinds import kind_of
from raytrain.data.splits import is_held_out, likely_split
from raytrain.data.structured import json_fault
from raytrain.data.text import read_start, read_text
from raytrain.data.values import as_text, storable
from raytrain.errors import UsageError, quote
from raytrain.task import OnProgress

from ...config import LabelledData
from .image_paths import REMEDY, ImageFinder
from .images import decoded, is_image, undecoded
from .source import (
    Files,
    Found,
    Part,
    Source,
    found_in,
    join,
    named_splits,
    numbered,
    room,
    sorted_into_splits,
    text_part,
)

POLARITY = {"0": "negative", "1": "positive", "4": "positive"}
"""LEAF writes a tweet's label as 0 or 1, and the EPISODE code as "0" or "4"."""
FEMNIST = (28, 28, 1)


def _users(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        users = json.loads(read_text(path, room(8), encoding), strict=False)["user_data"]
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise UsageError(f"{path}, {where}: {json_fault(error)}") from None
    except (KeyError, TypeError, ValueError, RecursionError):
        users = None
    if not isinstance(users, dict):
        raise UsageError(f"{path} is not LEAF JSON: it has no object named user_data.")
    for user, own in users.items():
        lists = [own.get(key) for key in "xy"] if isinstance(own, dict) else [None]
        if not all(isinstance(each, list) for each in lists) or len(own["x"]) != len(own["y"]):
            raise UsageError(f"{path}, user {quote(user)}: x and y must be lists of one length.")
    return dict(sorted(users.items()))


def _is_tweet(row: object) -> bool:
    return isinstance(row, list) and len(row) in (5, 6) and isinstance(row[4], str)


def _numbers(rows: list[Any], path: Path) -> Any:
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(rows, np.float32)
    except (ValueError, TypeError, OverflowError):
        numbers = np.empty(0, np.float32)
    if numbers.ndim != 2 or not numbers.size or not np.isfinite(numbers).all():
        raise UsageError(
            f"{path}: every x must be a text, a tweet's five fields, an image's name, or equally "
            f"many numbers. The first is {quote(rows[0])}."
        )
    if numbers.shape[1] == np.prod(FEMNIST) and 0 <= numbers.min() <= numbers.max() <= 1:
        return (numbers * 255).round().astype(np.uint8).reshape(-1, *FEMNIST)
    return numbers


class Examples(NamedTuple):
    rows: list[Any]
    labels: list[Any]
    owners: list[str]

    @classmethod
    def of(cls, path: Path, encoding: str | None) -> "Examples":
        users = _users(path, encoding)
        rows, labels = ([each for own in users.values() for each in own[key]] for key in "xy")
        return cls(rows, labels, [user for user, own in users.items() for _ in own["x"]])

    def are_images(self) -> bool:
        """CelebA's x are the names of files."""
        names = all(isinstance(row, str) for row in self.rows) and bool(self.rows)
        return names and kind_of(self.rows) == "file paths" and is_image(Path(self.rows[0]))

    def are_characters(self) -> bool:
        """Shakespeare's y is the character after its x, so it is a blank or ends the next x."""
        pairs = list(zip(self.rows, self.labels, strict=True))
        if not all(isinstance(x, str) and isinstance(y, str) and len(y) == 1 for x, y in pairs):
            return False
        slides = (len(x) > 2 and x[1:] + y == then for (x, y), (then, _) in pairwise(pairs))
        return " " in self.labels or any(slides)


def part(path: Path, examples: Examples, characters: bool) -> Part:
    rows, labels, owners = examples
    if characters and all(isinstance(each, str) and each for each in (*rows, *labels)):
        return text_part([(storable(row),) for row in rows], list(map(storable, labels)), owners)
    tweets = all(map(_is_tweet, rows))
    for user, y in zip(owners, labels, strict=True):
        if not as_text(y) or isinstance(y, dict) or (tweets and as_text(y) not in POLARITY):
            expected = "0, 1 or 4" if tweets else "a label"
            raise UsageError(f"{path}, user {quote(user)}: y has {quote(y)}, not {expected}.")
    labels = list(map(as_text, labels))
    if tweets:
        return text_part(
            [(as_text(row[4]),) for row in rows], [POLARITY[y] for y in labels], owners
        )
    if all(isinstance(row, str) for row in rows):
        if (kind := kind_of(rows)) in ("file paths", "bytes"):
            raise UsageError(
                f"{path}: x holds {kind}, such as {quote(rows[0])}. It must be text, numbers or "
                "the names of images."
            )
        return text_part([(as_text(row),) for row in rows], labels, owners)
    return Part(_numbers(rows, path), labels, numbered(path, len(rows)), owners)


def _images(path: Path, examples: Examples, finder: ImageFinder, problems: list[str]) -> Part:
    found = [finder.find(row, path) for row in examples.rows]
    labels = list(map(as_text, examples.labels))
    good = []
    for row, (image, user) in enumerate(zip(found, examples.owners, strict=True)):
        if isinstance(image, str) or not labels[row]:
            problem = image if isinstance(image, str) else "y is empty"
            problems.append(f"{path}, user {quote(user)}: {problem}")
        else:
            good.append(row)
    return Part(undecoded(found), labels, list(map(as_text, examples.rows)), examples.owners).take(
        good
    )


def read(splits: Files, data: LabelledData, progress: OnProgress) -> Source:
    """The first file settles what the examples are."""
    finder, problems, parts = ImageFinder(data), list[str](), dict[str, Part]()
    images = characters = None
    for split, files in splits.items():
        own = {}
        for file in files:
            examples = Examples.of(file, data.encoding)
            if images is None:
                images = examples.are_images()
                characters = examples.are_characters()
            own[str(file)] = (
                _images(file, examples, finder, problems)
                if images
                else part(file, examples, bool(characters))
            )
        parts[split] = join(own)
    source = Source("LEAF JSON", parts, problems=problems, characters=bool(characters))
    if images:
        return decoded(replace(source, hint=REMEDY, media=[*finder.found]), data, progress)
    return source


def matches(path: Path) -> bool:
    start = r'\s*(```\w*\s*)?\{\s*"(users|user_data|num_samples|hierarchies)"\s*:\s*[\[{]'
    return ".json" in path.name.lower() and bool(re.match(start, read_start(path, 4096)))


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    if ours := list(filter(matches, files)):
        if len(ours) == 1 or not any(is_held_out(f.name) or likely_split(f.name) for f in ours):
            return found_in({"train": ours}, read)
        return found_in(sorted_into_splits(ours, path), read)
    # As LEAF's own scripts leave it: several files in a folder for each split.
    shards = {folder: list(filter(matches, entries(folder)[0])) for folder in folders}
    named = named_splits([folder for folder, found in shards.items() if found])
    return found_in({split: shards[each] for split, each in named.items()}, read) if named else None
