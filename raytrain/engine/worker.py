"""The function that every worker runs, in Ray, under torchrun or in the calling process."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from raytrain.config import TrainConfig
from raytrain.engine import devices
from raytrain.engine.group import Group, RankInfo
from raytrain.engine.job import PREPARING, STARTUP_S, Job
from raytrain.engine.monitor.failures import (
    explain,
    hardware_fault,
    lost_contact,
    out_of_memory,
    stage_of,
)
from raytrain.engine.monitor.system import SystemSampler, lacking
from raytrain.engine.precision import matmul_precision
from raytrain.engine.prepare import on_this_node
from raytrain.engine.profiling.trainer import ProfilingTrainer
from raytrain.engine.trainer import Trainer
from raytrain.engine.update import DivergedError
from raytrain.errors import RaytrainError
from raytrain.runs.attempt import Attempt, Heartbeat, Stage
from raytrain.runs.journal import note
from raytrain.runs.run import RunDir
from raytrain.storage import paths
from raytrain.system import memory
from raytrain.task import AnyTask


class _HeartbeatThread(threading.Thread):
    """Publishes the heartbeat and polls for a stop request, so that the loop touches no file."""

    def __init__(self, attempt: Attempt, heartbeat: Heartbeat) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self.attempt = attempt
        self.heartbeat = heartbeat
        self.stop = threading.Event()
        self._over = threading.Event()
        self._writing = threading.Lock()

    def run(self) -> None:
        while True:
            with suppress(OSError, MemoryError):  # a full disk or memory is for the loop to report
                if signal.SIGTERM in signal.sigpending():  # a worker in Ray has it blocked
                    self.attempt.request_stop("SIGTERM")
                if self.attempt.stop_reason():
                    self.stop.set()
                if self.heartbeat.beats % 5 == 0 or self.heartbeat.held:
                    self.publish()
            self.heartbeat.beats += 1
            if self._over.wait(self.attempt.run.poll_interval_s):
                return

    def publish(self) -> None:
        with self._writing, suppress(OSError, MemoryError):
            self.heartbeat.oom_kills = memory.oom_kills()
            self.attempt.write_heartbeat(self.heartbeat)

    def close(self) -> None:
        self._over.set()
        self.join()
        self.publish()


def run_worker(
    job: Job,
    rank_info: RankInfo,
    on_finish: Callable[[Attempt, AnyTask, torch.nn.Module | None], object] | None = None,
) -> Heartbeat:
    """Train this rank's part of a job. Never raises: the returned heartbeat holds the outcome.

    Rank 0 of a finished run calls `on_finish`, with the model unless that is sharded.
    """
    heartbeat = Heartbeat(rank_info.rank, os.getpid())
    heartbeat.node = rank_info.node or heartbeat.node
    thread = _HeartbeatThread(job.attempt, heartbeat)
    thread.start()
    disk = job.attempt.run.path if job.attempt.run.on_disk else paths.cache()
    sampler, trainer = SystemSampler(heartbeat, rank_info.device, disk), None
    try:
        run = RunDir(job.attempt.run.path)
        task = run.task()
        device, forced = rank_info.device, bool(rank_info.backend)
        group = Group(rank_info.rank, job.workers, device, heartbeat, forced=forced)
        if task.config.train.auto and device.type == "cpu":
            group.publish = thread.publish
        if device.type == "cuda":
            torch.cuda.set_device(device)
            devices.try_out(device)
        sampler.start()
        if group.is_rank_zero and job.number == 1 and (text := lacking(device)):
            note(run.folder, text)
        data = Path(job.data) if job.data else _node_data(job, task, run, rank_info, group)
        _set_up(job, task.config.train, rank_info, group)
        kind = partial(ProfilingTrainer, job.timed_steps) if job.timed_steps else Trainer
        with matmul_precision(device, task.config.train.precision):
            while True:
                trainer = kind(
                    task, run, job.attempt, data, group, thread.stop, rank_info.preempted
                )
                memory.tune_for_training(keep=not _short_of_memory(task.config.train))
                heartbeat.phase = "training"
                thread.publish()  # at once: a stop kills workers that are starting, without a save
                if outcome := trainer.run(job.test, job.pause_points):
                    break
                trainer = None  # a device may have no room for two models
                memory.collect()
        trainer.logger.flush()
        if on_finish and outcome == "finished" and group.is_rank_zero and not job.timed_steps:
            sharded = trainer.checkpointer.strategy.layout is not None
            on_finish(job.attempt, task, None if sharded else trainer.checkpointer.model)
        sampler.close()
        group.gather(None)  # no rank leaves while rank 0 still writes
        group.broadcast(None)
        heartbeat.outcome = outcome
        if group.distributed:
            trainer.update.release()
            dist.destroy_process_group()
    except BaseException as error:  # noqa: BLE001 (the process boundary: the driver reports it)
        devices.note_fault(error)
        if out_of_memory(error):
            heartbeat.short_in = _stage(error, heartbeat, rank_info.device, trainer)
        heartbeat.reason = explain(error, rank_info.rank, heartbeat.step)
        heartbeat.exit_status = error.exit_status if isinstance(error, RaytrainError) else 1
        lost = heartbeat.waiting and lost_contact(error)
        if trainer:
            with suppress(RaytrainError, OSError):
                trainer.logger.flush()
            with suppress(RaytrainError, RuntimeError, MemoryError):
                trainer.checkpointer.wait()  # what it writes is from before the failure
                if isinstance(error, DivergedError):
                    trainer.group.broadcast(None)
        heartbeat.outcome = "hardware" if hardware_fault(error) else "lost" if lost else "failed"
        thread.publish()  # at once, since a process whose GPU is broken may abort
    sampler.close()
    thread.close()
    return heartbeat


def _short_of_memory(train: TrainConfig) -> bool:
    """FSDP's gathered blocks would fragment a kept heap, until it outgrows the whole model."""
    return train.strategy != "ddp" or (train.auto and memory.capped())


