"""Reading the inputs of `raytrain predict`: images, arrays, a table, or lines of text."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from raytrain.data.folders import is_table, walk
from raytrain.data.header import column_name, names_in
from raytrain.data.loaded import Table, stream_table
from raytrain.data.structured import is_parquet, starts_with_records
from raytrain.data.table import Row
from raytrain.data.text import checked_lines, mended, read_start
from raytrain.errors import UsageError

from ..config import LabelledData
from .readers import idx, images, leaf, npz, sentiment140, table
from .readers.cells import Columns, inputs_of, values_of
from .readers.columns import KNOWN, image_column, required
from .readers.image_paths import ImageFinder
from .schema import Schema


class Input(NamedTuple):
    place: str | None
    """In its file or folder. A request has none."""
    value: Any
    """Pixels, cells or texts, or an image's file or bytes. A string says why there is none."""


def as_trained(data: LabelledData, schema: Schema) -> LabelledData:
    """Return the settings that read new data in the model's form."""
    square = schema.kind == "images" and schema.shape[0] == schema.shape[1]
    fitted = {
        "path": None,
        "inputs": tuple(schema.columns) or data.inputs,
        "categories": tuple(columns_of(schema).categories),
        "user": "none",
        "test": 0.1,
        "grey_range": data.grey_range or images.FULL_RANGE,
        "image_bits": 16 if schema.deep else 8,
        "image_size": schema.shape[0] if square else data.image_size,
    }
    return data.model_copy(update=fitted)


def columns_of(schema: Schema) -> Columns:
    """A value may be missing only where the model has learned from such."""
    features = schema.features or []
    return Columns(
        schema.columns,
        dict.fromkeys(each.name for each in features if each.categories is not None),
        {each.name: each.length for each in features if each.length},
        {each.name for each in features if each.gaps},
    )


def _arrays(path: Path, places: list[str], inputs: Any, schema: Schema) -> Iterator[Input]:
    text = isinstance(inputs, list)
    shape = [len(inputs[0])] if text else list(inputs.shape[1:])
    if shape != schema.shape or text != (schema.kind == "text") or schema.features:
        theirs, ours = (" × ".join(map(str, each)) for each in (shape, schema.shape))
        raise UsageError(
            f"{path} has {'texts' if text else 'examples'} of {theirs} values, and the model "
            f"takes {ours}."
        )
    return map(Input, places, inputs)


