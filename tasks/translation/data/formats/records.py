"""JSON lines, JSON and Parquet: flat, or with the languages in one object, as Hugging Face has."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain.data.formats import json_fault, reading_parquet
from raytrain.data.lines import stream_lines
from raytrain.data.tables import as_text, read_table
from raytrain.errors import UsageError, quote

from ...config import ParallelData
from .part import Pair, Part, languages_of, require_sides

Records = Generator[tuple[int, Mapping[str, Any]]]
LOOKED_AT = 100


def _flat(record: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = [value for value in record.values() if isinstance(value, dict)]
    if not inner:
        return record
    outer = {key: value for key, value in record.items() if not isinstance(value, dict)}
    return {key: value for each in (*inner, outer) for key, value in each.items()}


def _json_lines(path: Path, encoding: str | None) -> Records:
    decoder = json.JSONDecoder(strict=False)
    for number, line in enumerate(stream_lines(path, encoding), 1):
        if not (line := line.strip().removesuffix(",")):
            continue
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {json_fault(error)}") from None
        if not isinstance(record, dict):
            raise UsageError(f"{path}, line {number}: expected an object, not {quote(record)}.")
        yield number, record


def _parquet(path: Path) -> Records:
    import pyarrow.parquet as pq

    number = 0
    with reading_parquet(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(4096):
            yield from enumerate(batch.to_pylist(), number + 1)
            number += len(batch)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str) else as_text(value)


def _part(path: Path, records: Callable[[], Records], data: ParallelData, unit: str) -> Part:
    with closing(records()) as stream:
        first = [_flat(record) for _, record in islice(stream, LOOKED_AT)]
    if not first:
        raise UsageError(f"{path} has no rows.")
    sides = require_sides(list({key: None for each in first for key in each}), data, path)

    def pairs() -> Iterator[Pair]:
        for number, record in records():
            flat = _flat(record)
            one, other = flat.get(sides[0]), flat.get(sides[1])
            nested = isinstance(one, list | dict) or isinstance(other, list | dict)
            if nested or any(map(as_text, flat.values())):
                yield Pair(number, _text(one), _text(other), "a list, not text" if nested else "")

    return Part([path], languages_of(sides, data), pairs, f"{sides[0]} and {sides[1]}", unit)


def parquet(path: Path, data: ParallelData) -> Part:
    return _part(path, lambda: _parquet(path), data, "row")


def _has_a_pair_a_line(path: Path, encoding: str | None) -> bool:
    with closing(_json_lines(path, encoding)) as stream, suppress(UsageError):
        values = next(stream, (0, {}))[1].values()
        return not any(isinstance(v, list) and v and isinstance(v[0], dict) for v in values)
    return False


def json_records(path: Path, data: ParallelData) -> Part:
    """One object a line streams. Any other JSON is read whole, within the limit on tables."""
    if _has_a_pair_a_line(path, data.encoding):
        return _part(path, lambda: _json_lines(path, data.encoding), data, "line")
    rows = read_table(path, (), data.encoding).rows
    return _part(path, lambda: ((n, row.cells) for n, row in enumerate(rows, 1)), data, "record")
