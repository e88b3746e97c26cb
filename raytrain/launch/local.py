"""The local launcher: rank 0 in this process, and any other ranks in subprocesses. No Ray."""

import os
import pkgutil
import queue
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch.distributed as dist

from raytrain.engine.group import RankInfo
from raytrain.engine.worker import release
from raytrain.errors import RaytrainError, UsageError
from raytrain.launch.base import Launcher
from raytrain.launch.ray.env import keep_on_loopback
from raytrain.launch.request import LaunchRequest, LaunchResult, run_rank
from raytrain.launch.resources import Resources, showing
from raytrain.system.subprocess import ManagedProcess, attach

RECOVER_S = 30.0
"""How long the ranks get to leave an attempt that has run out of memory."""


class LocalLauncher(Launcher):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._thread: threading.Thread | None = None
        self._result = LaunchResult()
        self._released = False
        self._peers: list[ManagedProcess] = []
        self._scratch: Path | None = None

    def start(self, request: LaunchRequest) -> None:
        """Rank 0 gets a thread, which leaves the main one free for signals and the watchdog."""
        rank_info = self.start_peers(request)

        def work() -> None:
            self._result = run_rank(rank_info.rank, lambda: request.call(rank_info))
            if request.repeatable and self._result.recoverable:
                release(rank_info.device)
                self._released = True

        self._released = False
        self._thread = threading.Thread(target=work, name="worker", daemon=True)
        self._thread.start()

    def start_peers(self, request: LaunchRequest) -> RankInfo:
        """Start the other ranks, for a caller that is rank 0 itself. Returns the caller's place."""
        if request.workers == 1:
            return RankInfo(0, self.resources.devices(request.device)[0])
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="raytrain-"))
        keep_on_loopback(os.environ)
        environment = os.environ | showing(self.resources.visible_gpus())
        for rank in range(1, request.workers):
            arguments, log = [str(scratch), str(rank)], scratch / f"{rank}.log"
            self._peers.append(ManagedProcess(__name__, arguments, environment, log, Path.cwd()))
        for rank, peer in enumerate(self._peers, 1):
            peer.send(request)
            if not peer.await_reply():  # the rendezvous would wait for it without end
                raise self._death(rank)
        return _rank_info(request, 0, scratch)

    def _death(self, rank: int) -> RaytrainError:
        assert self._scratch
        tail = (self._scratch / f"{rank}.log").read_text(errors="replace")[-2000:].strip()
        cause = f"The end of its log:\n{tail}" if tail else "It may have run out of memory."
        return RaytrainError(f"Rank {rank} died. {cause}")

    def peer_error(self) -> RaytrainError | None:
        """After rank 0 has lost contact: return the error of the rank that is to blame."""
        deadline = time.monotonic() + 5
        while self._peers and time.monotonic() < deadline:
            for rank, peer in enumerate(self._peers, 1):
                alive = peer.alive
                if failed := peer.reply():
                    usage = failed.exit_status == UsageError.exit_status
                    return (UsageError if usage else RaytrainError)(failed.reason)
                if not alive:
                    return self._death(rank)
            time.sleep(0.02)
        return None

    def poll(self) -> LaunchResult | None:
        return None if self._thread and self._thread.is_alive() else self._result

    def recover(self) -> bool:
        self.wait(RECOVER_S)
        return self._released

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def close(self) -> None:
        self.wait(0.2)
        for peer in self._peers:
            peer.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


def _rank_info(request: LaunchRequest, rank: int, scratch: Path) -> RankInfo:
    store = dist.FileStore(str(scratch / "store"), request.workers)
    return RankInfo(rank, Resources(request.workers).devices(request.device)[rank], store)


def main() -> None:
    scratch, rank = Path(sys.argv[1]), int(sys.argv[2])
    requests: queue.SimpleQueue[LaunchRequest] = queue.SimpleQueue()
    reply = attach(requests.put, str(scratch))
    pkgutil.resolve_name((request := requests.get()).call.function)
    reply("ready")
    if (result := run_rank(rank, lambda: request.call(_rank_info(request, rank, scratch)))).failed:
        reply(result.heartbeats[0])
        os._exit(1)  # which rank 0 notices
    threading.Event().wait()  # the command ends its subprocesses


if __name__ == "__main__":
    main()
