"""The row groups of some Parquet files: an index made from their footers, and reading one group."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.errors import UsageError, quote, suggest
from raytrain.storage import cache, download, paths, ranges, s3
from raytrain.storage.ranges import File

MAGIC = b"PAR1"
TAIL = 4096
"""Bytes that are read first, in the hope that they hold the footer."""
GAP = 8192
"""Columns that lie this close are fetched in one request."""
AT_ONCE = 256
"""Footers in memory while the index is made."""
SAMPLED = 32


@contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, MemoryError):
            raise
        reason = quote(str(error).strip().partition("\n")[0], 200)
        raise UsageError(f"{what} is damaged: {reason}. Restore it, or leave it out.") from None


def _fetch_footer(file: File) -> tuple[bytes, str]:
    """Return the end of a file, from its footer on, and its ETag."""
    tail, etag = ranges.read(file, max(0, file.size - TAIL), file.size) if file.size else (b"", "")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(MAGIC) or length > file.size:
        lfs = tail.startswith(b"version https://git-lfs")
        raise UsageError(
            f"{file.path} is a Git LFS pointer. `git lfs pull` fetches the data."
            if lfs
            else f"{file.path} is cut short, or is no Parquet file. Restore it, or leave it out."
        )
    if length > len(tail):
        tail = ranges.read(file, file.size - length, file.size - len(tail), etag)[0] + tail
    return tail[-length:], etag


def _parsed(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(MAGIC + footer))


def _build_index(files: Sequence[File], folder: Path) -> None:
    """Write the footers, a record for each file, and the rows and bytes of each row group."""
    records, groups, schemas = [], [], list[pa.Schema]()
    with ThreadPoolExecutor(16) as pool, (folder / "footers").open("wb") as footers:
        for start in range(0, len(files), AT_ONCE):
            some = files[start : start + AT_ONCE]
            for file, (footer, etag) in zip(some, pool.map(_fetch_footer, some), strict=True):
                with _decoding(f"The footer of {file.path}"):
                    metadata = _parsed(footer)
                    schema = metadata.schema.to_arrow_schema()
                if schema not in schemas:
                    schemas.append(schema)
                own = map(metadata.row_group, range(metadata.num_row_groups))
                sizes = [(each.num_rows, each.total_byte_size) for each in own]
                groups.append(np.array(sizes, np.int64).reshape(-1, 2))
                records.append(
                    {
                        "footer": [footers.tell(), footers.write(footer)],
                        "digest": hashlib.sha256(footer).hexdigest()[:16],
                        "schema": schemas.index(schema),
                        "groups": len(sizes),
                        "rows": metadata.num_rows,
                        "etag": etag,
                    }
                )
    (folder / "files.json").write_text(json.dumps(records))
    np.save(folder / "groups.npy", np.concatenate(groups))


@lru_cache(maxsize=64)
def _stored_footer(folder: Path, start: int, length: int) -> pq.FileMetaData:
    with (folder / "footers").open("rb") as file:
        file.seek(start)
        return _parsed(file.read(length))


class _Fetched(io.RawIOBase):
    """A file of which the parts that will be read have been fetched, in few requests."""

    def __init__(self, file: File, etag: str, spans: list[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start - merged[-1][1] <= GAP:
                merged[-1][1] = end
            else:
                merged.append([start, end])
        self._parts = {start: ranges.read(file, start, end, etag)[0] for start, end in merged}
        self._file, self._etag, self._at = file, etag, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        start, end = self._at, self.seek(size, io.SEEK_CUR)
        for first, part in self._parts.items():
            if first <= start and end <= first + len(part):
                return memoryview(part)[start - first : end - first]
        return ranges.read(self._file, start, end, self._etag)[0]  # old writers understate lengths


class RowGroups:
    """They are numbered through all files. The footers are read once on a machine."""

    def __init__(self, files: Sequence[Path], columns: Sequence[str] | None) -> None:
        self.files = [download.described(file) for file in files]
        key = s3.endpoint(), self.files
        self._index = cache.entry(
            paths.cache(), "shards", key, lambda at: _build_index(self.files, at)
        )
        self._records = json.loads((self._index / "files.json").read_bytes())
        self._firsts = np.cumsum([0, *(record["groups"] for record in self._records)])
        self.rows, self.encoded_bytes = np.load(self._index / "groups.npy").T
        self.schema, self.unused = self._common_schema(columns)
        self.digest = cache.digest([each["digest"] for each in self._records], self.schema.names)
        """Stays the same when the files are moved."""
        self._name = cache.digest(key, self.schema.names)

    def _footer(self, file: int) -> pq.FileMetaData:
        return _stored_footer(self._index, *self._records[file]["footer"])

    def _common_schema(self, columns: Sequence[str] | None) -> tuple[pa.Schema, list[str]]:
        """Return the chosen columns, in types that hold those of every file, and the others."""
        firsts: dict[int, int] = {}
        for number, record in enumerate(self._records):
            if record["rows"]:  # a file without rows may lack its types too
                firsts.setdefault(record["schema"], number)
        schemas = {
            self.files[number].path: self._footer(number).schema.to_arrow_schema()
            for number in firsts.values() or [0]
        }
        names = list(dict.fromkeys(name for each in schemas.values() for name in each.names))
        chosen = list(dict.fromkeys(columns or names))
        fields = [_common_field(name, schemas) for name in chosen]
        metadata = next(iter(schemas.values())).metadata
        return pa.schema(fields, metadata), [name for name in names if name not in chosen]

    def _locate(self, group: int) -> tuple[int, int]:
        file = int(np.searchsorted(self._firsts, group, side="right")) - 1
        return file, group - int(self._firsts[file])

    def name(self, group: int) -> str:
        """Return a key that no other rows have."""
        return f"{self._name}-{group}"

    def describe(self, group: int) -> str:
        file, number = self._locate(group)
        return f"Row group {number} of {self.files[file].path}"

    def _chunks(self, group: int) -> list[pq.ColumnChunkMetaData]:
        file, number = self._locate(group)
        found, names = self._footer(file).row_group(number), self.schema.names
        nested = tuple(f"{name}." for name in names)
        chunks = map(found.column, range(found.num_columns))
        return [
            c for c in chunks if c.path_in_schema in names or c.path_in_schema.startswith(nested)
        ]

    def read(self, group: int) -> pa.Table:
        (file, number), spans = self._locate(group), []
        for chunk in self._chunks(group):
            start = min(
                chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset
            )
            spans.append((start, start + chunk.total_compressed_size))
        fetched = _Fetched(self.files[file], self._records[file]["etag"], spans)
        with _decoding(self.describe(group)):
            reader = pq.ParquetFile(
                pa.PythonFile(fetched, "r"),
                metadata=self._footer(file),
                pre_buffer=False,
                page_checksum_verification=True,
            )
            table = reader.read_row_group(number, self.schema.names, use_threads=False)
            table.validate(full=True)
            if table.num_rows != self.rows[group]:
                raise ValueError(f"it has {table.num_rows} of its {self.rows[group]} rows")
            return table.select(self.schema.names).cast(self.schema.remove_metadata())

    def sorted_by(self) -> list[str]:
        """Name the columns that have one value in most row groups, and not the same in all."""
        large = np.flatnonzero(self.rows > 1)
        sample = large[:: max(1, len(large) // SAMPLED)].tolist()
        values: dict[str, list[object]] = {}
        for chunk in (chunk for group in sample for chunk in self._chunks(group)):
            known = chunk.statistics
            if known is not None and known.has_min_max and known.min_raw == known.max_raw:
                values.setdefault(chunk.path_in_schema, []).append(known.min_raw)
        return [k for k, seen in values.items() if len(seen) > len(sample) / 2 and len({*seen}) > 1]


def _common_field(name: str, schemas: dict[Path, pa.Schema]) -> pa.Field:
    for path, schema in schemas.items():
        if schema.names.count(name) > 1:
            raise UsageError(f"{path} has two columns {quote(name)}. Choose others with `columns`.")
        if name not in schema.names:
            other = next((each for each in schemas if name in schemas[each].names), None)
            raise UsageError(
                f"{path} has no column {quote(name)}{f', which {other} has' * bool(other)}."
                f"{suggest(name, schema.names)} Choose `columns` from: {', '.join(schema.names)}."
            )
    (first, common), *others = ((path, each.field(name)) for path, each in schemas.items())
    for path, field in others:
        try:
            both = [pa.schema([common]), pa.schema([field])]
            common = pa.unify_schemas(both, promote_options="permissive").field(0)
        except pa.ArrowException:
            raise UsageError(
                f"The column {quote(name)} is {common.type} in {first}, and {field.type} in "
                f"{path}. Write them alike, or leave it out with `columns`."
            ) from None
    return common
