"""Bringing MLflow up to date with runs that have ended."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress

from raytrain.errors import RaytrainError, UsageError
from raytrain.runs import home
from raytrain.runs.run import RunDir
from raytrain.search.record import parent_of
from raytrain.system import optional
from raytrain.tracking.cursor import Cursor, behind, own_uri, unattempted
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.relocation import relocate
from raytrain.tracking.store import brief, full_uri, named_uri, redact, refusal, trusted
from raytrain.tracking.writer import QUICK_S, Writer


def correct_killed(spare: RunDir | None = None, among: list[RunDir] | None = None) -> list[str]:
    """Give MLflow the end of each run whose command died before it could. Returns warnings.

    Each end is tried once, briefly, and then waits for `sync`, so no store slows every command.
    On a disk all runs are looked at. In S3 that is slow, so there it is only those given.
    """
    with suppress(OSError, sqlite3.Error):  # sending tells of a store that is locked or damaged
        relocate(timeout_s=1.0)
    warnings, untrusted, spent_s = list[str](), dict[str | None, str](), 0.0
    everything = home.all_runs()[0] if home.runs_folder().on_disk else []
    given = {run.folder: run for run in among or []}
    for run in (given | {each.folder: each for each in everything}).values():
        with suppress(OSError, RaytrainError):  # one bad folder must not stop every command
            resumed = spare and run.folder == spare.folder
            if not _waiting(run) or (resumed and target(run) == own_uri(run)):
                continue
            if not trusted(uri := own_uri(run)):
                if run.folder in given and not resumed:
                    untrusted.setdefault(uri, refusal(uri, home.reference_to(run)))
            elif spent_s < QUICK_S:  # the next command sees to the others
                since = time.monotonic()
                warnings += _send_end(run, uri)
                spent_s += time.monotonic() - since
    return [*warnings, *untrusted.values()]


def _waiting(run: RunDir) -> bool:
    if not unattempted(run) or not optional.installed("mlflow"):
        return False
    if (parent := parent_of(run)) and (behind(parent) or not parent.state().ended):
        return False  # it goes with its search
    return not run.state().owner_alive()  # or else it is sending the end itself


def _send_end(run: RunDir, uri: str | None) -> list[str]:
    writer = Writer(run, uri, quick=True)
    try:
        writer.finish()
        while writer.busy:
            time.sleep(0.05)
    finally:
        writer.close()
    return list(iter(writer.warning, None))


def target(run: RunDir) -> str | None:
    """Return the store that `sync` and `resume` use: the one named now, or else the run's own."""
    return named_uri() or own_uri(run)


def lacking(run: RunDir) -> bool:
    cursor = Cursor.for_store(run, target(run))
    return run.state().ended and (cursor.run_id is None or behind(run))


def trusted_target(run: RunDir) -> str | None:
    """Like `target`, but refuses a store that only the run's folder names."""
    if not trusted(uri := target(run)):
        raise UsageError(refusal(uri, home.reference_to(run)))
    return uri


def sync(run: RunDir, *, again: bool, warn: Callable[[str], object] = lambda text: None) -> Cursor:
    uri = trusted_target(run)
    try:
        return Mirror(run, uri, on_warning=warn).push(again=again)
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of requests
        raise RaytrainError(
            f"MLflow at {redact(full_uri(uri))} did not take {run.name}: {brief(error)}."
        ) from error
