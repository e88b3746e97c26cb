"""Showing a run as it goes: a live bar on a terminal, plain lines in a pipe."""

import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar, Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from raytrain.cli.display.output import duration, printable
from raytrain.launch.cluster import log_stream
from raytrain.runs.attempt import Heartbeat
from raytrain.runs.journal import PREFIX, Feed, Level, record_text
from raytrain.runs.run import RunDir

PLAIN_EVERY_S = 5.0
STYLE = {"info": None, "warning": "yellow", "error": "red"}


class _Pace:
    """Estimates the time left from the last minute."""

    def __init__(self) -> None:
        self.marks: deque[tuple[float, int]] = deque()

    def left(self, done: int, total: int) -> str:
        now = time.monotonic()
        if self.marks and done < self.marks[-1][1]:
            self.marks.clear()
        if not self.marks or done > self.marks[-1][1]:
            self.marks.append((now, done))
        while len(self.marks) > 2 and now - self.marks[1][0] > 60:
            self.marks.popleft()
        then, before = self.marks[0]
        if done == before or done >= total:
            return ""
        return f"{duration((total - done) * (self.marks[-1][0] - then) / (done - before))} left"


class _Bar(Progress):
    above = ""
    """Lines that stay over the bar."""

    def get_renderables(self) -> Iterable[RenderableType]:
        if self.above:
            yield Text(printable(self.above), no_wrap=True, overflow="ellipsis")
        yield from super().get_renderables()


class Display:
    """A `Reporter`. A closed pipe or terminal never ends the run that it shows.

    On a cluster it sends what it would show, and the one at the user's terminal shows that.
    """

    live_elsewhere: ClassVar[bool] = False
    """On a cluster: whether the user's terminal has a bar."""

    def __init__(self, *, stderr: bool) -> None:
        self._stream = sys.stderr if stderr else sys.stdout
        self._console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
        self._bar = _Bar(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
        )
        self._line = self._bar.add_task("", detail="")
        self._live = self.live_elsewhere or (self._stream.isatty() and self._console.is_interactive)
        self._shown_at = 0.0
        self._label = ""
        self._pace, self._training_pace = _Pace(), _Pace()
        self._feed: Feed | None = None
        self._synthetic = False
        self._loss = self._left = self._monitor = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    @property
    def live(self) -> bool:
        return self._live

    def clear(self) -> None:
        """Take the bar away, until it is next drawn."""
        if self._bar.live.is_started:
            with suppress(OSError):
                self._bar.stop()

    def say(self, text: str, level: Level = "info") -> None:
        self._print(PREFIX[level] + text, level)

    def _print(self, text: str, level: Level = "info") -> None:
        with suppress(OSError):
            if log_stream.inside():
                log_stream.send("print", text, level)
            elif self._live:
                self._console.print(printable(text), style=STYLE[level], soft_wrap=True)
            else:
                print(printable(text), file=self._stream, flush=True)

    def _due(self, period: float) -> bool:
        if (now := time.monotonic()) - self._shown_at < period:
            return False
        self._shown_at = now
        return True

    def _draw(self, label: str, done: int, total: int, detail: str) -> None:
        if log_stream.inside():
            if self._due(1.0):
                log_stream.send("draw", label, done, total, detail, self._bar.above)
        elif self._due(0.2):
            self._paint(label, done, total, detail)

    def _paint(self, label: str, done: int, total: int, detail: str) -> None:
        with suppress(OSError):
            self._bar.start()
            self._bar.update(
                self._line,
                description=label,
                completed=total and done,
                total=total or 1,
                detail=detail,
            )
            self._bar.refresh()

    def replay(self, kind: str, *values: Any) -> None:
        """Show an event that a display on a cluster has sent."""
        if kind == "print":
            self._print(*values)
        elif self._live:
            label, done, total, detail, self._bar.above = values
            self._paint(printable(label), done, total, printable(detail))

    def progress(self, label: str, done: int, total: int) -> None:
        if label != self._label:
            # In a pipe, work that is soon over leaves no line that would look cut short.
            self._shown_at = 0.0 if self._live else time.monotonic()
            self._label, self._pace = label, _Pace()
        detail = f"{done:,}" if done else ""
        if total:
            detail = f"{done:,}/{total:,}  {self._pace.left(done, total)}".rstrip()
        if self._live:
            self._draw(label, done, total, detail)
        elif detail and self._due(PLAIN_EVERY_S):
            self._print(f"{label}: {detail}")

    def follow(self, run: RunDir) -> None:
        self._feed, self._synthetic = Feed(run.folder), run.identity.synthetic
        self._feed.read()
        log_stream.send("begun")
        self._monitor = run.settings()["train.monitor"]
        self._shown_at = 0.0

    def refresh(self, heartbeat: Heartbeat | None) -> None:
        if heartbeat and heartbeat.first_step_at:
            self._left = self._training_pace.left(heartbeat.step, heartbeat.steps)
        for record in self._feed.read() if self._feed else []:
            if (text := record_text(record, self._synthetic, self._monitor)) is None:
                continue
            if "train/loss" not in record:
                self._print(text, record.get("level", "info"))
            elif self._live:
                self._loss = f"loss {record['train/loss']:.4f}"
            elif self._due(PLAIN_EVERY_S):
                self._print(f"{text}  {self._left}".rstrip())
        if not self._live:
            return
        if heartbeat is None or heartbeat.phase == "starting":
            self._draw("Starting workers" if not self._loss else "Waiting for workers", 0, 0, "")
            return
        label = heartbeat.phase.capitalize()
        if heartbeat.phase in ("validating", "testing"):
            label += f" {heartbeat.done}/{heartbeat.total}"
        detail = f"step {heartbeat.step:,}/{heartbeat.steps:,}  {self._loss}  {self._left}"
        self._draw(label, heartbeat.step, heartbeat.steps, detail)
