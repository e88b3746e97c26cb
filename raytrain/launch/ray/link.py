"""The command's end of its connection to a cluster. It needs no torch, so it can start first."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from raytrain.errors import RaytrainError
from raytrain.runs.logs import LOG, Log
from raytrain.system.subprocess import ManagedProcess

FORWARDED = "RAYTRAIN_FORWARDED"
"""Names the variables that the job's processes on all nodes get. None of them holds a secret."""
_ready: list["Link"] = []


def forwarded() -> dict[str, str]:
    names = [FORWARDED, *os.environ.get(FORWARDED, "").split()]
    return {name: os.environ[name] for name in names if name in os.environ}


class LostError(RaytrainError):
    """The connection to the cluster has ended."""


class Link:
    def __init__(self) -> None:
        scratch = tempfile.mkdtemp(prefix="raytrain-")
        self.log = Log(LOG)
        self._replies: dict[str, Any] = {}
        self._process = ManagedProcess(
            "raytrain.launch.ray.cluster_host",
            [scratch],
            os.environ,
            self.log.path,
            Path(scratch),
            scratch,
        )

    @classmethod
    def warm_up(cls) -> None:
        """Connect while the command is still importing."""
        _ready.append(cls())

    @classmethod
    def open(cls) -> "Link":
        return _ready.pop() if _ready else cls()

    @property
    def alive(self) -> bool:
        return self._process.alive

    def send(self, kind: str, request: Any = None) -> None:
        self._process.send(json.dumps([kind, request]))

    def take(self, kind: str) -> Any:
        """Return the reply of this kind, or None if it has not come."""
        while (line := self._process.reply()) is not None:
            self._replies.update([json.loads(line)])
        return self._replies.pop(kind, None)

    def ask(self, kind: str, request: Any) -> Any:
        self.send(kind, request)
        while True:
            alive = self.alive
            if (reply := self.take(kind)) is not None:
                return reply
            if not alive:
                raise self.lost()
            time.sleep(0.02)

    def lost(self) -> LostError:
        return LostError(f"The connection to Ray has ended. The end of its log:\n{self.log.end()}")

    def close(self) -> None:
        self._process.close()
        self.log.close()
