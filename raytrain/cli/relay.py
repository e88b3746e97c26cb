"""A Ray job's entry point: it runs the command that a user gave with --address, on the head.

All that the command prints goes back as frames, which `remote.py` shows at the user's terminal.
"""

import io
import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from raytrain.cli import main
from raytrain.cli.commands import runs
from raytrain.cli.display.output import WHERE, echo
from raytrain.errors import RaytrainError
from raytrain.launch.cluster import log_stream
from raytrain.launch.ray.env import USER_HOME
from raytrain.launch.ray.link import FORWARDED, Link
from raytrain.storage import paths
from raytrain.tracking.store import redact

ORDER, FILES, CODE = "order.json", "files", "code"
WITH_WORKERS = ("submit", "resume", "tune", "doctor")


class _Framed(io.RawIOBase):
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        log_stream.send(self.kind, bytes(data).decode(errors="replace"))
        return len(data)


def _take_environment(theirs: dict[str, str]) -> None:
    """The user's services win, unless the cluster's own setting is the one that can work here."""
    taken = []
    for name, value in theirs.items():
        own = os.environ.get(name)
        tunnelled = re.search(r"://(localhost|127\.|\[::1\])", value)
        if not (own and (tunnelled or redact(own) == value)):
            os.environ[name] = value
            taken.append(name)
    os.environ[paths.STORAGE] = str(paths.storage())
    os.environ[FORWARDED] = " ".join({*taken, paths.STORAGE})


def _unpack(order: dict[str, Any], here: Path) -> dict[str, Any]:
    """Return the command's values, with the files that came along in place of the user's own."""
    values = dict(order["values"])

    def carried(name: str | None) -> str | None:
        return f"{here / FILES}{order['files'][name]}" if name in order["files"] else name

    if "files" in values:
        values["files"] = tuple(map(carried, values["files"]))
    if "space" in values:
        values["space"] = carried(values["space"])
    if task := order["task"]:
        from raytrain.settings import registry

        code = {name: (here / CODE / name).read_bytes() for name in task["files"]}
        registry.CARRIED[task["typed"]] = task["path"], code
    return values


def _runs(storages: list[str]) -> None:
    found = []
    for storage in dict.fromkeys([os.environ[paths.STORAGE], *storages]):
        os.environ[paths.STORAGE] = storage
        try:
            found += runs.summaries()
        except (RaytrainError, OSError) as error:
            echo(f"Warning: {error}", err=True)
    log_stream.send("value", found)


def _carry_out(order: dict[str, Any], here: Path) -> int | None:
    from raytrain.cli.display.progress import Display

    started = time.time() - order["elapsed"]
    _take_environment(order["environment"])
    if order["command"] in WITH_WORKERS:
        Link.warm_up()
    if order["command"] == "runs":
        _runs(order["storages"])
        return 0
    Display.live_elsewhere = order["live"]
    WHERE.update(order["where"])
    command = main.cli.commands[order["command"]]
    context = click.Context(command, info_name=f"raytrain {command.name}", obj=started)
    assert command.callback
    with context:
        status: int | None = command.callback(**_unpack(order, here))
    return status


def relay() -> None:
    here = Path.cwd()
    order = json.loads((here / ORDER).read_bytes())
    log_stream.open_channel()
    log_stream.send("here", str(here))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Framed(kind), "utf-8", "backslashreplace", line_buffering=True)  # type: ignore[type-var]
        for kind in ("out", "err")
    )
    sys.stdin = io.StringIO()
    os.environ.pop("RAYTRAIN_ADDRESS", None)
    if USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[USER_HOME]
    with suppress(OSError):  # on a shared disk, relative paths then mean what they did
        os.chdir(order["cwd"])
    main.main(lambda: _carry_out(order, here), lambda status: log_stream.send("exit", status))


if __name__ == "__main__":
    relay()
