"""Release 0.1.0's ways to read data, on today's reader. Only `raytrain.moved` leads here."""

import csv
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytrain.data import delimited
from raytrain.data.files import find_splits
from raytrain.data.loaded import within_memory
from raytrain.data.table import Batch, TableReader
from raytrain.data.text import UNDECODABLE, find_encoding
from raytrain.data.typed import ArrowWriter, Record, mark_in, open_table
from raytrain.data.values import Mark, as_texts
from raytrain.errors import UsageError
from raytrain.task import Field

MAX_BYTES, MAX_COLUMNS, SAMPLE_LINES, BLOCK = 2 << 30, 1000, delimited.HEAD, delimited.BLOCK
SEPARATORS = ("\t", "::", ",", ";", "|", " ")
TABLE_SEPARATORS = "".join(delimited.SEPARATORS)
UNCLOSED = [f"{delimited.UNCLOSED_QUOTE}."]
Numbers: TypeAlias = NDArray[np.int64]
Block: TypeAlias = tuple[pa.ListArray, Numbers]
Splits: TypeAlias = Mapping[str, Sequence[Record]]


@dataclass(frozen=True)
class Sheet(Batch):
    above: int = 0
    nested: Mapping[int, int] = field(default_factory=dict)


def read_sheet(
    path: Path, expected: Collection[str], header: bool | None = None, encoding: str | None = None
) -> Sheet:
    typed = [name + kind for name in expected for kind in ("", "_token", "_float")]
    reader = TableReader(path, typed, encoding, header, SEPARATORS)
    batches, tables = list(within_memory(reader.batches(), per_row=80)), []
    for batch in batches:
        batch.refuse_faults()
        own = batch.columns if batch.unit == "row" else map(as_texts, batch.columns)
        tables.append(pa.table({str(n): column for n, column in enumerate(own)}))
    columns = pa.concat_tables(tables, promote_options="default").columns
    lines = np.concatenate([batch.lines for batch in batches])
    return Sheet(path, batches[-1].names, columns, lines, reader.unit, above=reader.above)


def split_cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _encoding_of(data: bytes, path: Path, legacy: Sequence[str]) -> str:
    with NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        try:
            return find_encoding(Path(file.name), legacy)
        except UsageError as error:
            raise UsageError(str(error).replace(file.name, str(path))) from None


def guess_encoding(head: bytes, path: Path) -> str:
    return _encoding_of(head, path, ()).replace("_", "-")


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    try:
        return data.decode(encoding or _encoding_of(data, path, ["cp1252"])).lstrip("\ufeff")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is {UNDECODABLE}") from None


def find_tables(path: Path) -> dict[str, Path]:
    found = find_splits(path)
    for split in (split for split, files in found.items() if files[1:]):
        raise UsageError(f"The {split} split of {path} has several files. Use `find_splits`.")
    return {split: files[0] for split, files in found.items()}


def mark_of(path: Path, fields: Sequence[Field], encoding: str | None) -> Mark:
    return mark_in(open_table(path, fields, encoding), fields)


def write_arrow(records: Iterable[Record], fields: Sequence[Field], file: Path) -> None:
    with closing(ArrowWriter(file, fields)) as writer:
        for record in records:
            writer.add(record, 0)
