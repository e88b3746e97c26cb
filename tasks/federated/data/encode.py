"""Encoding examples as the arrays of the cache, with their classes and vocabulary."""

import hashlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytrain.data.text import mended
from raytrain.errors import UsageError, quote
from raytrain.storage import cache, disk
from raytrain.task import OnProgress

from ..config import LabelledData
from . import features, words
from .dataset import UNSEEN
from .readers.glove import read_vectors
from .readers.source import Part, Source, Texts
from .schema import FILE, Kind, Schema

VECTORS = "vectors.npy"
MAX_CLASSES = 10_000
CHUNK = 4096


def _by_value(name: str) -> tuple[float, str, str]:
    number = float(name) if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name) else np.inf
    return number, name.casefold(), name


def _classes(source: Source, train: Part) -> list[str]:
    found = set(train.labels)
    if len(found) < 2:
        raise UsageError(
            f"All {len(train):,} training examples have the label {quote(train.labels[0])}. "
            "A classifier needs two classes or more."
        )
    if len(found) > MAX_CLASSES:
        raise UsageError(
            f"The training examples have {len(found):,} different labels, over the limit of "
            f"{MAX_CLASSES:,}. In a table, name the column of classes with data.label."
        )
    return source.classes or sorted(found, key=_by_value)


def _mean_and_std(inputs: NDArray[Any]) -> tuple[list[float], list[float]]:
    """Return the mean and standard deviation along the last axis, which is 1 for a constant."""
    chunks = [
        inputs[start : start + CHUNK].reshape(-1, inputs.shape[-1])
        for start in range(0, len(inputs), CHUNK)
    ]
    count = sum(map(len, chunks))
    mean = np.sum([chunk.sum(0, np.float64) for chunk in chunks], 0) / count
    spread = np.sqrt(np.sum([np.square(chunk - mean).sum(0) for chunk in chunks], 0) / count)
    return mean.tolist(), np.where(spread > 1e-30, spread, 1).tolist()


def _with_words(
    schema: Schema, texts: Texts, data: LabelledData, folder: Path, progress: OnProgress
) -> Schema:
    counts = Counter(word for row in texts for text in row for word in words.split(text, data))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    if data.vectors is None:
        # Words that occur once stay unknown, so that the vector for unknown words is trained too.
        return replace(schema, words=[w for w in ranked[: data.vocabulary] if counts[w] > 1])
    vectors = read_vectors(data.vectors, {*counts, *words.MARKERS}, progress)
    known = [word for word in ranked if word in vectors]
    if not known:
        raise UsageError(f"{data.vectors} has a vector for none of the training words.")
    matrix = np.stack(
        [np.zeros_like(vectors[known[0]])] * words.FIRST + [vectors[w] for w in known]
    )
    for marker, row in words.MARKERS.items():
        matrix[row] = vectors.get(marker, 0)
    np.save(folder / VECTORS, matrix)
    return replace(schema, words=known, frozen_width=matrix.shape[1])


def number_texts(texts: Texts, schema: Schema, data: LabelledData) -> dict[str, NDArray[Any]]:
    """Return all `words` in one run, and as `inputs` where each text starts and ends in it."""
    ids = {word: number for number, word in enumerate(schema.words, words.FIRST)}
    run, edges = array("i"), array("q", [0])
    for text in (text for row in texts for text in row):
        # Words without a frozen vector are dropped. Where vectors are learned, they share one.
        kept = (word for word in words.split(text, data) if not schema.frozen_width or word in ids)
        run.extend([words.START, *(ids.get(word, words.UNKNOWN) for word in kept), words.END])
        edges.append(len(run))
    spans = np.stack([edges[:-1], edges[1:]], 1).reshape(len(texts), -1, 2)
    return {"words": np.array(run), "inputs": spans}


def write_split(part: Part, name: str, schema: Schema, data: LabelledData, folder: Path) -> None:
    inputs = part.inputs
    arrays = number_texts(inputs, schema, data) if isinstance(inputs, list) else {"inputs": inputs}
    numbers = {label: number for number, label in enumerate(schema.classes)}
    arrays["labels"] = np.array([numbers.get(label, UNSEEN) for label in part.labels], np.int64)
    if any(part.users):
        numbers = {user: number for number, user in enumerate(sorted(set(part.users)))}
        arrays["users"] = np.array([numbers[user] for user in part.users], np.int64)
    for kind, values in arrays.items():
        np.save(folder / f"{name}.{kind}.npy", np.ascontiguousarray(values))
    if name != "train":
        names = {"origin": list(map(mended, part.origins)), "label": part.labels}
        (folder / f"{name}.json").write_text(json.dumps(names))


def encode(
    source: Source,
    splits: Mapping[str, Part],
    data: LabelledData,
    folder: Path,
    progress: OnProgress,
) -> tuple[Schema, str]:
    """Write the splits, none of them empty. Returns their schema and a digest of all arrays."""
    train, classes = splits["train"].inputs, _classes(source, splits["train"])
    if isinstance(train, list):
        schema = Schema("text", [len(train[0])], classes, columns=source.columns)
        schema = _with_words(schema, train, data, folder, progress)
    else:
        cells, fitted = {name: np.asarray(part.inputs) for name, part in splits.items()}, None
        if source.columns and not all(map(features.are_plain, cells.values())):
            fitted = features.fit(source.columns, train)
            cells = {name: features.expand(each, fitted) for name, each in cells.items()}
            splits = {name: replace(part, inputs=cells[name]) for name, part in splits.items()}
        train, size = cells["train"], sum(each.nbytes for each in cells.values())
        disk.require_room(folder.parent, size, "The data's cache")
        shape, (mean, spread) = list(train.shape[1:]), _mean_and_std(train)
        kind: Kind = "images" if len(shape) == 3 else "numbers"
        schema = Schema(kind, shape, classes, mean, spread, source.columns, decimal=source.decimal)
        deep = kind == "images" and train.dtype != np.uint8
        schema = replace(schema, features=fitted, deep=deep or None)
    schema = replace(schema, unlabelled_row=source.unlabelled_row or None)
    for done, (name, part) in enumerate(splits.items()):
        progress("Encoding the splits", done, len(splits) if schema.kind == "text" else 0)
        write_split(part, name, schema, data, folder)
    (folder / FILE).write_bytes(schema.to_assets()[FILE])
    # The same numbers are the same data, whichever mark or columns they were written with.
    assets = replace(schema, decimal=None, unlabelled_row=None).to_assets()[FILE]
    arrays = {path.name: cache.file_digest(path) for path in sorted(folder.glob("*.npy"))}
    return schema, cache.digest(hashlib.sha256(assets).hexdigest(), arrays)
