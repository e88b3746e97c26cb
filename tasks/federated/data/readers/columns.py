"""Choosing a table's label, user and inputs, and checking what each column holds."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from raytrain.data import values
from raytrain.data.corrections import CorrectedError
from raytrain.data.header import column_name
from raytrain.data.kinds import SAMPLE, is_identifier, kind_of
from raytrain.data.loaded import Table
from raytrain.data.splits import likely_split
from raytrain.data.usage import some
from raytrain.data.values import MISSING, as_text
from raytrain.errors import UsageError, quote

from ...config import LabelledData
from .cells import Columns, name_of, vector_of
from .image_paths import REMEDY, ImageFinder, unpacked
from .images import can_open, is_image

LABELS = ("label", "gold_label", "class", "target", "category", "sentiment", "y")
USERS = ("user", "user_id", "client", "client_id")
TEXTS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text1", "text2"),
    ("text",),
    ("sentence",),
)
KNOWN = frozenset((*LABELS, *USERS, *(name for names in TEXTS for name in names)))
ROW_NAMES = ("id", "index", "idx", "unnamed_0", "index_level_0")
"""The last two are how pandas stores its index, in CSV and in Parquet."""
SPLIT_COLUMNS = ("split", "set", "subset", "usage", "partition", "dataset", "data_split")
SURVEYED = 200
"""Rows whose cells decide what a column holds."""
FEW_CLASSES = 10
"""So many labels, or categories, are plausible in a table of any length."""
MAX_CATEGORIES, SENTENCE = 1000, 5
"""Of a column that is guessed to hold categories, and the words of a usual cell of prose."""
_ID = re.compile(r"(.*_)?(id|uu?id|guid)|row(_n(o|um\w*))?")
_NAME = re.compile(r"(^|_)(id|image|img|file(name)?)(_|$)")
"""Of a column that may name images."""
_READ = ("numbers", "categories", "vectors", "text", "images")
_AS_TEXT = ("URLs", "markup", "dates", "file paths")
"""Kinds that can be read as text, and are more likely a mistake."""


@dataclass(frozen=True)
class Layout:
    label: str
    user: str | None
    inputs: list[str]
    text: bool
    left_out: list[str]
    """Columns that would be inputs, were they not named like labels."""
    images: bool = False
    columns: Columns | None = None
    """If the inputs are neither text nor images."""
    split: str | None = None
    """The column that tells each row's split."""
    warnings: list[str] = field(default_factory=list)


def required(table: Table, names: Sequence[str]) -> list[str]:
    """Return the keys of these columns, each of which the table must have.

    Without a header, 3 stands for column_3.
    """
    numbered = table.names[:1] == ["column_1"]
    names = [f"column_{name}" if numbered and name.isdecimal() else name for name in names]
    keys = table.match(names)
    return [keys.get(name) or table.require(name) for name in names]


def _filled(cell: Any) -> bool:
    return isinstance(cell, bytes | list | dict) or as_text(cell).lower() not in MISSING


