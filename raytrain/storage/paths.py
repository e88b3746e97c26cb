"""Where things are kept: this machine's RAYTRAIN_HOME, and the storage that holds the runs."""

import os
from pathlib import Path

from raytrain.storage import s3

STORAGE = "RAYTRAIN_STORAGE"


def home() -> Path:
    return Path(os.environ.get("RAYTRAIN_HOME") or "~/.raytrain").expanduser().resolve()


def cache() -> Path:
    return home() / "cache"


def storage() -> Path:
    named = os.environ.get(STORAGE)
    return s3.location(named, "--storage") if named else home()


def is_pipe(name: str) -> bool:
    """Whether what a user has named can be read only once. `-` is standard input."""
    path = Path(os.path.expanduser(name))
    return name == "-" or (os.path.exists(path) and (path.is_fifo() or path.is_char_device()))
