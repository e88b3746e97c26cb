"""Validating and converting a request or a table's row to the types of its fields."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain.data.kinds import embedded, literal
from raytrain.data.text import MAX_LINE
from raytrain.data.values import LARGEST, Mark, as_text, parse, storable
from raytrain.errors import UsageError, quote
from raytrain.task import Field

MAX_MEDIA = 1 << 30
"""Bytes in one value."""
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    "text": "text",
    "number": "a number",
    "integer": "a whole number",
    "boolean": "true or false",
    "bytes": "a file's bytes",
}
_ARROW = {
    "text": pa.large_string(),
    "number": pa.float64(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "bytes": pa.large_binary(),
}


class ArrayField(Field):
    """Numbers in lists of any depth, as a tensor holds them."""


def plain(value: Any) -> Any:
    """Turn an array, a tensor or a NumPy scalar into Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any, mark: Mark) -> float | None:
    number = parse(as_text(value), mark) if isinstance(value, str) else None
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError):
            number = float(value)
    return None if number is None or math.isnan(number) else number


def _integer(value: Any, mark: Mark) -> int | None:
    exact = None
    with suppress(ValueError):  # a float would round a long id
        exact = int(str(value))
    if exact is None and (number := _number(value, mark)) is not None and number.is_integer():
        exact = int(number)
    return exact if exact is not None and abs(exact) < 1 << 63 else None


def _one(field: Field, value: Any, mark: Mark) -> Any:
    value = plain(value)
    typed: Any = None
    if field.kind == "bytes":
        held = embedded(value)
        typed = bytes(held) if isinstance(held, bytes | bytearray | memoryview) else None
    elif isinstance(value, bytes) and field.kind == "text":
        with suppress(UnicodeDecodeError):  # some writers of Parquet do not mark text as such
            typed = value.decode()
    elif value is not None and not isinstance(value, list | tuple | dict):
        readers: dict[str, Callable[[], Any]] = {
            "text": lambda: storable(value) if isinstance(value, str) else as_text(value),
            "number": lambda: _number(value, mark),
            "integer": lambda: _integer(value, mark),
            "boolean": lambda: _TRUTH.get(as_text(value).lower()),
        }
        typed = readers[field.kind]()
    if typed is None:
        raise UsageError(f"{field.name} is {quote(value)}, not {_EXPECTED[field.kind]}.")
    if isinstance(typed, float) and abs(typed) > LARGEST:
        raise UsageError(f"{field.name} is {quote(value)}, not a number up to {LARGEST:g}.")
    limit, unit = (MAX_MEDIA, "bytes") if field.kind == "bytes" else (MAX_LINE, "characters")
    if isinstance(typed, str | bytes) and len(typed) > limit:
        raise UsageError(f"{field.name} is over the limit of {limit:,} {unit}.")
    return typed


def members(field: Field, value: Any) -> Sequence[Any]:
    """Return a list's values. A cell of text has it as JSON or Python, or with `|` between."""
    value = plain(value)
    if isinstance(value, str) and value.startswith("["):
        value = literal(value)
    if isinstance(value, str):
        return value.split("|")
    if not isinstance(value, list | tuple):
        raise UsageError(f"{field.name} is {quote(value)}, not a list.")
    return value


def _array(field: Field, value: Any) -> list[Any]:
    try:
        numbers = np.array([plain(each) for each in members(field, value)], np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(math.nan)
    if not (abs(numbers) <= LARGEST).all():
        raise UsageError(f"{field.name} is {quote(value)}, not an array of numbers.")
    return list(numbers.tolist())


def absent(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def checked(
    fields: Iterable[Field],
    record: Mapping[str, Any],
    mark: Mark = "point",
    *,
    blanks: bool = False,
) -> dict[str, Any]:
    """Return the fields' values, without those that are absent, or raise UsageError.

    An empty cell is absent. With `blanks`, it is a value where a text is required.
    """
    typed = {}
    for field in fields:
        value = record.get(field.name)
        if blanks and isinstance(value, str) and field == Field(field.name, "text"):
            typed[field.name] = _one(field, value, mark)
        elif absent(value):
            if field.required:
                raise UsageError(f"{field.name} is missing.")
        elif isinstance(field, ArrayField):
            typed[field.name] = _array(field, value)
        elif field.many:
            typed[field.name] = [_one(field, each, mark) for each in members(field, value)]
        else:
            typed[field.name] = _one(field, value, mark)
    return typed


def read_media(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            huge = os.fstat(file.fileno()).st_size > MAX_MEDIA
            data = b"" if huge else file.read(MAX_MEDIA + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if huge or len(data) > MAX_MEDIA:
        raise UsageError(f"{path} is larger than the limit of {MAX_MEDIA >> 20:,} MB.")
    return data


def with_files(fields: Iterable[Field], record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put its bytes in place of each `Path` that stands for media. Text is never taken for one."""

    def read(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(read, value))
        return read_media(value) if isinstance(value, Path) else value

    media = {each.name: read(record.get(each.name)) for each in fields if each.kind == "bytes"}
    return {**record, **media} if media else record


def fields_of(records: Iterable[Mapping[str, Any]]) -> list[Field]:
    """Tell fields from JSON values. What is mixed or nested counts as text."""
    types: dict[str, set[type]] = {}
    lists = set()
    for name, value in (item for record in records for item in record.items()):
        if isinstance(value, list | tuple):
            lists.add(name)
        each = value if isinstance(value, list | tuple) else [value]
        types.setdefault(name, set()).update(type(one) for one in each if one is not None)
    kinds: dict[frozenset[type], Any] = {
        frozenset([bool]): "boolean",
        frozenset([int]): "integer",
        frozenset([float]): "number",
        frozenset([int, float]): "number",
    }
    return [
        Field(name, kinds.get(frozenset(own), "text"), name in lists) for name, own in types.items()
    ]


def arrow_schema(fields: Iterable[Field]) -> pa.Schema:
    return pa.schema(
        (each.name, pa.list_(_ARROW[each.kind]) if each.many else _ARROW[each.kind])
        for each in fields
    )
