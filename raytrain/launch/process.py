"""The process launcher: one worker in a subprocess, so that the command outlives its death."""

import os
import queue
import threading
from pathlib import Path

import torch

from raytrain.engine.group import RankInfo
from raytrain.launch.base import Launcher
from raytrain.launch.request import LaunchRequest, LaunchResult, run_rank
from raytrain.system.subprocess import ManagedProcess, attach


class ProcessLauncher(Launcher):
    restartable = True
    _worker: ManagedProcess | None = None

    def start(self, request: LaunchRequest) -> None:
        self.close()
        self._worker = ManagedProcess(__name__, [], os.environ, None, Path.cwd())
        self._worker.send(request)

    def poll(self) -> LaunchResult | None:
        assert self._worker
        alive = self._worker.alive
        result: LaunchResult | None = self._worker.reply()
        return result or (None if alive else LaunchResult(deaths={0: "ended"}, complete=True))

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def main() -> None:
    requests: queue.SimpleQueue[LaunchRequest] = queue.SimpleQueue()
    reply, request = attach(requests.put), requests.get()
    reply(run_rank(0, lambda: request.call(RankInfo(0, torch.device(request.device)))))
    threading.Event().wait()  # the command ends its subprocesses


if __name__ == "__main__":
    main()
