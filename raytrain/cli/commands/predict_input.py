"""What `raytrain predict` is asked: a file, a pipe, or one request spelled out as options."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import click

from raytrain.errors import UsageError
from raytrain.inference.spelled import Spelled
from raytrain.storage.paths import is_pipe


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
    if not is_pipe(name):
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
