"""The stores that may be sent to: those that the user has set, and never one that only a run names.

MLflow's client sends the user's token to any server, and a run folder may be anybody's.
"""

import hashlib
import os
import shlex
from contextlib import suppress
from pathlib import Path

from raytrain.runs.home import home
from raytrain.tracking.store import label, named_uri


def _note_of(store: str) -> Path:
    digest = hashlib.sha256(ascii(store).encode()).hexdigest()[:32]
    return home() / "stores" / f"{os.getuid()}-{digest}"


def trusted(uri: str | None) -> bool:
    """Whether it is the home's own store, or MLFLOW_TRACKING_URI now or in an earlier command."""
    if (store := label(uri)) is None:
        return True
    note = _note_of(store)
    if uri == named_uri():
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            if not note.exists():
                note.write_text(f"{store}\n", errors="replace")
        return True
    with suppress(OSError):  # in a colleague's home, their notes do not count
        return uri == store and note.lstat().st_uid == os.getuid()
    return False


def refusal(uri: str | None, name: str) -> str:
    """Say why nothing was sent, and how to have it sent."""
    setting = f"MLFLOW_TRACKING_URI={shlex.quote(label(uri) or '')}"
    return (
        f"Nothing of {name} is sent to MLflow: its folder names a store that you have never set. "
        f"If you trust that store: {setting} raytrain sync {shlex.quote(name)}"
    )