def _sample(table: Table, column: str) -> list[Any]:
    """Return cells from all over the column, and none that is missing."""
    for step in (max(1, len(table.rows) // SURVEYED), 1):
        if cells := list(filter(_filled, (row.cells.get(column) for row in table.rows[::step]))):
            break
    return cells[: 2 * SURVEYED]


def _most(flags: Sequence[object]) -> bool:
    return 2 * sum(map(bool, flags)) > len(flags)


def _kind(cells: list[Any]) -> str:
    """Return one of `_READ`, `nothing`, or another of `kinds.Kind`."""
    if not cells:
        return "nothing"
    if _most([not isinstance(c, list | dict) and values.is_number(as_text(c)) for c in cells]):
        return "numbers"
    cells = list(map(unpacked, cells[:: max(1, len(cells) // 20)]))
    if _most([vector_of(cell) is not None for cell in cells]):
        return "vectors"
    if _most([isinstance(cell, bytes) and can_open(cell) for cell in cells]):
        return "images"
    if _most([isinstance(cell, list) and {*map(type, cell)} == {str} for cell in cells]):
        return "text"
    if all(
        isinstance(cell, bytes) and not re.search("[\0\ufffd]", as_text(cell)) for cell in cells
    ):
        return "text"  # some writers of Parquet do not mark text as such
    kind: str = kind_of(cells)
    if kind in ("file paths", "URLs") and _most([is_image(Path(as_text(c))) for c in cells]):
        return "images" if kind == "file paths" else "URLs of images"
    return "text" if kind == "numbers" else kind


def _are_found(table: Table, column: str, finder: ImageFinder) -> bool:
    cells = [row.cells.get(column) for row in table.rows[:20]]
    found = [finder.find(cell, table.path) for cell in cells]
    return any(not isinstance(each, str) for each in found)


def _by_stems(table: Table, names: list[str], finder: ImageFinder) -> str | None:
    """Return the column that names images without their suffix. A label may do so by chance."""
    rows = table.rows[:SURVEYED]
    found = [
        name
        for name in names
        if 2 * len({as_text(row.cells.get(name)) for row in rows}) > len(rows)
        and _are_found(table, name, finder)
    ]
    if len(found) > 1:
        raise UsageError(
            f"{table.path}: both {found[0]} and {found[1]} could name the images. Choose with "
            "data.inputs."
        )
    return found[0] if found else None


def image_column(table: Table, data: LabelledData, finder: ImageFinder) -> str:
    """Return the column of images in a table that is to be answered."""
    names = [*table.match(data.inputs).values()]
    names = names or [name for name in table.columns if name not in (*LABELS, data.label)]
    found = [name for name in names if _kind(_sample(table, name)) == "images"]
    if len(found) > 1 or not (column := found[0] if found else _by_stems(table, names, finder)):
        raise UsageError(f"{table.path} needs one column of images. {table.column_list()} {REMEDY}")
    return column


def _few_values(table: Table, column: str) -> bool:
    cells = [as_text(cell) for row in table.rows if _filled(cell := row.cells.get(column))]
    return len(set(cells)) <= max(FEW_CLASSES, min(MAX_CATEGORIES, len(cells) // 2))


def _is_prose(table: Table, column: str) -> bool:
    return median(len(as_text(cell).split()) for cell in _sample(table, column)) >= SENTENCE


def _names_rows(table: Table, column: str) -> bool:
    return is_identifier(column, (row.cells.get(column) for row in table.rows[:SAMPLE]))


def _revised(table: Table, kinds: dict[str, str], finder: ImageFinder) -> dict[str, str]:
    """Correct the kinds of columns that nobody named, by the columns beside them."""
    kinds = dict(kinds)
    for name, kind in kinds.items() if len(kinds) > 1 else ():
        if kind == "images" and not _are_found(table, name, finder):
            kinds[name] = "names of images that are not found"
        elif kind == "numbers":  # ticket numbers and the like, of which some have letters
            cells = list(map(as_text, _sample(table, name)))
            words = {cell for cell in cells if not values.is_number(cell)}
            kinds[name] = "codes" if len(words) > max(FEW_CLASSES, len(cells) // 10) else kind
    return kinds


def _are_categories(table: Table, kinds: dict[str, str]) -> bool:
    """Whether all inputs are single words that recur, and so no texts."""
    cells = (set(map(as_text, _sample(table, name))) for name in kinds)
    few = (
        2 * len(own) <= min(SURVEYED, len(table.rows)) and " " not in "".join(own) for own in cells
    )
    return {*kinds.values()} == {"text"} and all(few) and all(_few_values(table, n) for n in kinds)


def _guessed(table: Table, kinds: dict[str, str], warnings: list[str]) -> dict[str, str]:
    """Leave out the columns that are unlikely to be inputs, and tell why."""
    out = {
        name: "only names each row"
        for name, kind in kinds.items()
        if (kind == "text" or (kind == "numbers" and _ID.fullmatch(column_name(name))))
        and _names_rows(table, name)
    }
    rest = {name: kind for name, kind in kinds.items() if name not in out and kind != "nothing"}
    if set(rest.values()).intersection(_READ):
        out |= {
            name: f"holds {kind}"
            for name, kind in rest.items()
            if kind not in (*_READ, "markup", "URLs of images")
        }
    if "images" in rest.values():
        out |= {name: "is not an image" for name, kind in rest.items() if kind != "images"}
    rest = {name: kind for name, kind in rest.items() if name not in out}
    if len(rest) > 2 or set(rest.values()) - {"text", "markup"}:
        for name in (name for name, kind in rest.items() if kind == "text"):
            if not _few_values(table, name) and not _is_prose(table, name):
                out[name] = "has too many values for categories"
            elif len({as_text(row.cells.get(name)) for row in table.rows}) == 1:
                out[name] = "is the same in every row"
    if out and rest.keys() - out.keys():
        warnings.append(
            f"Not used as inputs: {some([f'{name}, which {why}' for name, why in out.items()])}. "
            "To use one, name it in data.inputs or data.categories, and to end this warning, in "
            "data.ignore."
        )
    return {name: kind for name, kind in rest.items() if name not in out}


def _doubts(table: Table, kinds: dict[str, str]) -> list[str]:
    """Warn of guessed inputs that are kept."""
    numbers = [name for name, kind in kinds.items() if kind == "numbers"]
    ids = [n for n in numbers if _ID.fullmatch(column_name(n)) or _names_rows(table, n)]
    return [
        f"Used as inputs, although they look like identifiers: {some(ids)}. Leave them out with "
        "data.ignore, or confirm them with data.inputs."
    ] * bool(ids and len(kinds) > 1)


def _refuse_unreadable(table: Table, kinds: dict[str, str]) -> None:
    for name, kind in kinds.items():
        if kind not in (*_READ, *_AS_TEXT, "nothing"):
            remedy = "raytrain fetches none: download them, and list their paths. " * (
                "URL" in kind
            )
            raise CorrectedError(
                f"{table.path}: {name} holds {kind}, such as {quote(_sample(table, name)[0])}, "
                f"which cannot be an input. {remedy}Choose others with data.inputs."
            )


def _inputs(
    table: Table, data: LabelledData, free: list[str], finder: ImageFinder, warnings: list[str]
) -> dict[str, str]:
    """Return the kind of each input. `free` are the columns that a guess may take."""
    names, categories = required(table, data.inputs), required(table, data.categories)
    plain, guessing = set(map(column_name, free)), not names
    known = next((each for each in TEXTS if set(each) <= plain), None)
    if guessing and known and not categories and not data.images:
        names = [table.find(name) or name for name in known]
    # Sorted, so that the order of a table's columns does not change the model.
    others = sorted(name for name in free if column_name(name) not in ROW_NAMES)
    chosen = names or required(table, sorted({*others, *categories}))
    kinds = {n: "categories" if n in categories else _kind(_sample(table, n)) for n in chosen}
    if guessing and names:
        kinds = {n: "text" if kind in ("numbers", "nothing") else kind for n, kind in kinds.items()}
    if not names:
        kinds = _guessed(table, _revised(table, kinds, finder), warnings)
        kinds = dict.fromkeys(kinds, "categories") if _are_categories(table, kinds) else kinds
        warnings += _doubts(table, kinds)
    lone_name = len(kinds) == 1 and _NAME.search(column_name(*kinds))
    if "images" not in kinds.values() and (data.images or not kinds or lone_name):
        if found := _by_stems(table, names or free, finder):
            warnings.clear()  # of this very column, as an identifier
            return {found: "images"}
        if data.images and data.path:
            raise UsageError(
                f"data.images: no column of {table.path} names images in {data.images}."
            )
    if not kinds:
        raise UsageError(
            f"{table.path} has no column of inputs beside its labels, users and identifiers. Name "
            f"them with data.inputs. {table.column_list()} Are they names of images? {REMEDY}"
        )
    _refuse_unreadable(table, kinds)
    for name, kind in ((name, kind) for name, kind in kinds.items() if kind in _AS_TEXT):
        told = f"{table.path}: {name} holds {kind}, such as {quote(_sample(table, name)[0])}"
        if guessing and kind == "file paths":
            raise CorrectedError(
                f"{told}, and only images can be read. To classify the paths themselves, set "
                f"data.inputs={name}."
            )
        if guessing or kind == "file paths":
            warnings.append(f"{told}, and is read as text. data.inputs chooses the inputs.")
        kinds[name] = "text"
    return kinds


def _columns(table: Table, kinds: dict[str, str], data: LabelledData) -> Columns:
    """Beside other inputs, text can only be categories."""
    texts = [name for name, kind in kinds.items() if kind == "text"]
    free = [name for name in texts if not _few_values(table, name)]
    if free := free + [name for name, kind in kinds.items() if kind == "images"]:
        raise UsageError(
            f"{table.path}: the inputs must be one column of images, one or two of text, or any "
            f"of numbers, categories and vectors. Choose with data.inputs=NAME,NAME, or leave out "
            f"some with data.ignore.\n  Text or images: {some(free)}\n"
            f"  Others: {some([name for name in kinds if name not in free]) or 'none'}"
        )
    vectors = {}
    for name in (name for name, kind in kinds.items() if kind == "vectors"):
        found = (vector_of(cell) for cell in _sample(table, name))
        vectors[name] = Counter(len(each) for each in found if each is not None).most_common()[0][0]
    categories = {name for name, kind in kinds.items() if kind in ("text", "categories")}
    return Columns([*kinds], categories, vectors, set(kinds) if data.missing == "fill" else ())


def _named_like_labels(table: Table, user: str | None) -> list[str]:
    names = set(map(column_name, table.columns))
    return [name for name in LABELS if name != user and name in names]


def _guess_label(table: Table, data: LabelledData, user: str | None) -> str:
    given = set(map(column_name, (*data.inputs, *data.categories, *data.ignore)))
    names = _named_like_labels(table, user) or table.columns[-1:] * (data.header is False)
    names = [name for name in names if name not in given] or names
    if len(names) > 1 and "x" in table.columns:  # y is a coordinate
        names = [name for name in names if name != "y"]
    columns = table.column_list()
    if not names:
        raise UsageError(
            f"{table.path} has no column named label. Name the one with the classes, like "
            f"data.label={table.columns[-1][:40]}. {columns}"
        )
    label = table.find(names[0]) or names[0]
    if len(names) > 1 and not data.inputs:
        raise UsageError(
            f"{table.path} has several columns named like labels: {', '.join(names)}. As an "
            f"input, one could give away another. Name the classes, like data.label={label}, or "
            "the inputs with data.inputs."
        )
    distinct = len({as_text(row.cells.get(label)) for row in table.rows})
    if distinct > max(FEW_CLASSES, len(table.rows) // 2):
        raise UsageError(
            f"{table.path}: {label!r} has {distinct:,} different values in {len(table.rows):,} "
            "rows, so it does not look like classes. Name the column that does with data.label, "
            f"or insist with data.label={label}. {columns}"
        )
    return label


def _check_names(table: Table, column: str, setting: str, given: bool) -> None:
    """Refuse a guessed label or user that is no plain name."""
    cells = [c[0] if isinstance(c, list) and len(c) == 1 else c for c in _sample(table, column)]
    odd = ("lists", "objects", "file paths", "dates")[: 4 if setting == "label" else 2]
    if not given and (kind := kind_of(cells)) in odd:
        raise CorrectedError(
            f"{table.path}: {column} holds {kind}, such as {quote(cells[0])}, and an example has "
            f"one {setting}. Name another column with data.{setting}, or insist with "
            f"data.{setting}={column}, which reads each whole cell as a name."
        )


def split_column(table: Table, data: LabelledData) -> str | None:
    """Return the column that tells each row's split, if there is one and it has no other use."""
    given = (data.label, data.user, *data.inputs, *data.categories, *data.ignore)
    for name in set(SPLIT_COLUMNS).intersection(table.keys) - set(map(column_name, given)):
        found = {name_of(row.cells.get(name)) for row in table.rows}
        if len(found) <= FEW_CLASSES and all(map(likely_split, found)):
            return name
    return None


def layout_of(table: Table, data: LabelledData, finder: ImageFinder) -> Layout:
    user = usual_user = table.find(*USERS, exact=bool(data.user))
    if data.user:
        user = None if data.user.lower() == "none" else required(table, [data.user])[0]
    label = required(table, [data.label])[0] if data.label else _guess_label(table, data, user)
    _check_names(table, label, "label", bool(data.label))
    if user:
        _check_names(table, user, "user", bool(data.user))
    if clash := {label, user}.intersection(required(table, (*data.inputs, *data.categories))):
        raise UsageError(
            f"data.inputs or data.categories names {clash.pop()!r}, which is the label or the user."
        )
    ignored = [] if data.inputs else required(table, data.ignore)
    kept = (
        label,
        "y" if "x" in table.columns else None,
        *ignored,
        *required(table, data.categories),
    )
    suspects = [name for name in _named_like_labels(table, user) if name not in kept]
    split = split_column(table, data)
    taken = {label, user, usual_user, split, *suspects, *ignored}
    signs = [n for n, key in zip(table.names, table.keys, strict=True) if n.strip("#") and not key]
    warnings = [f"To use the columns {some(signs)}, give them names with letters."] * bool(signs)
    kinds = _inputs(table, data, [n for n in table.columns if n not in taken], finder, warnings)
    text, images = [*kinds.values()] in (["text"], ["text"] * 2), [*kinds.values()] == ["images"]
    usual = text and tuple(map(column_name, kinds)) in TEXTS
    if text and len(kinds) > 1 and not usual and all(_few_values(table, n) for n in kinds):
        warnings.append(
            f"{' and '.join(kinds)} are read as a pair of texts. If they are categories, set "
            f"data.categories={','.join(kinds)}."
        )
    columns = None if text or images else _columns(table, kinds, data)
    left_out = [] if data.inputs or usual else suspects
    return Layout(label, user, [*kinds], text, left_out, images, columns, split, warnings)
