"""The table reader's typed formats: streaming JSON, Parquet and Arrow."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.delimited import BLOCK, Chunk
from raytrain.data.header import column_name
from raytrain.data.text import UNDECODABLE, mended, open_bytes, undecodable
from raytrain.errors import UsageError, quote
from raytrain.system.memory import free_memory

MAX_OBJECT = 1 << 30
"""Characters in one JSON object, which is parsed whole."""
PARSED = 16
"""Bytes of memory that a character of it may come to take."""
BATCH_BYTES, BATCH_ROWS = 1 << 23, 1 << 16
_TEXT = "BYTE_ARRAY"
_RECORDS = re.compile(r'\s*(```\w*\s*)?(\{\s*"|\[\s*(\{|\]\s*$))')
_GAP = re.compile(r"(?:[\s,\ufeff\0\x1a]+|```\w*)*")


class Record(NamedTuple):
    number: int
    """Its line. The members of an array count from -1 down."""
    size: int
    value: Any
    fault: str | None = None


def is_parquet(path: Path) -> bool:
    with open_bytes(path) as file:
        return file.read(4) == b"PAR1"


def is_arrow(path: Path) -> bool:
    """Whether it is a Feather file, or a stream as Hugging Face's `save_to_disk` writes."""
    with open_bytes(path) as file:
        return file.read(6).startswith((b"ARROW1", b"\xff\xff\xff\xff"))


def starts_with_records(text: str) -> bool:
    """Whether a JSON object, or an array of them, comes first."""
    return _RECORDS.match(text) is not None


def is_json(text: str, path: Path) -> bool:
    """Tell from a file's start. One that is named as JSON is taken for it even if it is broken."""
    named = re.search(r"\.(nd)?json", path.name.lower())
    return starts_with_records(text) or bool(named and re.match(r"\s*[\[{/]", text))


def json_fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg}."
    return "nested too deeply, or a huge number."


