"""The torchrun launcher: the ranks exist already. Rank 0 is the driver, and sends the request."""

import os
import pickle
import signal
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from raytrain.engine.group import RankInfo
from raytrain.engine.job import PREPARING
from raytrain.launch.local import RECOVER_S, LocalLauncher
from raytrain.launch.machine import MachineResources
from raytrain.launch.ray.env import keep_on_loopback
from raytrain.launch.request import LaunchRequest
from raytrain.launch.signals import Signals


class TorchrunLauncher(LocalLauncher):
    def __init__(self) -> None:
        store, self.rank, workers = next(dist.rendezvous("env://", timeout=PREPARING))
        super().__init__(MachineResources(workers, int(os.environ["LOCAL_WORLD_SIZE"])))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"raytrain/{restart}", store)
        self._sent = self.rank > 0
        self._request: LaunchRequest | None = None
        if self.resources.local_workers == workers:
            keep_on_loopback(os.environ)

    def _send(self, request: LaunchRequest | None) -> None:
        if not self._sent:
            self._sent, self._request = True, request
            self.store.set("request", pickle.dumps(request))  # type: ignore[arg-type]

    def start_peers(self, request: LaunchRequest) -> RankInfo:
        """NCCL refuses two ranks on one GPU, so ranks that share GPUs talk over gloo."""
        self._send(request)
        device = self.resources.devices(request.device)[int(os.environ["LOCAL_RANK"])]
        one_node = self.resources.local_workers == request.workers  # or all could not agree
        apart = request.device == "cuda" and not (
            one_node and request.workers > self.resources.gpus()
        )
        return RankInfo(self.rank, device, self.store, backend="nccl" if apart else "gloo")

    def _next_round(self) -> None:
        """Give the next request, and its process group, keys of their own."""
        self.store, self._sent = dist.PrefixStore("next", self.store), self.rank > 0
        self._request = None

    def recover(self) -> bool:
        """A rank that waits in one of NCCL's collectives may never return, nor does a dead one."""
        if not super().recover():
            return False
        others = [f"released/{rank}" for rank in range(1, self.resources.workers)]
        try:
            self.store.wait(others, timedelta(seconds=RECOVER_S))
        except dist.DistError:
            return False
        self._next_round()
        return True

    def close(self) -> None:
        if self._request and self._request.repeatable:
            self._next_round()
        self._send(None)  # after a dry run or a mistake, the others may leave
        super().close()

    def follow(self) -> int:
        """Be a rank other than 0, in silence. Returns the exit status."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot end the wait below
        status = 0
        with suppress(dist.DistNetworkError):  # rank 0 held the store, and left with its message
            while request := pickle.loads(self.store.get("request")):
                status = self._serve(request)
                if not self._released:
                    break
                self.store.set(f"released/{self.rank}", "")
                self._next_round()
        return status

    def _serve(self, request: LaunchRequest) -> int:
        if request.attempt is None:  # there is nothing to save at a signal
            request.call(self.start_peers(request))
            return 0
        with Signals() as signals:
            self.start(request)
            while (result := self.poll()) is None and not signals.insisted:
                if signals.reason:
                    request.attempt.request_stop(signals.reason)
                self.wait(0.2)
        return int(result is None or result.failed)
