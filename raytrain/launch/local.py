"""The workers of `evaluate` and `predict`. The command is rank 0, and the others are its helpers.

They write nothing and hold no state, so they need none of Ray's services, nor its time to start.
Under torchrun, its ranks are the team.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from raytrain.engine.devices import Gpus, find_gpus
from raytrain.engine.group import Group
from raytrain.engine.job import PREPARING
from raytrain.engine.monitor.failures import lost_contact
from raytrain.errors import RaytrainError, UsageError
from raytrain.inference.evaluate import SplitView, predict_view
from raytrain.inference.model import SavedModel
from raytrain.inference.predict import InferenceModel
from raytrain.launch import torchrun
from raytrain.launch.base import device_of, fit_to_gpus, place_here
from raytrain.launch.ray.env import keep_on_loopback
from raytrain.launch.resources import Placement, on_fewer_gpus, under_torchrun
from raytrain.runs.attempt import Heartbeat
from raytrain.system import memory
from raytrain.system.subprocess import ManagedProcess, attach

READY = "ready"


def _join(store: dist.Store, rank: int, size: int, patience: timedelta) -> Group:
    """Only Python objects travel, so gloo serves GPUs too."""
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    return Group(rank, size, torch.device("cpu"), Heartbeat(rank, os.getpid()))


def _is_bystander(group: Group, error: BaseException) -> bool:
    return group.heartbeat.waiting and lost_contact(error)


def _settle(group: Group, placement: Placement, local_rank: int) -> Group:
    torch.set_num_threads(placement.threads)
    device = device_of(local_rank, placement.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    memory.tune_for_training()
    return Group(group.rank, group.size, device, group.heartbeat)


def _follow(group: Group, local_rank: int) -> None:
    nothing: Any = None
    placement, split_view = group.broadcast(nothing)
    saved, group = SavedModel.receive(group), _settle(group, placement, local_rank)
    if split_view:
        predict_view(saved, split_view, group)
    else:
        InferenceModel(saved, device=group.device).assist(group)
    group.broadcast(None)  # no rank leaves while its last message is on its way
    dist.destroy_process_group()


class Team:
    """Use it as a context. Under torchrun, a rank other than 0 calls `follow` instead."""

    def __init__(self, workers: int | None = None) -> None:
        self._torchrun = torchrun.Torchrun() if under_torchrun() else None
        self.size = self._torchrun.workers if self._torchrun else workers or 1
        self.rank = self._torchrun.rank if self._torchrun else 0
        self.warnings: tuple[str, ...] = ()
        self._asked = workers
        self._subprocesses: list[ManagedProcess] = []
        self._scratch: Path | None = None
        self._group = Group(0, 1, torch.device("cpu"), Heartbeat(0, os.getpid()))
        if self._torchrun and self.size > 1:
            self._group = _join(self._torchrun.store, self.rank, self.size, PREPARING)

    def follow(self) -> int:
        """Work for rank 0, in silence. Returns the exit status."""
        try:
            _follow(self._group, int(os.environ["LOCAL_RANK"]))
        except RuntimeError as error:
            if not _is_bystander(self._group, error):  # the rank that left has its own message
                raise
        return 0

    def __enter__(self) -> Self:
        if self._asked not in (None, self.size):
            raise UsageError(f"--workers is {self._asked}, and torchrun started {self.size}.")
        return self

    def begin(self, saved: SavedModel, split_view: SplitView | None = None) -> Group:
        """Give the others the model, and a portion to evaluate. Without one, they await inputs."""
        train, asked = saved.task.config.train, self.size
        self.size = asked if self._torchrun else fit_to_gpus(asked, train.device)
        here = self._torchrun.here if self._torchrun else self.size
        gpus = Gpus() if train.device == "cpu" else find_gpus()
        placement = place_here(train, self.size, here, gpus, asked)
        self.warnings = tuple(each.replace("training", "result") for each in placement.warnings)
        if self.size < asked:
            self.warnings += (f"{on_fewer_gpus(asked, self.size)}. The result is the same.",)
        if self.size > 1:
            if not self._torchrun:
                self._recruit(timedelta(seconds=train.timeout) or PREPARING)
            self._group.broadcast((placement, split_view))
            saved.send(self._group)
        return _settle(self._group, placement, 0)

    def _recruit(self, patience: timedelta) -> None:
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="raytrain-"))
        keep_on_loopback(os.environ)
        for rank in range(1, self.size):
            arguments = [str(scratch), str(rank), str(self.size)]
            log = scratch / f"{rank}.log"
            self._subprocesses.append(
                ManagedProcess(__name__, arguments, os.environ, log, Path.cwd())
            )
        for rank, process in enumerate(self._subprocesses, 1):
            if process.await_reply() != READY:
                raise self._death(rank)
        self._group = _join(
            dist.FileStore(str(scratch / "store"), self.size), 0, self.size, patience
        )

    def _death(self, rank: int) -> RaytrainError:
        assert self._scratch
        words = (self._scratch / f"{rank}.log").read_text(errors="replace")[-2000:].strip()
        cause = f" The end of its log:\n{words}" if words else " It may have run out of memory."
        return RaytrainError(f"Rank {rank} died.{cause}")

    def _fault(self, error: BaseException) -> RaytrainError:
        """Rank 0 has only lost contact. Find out which helper is to blame, and why."""
        deadline = time.monotonic() + 5
        while self._subprocesses and time.monotonic() < deadline:
            for rank, process in enumerate(self._subprocesses, 1):
                alive = process.alive
                if reply := process.reply():
                    told = json.loads(reply)
                    return (UsageError if told["usage"] else RaytrainError)(told["reason"])
                if not alive:
                    return self._death(rank)
            time.sleep(0.02)
        return RaytrainError(f"Another rank failed, or hung for longer than train.timeout: {error}")

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error and _is_bystander(self._group, error):
                raise self._fault(error) from None
            if error is None:
                self._group.broadcast(None)
        finally:
            for process in self._subprocesses:
                process.close()
            # After a failure under torchrun, the others stay until this rank has had its say.
            if self._group.size > 1 and (self._subprocesses or error is None):
                dist.destroy_process_group()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)


def main() -> None:
    scratch, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    reply = attach(lambda line: None, scratch)
    reply(READY)
    group = _join(dist.FileStore(f"{scratch}/store", size), rank, size, PREPARING)
    try:
        _follow(group, rank)
    except Exception as error:  # noqa: BLE001 (the process boundary: rank 0 reports it)
        if not _is_bystander(group, error):
            told = f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"
            reason = str(error) if isinstance(error, RaytrainError) else told
            reply(json.dumps({"reason": reason, "usage": isinstance(error, UsageError)}))
            os._exit(1)  # which rank 0 notices
    threading.Event().wait()  # the command ends its helpers


if __name__ == "__main__":
    main()
