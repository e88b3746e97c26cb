"""A Ray job's entry point: it runs the command that a user gave with --address, on the head.

All that the command prints goes back as events, which `remote/client.py` shows to the user.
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
from raytrain.cli.remote.command import CODE as CODE
from raytrain.cli.remote.command import COMMAND, RemoteCommand
from raytrain.cli.remote.command import FILES as FILES
from raytrain.errors import RaytrainError, UsageError, listing
from raytrain.launch.cluster import installing, log_stream
from raytrain.launch.ray.connection import connect_early
from raytrain.launch.ray.env import FORWARDED, USER_HOME
from raytrain.storage import paths
from raytrain.tracking.store import redact

WITH_WORKERS = (
    "submit",
    "resume",
    "rerun",
    "fork",
    "profile",
    "tune",
    "doctor",
    "evaluate",
    "predict",
)
NOT_UPLOADED = (
    "With --address, a run or an export must be on the cluster. For one on your own machine, give "
    "--address local."
)


class _EventStream(io.RawIOBase):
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


def _lacks_requirements(values: dict[str, Any]) -> bool:
    """If the head lacks any of the project's, ask for a job that has them. No task is run."""
    from raytrain.runs.exports import stored_code
    from raytrain.settings import registry

    codes = [code for _, code in registry.CARRIED.values()]
    try:
        code = codes[0] if codes else stored_code(values["run"]) if "run" in values else {}
    except UsageError as error:
        raise UsageError(f"{error}\n{NOT_UPLOADED}") from None
    if installing.INSTALLING in os.environ or not (lacking := installing.lacking_here(code)):
        return False
    installing.ask(code, lacking, user_has_code=bool(codes))
    echo(f"Error: The head lacks what the task requires:{listing(lacking)}", err=True)
    return True


def _runs(storages: list[str], with_settings: bool) -> None:
    found = []
    for storage in dict.fromkeys([os.environ[paths.STORAGE], *storages]):
        os.environ[paths.STORAGE] = storage
        try:
            found += runs.summaries(with_settings)
        except (RaytrainError, OSError) as error:
            echo(f"Warning: {error}", err=True)
    log_stream.send("value", found)


def _run(remote: RemoteCommand, here: Path) -> int | None:
    from raytrain.cli.display.progress import Display

    started = time.time() - remote.elapsed
    _take_environment(remote.environment)
    values = remote.unpack(here)
    if remote.name in WITH_WORKERS:
        if _lacks_requirements(values):
            return UsageError.exit_status
        connect_early(private=False)
    if remote.name == "runs":
        _runs(remote.storages, values["with_settings"])
        return 0
    Display.live_elsewhere = remote.live
    WHERE.update(remote.where)
    command = main.cli.commands[remote.name]
    context = click.Context(command, info_name=f"raytrain {command.name}", obj=started)
    assert command.callback
    with context:
        status: int | None = command.callback(**values)
    return status


def relay() -> None:
    here = Path.cwd()
    remote = RemoteCommand(**json.loads((here / COMMAND).read_bytes()))
    log_stream.open_channel()
    log_stream.send("here", str(here))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_EventStream(kind), "utf-8", "backslashreplace", line_buffering=True)  # type: ignore[type-var]
        for kind in ("out", "err")
    )
    sys.stdin = io.StringIO()
    os.environ.pop("RAYTRAIN_ADDRESS", None)
    if USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[USER_HOME]
    with suppress(OSError):  # on a shared disk, relative paths then mean what they did
        os.chdir(remote.cwd)
    main.main(lambda: _run(remote, here), lambda status: log_stream.send("exit", status))


if __name__ == "__main__":
    relay()
