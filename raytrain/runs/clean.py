"""Finding what can be removed from the storage and the cache, and removing it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from raytrain.data import cache
from raytrain.runs import home
from raytrain.runs.attempt import State
from raytrain.runs.checkpoints import checkpoints
from raytrain.runs.folder import Folder
from raytrain.runs.run import Run

SETTLED_S = 60.0
"""A half-made run folder younger than this may belong to a command that is starting."""


@dataclass(frozen=True)
class Removal:
    kind: str
    folder: Folder
    size: int
    remove: Callable[[], bool]
    """Returns False if the thing has come into use since it was listed."""


def _within(run: Run, kind: str, folder: Folder) -> Removal:
    last = run.require_ended()

    def remove() -> bool:
        if folder == run.folder:  # claimed, so that no resume can start in a vanishing folder
            unchanged = last.next().claim(State(1, 1, "cpu", time.time()))
        else:
            unchanged = not last.next().folder.exists()
        if unchanged:
            folder.remove()
        return unchanged

    return Removal(kind, folder, folder.size(), remove)


def whole_run(run: Run) -> Removal:
    return _within(run, "run", run.folder)


def leftovers(run: Run) -> list[Removal]:
    return [_within(run, "leftover", scrap) for scrap in run.folder.scraps()]


def spare_checkpoints(run: Run) -> list[Removal]:
    """All but the best and the last, of a finished run whose last is whole."""
    found, standing = checkpoints(run.folder), run.standing()
    if run.state().status != "finished" or not standing or not found or found[0].damage():
        return []
    spare = [each for each in found[1:] if each.step != standing.best_step]
    return [_within(run, "checkpoint", each.folder) for each in spare]


def _remove(folder: Folder) -> bool:
    folder.remove()
    return True


def stray_leftovers() -> Iterator[Removal]:
    staging = Folder(home.cache()).old_scraps(86400)  # checkpoints that were on their way to S3
    for scrap in [*home.runs_folder().old_scraps(SETTLED_S), *staging]:
        yield Removal("leftover", scrap, scrap.size(), partial(_remove, scrap))


def idle_caches() -> Iterator[Removal]:
    for path in cache.idle_entries(home.cache()):
        yield Removal(
            "cache", Folder(path), Folder(path).size(), partial(cache.remove_if_idle, path)
        )
