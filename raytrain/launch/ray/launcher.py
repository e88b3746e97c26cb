"""The Ray launcher: a TorchTrainer for each request, on a private Ray or on a cluster."""

import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from raytrain.launch.base import Launcher
from raytrain.launch.ray import libraries
from raytrain.launch.ray.connection import Connection
from raytrain.launch.ray.trainer import fit
from raytrain.launch.request import LaunchRequest, LaunchResult
from raytrain.launch.resources import Resources
from raytrain.runs.attempt import Attempt

LEAVE_S = 60.0
"""After this, workers that have saved and still not ended are killed."""


class RayLauncher(Launcher):
    restartable = True

    def __init__(self, resources: Resources, host: Connection | Path) -> None:
        """An actor of a private Ray needs no connection, and gives its host's scratch folder."""
        super().__init__(resources)
        self._host, self._leaving_since = host, 0.0
        self._request: LaunchRequest | None = None
        self._future: Future[LaunchResult] = Future()

    def reserve(self, request: LaunchRequest) -> int | None:
        if self._request:  # the last workers have saved, and are leaving
            self._leaving_since = self._leaving_since or time.monotonic()
            if not self.poll() and time.monotonic() - self._leaving_since > LEAVE_S:
                self.close()
            return None
        return super().reserve(request)

    def start(self, request: LaunchRequest) -> None:
        request = replace(request, imports=libraries.in_use())
        self._request, self._leaving_since = request, 0.0
        if isinstance(host := self._host, Path):
            self._future = ThreadPoolExecutor(1).submit(fit, replace(request, scratch=host))
            return
        host.connect(request.threads)
        if request.attempt:
            host.log.send_to(request.attempt.run)
        host.send(self.resources.claim(request))

    def poll(self) -> LaunchResult | None:
        assert self._request
        if isinstance(host := self._host, Path):
            result = self._future.result() if self._future.done() else None
        else:
            alive = host.alive
            if (result := host.take(self._request.call)) is None and not alive:
                result = LaunchResult(error="Ray ended unexpectedly")
            if result and result.error and host.private:  # the next attempt gets a new Ray
                host.close()
        if result:
            self._request = None
        return result

    def close(self) -> None:
        request, self._request = self._request, None
        if isinstance(self._host, Connection):
            self._host.close()
        elif request and request.attempt:
            self._free_workers(request.attempt)

    def _free_workers(self, attempt: Attempt) -> None:
        """This Ray lives on, so wait until its workers are free. Any that hang are killed."""
        killed = set()
        # Once one rank has ended well, all are past their last collective and only tidy up.
        outcomes = {each.outcome for each in attempt.heartbeats().values()}
        while wait([self._future], 30.0 if outcomes & {"finished", "stopped"} else 1.0).not_done:
            for each in attempt.heartbeats().values():
                if each.outcome is None and each.pid not in killed:
                    killed.add(each.pid)
                    with suppress(ProcessLookupError):
                        if os.getsid(each.pid) == os.getsid(0):
                            os.kill(each.pid, signal.SIGKILL)
