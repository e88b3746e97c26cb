"""Finding what can be removed from the storage and the cache, and removing it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from raytrain.runs import home, profiles
from raytrain.runs.attempt import AttemptStatus
from raytrain.runs.checkpoints import Checkpoint, checkpoints
from raytrain.runs.run import RunDir
from raytrain.storage import cache, paths
from raytrain.storage.local import Folder

MIN_AGE_S = 60.0
"""A half-made run folder younger than this may belong to a command that is starting."""


@dataclass(frozen=True)
class Removal:
    kind: str
    folder: Folder
    size: int
    remove: Callable[[], bool]
    """Returns False if the thing has come into use since it was listed."""
    elsewhere: str | None = None
    """The address of what belongs to this folder and lies outside it, in MLflow's store."""

    @property
    def place(self) -> str:
        return self.elsewhere or str(self.folder.path)


def _within(run: RunDir, kind: str, folder: Folder) -> Removal:
    last = run.require_ended()

    def remove() -> bool:
        if folder == run.folder:  # claimed, so that no resume can start in a vanishing folder
            unchanged = last.next().claim(AttemptStatus(1, 1, "cpu", time.time()))
        else:
            unchanged = not last.next().folder.exists()
        if unchanged:
            folder.remove()
        return unchanged

    return Removal(kind, folder, folder.size(), remove)


def entire_run(run: RunDir) -> Removal:
    return _within(run, "run", run.folder)


def leftovers(run: RunDir) -> list[Removal]:
    return [_within(run, "leftover", temporary) for temporary in run.folder.temporaries()]


def spare_checkpoints(run: RunDir) -> list[Removal]:
    """All but the best and the last, of a finished run whose last is intact."""
    found, progress = checkpoints(run.folder), run.run_progress()
    if run.state().status != "finished" or not progress or not found or found[0].damage():
        return []
    spare = [each for each in found[1:] if each.step != progress.best_step]
    folders = [part.folder for each in spare for part in (each, *_shards_of(each))]
    return [_within(run, "checkpoint", each) for each in folders]


def _shards_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    try:
        return checkpoint.shards()
    except ValueError:  # its manifest is damaged
        return []


def _remove(folder: Folder) -> bool:
    folder.remove()
    return True


def stray_leftovers() -> Iterator[Removal]:
    staging = Folder(paths.cache()).old_temporaries(86400)  # checkpoints on their way to S3
    staging += profiles.abandoned()
    for temporary in [*home.runs_folder().old_temporaries(MIN_AGE_S), *staging]:
        yield Removal("leftover", temporary, temporary.size(), partial(_remove, temporary))


def idle_caches() -> Iterator[Removal]:
    for path in cache.idle_entries(paths.cache()):
        folder = Folder(path)
        yield Removal("cache", folder, folder.size(), partial(cache.remove_if_idle, path))
