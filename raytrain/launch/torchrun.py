"""Running under torchrun: rank 0 is also the driver, and tells the others their job."""

import json
import os
import signal
from dataclasses import asdict

import torch.distributed as dist

from raytrain.engine.group import RankInfo
from raytrain.engine.job import PREPARING, Job
from raytrain.launch.base import InProcess, device_of
from raytrain.launch.ray.env import keep_on_loopback
from raytrain.launch.signals import Signals


class Torchrun(InProcess):
    def __init__(self) -> None:
        store, self.rank, workers = next(dist.rendezvous("env://", timeout=PREPARING))
        super().__init__(workers, int(os.environ["LOCAL_WORLD_SIZE"]))
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"raytrain/{restart}", store)
        if self.here == workers:
            keep_on_loopback(os.environ)

    def rank_info(self, job: Job) -> RankInfo:
        """NCCL refuses two ranks on one GPU, so ranks that share GPUs talk over gloo."""
        device = device_of(int(os.environ["LOCAL_RANK"]), job.device)
        apart = job.device == "cuda" and self.here <= self.gpus()
        return RankInfo(self.rank, device, self.store, backend="nccl" if apart else "gloo")

    def start(self, job: Job) -> None:
        self.store.set("job", json.dumps(asdict(job)))
        super().start(job)

    def close(self) -> None:
        if not self.store.check(["job"]):
            self.store.set("job", "null")  # a dry run or a mistake: the others may leave
        super().close()

    def follow(self) -> int:
        """Be a rank other than 0, in silence. Returns the exit status."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot end the wait below
        try:
            stored = json.loads(self.store.get("job"))
        except dist.DistNetworkError:  # rank 0 held the store, and has left with its own message
            stored = None
        if stored is None:
            return 0
        job = Job(**stored)
        with Signals() as signals:
            InProcess.start(self, job)
            while (ending := self.poll()) is None and not signals.insisted:
                if signals.reason:
                    job.attempt.request_stop(signals.reason)
                InProcess.close(self)
        return 0 if ending and ending.heartbeats[0].outcome in ("finished", "stopped") else 1
