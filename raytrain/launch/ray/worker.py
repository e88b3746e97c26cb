"""What Ray Train's actors import. Its controller loads this too, so torch is imported late."""

import importlib
import os
import socket
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray.train
from ray.train.backend import Backend, BackendConfig

from raytrain.launch.ray.env import act_as_user, use_interface_of
from raytrain.launch.request import LaunchRequest, LaunchResult, run_rank
from raytrain.runs.logs import LOG

if TYPE_CHECKING:
    from torch.distributed import Store

    from raytrain.engine.group import RankInfo


@cache
def _importing() -> threading.Thread:
    """Made on first use, because early Python 3.13 cannot start a thread from before a fork."""
    return threading.Thread(
        target=importlib.import_module, args=("raytrain.engine.worker",), daemon=True
    )


def _import_torch() -> None:
    """Load torch while Ray Train starts the rest of its actors."""
    _importing().start()


class _OwnGroup(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see the other GPUs of the machine

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(_import_torch)


@dataclass
class OwnGroupConfig(BackendConfig):
    """Leaves the process group to the worker function. On one machine it forms over a file.

    TorchConfig's TCP store would listen on every interface, and ask DNS for its peers' names:
    https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/torch/config.py
    """

    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _OwnGroup


class RankFailedError(Exception):
    """Carries a rank's last heartbeat, and makes Ray end the other ranks."""


def train_loop(config: dict[str, Any]) -> LaunchResult:
    request, rank = config["request"], ray.train.get_context().get_world_rank()
    _importing().join()
    result = run_rank(rank, lambda: request.call(_set_up(request, rank, config["rendezvous"])))
    if result.failed:
        raise RankFailedError(result.heartbeats[0])
    return result


def _set_up(request: LaunchRequest, rank: int, rendezvous: Path) -> "RankInfo":
    from ray.train.torch import get_device
    from torch.distributed import FileStore

    from raytrain.engine.group import RankInfo

    act_as_user(request)
    if request.on_cluster:
        address = ray.util.get_node_ip_address()
        use_interface_of(address, os.environ)
        store, node = _meet(address, rank, request.workers), f"{socket.gethostname()} ({address})"
    else:
        store, node = FileStore(str(rendezvous), request.workers), None
        if request.attempt and request.attempt.run.on_disk:
            # Ray forwards output with a delay, which would lose the end of a dying worker's log.
            (log := request.attempt.run.path / LOG).parent.mkdir(exist_ok=True)
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
    return RankInfo(
        rank, get_device(), store, lambda: ray.train.get_preemption_info() is not None, node
    )


def _meet(address: str, rank: int, workers: int) -> "Store":
    """Rank 0 listens on its node's own address. Left to itself, torch would listen on all:

    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/csrc/distributed/c10d/TCPStore.cpp
    """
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
