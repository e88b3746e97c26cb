"""Recording a rank with torch.profiler, and joining all ranks in one trace for Perfetto."""

import gzip
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from raytrain.engine.profiling.timeline import Span

Event: TypeAlias = dict[str, Any]
"""Of Chrome's trace format, whose times are microseconds."""
PHASES_THREAD = 1
NOISE = re.compile(rb"(ERROR: External init callback must run in same thread|USDT:|STAGE:).*\n")
"""Kineto's progress, and its complaint about any thread but the one that imported torch. That
callback serves only traces that another process asks for."""


@contextmanager
def _without_noise() -> Iterator[None]:
    """Kineto writes to the descriptor itself. All else, such as CUPTI's errors, is passed on."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(NOISE.sub(b"", held.read()))


class Recorder:
    def __init__(self, device: torch.device) -> None:
        wanted = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
        self._profiler = profile(activities=[e for e in wanted if e in supported_activities()])
        self._prepared = self._started = False

    @_without_noise()
    def prepare(self) -> None:
        """Some steps ahead, since it can take seconds on a GPU."""
        self._profiler.prepare_trace()
        self._prepared = True

    @_without_noise()
    def start(self) -> None:
        self._profiler.start_trace()
        self._started = True

    @_without_noise()
    def stop(self) -> None:
        self._prepared = False
        self._profiler.stop_trace()

    def close(self) -> None:
        """After a failure too, since this process may start another attempt."""
        if self._prepared:
            with suppress(RuntimeError):  # a broken GPU, whose error is on its way already
                if not self._started:
                    self.start()
                self.stop()

    def read(self) -> tuple[list[Event], int]:
        """Return the events, and the nanoseconds since the epoch from which their times count."""
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            self._profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            # torch writes the names of kernels and of a user's labels as they are.
            trace = json.loads(file.read_text("utf-8", "replace"), strict=False)
        return trace["traceEvents"], trace.get("baseTimeNanoseconds", 0)


def kernel_seconds(events: Iterable[Event]) -> float | None:
    """Return for how long the GPU ran any kernel but NCCL's, or None if none was recorded."""
    kernels = (e for e in events if e.get("cat") == "kernel" and "nccl" not in e["name"].lower())
    total, reached = 0.0, float("-inf")
    for start, end in sorted((each["ts"], each["ts"] + each["dur"]) for each in kernels):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6 or None


def rank_part(
    events: Sequence[Event], base: int, spans: Iterable[Span], origin: int, rank: int, node: str
) -> bytes:
    """Return a rank's events for `join`, compressed. All ranks' times count from one `origin`.

    torch numbers its GPUs and arrows from 0 in each process, and two machines may have the same
    process id, so each rank gets numbers of its own.
    """
    host, gpu = 2 * rank + 1, 2 * rank + 2
    labelled = (each for each in events if each.get("name") == "process_labels")
    gpus = {each["pid"] for each in labelled if each["args"]["labels"].startswith("GPU")}
    own, arrows = [], dict[object, int]()
    for each in events:
        # Tracks that are named by text have only the profiler's own start and end.
        if isinstance(each.get("pid"), int) and not each.get("name", "").startswith("process_"):
            changed = {
                "pid": gpu if each["pid"] in gpus else host,
                "ts": round(each.get("ts", 0) + (base - origin) / 1e3, 3),
            }
            if "id" in each:
                key = each.get("cat"), each["id"]
                changed["id"] = arrows.setdefault(key, rank << 32 | len(arrows) + 1)
            own.append(each | changed)
    track = {"pid": host, "tid": PHASES_THREAD}
    for name, start, end in spans:
        times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
        own.append({"ph": "X", "cat": "phase", "name": name, **track, **times})
    own.append({"ph": "M", "name": "thread_name", **track, "args": {"name": "phases"}})
    for pid, name in [(host, f"rank {rank} on {node}")] + [(gpu, f"rank {rank} GPU")] * bool(gpus):
        own.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
    return gzip.compress(",\n".join(map(json.dumps, own)).encode(), 1)


def join(parts: Iterable[bytes], file: IO[bytes] | gzip.GzipFile) -> None:
    """Only one rank's part is in memory at a time."""
    file.write(b'{"displayTimeUnit": "ms", "traceEvents": [\n')
    for number, part in enumerate(parts):
        file.write(b",\n" * bool(number))
        file.write(gzip.decompress(part))
    file.write(b"\n]}\n")
