"""What Ray Train's actors import. Its controller loads this too, so torch is imported late."""

import os
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ray.train
from ray.train.backend import Backend, BackendConfig


class _OwnGroup(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the other GPUs of the machine


@dataclass
class OwnGroupConfig(BackendConfig):
    """Leaves the process group to the worker function, which forms it over a file.

    TorchConfig's TCP store would listen on every interface, and ask DNS for its peers' names.
    """

    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _OwnGroup


class RankFailedError(Exception):
    """Carries a rank's last pulse, and makes Ray end the other ranks."""


def train_rank(order: dict[str, Any]) -> dict[str, Any]:
    rank = ray.train.get_context().get_world_rank()
    try:
        pulse = _work(order, rank)
    except Exception:  # noqa: BLE001 (untold, it would pass for a death, and be retried)
        reason = f"Rank {rank} could not start:\n{traceback.format_exc().rstrip()}"
        pulse = {"rank": rank, "pid": os.getpid(), "outcome": "failed", "reason": reason}
    if pulse["outcome"] not in ("finished", "stopped"):
        raise RankFailedError(pulse)
    return pulse


def _work(order: dict[str, Any], rank: int) -> dict[str, Any]:
    # The private HOME is for Ray's own processes; a task expects the user's, and their folder.
    os.environ["HOME"] = order["home"]
    os.chdir(order["cwd"])
    # Ray forwards output with a delay, which would lose a dying worker's last words.
    with (Path(order["job"]["run"]) / "logs" / "workers.log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)

    import torch.distributed as dist
    from ray.train.torch import get_device

    from raytrain.engine.job import Job
    from raytrain.engine.worker import Seat, work

    job = Job(**order["job"])
    seat = Seat(
        rank=rank,
        device=get_device(),
        store=dist.FileStore(order["rendezvous"], job.workers),
        notice=lambda: ray.train.get_preemption_info() is not None,
    )
    return asdict(work(job, seat))
