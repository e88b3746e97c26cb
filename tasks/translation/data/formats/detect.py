"""Telling a file's format from its contents, and refusing by name those that are not read."""

import re
from pathlib import Path
from typing import Literal

from raytrain.data.text import read_start
from raytrain.errors import UsageError

from ...config import ParallelData
from .part import Part
from .segments import has_segments
from .table import table
from .tmx import tmx
from .wmt import wmt

_CONVERTERS = {"XLIFF": "xliff2po and po2tmx", "PO": "po2tmx"}


def format_of(path: Path) -> Literal["TMX", "WMT", "XLIFF", "PO", "segments", "XML", "text"]:
    start = read_start(path, 1 << 16)
    root = re.match(r"(?:\s*(?:<!--.*?-->|<[?!][^>]*>))*+\s*<(?:\w+:)?(\w+)", start, re.S)
    tag = root[1].lower() if root else ""
    if tag in ("tmx", "xliff"):
        return "TMX" if tag == "tmx" else "XLIFF"
    if tag == "dataset" and "<src" in start:
        return "WMT"
    if re.match(r"\s*<(\?xml|!DOCTYPE|!--)", start) and re.search(r"<tuv?\b", start):
        return "TMX"
    if has_segments(path, start):
        return "segments"
    if re.match(r"\s*<(\?xml|!DOCTYPE|!--)", start):
        return "XML"
    is_po = all(re.search(rf'^msg{key} +"', start, re.M) for key in ("id", r"str(\[0\])?"))
    return "PO" if is_po else "text"


def refuse_unread(path: Path) -> None:
    if (form := format_of(path)) in _CONVERTERS:
        raise UsageError(
            f"{path}: {form} is not read. Export it as TMX or CSV, as the Translate Toolkit's "
            f"{_CONVERTERS[form]} can."
        )


def open_table(path: Path, data: ParallelData) -> Part:
    """Open a file that has both languages."""
    refuse_unread(path)
    if (form := format_of(path)) == "segments":
        raise UsageError(
            f"{path} has the segments of one language. Give its folder, or a glob that also "
            "matches the other language's file."
        )
    return {"text": table, "WMT": wmt}.get(form, tmx)(path, data)  # XML names its own encoding
