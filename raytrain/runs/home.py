"""Finding and naming the runs in the storage."""

import itertools
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from raytrain.errors import RaytrainError, UsageError, listing, quote, suggest
from raytrain.runs import queued
from raytrain.runs.run import RunDir, name_in_use
from raytrain.storage import s3
from raytrain.storage.local import Folder
from raytrain.storage.paths import cache as cache
from raytrain.storage.paths import home, storage
from raytrain.storage.s3_folder import folder_at

NAME = r"\w[\w.+=-]*"


class NotBegunError(UsageError):
    """The run is in the queue, or has left it without a folder."""

    def __init__(self, entry: queued.Entry) -> None:
        ending = entry.ending()
        state = f"it has {ending.status}. {ending.reason}" if ending else "it is queued."
        super().__init__(f"{entry.run} has not begun: {state}")
        self.entry = entry


def runs_folder() -> Folder:
    return folder_at(storage() / "runs")


def ensure_writable() -> None:
    places = {home(): "Set RAYTRAIN_HOME."}
    places.setdefault(storage(), "Fix that, or choose another --storage.")
    for place, remedy in places.items():
        try:
            folder_at(place / "runs").ensure()
        except OSError as error:
            raise UsageError(f"Cannot write to {place}: {error.strerror}. {remedy}") from None


def check_name(name: str) -> None:
    if not re.fullmatch(NAME, name) or len(name.encode()) > 120:
        raise UsageError(
            f"--name {quote(name)}: use at most 120 letters, digits and . _ + = -, "
            "starting with a letter or digit."
        )


def new_path(name: str | None, task: str) -> Path:
    """Return the folder for a new run, making up a free name if none is given."""
    runs = runs_folder()
    if name is None:
        made_up = (f"{task}-{secrets.token_hex(2 + tries // 8)}" for tries in itertools.count())
        free = (each for each in made_up if not runs.exists(each) and each not in queued.names())
        return runs.path / next(free)
    check_name(name)
    if runs.exists(name):
        raise name_in_use(name)
    queued.check_free(name)
    return runs.path / name


def find(reference: str) -> RunDir:
    """Open a run by its name, its path or a unique start of its name."""
    runs = runs_folder()
    plain = re.fullmatch(NAME, reference) and len(reference.encode()) <= 255
    if (plain and runs.exists(reference)) or reference in (names := runs.names()):
        return RunDir(runs.path / reference)
    with suppress(OSError, ValueError, RuntimeError):  # it is any text that a user may type
        if reference and folder_at(path := s3.location(reference, "RUN")).exists("run.json"):
            return RunDir(path)
    waiting = {e.run: e for e in queued.entries()[0] if e.storage == str(storage())}
    waiting = {name: entry for name, entry in waiting.items() if name not in names}
    names = [*names, *waiting]
    matches = [name for name in names if reference and name.startswith(reference)]
    if reference in waiting or (len(matches) == 1 and matches[0] in waiting):
        raise NotBegunError(waiting.get(reference) or waiting[matches[0]])
    if len(matches) == 1:
        return RunDir(runs.path / matches[0])
    if matches:
        raise UsageError(f"{quote(reference)} starts the name of several runs:{listing(matches)}")
    cluster = "To open a run of the cluster here, name the cluster's storage with --storage."
    raise UsageError(
        f"There is no run {quote(reference)} in {runs.path}.{suggest(reference, names)} "
        + (cluster if os.environ.get("RAYTRAIN_ADDRESS") else "`raytrain runs` lists them.")
    )


def reference_to(run: RunDir) -> str:
    """Return what `find` takes for this run."""
    return run.name if run.folder.path.parent == runs_folder().path else str(run.folder.path)


def derived_from(run: RunDir) -> list[RunDir]:
    """Return a run's reruns and forks in the storage, oldest first."""
    own = run.identity.id
    return [e for e in all_runs()[0] if e.identity.source and e.identity.source["id"] == own]


def all_runs() -> tuple[list[RunDir], list[str]]:
    """Return the runs, oldest first, and why any other folder does not open."""
    runs, problems, folder = [], [], runs_folder()
    for name in folder.names():
        try:
            runs.append(RunDir(folder.path / name))
        except (RaytrainError, OSError) as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: run.identity.created), problems
