"""Timing a model's step in a real run on one worker, and then in a bare loop."""

import shlex
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

from raytrain.runs.journal import METRICS, Record, Tail
from raytrain.runs.run import RunDir
from raytrain.selftest.promises import explain
from raytrain.storage.local import Folder
from raytrain.testing.commands import Commands

ENDLESS = (
    "train.steps=1e9 train.eval_every=1e9 checkpoint.every=1e9 train.log_every=10 "
    "optim.schedule=constant optim.warmup=0 optim.lr=1e-4"
)


@dataclass
class Speed:
    """One line of the report. Without an `error` or a rate, it was not run."""

    task: str
    model: str
    precision: str | None = None
    step_ms: float | None = None
    examples_per_s: float | None = None
    bare_examples_per_s: float | None = None
    data_wait_share: float | None = None
    flop_utilisation: float | None = None
    peak_tflops: float | None = None
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.flop_utilisation is not None


def _window(folder: Folder, commands: Commands, line: str, seconds: float) -> list[Record]:
    """Train until the curves cover `seconds`, after half as long to warm up. Returns the points."""
    tail, points, window = Tail(folder, METRICS), list[Record](), list[Record]()

    def covered() -> bool:
        points.extend(tail.read())
        window[:] = [each for each in points if each["time"] >= points[0]["time"] + seconds / 2]
        return len(window) > 1 and window[-1]["time"] - window[0]["time"] >= seconds

    command = commands.start(line)
    try:
        command.wait_for(covered, every_s=0.25)  # seldom: it may share a core with the run
    finally:
        command.kill()
    return window


def time_step(speed: Speed, settings: str, seconds: float, commands: Commands) -> Speed:
    if commands.out_of_time():
        return speed
    folder = Folder(commands.home / "runs" / f"{speed.task}-{speed.model}")
    line = f"submit task={speed.task} {ENDLESS} {settings} --name {folder.path.name}"
    try:
        with closing(commands):
            window = _window(folder, commands, line, seconds)
            first, last = window[0], window[-1]
            taken = last["time"] - first["time"]
            spans = [(new, new["time"] - old["time"]) for old, new in pairwise(window)]
            speed.examples_per_s, speed.data_wait_share = (
                sum(point[key] * span for point, span in spans) / taken
                for key in ("perf/examples_per_s", "perf/data_wait_share")
            )
            speed.step_ms = 1000 * taken / (last["step"] - first["step"])
            speed.precision = RunDir(folder.path).settings()["train.precision"]
            line = f"{shlex.quote(str(folder.path))} {first['step'] + 1} {last['step']} {seconds}"
            bare = commands.run(line, module="raytrain.selftest.bare")
        speed.bare_examples_per_s, peak = bare["examples_per_s"], bare["peak_flops"]
        speed.flop_utilisation = speed.examples_per_s * bare["flops_per_example"] / peak
        speed.peak_tflops = peak / 1e12
    except Exception as error:  # noqa: BLE001 (one failure must not hide the rest)
        speed.error = explain(error)
    return speed
