"""The torchrun launcher: the ranks exist already. Rank 0 is the driver, and sends the request."""

import os
import pickle
import signal

import torch.distributed as dist

from raytrain.engine.group import RankInfo
from raytrain.engine.job import PREPARING
from raytrain.launch.local import LocalLauncher
from raytrain.launch.ray.env import keep_on_loopback
from raytrain.launch.request import LaunchRequest
from raytrain.launch.resources import Resources
from raytrain.launch.signals import Signals


class TorchrunLauncher(LocalLauncher):
    def __init__(self) -> None:
        store, self.rank, workers = next(dist.rendezvous("env://", timeout=PREPARING))
        super().__init__(Resources(workers, int(os.environ["LOCAL_WORLD_SIZE"])))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"raytrain/{restart}", store)
        self._sent = self.rank > 0
        if self.resources.local_workers == workers:
            keep_on_loopback(os.environ)

    def _send(self, request: LaunchRequest | None) -> None:
        if not self._sent:
            self._sent = True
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

    def close(self) -> None:
        self._send(None)  # after a dry run or a mistake, the others may leave
        super().close()

    def follow(self) -> int:
        """Be a rank other than 0, in silence. Returns the exit status."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot end the wait below
        try:
            request: LaunchRequest | None = pickle.loads(self.store.get("request"))
        except dist.DistNetworkError:  # rank 0 held the store, and has left with its own message
            request = None
        if request is None:
            return 0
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
