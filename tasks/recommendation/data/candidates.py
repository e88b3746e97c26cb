"""Reading the negatives that a data set gives for its held-out rows, as NCF's folders do."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data.splits import SPLITS
from raytrain.data.summary import Summary
from raytrain.data.table import Batch
from raytrain.data.text import find_encoding, stream_lines
from raytrain.errors import UsageError, quote

from .columns import KeptColumns

Target = tuple[str, str | None]
"""A user and a held-out item. Without an item, it stands for all that the user has held out."""
_PAIR = re.compile(r"""\s*"?\(\s*'?([^,]+?)'?\s*,\s*'?([^)]+?)'?\s*\)"?""")
_ID = re.compile(r"""[^\s,;"'\[\]]+""")
_REMEDY = (
    "Each line needs `(user,item)`, or a user, and then the negatives. data.negatives=none does "
    "without them."
)


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Target, list[str]]]:
    for number, line in enumerate(stream_lines(path, encoding or find_encoding(path)), 1):
        pair = _PAIR.match(line)
        rest = line[pair.end() :] if pair else line
        cells = list(filter(None, map(str.strip, rest.split("\t"))))
        ids = cells if cells[2:] else _ID.findall(rest)  # between tabs, an id may have blanks
        if pair:
            yield number, (pair[1], pair[2]), ids
        elif ids:
            yield number, (ids[0], None), ids[1:]


def read_targets(path: Path, encoding: str | None) -> KeptColumns:
    """Return the held-out rows that a file of negatives names."""
    rows = [(number, *target) for number, target, _ in _lines(path, encoding)]
    if not rows or not all(item for _, _, item in rows):
        raise UsageError(f"{path} does not start each line with `(user,item)`, so it is no split.")
    lines, *ids = zip(*rows, strict=True)
    columns = [pa.chunked_array([each]) for each in ids]
    return KeptColumns(Batch(path, [], columns, np.array(lines)), ["user", "item"])


def read_negatives(
    files: Mapping[str, Path],
    encoding: str | None,
    ids: tuple[list[str], list[str]],
    rows: tuple[NDArray[Any], NDArray[Any], NDArray[Any]],
    summary: Summary,
    extend: bool,
) -> dict[str, NDArray[Any]]:
    """Return the catalogue's `negatives` and `given`, for the rows' users, items and parts.

    Items that are only negatives `extend` the items' ids, or else are left out.
    """
    (user_ids, item_ids), (user, item, part) = ids, rows
    numbers, known = dict(zip(item_ids, count())), len(item_ids)
    negatives, given = list[int](), np.zeros((len(user), 2), np.int64)
    for split, path in files.items():
        listed: dict[Target, list[int]] = {}
        for _, target, names in _lines(path, encoding):
            own = (numbers.setdefault(name, len(numbers)) for name in names)
            listed.setdefault(target, []).extend(n for n in own if extend or n < known)
        unused = set(listed)
        for row in np.flatnonzero(part == SPLITS.index(split)).tolist():
            who, what = user_ids[user[row]], item_ids[item[row]]
            if not listed.get(target := (who, what) if (who, what) in listed else (who, None)):
                raise UsageError(
                    f"{path} has no negatives for the user {quote(who)} and the {split} item "
                    f"{quote(what)}. {_REMEDY}"
                )
            given[row] = len(negatives), len(negatives) + len(listed[target])
            negatives += listed[target]
            unused.discard(target)
        if unused:
            summary.warnings.append(
                f"{path}: {len(unused):,} of its lists belong to no {split} row, and are not used."
            )
    if (new := list(numbers)[known:]) and extend:
        item_ids += new
        summary.notes.append(f"Added {len(new):,} items that occur only as negatives.")
    elif new:
        summary.warnings.append(f"Left out {len(new):,} negatives that the model does not know.")
    return {"negatives": np.array(negatives, np.int32), "given": given} if negatives else {}