def json_values(file: IO[str], path: Path) -> Iterator[Record]:
    """Stream the members of an array, or one value after another."""
    decode, text, at, line = json.JSONDecoder(strict=False).raw_decode, "", 0, 1
    array, number, ended, damaged = False, 0, False, False
    while True:
        start = gap.end() if (gap := _GAP.match(text, at)) else at
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if array else "[") and number <= 0:
            array, at = not array, at + 1
            continue
        try:
            (value, end), fault = decode(text, at), None
            cut = end == len(text)
        except (ValueError, RecursionError) as error:
            value, fault, end = None, json_fault(error), text.find("\n", at) + 1 or len(text)
            wrong = getattr(error, "pos", at)
            cut = max(wrong + 16, end) >= len(text) or "Unterminated" in fault
        if cut and not ended:  # the value, or its fault, may be due to where the text stops
            have = len(text) - at
            limit = min(MAX_OBJECT, free_memory() // PARSED) if have > BLOCK else BLOCK
            if have > limit:
                raise UsageError(
                    f"{path}, line {line}: an object of over {limit >> 20:,} MB, which is the "
                    "limit here. Use JSON lines."
                )
            more = file.read(max(BLOCK, min(have, limit - have)))
            text, at, ended = text[at:] + more, 0, not more
            damaged = undecodable(text)
            continue
        if at == len(text) and not array:
            return
        number = number - 1 if array else line
        if fault and (array or text.startswith("{\n", at)):  # no next line starts a record
            line += text.count("\n", at, wrong)
            raise UsageError(f"{path}, line {line}{f', record {-number}' * array}: {fault}")
        if not fault and damaged and undecodable(text[at:end]):
            value, fault = decode(mended(text[at:end]))[0], UNDECODABLE
        yield Record(number, end - at, value, fault)
        line, at = line + text.count("\n", at, end), end


def unwrapped(values: Iterator[Record], path: Path, expected: Collection[str]) -> Iterator[Record]:
    """Put the records that a file's only object wraps in its place, unless it is itself one.

    They are its one list, or else all its values, each with its `key`.
    """
    top = list(islice(values, 2))
    one = len(top) == 1 and top[0].number > 0 and not top[0].fault and top[0].value
    if isinstance(one, dict) and not re.search(r"\.(jsonl|ndjson)", path.name.lower()):
        lists = [v for v in one.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1:
            keys = [key for key, each in one.items() if each is not lists[0]], lists[0][0]
            outer, inner = (len({*map(column_name, each)}.intersection(expected)) for each in keys)
            if outer <= inner:
                size = top[0].size // len(lists[0])
                return (Record(-n, size, each) for n, each in enumerate(lists[0], 1))
        if one and all(isinstance(each, dict) for each in one.values()):
            keys = list(islice(one, 100)), next(iter(one.values()))
            outer, inner = (len({*map(column_name, each)}.intersection(expected)) for each in keys)
            if outer < inner:
                size, keyed = top[0].size // len(one), enumerate(one.items(), 1)
                return (Record(-n, size, {"key": key, **each}) for n, (key, each) in keyed)
    return chain(top, values)


def _json_column(values: list[Any]) -> pa.Array:
    """Values of one plain type make a column of it. All others are kept as JSON."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 and not kinds & {list, dict}:
        with suppress(OverflowError, UnicodeError):
            return pa.array(values)
    return pa.array([json.dumps(each) for each in values], pa.json_())


def json_chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    """A key that first appears in a later chunk is a further column from there on."""
    names: dict[str, None] = {}
    rest = iter(records)
    while True:
        rows, numbers, faults, total = list[Any](), [], {}, 0
        for number, size, value, fault in rest:
            if value is not None and not isinstance(value, dict):
                value, fault = None, f"expected an object, and found {quote(value)}."
            if fault:
                faults[len(rows)] = fault
            rows.append(value or {})
            numbers.append(abs(number))
            names.update(rows[-1])
            total += size
            if total > BATCH_BYTES or len(rows) * max(16, len(names)) > 16 * BATCH_ROWS:
                break
        if not rows:
            return
        yield [*names], [_json_column([r.get(n) for r in rows]) for n in names], numbers, faults


@contextmanager
def reading_parquet(path: Path, form: str = "Parquet") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UsageError(f"{path} has rows that are too large for the memory.") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path} is a damaged {form} file: {error}") from None


def arrow_chunks(path: Path) -> Iterator[Chunk]:
    with reading_parquet(path, "Arrow"), pa.memory_map(str(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source)
        done = 0
        for whole in batches:
            whole.validate(full=True)
            size = max(1, min(BATCH_ROWS, BATCH_BYTES * len(whole) // max(1, whole.nbytes)))
            for batch in (whole.slice(start, size) for start in range(0, len(whole), size)):
                numbers = np.arange(done + 1, (done := done + len(batch)) + 1)
                yield batch.schema.names, batch.columns, numbers, {}


def _text_bytes(array: pa.Array, longest: bool) -> int:
    """Return what an array's dictionaries expand to, or the bytes of their `longest` values."""
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        lengths = pc.binary_length(array.dictionary)
        return int(
            (pc.max(lengths) if longest else pc.sum(lengths.take(array.indices))).as_py() or 0
        )
    if longest and (pa.types.is_string(array.type) or pa.types.is_binary(array.type)):
        return int(array.nbytes)
    if pa.types.is_struct(array.type):
        return sum(_text_bytes(each, longest) for each in array.flatten())
    return _text_bytes(array.values, longest) if pa.types.is_nested(array.type) else 0


def _require_room(path: Path, size: int) -> None:
    if size > 4 * BATCH_BYTES and 3 * size > (free := free_memory()):
        raise UsageError(
            f"{path} is too large: a few of its rows unpack to {size / 2**30:,.1f} GB, over a "
            f"third of the {free / 2**30:,.1f} GB of free memory."
        )


def _batch_size(path: Path, probe: Any, index: int) -> int:
    """Dictionaries and runs let a tiny file expand without bound. `probe` leaves them packed."""
    group, schema = probe.metadata.row_group(index), probe.schema
    counts = [(schema.column(n), group.column(n).num_values) for n in range(group.num_columns)]
    plain = group.total_byte_size + sum(max(8, leaf.length) * count for leaf, count in counts)
    _require_room(path, each := plain // max(1, group.num_rows))
    longest = sum(_text_bytes(c, True) for c in next(probe.iter_batches(1, [index]), []))
    size = max(1, min(BATCH_ROWS, 4 * BATCH_BYTES // max(1, each + longest)))
    lists = (n for leaf, n in counts if leaf.max_repetition_level and leaf.physical_type == _TEXT)
    if longest * sum(lists) > 1 << 30:  # one row's list could repeat the longest
        for batch in probe.iter_batches(size, [index], use_threads=False):
            _require_room(path, sum(_text_bytes(column, False) for column in batch))
    return size


def _packed_texts(file: Any) -> list[str]:
    """Arrow cannot read text that is in a delta encoding as a dictionary."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = (group.column(n) for group in groups for n in range(group.num_columns))
    delta = {each.path_in_schema for each in chunks if "DELTA" in "".join(each.encodings)}
    return [
        each.path for each in file.schema if each.physical_type == _TEXT and each.path not in delta
    ]


def parquet_chunks(path: Path) -> Iterator[Chunk]:
    import pyarrow.parquet as pq

    with reading_parquet(path), pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        texts = _packed_texts(file)
        probe = pq.ParquetFile(path, read_dictionary=texts, buffer_size=1 << 20, pre_buffer=False)
        done = 0
        for index in range(file.num_row_groups):
            size = _batch_size(path, probe, index)
            for batch in file.iter_batches(size, [index], use_threads=False):
                batch.validate(full=True)
                numbers = np.arange(done + 1, (done := done + len(batch)) + 1)
                yield batch.schema.names, batch.columns, numbers, {}
