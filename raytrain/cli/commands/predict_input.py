"""What `raytrain predict` is asked: a file, a pipe, or one request spelled out as options."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raytrain.errors import UsageError, suggest

if TYPE_CHECKING:
    from raytrain.task import Field

Spelled = list[tuple[str, str]]
"""Fields' names as they were typed, with their values."""


class WithFields(click.Command):
    """Passes the long options that it does not know, which are a model's own, as `spelled`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name: each for each in self.get_params(ctx) for name in each.opts}
        spelled: Spelled = []
        others, rest = [], iter(args)
        for word in rest:
            name, equals, value = word.partition("=")
            if word == "--":
                others += [word, *rest]
            elif name in known and name.startswith("-"):
                takes_next = not equals and not getattr(known[name], "is_flag", False)
                others += [word, *islice(rest, int(takes_next))]
            elif not name.startswith("--"):
                others.append(word)
            elif (given := value if equals else next(rest, None)) is None:
                if ctx.resilient_parsing:  # Tab is to complete that value
                    break
                raise click.NoSuchOption(name, f"{name} is no option, or lacks its value.", ctx=ctx)
            else:
                spelled.append((name[2:], given))
        left = super().parse_args(ctx, others)
        ctx.params["spelled"] = spelled
        return left


def is_setting(word: str) -> bool:
    return bool(re.match(r"[a-z_]+(\.\w+)*=", word)) and not os.path.exists(word)


def takes_text(takes: Sequence["Field"]) -> str:
    options = ", ".join(f"--{each.name.replace('_', '-')}" for each in takes[:30])
    return f"This model takes: {options or 'only a file'}."


def record_of(spelled: Spelled, takes: Sequence["Field"], source: Path | None) -> dict[str, Any]:
    """A list's option may be repeated. Media are files, of which INPUT may be the first."""
    fields = {each.name.replace("_", "-"): each for each in takes}
    if not spelled:
        raise UsageError(f"Name a file of inputs, or give one input. {takes_text(takes)}")
    if len(media := [each for each in takes if each.kind == "bytes"]) == 1:
        fields = dict.fromkeys(("video", "image"), media[0]) | fields
    record: dict[str, Any] = {}
    for typed, text in spelled:
        if (field := fields.get(typed.replace("_", "-"))) is None:
            names = (*fields, "workers", "checkpoint", "output", "format", "storage")
            hint = suggest(f"--{typed}", [f"--{name}" for name in names])
            raise UsageError(f"There is no option --{typed}.{hint} {takes_text(takes)}")
        value = Path(os.path.expanduser(text)) if field.kind == "bytes" else text
        if field.name in record and not field.many:
            raise UsageError(f"--{typed} is given twice. Several inputs go in a file.")
        record[field.name] = [*record.get(field.name, ()), value] if field.many else value
    if source:
        free = [each for each in takes if each.kind == "bytes" and each.name not in record]
        if not free:
            raise UsageError(f"Give either a file of inputs or --{spelled[0][0]}, and not both.")
        record[free[0].name] = [source] if free[0].many else source
    return record


@contextmanager
def regular_file(name: str | None) -> Iterator[Path | None]:
    """A pipe is copied to a file, since readers look at a file's start twice."""
    if name is None:
        yield None
        return
    if "://" in name and not os.path.exists(name):
        from raytrain.runs import home
        from raytrain.storage import download, s3

        url = s3.location(name, "INPUT")
        yield (
            download.data(url, home.cache(), lambda *_: None) if isinstance(url, s3.S3Path) else url
        )
        return
    path = Path(os.path.expanduser(name))
    if name != "-" and not (os.path.exists(path) and (path.is_fifo() or path.is_char_device())):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input")
        with click.open_file(name, "rb") as source, copy.open("wb") as file:
            shutil.copyfileobj(source, file)
        try:
            yield copy
        except UsageError as error:
            shown = "standard input" if name == "-" else name
            raise UsageError(str(error).replace(str(copy), shown)) from None
