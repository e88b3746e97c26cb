"""One request that is spelled out as options, like `--question TEXT`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.errors import UsageError, suggest

if TYPE_CHECKING:
    from raytrain.task import Field

Spelled = list[tuple[str, str]]
"""Fields' names as they were typed, with their values."""


def takes_text(takes: Sequence["Field"]) -> str:
    options = ", ".join(f"--{each.name.replace('_', '-')}" for each in takes[:30])
    return f"This model takes: {options or 'only a file'}."


def record_of(
    spelled: Spelled, takes: Sequence["Field"], source: Path | None, copies: Mapping[str, str] = {}
) -> dict[str, Any]:
    """A list's option may be repeated. Media are files, of which INPUT may be the first.

    `copies` are read in place of the files with those names.
    """
    fields = {each.name.replace("_", "-"): each for each in takes}
    if not spelled:
        raise UsageError(f"Name a file of inputs, or give one input. {takes_text(takes)}")
    if len(media := [each for each in takes if each.kind == "bytes"]) == 1:
        fields = dict.fromkeys(("video", "image"), media[0]) | fields
    record: dict[str, Any] = {}
    for typed, text in spelled:
        if (field := fields.get(typed.replace("_", "-"))) is None:
            names = (*fields, "workers", "checkpoint", "output", "format", "storage", "address")
            hint = suggest(f"--{typed}", [f"--{name}" for name in names])
            raise UsageError(f"There is no option --{typed}.{hint} {takes_text(takes)}")
        value = Path(os.path.expanduser(copies.get(text, text))) if field.kind == "bytes" else text
        if field.name in record and not field.many:
            raise UsageError(f"--{typed} is given twice. Several inputs go in a file.")
        record[field.name] = [*record.get(field.name, ()), value] if field.many else value
    if source:
        free = [each for each in takes if each.kind == "bytes" and each.name not in record]
        if not free:
            raise UsageError(f"Give either a file of inputs or --{spelled[0][0]}, and not both.")
        record[free[0].name] = [source] if free[0].many else source
    return record
