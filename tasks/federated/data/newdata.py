"""Caching other labelled examples for `raytrain evaluate`, with a run's own classes and words."""

import json
from dataclasses import replace
from pathlib import Path

from raytrain.data import unusable
from raytrain.data.splits import pick_split
from raytrain.errors import UsageError, listing, quote
from raytrain.storage import cache
from raytrain.task import Assets, NewData, OnProgress

from ..config import LabelledData
from ..prepare import SUMMARY, VERSION
from .encode import write_split
from .readers.folders import to_grey
from .readers.locate import locate
from .readers.source import Found, Part, Source
from .readers.table import gist
from .schema import FILE, Schema


def _read(found: Found, data: LabelledData, schema: Schema, progress: OnProgress) -> Source:
    square = schema.kind == "images" and schema.shape[0] == schema.shape[1]
    fitted = {"inputs": tuple(schema.columns), "user": "none", "test": 0.1}
    data = data.model_copy(update=fitted | ({"image_size": schema.shape[0]} if square else {}))
    source = found.read(data, progress)
    if schema.decimal == "comma" and source.decimal is None and data.decimal == "auto":
        return found.read(data.model_copy(update={"decimal": "comma"}), progress)
    return source


def _fitted(part: Part, source: Source, schema: Schema, path: Path) -> Part:
    """Return the examples in the model's form, and with its spelling of the labels."""
    inputs = part.inputs
    if not isinstance(inputs, list) and inputs.ndim == 4 and schema.kind == "images":
        inputs = to_grey(inputs) if schema.shape[2] == 1 else inputs.repeat(3 // inputs.shape[3], 3)
    part = replace(part, inputs=inputs)
    ours = f"{' × '.join(map(str, schema.shape))} {'texts' if schema.kind == 'text' else 'values'}"
    if part.form() != ours:
        raise UsageError(f"An example of {path} has {part.form()}, and the model takes {ours}.")
    if schema.kind == "numbers" and source.columns != schema.columns:
        raise UsageError(
            f"Only one of {path} and the training data names its columns, so the numbers cannot "
            "be matched. Give it the form of the training data."
        )
    spelled = {gist(name): name for name in schema.classes} | {c: c for c in schema.classes}
    labels = [spelled.get(label) or spelled.get(gist(label), label) for label in part.labels]
    return replace(part, labels=labels)


def _warnings(part: Part, source: Source, schema: Schema, path: Path) -> list[str]:
    warnings, known = list(source.warnings), set(schema.classes)
    unseen = [label for label in part.labels if label not in known]
    if len(unseen) == len(part):
        raise UsageError(
            f"No label of {path}, such as {quote(unseen[0])}, is one of the model's classes:"
            f"{listing(schema.classes)}"
        )
    if unseen:
        warnings.append(
            f"{len(unseen):,} examples have a label that the model does not know, such as "
            f"{quote(unseen[0])}. They count as wrong, and have no loss."
        )
    return warnings + unusable.skipped(source.problems, "examples")


def prepare_new(
    data: LabelledData, path: Path, split: str, assets: Assets, root: Path, progress: OnProgress
) -> NewData:
    found, schema = locate(path), Schema.from_assets(assets)

    def build(folder: Path) -> None:
        source = _read(found, data, schema, progress)
        part = pick_split(source.parts, split, path)
        if not len(part):
            raise UsageError(f"No example of {path} can be used.{listing(source.problems, 20)}")
        if source.problems and data.on_bad == "error":
            raise unusable.refusal(source.problems, "examples")
        part = _fitted(part, source, schema, path)
        told = {
            "examples": len(part),
            "skipped": source.unlabelled + len(source.problems),
            "notes": [f"Data: {source.name}."],
            "warnings": _warnings(part, source, schema, path),
        }
        write_split(part, "test", schema, data, folder)
        (folder / FILE).write_bytes(assets[FILE])
        (folder / SUMMARY).write_text(json.dumps(told))

    settings = data.model_dump(mode="json")
    key = (VERSION, cache.stamps(found.files), split, settings, assets[FILE].decode())
    folder = cache.entry(root, "federated-new", key, build)
    return NewData(folder, **json.loads((folder / SUMMARY).read_bytes()))
