"""The events that a command on a cluster sends to its user: marked lines in its Ray job's log."""

import json
import os
import threading
from typing import Any

MARK = "@raytrain "
_lock = threading.Lock()
_descriptor: list[int] = []


def open_channel() -> None:
    """Make this process one that runs on a cluster, for a user elsewhere."""
    _descriptor.append(os.dup(1))


def inside() -> bool:
    """Whether this process is such a command."""
    return bool(_descriptor)


def send(kind: str, *values: Any) -> None:
    """Does nothing in a command that runs at its user's own terminal."""
    data = f"{MARK}{json.dumps([kind, *values])}\n".encode()
    with _lock:
        while _descriptor and data:
            data = data[os.write(_descriptor[0], data) :]


def parse(line: str) -> list[Any]:
    """Return an event's kind and values. Any other line is of the kind `other`."""
    try:
        event: list[Any] = json.loads(line[line.index(MARK) + len(MARK) :])
    except ValueError:
        return ["other", line]
    return event if isinstance(event, list) and event else ["other", line]