def _stage(
    error: BaseException, heartbeat: Heartbeat, device: torch.device, trainer: Trainer | None
) -> Stage:
    traceback.clear_frames(error.__traceback__)  # they hold the memory that all else here needs
    stage = stage_of(error, heartbeat.phase, device)
    if stage == "step" and trainer and trainer.config.train.batch_tokens:  # its batches vary
        micro_batches = trainer.plan.micro_batches(heartbeat.step + 1)
        return "example" if all(len(each.indices) == 1 for each in micro_batches) else stage
    return stage


def release(device: torch.device) -> None:
    """After `run_worker` has failed: free all that it held, so that this process can run another.

    Leaving the process group also ends the collective in which other ranks wait over gloo.
    """
    if "torch._dynamo" in sys.modules:  # the next attempt compiles as a new process would
        torch.compiler.reset()
    frozen = gc.get_freeze_count()
    memory.collect()  # DDP goes before its group: see `GradientStep.release`
    if dist.is_initialized():
        # DTensor's caches keep FSDP's meshes, and through them the groups and their sockets:
        # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/device_mesh.py#L210
        for mesh in [each for each in gc.get_objects() if type(each) is dist.DeviceMesh]:
            getattr(mesh, "_pg_registry", {}).clear()
        if dist.get_backend() == "nccl":  # which would first wait for collectives that never end
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()
        memory.collect()
    if frozen:  # now, or a search's actor would freeze the next model, and never free it
        gc.freeze()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _node_data(job: Job, task: AnyTask, run: RunDir, rank_info: RankInfo, group: Group) -> Path:
    """Prepare the data on this node, and wait for all nodes, however long that takes."""
    done = threading.Event()

    def keep_moving() -> None:
        while not done.wait(1.0):
            group.heartbeat.moves += 1

    threading.Thread(target=keep_moving, daemon=True).start()
    try:
        folder = on_this_node(task, run, job.number, lambda *_: None, _node_devices(rank_info))
    except RaytrainError as error:
        raise type(error)(f"On {group.heartbeat.node}: {error}") from None
    finally:
        done.set()
    if rank_info.store and job.workers > 1:
        with group.waiting():
            rank_info.store.set(f"prepared/{rank_info.rank}", "")
            rank_info.store.wait([f"prepared/{rank}" for rank in range(job.workers)], PREPARING)
    return folder


def _node_devices(rank_info: RankInfo) -> list[torch.device]:
    """Return the devices of this node's workers. Ray shows each the GPUs of them all, no others."""
    if rank_info.device.type != "cuda":
        return [rank_info.device]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _set_up(job: Job, train: TrainConfig, rank_info: RankInfo, group: Group) -> None:
    torch.set_num_threads(job.threads)
    cuda = rank_info.device.type == "cuda"
    # On a CPU it costs little, and without it threads may add in any order.
    torch.set_deterministic_debug_mode("error" if train.deterministic else 0 if cuda else "warn")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if group.distributed:
        backend = rank_info.backend or ("nccl" if cuda else "gloo")
        # The driver's watchdog fires first, because it can name the rank that hangs.
        timeout_s = max(train.timeout, STARTUP_S) + 60 if train.timeout else 1e7
        with group.waiting():
            dist.init_process_group(
                backend,
                store=rank_info.store,
                rank=rank_info.rank,
                world_size=job.workers,
                timeout=timedelta(seconds=timeout_s),
                device_id=rank_info.device if backend == "nccl" else None,
            )
