"""The whole table as Arrow columns, which the stored code of release 0.1.0's tasks asks for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from raytrain.data.loaded import within_memory
from raytrain.data.table import Batch, TableReader
from raytrain.data.values import as_texts


@dataclass(frozen=True)
class Sheet(Batch):
    above: int = 0
    nested: Mapping[int, int] = field(default_factory=dict)


def read_sheet(
    path: Path, expected: Collection[str], header: bool | None = None, encoding: str | None = None
) -> Sheet:
    typed = [name + kind for name in expected for kind in ("", "_token", "_float")]
    reader = TableReader(path, typed, encoding, header, ("\t", "::", ",", ";", "|", " "))
    batches, tables = list(within_memory(reader.batches(), per_row=80)), []
    for batch in batches:
        batch.refuse_faults()
        own = batch.columns if batch.unit == "row" else map(as_texts, batch.columns)
        tables.append(pa.table({str(n): column for n, column in enumerate(own)}))
    columns = pa.concat_tables(tables, promote_options="default").columns
    lines = np.concatenate([batch.lines for batch in batches])
    return Sheet(path, batches[-1].names, columns, lines, reader.unit, above=reader.above)
