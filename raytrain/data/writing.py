"""Streaming predictions to JSON lines, JSON, CSV, TSV or Parquet."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any, TypeAlias

import pyarrow as pa

from raytrain.data.formulas import inert
from raytrain.data.records import arrow_schema, fields_of
from raytrain.data.text import mended
from raytrain.errors import RaytrainError
from raytrain.task import Field

Answers: TypeAlias = Iterable[Mapping[str, Any]]
NOTES = (Field("error", required=False), Field("warning", required=False))
ROWS = 16_384
"""In one row group of Parquet. The first group also shows the columns that are not declared."""


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _text(value: Any) -> str:
    return mended(value if isinstance(value, str) else _json(value))


def _json_lines(answers: Answers, declared: Sequence[Field], file: IO[bytes]) -> None:
    for answer in answers:
        file.write(f"{_text(answer)}\n".encode())


def _json_array(answers: Answers, declared: Sequence[Field], file: IO[bytes]) -> None:
    file.write(b"[")
    for number, answer in enumerate(answers):
        file.write(f"{',' if number else ''}\n{_text(answer)}".encode())
    file.write(b"\n]\n")


def _tabled(answers: Answers, declared: Sequence[Field]) -> tuple[list[Field], Iterator[Any]]:
    """Return the columns, and the answers in batches that have no others."""
    rest = iter(answers)
    batches = iter(lambda: list(islice(rest, ROWS)), [])
    first = next(batches, [])
    known = {each.name for each in (*declared, *NOTES)}
    found = fields_of({k: v for k, v in each.items() if k not in known} for each in first)
    known |= {each.name for each in found}

    def check(batch: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        if late := {key for answer in batch for key in answer} - known:
            raise RaytrainError(f"An answer has {min(late)!r}, which the task's `gives` lacks.")
        return batch

    return [*declared, *found, *NOTES], map(check, chain([first], batches))


def _delimited(sign: str, answers: Answers, declared: Sequence[Field], file: IO[bytes]) -> None:
    fields, batches = _tabled(answers, declared)
    names = [each.name for each in fields]
    for rows in chain([[{name: name for name in names}]], batches):
        text = io.StringIO()
        csv.writer(text, delimiter=sign).writerows(
            ["" if row.get(name) is None else inert(_text(row[name])) for name in names]
            for row in rows
        )
        file.write(text.getvalue().encode())


def _cell(field: Field, value: Any) -> Any:
    if value is None or field.kind != "text":
        return value
    return list(map(_text, value)) if field.many else _text(value)


def _parquet(answers: Answers, declared: Sequence[Field], file: IO[bytes]) -> None:
    import pyarrow.parquet as pq

    fields, batches = _tabled(answers, declared)
    schema = arrow_schema(fields)
    with pq.ParquetWriter(file, schema) as writer:
        for rows in batches:
            columns = [[_cell(each, row.get(each.name)) for row in rows] for each in fields]
            writer.write_table(pa.table(columns, schema=schema))


WRITERS: Mapping[str, Callable[[Answers, Sequence[Field], IO[bytes]], None]] = {
    "jsonl": _json_lines,
    "json": _json_array,
    "csv": partial(_delimited, ","),
    "tsv": partial(_delimited, "\t"),
    "parquet": _parquet,
}
