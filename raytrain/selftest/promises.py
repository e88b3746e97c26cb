"""Checking the four promises for one task in one precision, with real commands and a kill."""

import math
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from raytrain.runs.checkpoints import checkpoints
from raytrain.runs.run import RunDir
from raytrain.settings.registry import short_name
from raytrain.testing.commands import Commands
from raytrain.testing.recorded import COMMON, Recorded

TOLERANCES = {"fp64": 1e-9, "fp32": 1e-4, "tf32": 2e-3, "fp16": 5e-3, "bf16": 2e-2}
"""Between losses on one rank and on several, as a share of the loss, or of 1 if that is more."""
PROMISES = ("workers", "crash", "scoring", "record")
STEPS, SAVED, KILLED = 12, 5, 7
Status = Literal["ok", "failed", "not run"]


@dataclass
class Check:
    """One line of the report."""

    task: str
    precision: str
    compiled: bool
    tolerance: float
    promises: dict[str, Status] = field(default_factory=lambda: dict.fromkeys(PROMISES, "not run"))
    difference: float | None = None
    errors: list[str] = field(default_factory=list)
    seconds: float = 0.0
    sharded: bool = False
    """Whether all but the single rank's run have train.strategy=fsdp."""

    @property
    def mode(self) -> str:
        return self.precision + ", compiled" * self.compiled + ", fsdp" * self.sharded

    @property
    def ok(self) -> bool:
        return set(self.promises.values()) == {"ok"}


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _gap(one: float, other: float) -> float:
    return abs(one - other) / max(1.0, abs(one))


class Trial:
    """The runs of one check. Each is made once, by the first promise that needs it."""

    def __init__(
        self,
        check: Check,
        settings: str,
        device: str,
        ranks: int,
        commands: Commands,
        micro_batches: int | None = None,
        most_scored: int | None = None,
        steps: int = STEPS,
    ) -> None:
        self.check, self.ranks, self.commands = check, ranks, commands
        self.most_scored, self.steps = most_scored, steps
        self.saved, self.kill_after = (each * steps // STEPS for each in (SAVED, KILLED))
        self.reasons: dict[str, str] = {}
        """Why each promise has failed."""
        self.differing: list[str] = []
        """The promises whose runs have all ended, and differ."""
        self.name = f"{short_name(check.task)[:30]}-{check.mode.replace(', ', '-')}"
        self.line = (
            f"submit task={shlex.quote(check.task)} {COMMON} {settings} train.device={device} "
            f"train.precision={check.precision} train.compile={check.compiled} "
            f"train.deterministic={device == 'cuda'} "
            f"train.micro_batches={micro_batches or ranks + 1} "
            f"train.steps={steps} checkpoint.every={self.saved or 1}"
            f"{' train.strategy=fsdp' * check.sharded}"
        )
        self.one, self.several, self.killed = (
            Recorded(commands, f"{self.name}-{kind}") for kind in ("one", "several", "killed")
        )
        self._failures: dict[str, AssertionError] = {}

    @contextmanager
    def _once(self, step: str) -> Iterator[None]:
        """A run that has failed is not tried again for the next promise."""
        if step in self._failures:
            raise self._failures[step]
        try:
            yield
        except AssertionError as error:
            self._failures[step] = error
            raise

    def _run(self, line: str, ranks: int = 1, **options: Any) -> Any:
        options.setdefault("grouped", self.check.sharded)
        return self.commands.run(line, ranks, most_scored=self.most_scored, **options)

    @cached_property
    def summary(self) -> Any:
        with self._once("several"):
            return self._run(f"{self.line} --name {self.name}-several", self.ranks)

    @cached_property
    def statuses(self) -> tuple[str, str]:
        """Kill a run and resume it. Returns what its folder said after each."""
        with self._once("killed"):
            line, folder = f"{self.line} --name {self.name}-killed", self.killed.folder
            options = {"halt_at": self.kill_after + 1, "most_scored": self.most_scored}
            command = self.commands.start(line, self.ranks, grouped=self.check.sharded, **options)
            try:
                command.wait_for(lambda: max(self.killed.losses(), default=0) >= self.kill_after)
                command.wait_for(lambda: self.saved in (e.step for e in checkpoints(folder)))
            finally:
                command.kill()
            dead = RunDir(folder.path).state().status
            return dead, self._run(f"resume {self.name}-killed", self.ranks)["status"]

    def workers(self) -> None:
        # First, so that a compiled model is built by one process and found by the others.
        self._run(f"{self.line} train.strategy=ddp --name {self.name}-one", grouped=True)
        _require(self.summary["workers"] == self.ranks, "The run had other workers than asked.")
        one, several = self.one.losses(), self.several.losses()
        _require(len(one) == len(several) == self.steps, "A run lacks the loss of some step.")
        step = max(one, key=lambda step: _gap(one[step], several[step]))
        self.check.difference = _gap(one[step], several[step])
        self.differing += ["workers"] * (self.check.difference > self.check.tolerance)
        _require(
            self.check.difference <= self.check.tolerance,
            f"At step {step} the loss is {one[step]} on one rank, and {several[step]} on "
            f"{self.ranks}.",
        )

    def crash(self) -> None:
        _require(self.summary and self.statuses, "")
        difference = self.killed.first_difference(self.several)
        self.differing += ["crash"] * bool(difference)
        _require(not difference, f"After a kill and a resume, {difference}.")

    def scoring(self) -> None:
        sizes = self.summary["examples"]
        if not (split := next((each for each in ("test", "val") if sizes[each]), None)):
            return
        if self.several.has_predictions():
            tested, rows = sizes["test"], len(self.several.predictions())
            tested = min(tested, self.most_scored or tested)
            _require(tested == rows, f"There are {rows} predictions for {tested} test examples.")
        again = self._run(f"evaluate {self.name}-several --split {split}", grouped=False)
        for name, alone in again["metrics"].items():
            ours = self.summary["metrics"].get(name, math.nan)
            _require(
                _gap(ours, alone) <= self.check.tolerance,
                f"{name} is {ours} in the run on {self.ranks} ranks, and {alone} when one rank "
                "evaluates its checkpoint.",
            )

    def record(self) -> None:
        _require(
            self.statuses == ("failed", "finished"),
            "The run was {} after the kill, and {} after the resume.".format(*self.statuses),
        )
        steps = list(self.killed.losses())  # which refuses two points for one step
        _require(steps == list(range(1, self.steps + 1)), f"The record has the steps {steps}.")

    def run(self) -> Check:
        check, started = self.check, time.monotonic()
        for name in PROMISES:
            if self.commands.out_of_time():
                break
            promise: Callable[[], None] = getattr(self, name)
            try:
                promise()
                check.promises[name] = "ok"
            except Exception as error:  # noqa: BLE001 (one failure must not hide the rest)
                check.promises[name] = "failed"
                self.reasons[name] = message = explain(error)
                if message not in check.errors:
                    check.errors.append(message)
        self.commands.close()
        check.seconds = round(time.monotonic() - started, 1)
        return check


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
