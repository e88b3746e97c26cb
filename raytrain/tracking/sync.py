"""Bringing MLflow up to date with runs that have ended."""

import time
from contextlib import suppress

from raytrain import optional
from raytrain.errors import RaytrainError
from raytrain.runs import home
from raytrain.runs.run import Run
from raytrain.search.record import parent_of
from raytrain.tracking.cursor import Cursor, behind, own_uri, unattempted
from raytrain.tracking.mirror import Mirror
from raytrain.tracking.store import full_uri, named_uri, redact
from raytrain.tracking.writer import Writer, brief


def correct_killed(spare: Run | None = None, among: list[Run] | None = None) -> list[str]:
    """Give MLflow the end of each run whose command died before it could. Returns warnings.

    Each end is tried once and then waits for `sync`, so a dead server does not slow every command.
    On a disk all runs are looked at. In S3 that is slow, so there it is only those given.
    """
    warnings = []
    everything = home.all_runs()[0] if home.runs_folder().on_disk else []
    for run in {each.folder: each for each in [*everything, *(among or [])]}.values():
        with suppress(OSError, RaytrainError):  # one bad folder must not stop every command
            going_on = spare and run.folder == spare.folder and target(run) == own_uri(run)
            if going_on or not unattempted(run) or not optional.installed("mlflow"):
                continue
            if (parent := parent_of(run)) and (behind(parent) or not parent.state().ended):
                continue  # it goes with its search
            if run.state().owner_alive():  # it is sending the end itself
                continue
            writer = Writer(run, own_uri(run))
            try:
                writer.finish()
                while writer.busy:
                    time.sleep(0.05)
            finally:
                writer.close()
            if warning := writer.warning():
                warnings.append(warning)
    return warnings


def target(run: Run) -> str | None:
    """Return the store that `sync` and `resume` use: the one named now, or else the run's own."""
    return named_uri() or own_uri(run)


def lacking(run: Run) -> bool:
    cursor = Cursor.for_store(run, target(run))
    return run.state().ended and (cursor.run_id is None or behind(run))


def sync(run: Run, *, again: bool) -> Cursor:
    uri = target(run)
    try:
        return Mirror(run, uri).push(again=again)
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of requests
        raise RaytrainError(
            f"MLflow at {redact(full_uri(uri))} did not take {run.name}: {brief(error)}."
        ) from error
