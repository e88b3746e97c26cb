"""The trainer of a profile: the real loop, for some steps that are timed and some traced."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import torch

from raytrain.engine.devices import CPU
from raytrain.engine.loading import PREFETCH
from raytrain.engine.monitor.metrics import peak_memory_mb
from raytrain.engine.profiling import hooks, trace
from raytrain.engine.profiling.timeline import Seconds, Timeline
from raytrain.engine.trainer import Trainer
from raytrain.errors import RaytrainError
from raytrain.storage.local import to_json

WARM_UP = 5
"""Steps that compile, allocate and pick kernels. FSDP also compares the ranks in its first."""
TRACED = 3
RESULT, TRACE = "profile-{}.json", "trace-{}.gz"
"""Each rank's files in its attempt's folder."""


class Schedule(NamedTuple):
    """The numbers of the steps. torch.profiler slows a step, so the timed ones come before."""

    timed: range
    traced: range

    @classmethod
    def of(cls, steps: range, timed: int, loaded_ahead: int) -> "Schedule":
        """Batches pile up during any pause, so some steps pass before a wait for them can show."""
        warm_up = max(WARM_UP, loaded_ahead + 2)
        if len(steps) >= warm_up + timed + loaded_ahead + TRACED:
            return cls(steps[warm_up:][:timed], steps[warm_up + timed + loaded_ahead :][:TRACED])
        if not (quarter := len(steps) // 4):
            return cls(steps[1:] or steps, steps[1:] or steps)
        rest, traced = steps[min(warm_up, quarter) :], min(TRACED, quarter)
        timed = min(timed, len(rest) - traced)
        return cls(rest[:timed], rest[timed:][:traced])


@dataclass(frozen=True)
class RankProfile:
    rank: int
    node: str
    steps: dict[str, list[int]]
    """The numbers of those that were `timed` and `traced`."""
    seconds: list[Seconds]
    """Of each timed step, with any validation and checkpoint that came before it."""
    examples: int
    """In the timed steps, over all ranks."""
    loaders: int
    pause_s: float
    """For how long one checkpoint held the loop up, when no other was being written."""
    write_s: float
    """And how much longer it took to write."""
    peak_memory_mb: dict[str, float]
    kernel_s: float | None
    """Of a traced step, the time in which the GPU computed."""


class _Over(Exception):
    """Leaves the loop before its last validation and checkpoint."""


class ProfilingTrainer(Trainer):
    """The settings stay as they are, and with them the schedule and the intervals."""

    def __init__(self, timed: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        steps = range(self.state.step + 1, self.last_step + 1)
        if not steps:
            raise RaytrainError("The workers were restarted after the last step. Profile again.")
        self.schedule = Schedule.of(steps, timed, self.data_wait.loaders + PREFETCH)
        self.group.heartbeat.steps = self.schedule.traced[-1]
        self.timeline, self.recorder = (
            Timeline(self.group.device),
            trace.Recorder(self.group.device),
        )
        # On a GPU the first save also pins its memory, so a second one counts.
        twice = self.group.device.type == "cuda" and len(steps) > 2
        self._saves = steps[: 1 + (twice and steps[2] < self.schedule.timed[0])]
        self._examples = 0
        self.data_wait.silent = True  # the profile says more

    def run(self, test: bool, pause_points: Sequence[int]) -> Literal["finished", "stopped"] | None:
        with closing(self.recorder), hooks.attached(self, self.timeline), suppress(_Over):
            self._between_steps()
            return super().run(test, pause_points)
        self.checkpointer.settle()
        self._write()
        return "finished"

    def _step(self, batches: Iterator[Any]) -> None:
        before = self.state.examples
        super()._step(batches)
        self.timeline.end_step(self.state.step)
        if self.state.step in self.schedule.timed:
            self._examples += self.state.examples - before
        self._between_steps()

    def _between_steps(self) -> None:
        """The profile's own work, which counts for no step."""
        step, (timed, traced) = self.state.step, self.schedule
        if step == traced[-1]:
            self.recorder.stop()
        if step in self._saves:
            self._time_a_checkpoint()
        if step == timed[-1]:  # before the profiler's own memory
            self._memory = _peak_memory(self.group.device)
        if step == traced[-1]:
            raise _Over
        if step == min(timed[-1], traced[0] - 1):
            self.recorder.prepare()
        if step == traced[0] - 1:
            self.recorder.start()
            self._barrier()
        self.timeline.begin_step()

    def _time_a_checkpoint(self) -> None:
        """The timed steps may have none."""
        if self.group.device.type == "cuda":  # or it would wait for the step's optimizer too
            torch.cuda.synchronize()
        self._barrier()
        start = time.perf_counter()
        self.checkpointer.save(self.state)
        resumed = time.perf_counter()
        self.checkpointer.settle()
        self._checkpoint = resumed - start, time.perf_counter() - resumed
        self._barrier()

    def _barrier(self) -> None:
        self.checkpointer.settle()
        self.group.gather(None)
        self.group.broadcast(None)

    def _write(self) -> None:
        group, folder, (timed, traced) = self.group, self.logger.attempt.folder, self.schedule
        spans = [span for step in traced for span in self.timeline.spans(step)]
        origin = group.broadcast(spans[0].start - 10**9)  # another rank's clock may be behind
        events, base = self.recorder.read()
        part = trace.rank_part(events, base, spans, origin, group.rank, group.heartbeat.node)
        folder.write(TRACE.format(group.rank), part, durable=False)
        kernel_s = trace.kernel_seconds(events)
        result = RankProfile(
            group.rank,
            group.heartbeat.node,
            {"timed": list(timed), "traced": list(traced)},
            list(map(self.timeline.seconds, timed)),
            self._examples,
            self.data_wait.loaders,
            *self._checkpoint,
            self._memory,
            kernel_s and kernel_s / len(traced),
        )
        folder.write(RESULT.format(group.rank), to_json(asdict(result)), durable=False)


def _peak_memory(device: torch.device) -> dict[str, float]:
    found = {"host": peak_memory_mb(CPU)}
    if device.type == "cuda":
        found["gpu"] = peak_memory_mb(device)
        found["gpu_reserved"] = torch.cuda.max_memory_reserved(device) / 2**20
        found["gpu_total"] = torch.cuda.get_device_properties(device).total_memory / 2**20
    return {name: round(value, 1) for name, value in found.items()}
