"""Reading the inputs of `raytrain predict`: images, a table, or lines of text."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytrain.data.folders import entries, is_table
from raytrain.data.header import column_name, names_in
from raytrain.data.loaded import read_table
from raytrain.data.structured import is_parquet, starts_with_records
from raytrain.data.text import mended, read_start, read_text, split_lines
from raytrain.errors import UsageError

from ..config import LabelledData
from .readers import folders, idx, sentiment140, table
from .readers.source import MAX_BYTES
from .schema import Schema


class Input(NamedTuple):
    place: str | None
    """In its file or folder. A request has none."""
    value: Any
    """Pixels, numbers or texts, or an image's file or bytes. A string says why there is none."""


def _image_files(folder: Path) -> Iterator[Path]:
    files, inner = entries(folder)
    yield from (file for file in files if file.suffix.lower() in folders.SUFFIXES)
    for each in inner:
        if not each.is_symlink():  # which could lead in a circle
            yield from _image_files(each)


def _idx_images(path: Path, schema: Schema) -> Iterator[Input]:
    images = idx.array(path, 3)[..., None]
    if list(images.shape[1:]) != schema.shape:
        theirs, ours = (" × ".join(map(str, shape)) for shape in (images.shape[1:], schema.shape))
        raise UsageError(f"{path} has images of {theirs} values, and the model takes {ours}.")
    return (Input(f"#{number}", image) for number, image in enumerate(images))


def pixels(image: Path | bytes, schema: Schema, data: LabelledData) -> NDArray[np.uint8] | str:
    """Return an image in the model's form, or else what is wrong."""
    height, width, channels = schema.shape
    decoded = folders.decode(image, (width, height), data.grey_range)
    return decoded if isinstance(decoded, str) or channels == 3 else folders.to_grey(decoded)


def _images(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    if path.is_dir():
        if not (files := list(_image_files(path))):
            raise UsageError(f"There are no images in {path}.")
        return (Input(mended(str(file.relative_to(path))), file) for file in files)
    if isinstance(image := pixels(path, schema, data), str):
        raise UsageError(f"{image}. This model takes an image, a folder of them or an idx file.")
    return iter([Input(mended(path.name), image)])


def _rows(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    text = schema.kind == "text"
    columns = schema.columns or ["text"] * text
    found = read_table(path, columns, data.encoding, lenient=True)
    if not columns and len(columns := found.columns) != schema.shape[0]:
        raise UsageError(
            f"{path} has {len(columns):,} columns, and the model takes {schema.shape[0]:,} "
            "numbers, in order, under a header."
        )
    if len(set(columns)) < len(
        columns
    ):  # trained when the last of two alike columns stood for both
        last = {column_name(key): key for key in found.columns}
        columns = [last.get(name, name) for name in columns]
    columns = table.required(found, columns)
    mark = None if text else table.decimal_mark(found, columns, data, schema.decimal) or "point"
    for row in found.rows:
        value = row.fault or table.inputs_of(row, columns, mark)
        yield Input(row.place, value if text or isinstance(value, str) else np.float32(value))


def _lines(path: Path, schema: Schema, data: LabelledData) -> Iterator[Input]:
    pairs = schema.shape[0] == 2
    text = read_text(path, MAX_BYTES, data.encoding).rstrip()
    for number, line in enumerate(split_lines(text, path), 1):
        texts = tuple(filter(None, map(str.strip, line.split("\t") if pairs else [line])))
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
    if schema.kind == "images":
        return _idx_images(path, schema) if idx.is_images(path) else _images(path, schema, data)
    if schema.kind == "text" and schema.shape[0] == 1 and sentiment140.matches(path):
        return (
            Input(f"line {number}", cells if isinstance(cells, str) else (cells[5],))
            for number, cells in sentiment140.rows(path, data.encoding)
        )
    if schema.kind == "numbers" or _has_header(path, schema, data.encoding):
        return _rows(path, schema, data)
    return _lines(path, schema, data)