def _leaf(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    examples = leaf.Examples.of(path, data.encoding)
    places = [f"{mended(user)} #{number}" for number, user in enumerate(examples.owners)]
    if not places:
        raise UsageError(f"{path} has no examples.")
    if schema.kind == "images" and examples.are_images():
        finder = ImageFinder(data)
        return map(Input, places, (finder.find(row, path) for row in examples.rows))
    inputs = leaf.part(path, examples, examples.are_characters()).inputs
    return _arrays(path, places, inputs, schema)


def pixels(image: Path | bytes, schema: Schema, data: LabelledData) -> NDArray[Any] | str:
    """Return an image in the model's form, or else what is wrong."""
    height, width, channels = schema.shape
    deep = bool(schema.deep) and channels == 1
    decoded = images.decode(image, (width, height), data.grey_range, deep)
    return decoded if isinstance(decoded, str) or channels == 3 or deep else images.to_grey(decoded)


def _table(
    path: Path, expected: list[str], schema: Schema, data: LabelledData
) -> tuple[Table, Iterator[Row]]:
    """Without a header, a row is as in training, or lacks the label, or has only the inputs."""
    found, rows = stream_table(path, expected, data.encoding, header=data.header is not False)
    if data.header is not False or not (own := schema.unlabelled_row):
        return found, rows
    if {*map(str, found.rows[0].cells.values())} >= {*schema.columns} != set():
        return stream_table(path, expected, data.encoding)
    inputs = [name for name in own if name in schema.columns]
    forms = {len(inputs): inputs, len(own): own, len(own) + 1: found.names}
    if not (names := forms.get(len(found.names))):
        raise UsageError(
            f"{path} has {len(found.names):,} columns. Give it the {len(own) + 1:,} of the "
            "training table, with or without the label."
        )

    def renamed(row: Row) -> Row:
        return row._replace(cells=dict(zip(names, row.cells.values(), strict=False)))

    return replace(found, names=names, rows=list(map(renamed, found.rows))), map(renamed, rows)


def _listed_images(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    (found, rows), finder = _table(path, [*KNOWN, *data.inputs], schema, data), ImageFinder(data)
    column = image_column(found, data, finder)
    for row in rows:
        yield Input(row.place, row.fault or finder.find(row.cells.get(column), path))


def _images(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    if path.is_dir():
        if not (files := list(filter(images.is_image, walk(path)))):
            raise UsageError(f"There are no images in {path}.")
        return (Input(mended(str(file.relative_to(path))), file) for file in files)
    if is_table(path) or is_parquet(path):
        return _listed_images(path, schema, data)
    if isinstance(image := pixels(path, schema, data), str):
        raise UsageError(
            f"{image}. This model takes an image, a folder or a table of them, or an idx or .npz "
            "file."
        )
    return iter([Input(mended(path.name), image)])


def _rows(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    text = schema.kind == "text"
    names = schema.columns or ["text"] * text
    expected = names
    found, rows = _table(path, expected, schema, data)
    if not names and len(names := found.columns) != schema.shape[0]:
        raise UsageError(
            f"{path} has {len(names):,} columns, and the model takes {schema.shape[0]:,} "
            "numbers, in order, under a header."
        )
    if len(set(names)) < len(names):  # trained when the last of two alike columns stood for both
        last = {column_name(key): key for key in found.columns}
        names = [last.get(name, name) for name in names]
    columns = columns_of(schema)._replace(names=names)
    numbers = [] if text else required(found, columns.numbers)
    searched = _table(path, expected, schema, data)[1] if numbers else None
    mark = table.decimal_mark(found, numbers, data, schema.decimal, searched) or "point"
    for row in table.with_keys(found, names, rows):
        if row.fault or not text:
            yield Input(row.place, row.fault or values_of(row.cells, columns, mark))
        elif data.tokens == "characters" and all(cells := [row.cells.get(n) for n in names]):
            yield Input(row.place, tuple(map(str, cells)))
        else:
            yield Input(row.place, inputs_of(row, names, None))


def _up_to_last(lines: Iterator[str], blanks: str | None) -> Iterator[str]:
    """Leave out the blank lines at a file's end."""
    waiting = 0
    for line in lines:
        if line.strip(blanks):
            yield from repeat("", waiting)
            yield line
        waiting = 0 if line.strip(blanks) else waiting + 1


def _lines(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    pairs, blanks = schema.shape[0] == 2, "\n" if data.tokens == "characters" else None
    for number, line in enumerate(_up_to_last(checked_lines(path, data.encoding), blanks), 1):
        texts = tuple(
            filter(None, (t.strip(blanks) for t in (line.split("\t") if pairs else [line])))
        )
        fault = "expected two texts with a tab between them" if pairs else "the line is empty"
        yield Input(f"line {number}", texts if len(texts) == schema.shape[0] else fault)


def _has_header(path: Path, schema: Schema, encoding: str | None) -> bool:
    """Tell a table from plain lines, where its name does not: `.txt`, or standard input."""
    if is_table(path) and ".txt" not in path.name.lower():
        return True
    start = read_start(path, 1 << 16, encoding).lstrip()
    names = names_in(start.partition("\n")[0])
    wanted = set(map(column_name, schema.columns or ["text"]))
    return is_parquet(path) or starts_with_records(start) or names >= wanted


def read(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    if not os.path.exists(path):
        raise UsageError(f"There is no file or folder {path}.")
    data = as_trained(data, schema)
    if npz.matches(path):
        part = npz.unlabelled(path, data)
        return _arrays(path, part.origins, part.inputs, schema)
    if path.is_file() and leaf.matches(path):
        return _leaf(path, schema, data)
    if schema.kind == "images" and idx.is_images(path):
        inputs = idx.array(path, 3)[..., None]
        return _arrays(path, [f"#{number}" for number in range(len(inputs))], inputs, schema)
    if schema.kind == "images":
        return _images(path, schema, data)
    if schema.kind == "text" and schema.shape[0] == 1 and sentiment140.matches(path):
        return (
            Input(f"line {number}", cells if isinstance(cells, str) else (cells[5],))
            for number, cells in sentiment140.rows(path, data.encoding)
        )
    if schema.kind == "numbers" or _has_header(path, schema, data.encoding):
        return _rows(path, schema, data)
    return _lines(path, schema, data)
