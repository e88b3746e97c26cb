"""The JSON of LEAF (Caldas et al. 2018), which lists each user's examples."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.data.folders import entries
from raytrain.data.structured import json_fault
from raytrain.data.text import read_start, read_text
from raytrain.data.values import as_text
from raytrain.errors import UsageError, quote

from ...config import LabelledData
from .source import (
    MAX_BYTES,
    Files,
    Found,
    Part,
    Source,
    by_split,
    found_in,
    join,
    named_splits,
    numbered,
    text_part,
)

POLARITY = {"0": "negative", "1": "positive", "4": "positive"}
"""LEAF writes a tweet's label as 0 or 1, and the EPISODE code as "0" or "4"."""
FEMNIST = (28, 28, 1)


def _users(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        users = json.loads(read_text(path, MAX_BYTES, encoding), strict=False)["user_data"]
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
            f"{path}: every x must be a text, a tweet's five fields, or equally many numbers. "
            f"The first is {quote(rows[0])}."
        )
    if numbers.shape[1] == np.prod(FEMNIST) and 0 <= numbers.min() <= numbers.max() <= 1:
        return (numbers * 255).round().astype(np.uint8).reshape(-1, *FEMNIST)
    return numbers


def _part(path: Path, encoding: str | None) -> Part:
    users = _users(path, encoding)
    rows = [row for own in users.values() for row in own["x"]]
    owners = [user for user, own in users.items() for _ in own["x"]]
    labels = [as_text(label) for own in users.values() for label in own["y"]]
    tweets = all(map(_is_tweet, rows))
    for user, label in zip(owners, labels, strict=True):
        if not label or (tweets and label not in POLARITY):
            expected = "0, 1 or 4" if tweets else "a label"
            raise UsageError(f"{path}, user {quote(user)}: y has {quote(label)}, not {expected}.")
    if tweets:
        return text_part(
            [(as_text(row[4]),) for row in rows], [POLARITY[y] for y in labels], owners
        )
    if all(isinstance(row, str) for row in rows):
        return text_part([(as_text(row),) for row in rows], labels, owners)
    return Part(_numbers(rows, path), labels, numbered(path, len(rows)), owners)


def _read(splits: Files, data: LabelledData) -> Source:
    parts = {
        split: join({file.name: _part(file, data.encoding) for file in files})
        for split, files in splits.items()
    }
    return Source("LEAF JSON", parts, files=splits)


def _leaf_files(files: list[Path]) -> list[Path]:
    start = re.compile(
        r'\s*(```\w*\s*)?\{\s*"(users|user_data|num_samples|hierarchies)"\s*:\s*[\[{]'
    )
    return [f for f in files if ".json" in f.name.lower() and start.match(read_start(f, 4096))]


def find(path: Path, files: list[Path], folders: list[Path]) -> Found | None:
    if ours := _leaf_files(files):
        splits = by_split(ours) or {"train": ours}
    else:  # as LEAF's own scripts leave it: several files in a folder for each split
        shards = {folder: _leaf_files(entries(folder)[0]) for folder in folders}
        named = named_splits([folder for folder, found in shards.items() if found])
        splits = {split: shards[folder] for split, folder in named.items()}
    return found_in(splits, _read)
