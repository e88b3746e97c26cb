"""Signals that ask a run to save and stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from raytrain.runs.attempt import PREEMPTION

REASONS = {
    signal.SIGINT: "Ctrl-C",
    signal.SIGTERM: "SIGTERM",
    signal.SIGHUP: "a closed terminal",
    # What schedulers send ahead of a time limit or a preemption, such as Slurm's --signal.
    signal.SIGUSR1: PREEMPTION,
    signal.SIGUSR2: PREEMPTION,
}


class Signals:
    """While open, these signals are only noted."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in REASONS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received.append(signal.Signals(number))

    @property
    def reason(self) -> str | None:
        return REASONS[self.received[0]] if self.received else None

    @property
    def insisted(self) -> bool:
        """Ctrl-C after any earlier signal. Schedulers repeat SIGTERM without meaning more."""
        return signal.SIGINT in self.received[1:]

    @property
    def exit_status(self) -> int:
        if not self.received:
            return 0
        return 130 if self.received[0] == signal.SIGINT else 143
