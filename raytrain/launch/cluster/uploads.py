"""The files that `evaluate` and `predict` name: the cluster's own, or small uploaded ones."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from raytrain.errors import RaytrainError, UsageError, listing
from raytrain.storage import s3

MAX_BYTES = 64 << 20
"""Of one command's files. Ray's dashboard refuses a job's folder of more than 100 MB."""
LIMIT = f"{MAX_BYTES >> 20} MB"
FOLDER = "uploads"
REMEDY = "Put it on a disk that all nodes have, or in S3."


class UserFile(NamedTuple):
    """A file or a pipe on the user's machine."""

    path: str
    """Absolute. A pipe has none."""
    mark: str
    uploaded: str
    """Its copy in the job's folder, unless it is too large."""


def mark_of(path: Path) -> str:
    """Tell one file from another by its size and start, which is all of one that can travel."""
    with path.open("rb") as file:
        return f"{path.stat().st_size} {hashlib.sha256(file.read(MAX_BYTES)).hexdigest()}"


def path_of(name: str, users: Mapping[str, UserFile]) -> str:
    """Return where the nodes would have what a user has named."""
    if name in users:
        return users[name].path
    if "://" in name:
        return str(s3.location(name, "A file's URL"))
    return str(Path(os.path.expanduser(name)).absolute())


def _is_users(own: UserFile) -> bool:
    try:
        return os.path.isfile(own.path) and mark_of(Path(own.path)) == own.mark
    except OSError:
        return False


def locate(
    name: str, users: Mapping[str, UserFile], sights: Callable[[str], Mapping[str, str]]
) -> str:
    """On the head: return a path or URL that all nodes have, or else the relative one of a copy.

    A file is best read in its place, where the media that it names lie beside it.
    """
    path, own = path_of(name, users), users.get(name)
    seen = sights(path) if path else {}
    everywhere = len(kinds := set(seen.values())) == 1 and kinds.pop().startswith("a ")
    if everywhere and (not own or _is_users(own)):
        return path
    if own and own.uploaded:
        return own.uploaded
    if own:
        cause = f"{name} is over the {LIMIT} that travel with a job, and the nodes lack that file."
    else:
        cause = f"Every node must be able to read {name}."
        cause += "" if "://" in name else " Of your machine's files, only single ones are uploaded."
    remedy = "" if "://" in name else f" {REMEDY}"
    found = listing([f"{node}: {sight}" for node, sight in seen.items()])
    raise UsageError(f"{cause}{remedy} At {path} they find:{found}")


def is_upload(place: str) -> bool:
    return place.startswith(f"{FOLDER}/")


def on_this_node(place: str) -> str:
    """Return a place as a full path. Ray has put the job's folder on every worker's import path."""
    if not is_upload(place):
        return place
    for folder in sys.path:
        if os.path.isabs(folder) and os.path.isfile(copy := Path(folder, place)):  # noqa: PTH117
            return str(copy)
    raise RaytrainError(f"The job's folder on this node lacks {place}.")


def as_named(text: str, places: Mapping[str, str]) -> str:
    """Put the user's own names for the copies' paths into a message."""
    for name, place in places.items():
        if is_upload(place):
            shown = "standard input" if name == "-" else name
            for copy, own in ((place, shown), (str(Path(place).parent), "the upload")):
                text = own.join(re.split(rf"/[^\s'\"]*/{re.escape(copy)}(?!\w)", text))
    return text
