"""Which nodes have died, while Ray's health checks still list them as alive.

Ray would go on sending tasks and workers there, and wait. So after a worker's death the host
tries each raylet's port. The kernel answers that, however busy the node is.
"""

import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CONNECT_S = 1.5
"""Long enough for TCP to repeat one lost packet. A node that is taken for dead is tried again."""
AGAIN_S = 5.0


def _answers(node: Mapping[str, Any]) -> bool:
    where = node["NodeManagerAddress"], node["NodeManagerPort"]
    try:
        socket.create_connection(where, CONNECT_S).close()
    except OSError:
        return False
    return True


class Liveness:
    def __init__(self) -> None:
        self._gone: list[str] = []
        self._tried_at = 0.0

    def gone(self, *, everywhere: bool = False) -> list[str]:
        """Return the ids of the nodes that do not answer. Only `everywhere` finds new ones."""
        import ray

        if everywhere or (self._gone and time.monotonic() - self._tried_at > AGAIN_S):
            alive = (each for each in ray.nodes() if each["Alive"])
            tried = [each for each in alive if everywhere or each["NodeID"] in self._gone]
            with ThreadPoolExecutor(64) as pool:
                answers = zip(tried, pool.map(_answers, tried), strict=True)
                self._gone = sorted(each["NodeID"] for each, answered in answers if not answered)
            self._tried_at = time.monotonic()
        return self._gone
