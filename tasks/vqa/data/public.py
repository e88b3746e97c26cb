"""Recognising a public data set from its table: TGIF-QA, MSVD-QA, MSRVTT-QA or VQA-RAD."""

import re
from pathlib import Path

from raytrain.data.loaded import Table
from raytrain.data.text import read_text
from raytrain.data.values import as_text
from raytrain.errors import UsageError

from .locate import Locator
from .vocabulary import plain

MAPPING = "youtube_mapping.txt"
FRAMEQA_TYPES = {"0": "object", "1": "number", "2": "colour", "3": "location"}


def _msvd_names(roots: list[Path]) -> dict[str, str] | None:
    """Read lines of `<name> vid<number>`."""
    for root in roots:
        if (file := root / MAPPING).is_file():
            pairs = re.findall(r"^\s*(\S+)\s+vid(\d+)\s*$", read_text(file, 1 << 26), re.MULTILINE)
            if not pairs:
                raise UsageError(f"{file} has no lines like `-4wsuPCjDBc_5_15 vid1`.")
            return {number: name for name, number in pairs}
    for root in roots:
        if (root / "idx-video-mapping.pkl").exists():
            raise UsageError(
                f"{root} maps ids to videos with a pickle, which could run code if opened. "
                f"Put MSVD-QA's {MAPPING} there."
            )
    return None


def recognise(table: Table, roots: list[Path], locator: Locator) -> tuple[str, dict[str, str]]:
    """Return the data set's name, and the file names of any numbered videos."""
    columns = set(table.columns)
    if "gif_name" in columns:
        return "TGIF-QA", {}
    if {"image_name", "image_organ", "answer_type", "phrase_type"} <= columns:
        return "VQA-RAD", {}
    if "video_id" in columns and not columns & {"video", "image"}:
        if names := _msvd_names(roots):
            return "MSVD-QA", names
        ids = {plain(as_text(row.cells.get("video_id"))) for row in table.rows}
        names = {each: f"video{each}" for each in ids if each.isdigit()}
        if any(map(locator.find, names.values())) or (names and "category_id" in columns):
            return "MSRVTT-QA", names
    return "a table of questions", {}
