"""The run folder of a profile, which lies apart from the user's runs and ends with its command."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain.errors import RaytrainError
from raytrain.runs.attempt import COMMAND_KILLED
from raytrain.runs.run import RunDir
from raytrain.storage.local import Folder
from raytrain.storage.paths import storage
from raytrain.storage.s3_folder import folder_at

JOINING_S = 3600.0
"""A command may go on reading the folder for this long after its workers have ended."""


def _all() -> Folder:
    """In the runs' own storage, since the time of a checkpoint depends on it."""
    return folder_at(storage() / "profiling")


def _is_abandoned(folder: Folder) -> bool:
    if not folder.exists("run.json"):  # in S3, a heartbeat that came after the removal
        return True
    with suppress(RaytrainError, OSError):
        state = RunDir(folder.path).state()
        old = time.time() - state.heartbeat > JOINING_S
        return state.ended and (state.reason == COMMAND_KILLED or old)
    return False


def abandoned() -> list[Folder]:
    """Return the folders of commands that were killed."""
    root = _all()
    return list(filter(_is_abandoned, (root / name for name in root.names())))


@contextmanager
def temporary() -> Iterator[Folder]:
    """Yield the place for a new one. What is there is removed afterwards."""
    for each in abandoned():
        with suppress(OSError):
            each.remove()
    folder = _all() / uuid.uuid4().hex[:12]
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.remove()
