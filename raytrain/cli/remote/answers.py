"""On the head: where the answers of `predict` and the trace of `profile` go."""

import base64
import io
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, cast

from raytrain.cli.display.output import written
from raytrain.errors import UsageError
from raytrain.launch.cluster import log_stream

EVENT = "answers"
MAX_BYTES = 1 << 30
"""That are sent back. They stay in the job's log, and a full disk would end the head."""
LINE_BYTES = 48 << 10


class _ToUser(io.RawIOBase):
    def __init__(self) -> None:
        self._sent = 0
        log_stream.send(EVENT, "")  # so that the user's side opens its file, or says why not

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._sent += len(data)
        if self._sent > MAX_BYTES:
            raise UsageError(
                f"The output is over the {MAX_BYTES >> 30} GB that a job sends back. Give -o a "
                "file on a disk that the cluster has, or an s3:// URL."
            )
        for start in range(0, len(data), LINE_BYTES):
            log_stream.send(EVENT, base64.b64encode(data[start : start + LINE_BYTES]).decode())
        return len(data)


def destination(output: str | None, probe: str | None) -> AbstractContextManager[IO[bytes]]:
    """Return the output itself if the head can write it, and else the way to the user's machine.

    `probe` is a file that the user's machine has made beside the output, which shows whether both
    have the same folder. It is None if that machine has no such folder, and empty for a stream.
    """
    if probe is None or (os.path.isfile(probe) and os.access(Path(probe).parent, os.W_OK)):
        return written(output)
    return cast(IO[bytes], _ToUser())
