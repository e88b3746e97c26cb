"""RAYTRAIN_HOME, and finding and naming the runs in it."""

import itertools
import os
import re
import secrets
from pathlib import Path

from raytrain.errors import RaytrainError, UsageError, listing, quote, suggest
from raytrain.runs.folder import Folder
from raytrain.runs.run import Run, name_in_use


def home() -> Path:
    return Path(os.environ.get("RAYTRAIN_HOME") or "~/.raytrain").expanduser().resolve()


def cache() -> Path:
    return home() / "cache"


def runs_folder() -> Folder:
    return Folder(home() / "runs")


def ensure_writable() -> None:
    try:
        runs_folder().path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {home()}: {error.strerror}. Set RAYTRAIN_HOME."
        ) from None


def new_path(name: str | None, task: str) -> Path:
    """Return the folder for a new run, making up a free name if none is given."""
    runs = runs_folder()
    if name is None:
        made_up = (f"{task}-{secrets.token_hex(2 + tries // 8)}" for tries in itertools.count())
        return runs.path / next(each for each in made_up if not runs.exists(each))
    if not re.fullmatch(r"\w[\w.+=-]*", name) or len(name.encode()) > 120:
        raise UsageError(
            f"--name {quote(name)}: use at most 120 letters, digits and . _ + = -, "
            "starting with a letter or digit."
        )
    if runs.exists(name):
        raise name_in_use(name)
    return runs.path / name


def find(reference: str) -> Run:
    """Open a run by its name, its path or a unique start of its name."""
    runs = runs_folder()
    names = runs.names()
    if reference in names:
        return Run(runs.path / reference)
    path = Path(os.path.expanduser(reference))
    if reference and os.path.exists(path / "run.json"):
        return Run(path.resolve())
    matches = [name for name in names if reference and name.startswith(reference)]
    if len(matches) == 1:
        return Run(runs.path / matches[0])
    if matches:
        raise UsageError(f"{quote(reference)} starts the name of several runs:{listing(matches)}")
    raise UsageError(
        f"There is no run {quote(reference)} in {runs.path}.{suggest(reference, names)} "
        "`raytrain runs` lists them."
    )


def all_runs() -> tuple[list[Run], list[str]]:
    """Return the runs, oldest first, and why any other folder does not open."""
    runs, problems = [], []
    for name in runs_folder().names():
        try:
            runs.append(Run(runs_folder().path / name))
        except (RaytrainError, OSError) as error:
            problems.append(str(error))
    return sorted(runs, key=lambda run: run.identity.created), problems
