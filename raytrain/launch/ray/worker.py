"""What Ray Train's actors import. Its controller loads this too, so torch is imported late."""

import importlib
import os
import socket
import threading
import traceback
from dataclasses import asdict, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import ray.train
from ray.train.backend import Backend, BackendConfig

from raytrain.launch.ray.env import act_as_user, use_interface_of
from raytrain.runs.logs import LOG
from raytrain.storage import s3

if TYPE_CHECKING:
    from torch.distributed import Store

    from raytrain.engine.group import RankInfo


@cache
def _importing() -> threading.Thread:
    """Made on first use, because early Python 3.13 cannot start a thread from before a fork."""
    return threading.Thread(
        target=importlib.import_module, args=("raytrain.engine.worker",), daemon=True
    )


def _import_ahead() -> None:
    """Load torch while Ray Train starts the rest of its actors."""
    _importing().start()


class _OwnGroup(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the other GPUs of the machine

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(_import_ahead)


@dataclass
class OwnGroupConfig(BackendConfig):
    """Leaves the process group to the worker function. On one machine it forms over a file.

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
    _importing().join()
    try:
        heartbeat = _work(order, rank)
    except Exception:  # noqa: BLE001 (untold, it would pass for a death, and be retried)
        reason = f"Rank {rank} could not start:\n{traceback.format_exc().rstrip()}"
        heartbeat = {"rank": rank, "pid": os.getpid(), "outcome": "failed", "reason": reason}
    if heartbeat["outcome"] not in ("finished", "stopped"):
        raise RankFailedError(heartbeat)
    return heartbeat


def _rank_info(order: dict[str, Any], rank: int) -> "RankInfo":
    import torch.distributed as dist
    from ray.train.torch import get_device

    from raytrain.engine.group import RankInfo

    workers, node = order["job"]["workers"], None
    if order["rendezvous"]:
        store: dist.Store = dist.FileStore(order["rendezvous"], workers)
    else:
        address = ray.util.get_node_ip_address()
        use_interface_of(address, os.environ)
        store, node = _meet(address, rank, workers), f"{socket.gethostname()} ({address})"
    return RankInfo(
        rank, get_device(), store, lambda: ray.train.get_preemption_info() is not None, node
    )


def _meet(address: str, rank: int, workers: int) -> "Store":
    """Rank 0 listens on its node's own address. Left to itself, torch would listen on all."""
    from ray.train.collective import broadcast_from_rank_zero
    from torch.distributed import TCPStore

    if rank:
        told: Any = broadcast_from_rank_zero(None)
        return TCPStore(told[0], told[1], workers)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=workers)
    where = address, listener.getsockname()[1]
    store = TCPStore(
        *where, workers, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    broadcast_from_rank_zero(where)
    return store


def _work(order: dict[str, Any], rank: int) -> dict[str, Any]:
    act_as_user(order)
    log = s3.parse(order["job"]["run"]) / LOG
    if "cluster" not in order and not isinstance(log, s3.S3Path):
        # Ray forwards output with a delay, which would lose a dying worker's last words.
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    from raytrain.engine.job import Job
    from raytrain.engine.worker import run_worker

    return asdict(run_worker(Job(**order["job"]), _rank_info(order, rank)))


def measure_rank(order: dict[str, Any]) -> dict[str, Any] | None:
    _importing().join()
    from raytrain.engine.monitor.bandwidth import measure

    rank = ray.train.get_context().get_world_rank()
    try:
        return measure(_rank_info(order, rank), order["job"]["workers"], order["measure"])
    except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
        reason = f"Rank {rank}: {error}"
    raise RankFailedError({"rank": rank, "pid": os.getpid(), "outcome": "failed", "reason": reason})
