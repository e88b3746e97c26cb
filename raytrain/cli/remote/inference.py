"""`evaluate`, `predict` and `profile` with --address: what the user's side sends and receives."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import click

from raytrain.cli.display.output import echo, written
from raytrain.cli.remote.client import forward
from raytrain.errors import RaytrainError, UsageError
from raytrain.launch.cluster.uploads import FOLDER, LIMIT, MAX_BYTES, REMEDY, UserFile, mark_of
from raytrain.storage import s3
from raytrain.storage.paths import is_pipe


def _pack(source: str | None, others: list[str]) -> tuple[dict[str, UserFile], dict[str, bytes]]:
    """Describe the names that are files here, and read those that fit into the job."""
    users, files, room = dict[str, UserFile](), dict[str, bytes](), MAX_BYTES
    for name in dict.fromkeys([*filter(None, [source]), *others]):
        path, copy = Path(os.path.expanduser(name)).absolute(), f"{FOLDER}/{len(users)}"
        if name == source and is_pipe(name):
            with click.open_file(name if name == "-" else path, "rb") as file:
                data = file.read(room + 1)
            if len(data) > room:
                raise UsageError(
                    f"The pipe holds over the {LIMIT} that travel with a job. {REMEDY}"
                )
            users[name] = UserFile("", "", copy := f"{copy}/input")
        elif os.path.isfile(path):
            fits = path.stat().st_size <= room
            data, copy = (path.read_bytes(), f"{copy}/{path.name}") if fits else (b"", "")
            users[name] = UserFile(str(path), mark_of(path), copy)
        else:
            continue
        if copy:
            files[copy], room = data, room - len(data)
    return users, files


@contextmanager
def _probe(output: str | None) -> Iterator[str | None]:
    """Yield the `probe` of `answers.destination`, for as long as it must exist."""
    if output is None or output == "-":
        yield ""
    elif "://" in output:
        s3.location(output, "-o")  # refuses one that holds a key
        yield None
    elif os.path.exists(output) and not os.path.isfile(output):
        yield ""
    else:
        with ExitStack() as stack:
            name = None
            with suppress(OSError):  # then it can only be a folder of the cluster's
                made = tempfile.NamedTemporaryFile(dir=Path(output).parent, prefix=".probe-")  # noqa: SIM115
                name = stack.enter_context(made).name
            yield name


class _FailedError(RaytrainError):
    """The job has shown why."""


def evaluate(values: dict[str, Any], address: str) -> int:
    users, files = _pack(values["data"], [])
    return forward("evaluate", values | {"users": users}, address, False, files)


def _receiving(
    command: str, values: dict[str, Any], address: str, files: dict[str, bytes]
) -> tuple[int, str | None]:
    """Run a command that writes `output`. Returns its status, and the `probe` that it got."""
    output = values["output"]
    with suppress(_FailedError), _probe(output) as probe, ExitStack() as stack:

        @cache
        def file() -> IO[bytes]:
            return stack.enter_context(written(output))

        def receive(data: bytes) -> None:
            file().write(data)
            file().flush()

        if status := forward(command, values | {"probe": probe}, address, False, files, receive):
            raise _FailedError  # which drops the unfinished file
    return status, probe


def profile(values: dict[str, Any], address: str) -> int:
    status, probe = _receiving("profile", values, address, {})
    if not status and probe is None and "://" not in values["output"]:
        echo("That file is on the cluster's head.", err=True)
    return status


def predict(values: dict[str, Any], address: str) -> int:
    output = typed = values["output"]
    if typed not in (None, "-") and "://" not in typed:
        output = str(Path(os.path.expanduser(typed)).absolute())
    users, files = _pack(values["source"], [text for _, text in values["spelled"]])
    terminal = output in (None, "-") and sys.stdout.isatty()
    more = {"output": output, "users": users, "terminal": terminal}
    status, probe = _receiving("predict", values | more, address, files)
    if not status and output not in (None, "-"):
        there = probe is None and "://" not in output
        echo(f"Wrote the answers to {typed}{', on the cluster' * there}.", err=True)
    return status
