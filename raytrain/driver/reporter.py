"""How the driver reports progress and messages, to a terminal, a script or a search."""

import sys
from typing import Any, Protocol

from raytrain.runs.attempt import Heartbeat
from raytrain.runs.journal import Feed, Level, record_text
from raytrain.runs.run import RunDir


class Reporter(Protocol):
    """Whoever watches a command."""

    def say(self, text: str, level: Level = "info") -> None: ...

    def progress(self, label: str, done: int, total: int) -> None: ...

    def follow(self, run: RunDir) -> None:
        """Show what is added to this run from now on."""

    def refresh(self, heartbeat: Heartbeat | None) -> None:
        """Show what is new, and where rank 0 is."""


class Printer:
    """A `Reporter` for a notebook or a script: messages and scores, as lines on stderr."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._synthetic = quiet, False
        self._feed: Feed | None = None

    def say(self, text: str, level: Level = "info") -> None:
        self._show({"text": text, "level": level})

    def _show(self, record: dict[str, Any]) -> None:
        wanted = record.get("level", "info") != "info" or not self._quiet
        if wanted and "train/loss" not in record and (text := record_text(record, self._synthetic)):
            print(text, file=sys.stderr)

    def progress(self, label: str, done: int, total: int) -> None:
        """There is no bar."""

    def follow(self, run: RunDir) -> None:
        self._feed, self._synthetic = Feed(run.folder), run.identity.synthetic
        self._feed.read()

    def refresh(self, heartbeat: object) -> None:
        for record in self._feed.read() if self._feed else []:
            self._show(record)
