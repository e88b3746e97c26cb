"""Keeping torch's threads from wasting cores that they share with other work.

An OpenMP thread that waits for another spins for milliseconds. On an idle machine that is the
fastest. On a busy one it keeps the other from the core, and training is several times slower.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from raytrain.launch.resources import cores, under_torchrun

BRIEFLY = "1000"
"""Rounds of spinning, where libgomp's default is 300,000."""
LOOKS = 5


def _crowded() -> bool:
    """Whether more is running than the processors that raytrain leaves free can take."""
    others = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    return others + cores() > (os.cpu_count() or 1)


def shorten_if_busy() -> None:
    """Call before torch is imported. It changes no result."""
    if "OMP_WAIT_POLICY" in os.environ or under_torchrun():  # whose ranks would count as others
        return
    with suppress(OSError):
        for _ in range(LOOKS):
            if not _crowded():
                return
            time.sleep(0.002)
        os.environ.setdefault("GOMP_SPINCOUNT", BRIEFLY)
