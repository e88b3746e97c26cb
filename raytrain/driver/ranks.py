"""The ranks of `evaluate` and `predict`. The command is rank 0, and sends the others the model.

They write nothing and hold no state, so on one machine they need none of Ray's services, nor its
time to start. On a cluster, rank 0 is a worker too: see `cluster_ranks.py`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from raytrain.driver.launchers import torchrun_launcher
from raytrain.driver.reporter import Reporter
from raytrain.engine.devices import note_fault
from raytrain.engine.group import Group, RankInfo
from raytrain.engine.job import PREPARING
from raytrain.engine.monitor.failures import lost_contact
from raytrain.errors import RaytrainError
from raytrain.inference.evaluate import SplitView, predict_view
from raytrain.inference.model import SavedModel
from raytrain.inference.predict import InferenceModel
from raytrain.launch.local import LocalLauncher
from raytrain.launch.machine import MachineResources
from raytrain.launch.request import Call, LaunchRequest
from raytrain.launch.resources import Resources, on_fewer_gpus, under_torchrun
from raytrain.runs.attempt import Heartbeat
from raytrain.system import memory
from raytrain.task import AnyTask


def inference_launcher(workers: int | None) -> LocalLauncher:
    if under_torchrun():
        return torchrun_launcher(workers)
    return LocalLauncher(MachineResources(workers or 1))


@contextmanager
def holding(resources: Resources, task: AnyTask, reporter: Reporter) -> Iterator[None]:
    """Fit the ranks to this machine's GPUs, and keep other commands off those."""
    if not under_torchrun():
        resources.resize(resources.asked, task.config.train.device)
    try:
        resources.hold(task, reporter.say)
        yield
    finally:
        resources.release()


def _join(info: RankInfo, size: int, threads: int, timeout: timedelta) -> Group:
    """Return the group that computes. Only Python objects travel, so gloo serves GPUs too."""
    if size > 1:
        dist.init_process_group(
            "gloo", store=info.store, rank=info.rank, world_size=size, timeout=timeout
        )
    torch.set_num_threads(threads)
    if info.device.type == "cuda":
        torch.cuda.set_device(info.device)
    memory.tune_for_training()
    return Group(info.rank, size, info.device, Heartbeat(info.rank, os.getpid()))


def _is_bystander(group: Group, error: Exception) -> bool:
    return group.heartbeat.waiting and lost_contact(error)


def assist(size: int, threads: int, view: SplitView | None, info: RankInfo) -> None:
    """What the ranks other than 0 run."""
    group = _join(info, size, threads, PREPARING)
    try:
        saved = SavedModel.receive(group)
        if view:
            predict_view(saved, view, group)
        else:
            InferenceModel(saved, device=group.device).assist(group)
        group.broadcast(None)  # no rank leaves while its last message is on its way
        dist.destroy_process_group()
    except RuntimeError as error:
        if not _is_bystander(group, error):  # the rank that left has its own message
            raise


@contextmanager
def ranks(
    launcher: LocalLauncher, saved: SavedModel, reporter: Reporter, view: SplitView | None = None
) -> Iterator[Group]:
    """Give the other ranks the model, and a `view` to evaluate. Without one, they await inputs.

    Call it within `holding`.
    """
    resources, train = launcher.resources, saved.task.config.train
    placement = resources.place(train)
    size, threads = placement.workers, placement.threads
    for warning in placement.warnings:
        reporter.say(warning, "warning")
    if size < resources.asked:
        reporter.say(f"{on_fewer_gpus(resources.asked, size)}. The result is the same.", "warning")
    call = Call(f"{__name__}:assist", (size, threads, view))
    info = launcher.start_peers(LaunchRequest(call, size, threads, placement.device))
    group = _join(info, size, threads, timedelta(seconds=train.timeout) or PREPARING)
    failed = True
    try:
        if size > 1:
            saved.send(group)
        del saved  # the caller may want its memory back
        yield group
        group.broadcast(None)
        failed = False
    except RuntimeError as error:
        note_fault(error)
        if not _is_bystander(group, error):
            raise
        told = f"Another rank failed, or hung for longer than train.timeout: {error}"
        raise launcher.peer_error() or RaytrainError(told) from None
    finally:
        launcher.close()
        # After a failure under torchrun, the others stay until this rank has printed its error.
        if size > 1 and not (failed and under_torchrun()):
            dist.destroy_process_group()
