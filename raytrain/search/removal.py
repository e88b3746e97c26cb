"""Removing searches and trials, so that what remains is consistent."""

from collections.abc import Container, Iterable
from dataclasses import replace

from raytrain.errors import UsageError
from raytrain.runs import clean
from raytrain.runs.run import RunDir
from raytrain.search.record import Ending, Search, parent_of, trials_of
from raytrain.storage.local import Folder


def with_trials(runs: Iterable[RunDir]) -> dict[Folder, RunDir]:
    found: dict[Folder, RunDir] = {}
    for run in runs:
        (parent_of(run) or run).require_ended()
        found |= {each.folder: each for each in (*trials_of(run), run)}
    return found


def of_run(run: RunDir, removing: Container[Folder]) -> clean.Removal:
    """A trial whose search stays is dropped from it, and so is not trained again."""
    removal, parent = clean.entire_run(run), parent_of(run)
    if parent is None or parent.folder in removing:
        return removal
    search = Search(parent)
    if any(each.name == run.name and each.point == search.winner() for each in search.trials()):
        raise UsageError(f"{run.name} is the winner of {parent.name}. Remove the whole search.")

    def remove() -> bool:
        if removed := removal.remove():
            search.reopen(run.name)
            search.end(run.name, Ending("stopped", "Its folder was removed."))
        return removed

    return replace(removal, remove=remove)
