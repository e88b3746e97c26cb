"""Choosing a command's launcher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeAlias

import torch

from raytrain.errors import UsageError
from raytrain.launch.base import Launcher
from raytrain.launch.cluster import log_stream
from raytrain.launch.cluster.resources import ClusterResources
from raytrain.launch.local import LocalLauncher
from raytrain.launch.machine import MachineResources
from raytrain.launch.process import ProcessLauncher
from raytrain.launch.ray.connection import Connection
from raytrain.launch.ray.launcher import RayLauncher
from raytrain.launch.resources import under_torchrun
from raytrain.launch.torchrun import TorchrunLauncher
from raytrain.system import memory, optional
from raytrain.task import AnyTask

Workers: TypeAlias = int | Sequence[int]
"""A number of workers, or the least and the most."""


def torchrun_launcher(workers: Workers | None) -> TorchrunLauncher:
    """Only rank 0 returns. The others do what it asks of them, and exit."""
    if (launcher := TorchrunLauncher()).rank:
        raise SystemExit(launcher.follow())
    if workers and workers != (started := launcher.resources.workers):
        launcher.close()
        raise UsageError(f"--workers is {workers}, and torchrun started {started}.")
    return launcher


def ray_launcher(workers: Workers, device: str, preload: Sequence[str] = ()) -> RayLauncher:
    """On the cluster that this command runs on, or else on a private Ray. It starts no Ray yet."""
    least, most = (workers, workers) if isinstance(workers, int) else workers
    if log_stream.inside():
        host = Connection.open(private=False)
        return RayLauncher(ClusterResources(host, least, most), host)
    host = Connection.open(private=True, preload=preload)
    resources = MachineResources(on_gpus=host.keep_to)
    gpus = resources.gpus() if device != "cpu" and least < most else 0
    resources.resize(max(least, min(most, gpus or resources.cores())), device)
    resources.elastic = (least, most) if least < most else ()
    return RayLauncher(resources, host)


def choose_launcher(workers: Workers, device: str, auto: bool = False) -> Launcher:
    """For training without torchrun: Ray, unless that leaves one worker on this machine.

    With `auto`, the command must survive a lack of memory, for which the kernel kills a process.
    """
    launcher = ray_launcher(workers, device)
    if (resources := launcher.resources).on_cluster:
        return launcher
    if (fitting := resources.workers) == 1:
        launcher.close()
        apart = auto and not memory.capped() and (device == "cpu" or not resources.gpus())
        return (ProcessLauncher if apart else LocalLauncher)(resources)
    without = f"torchrun needs none: torchrun --nproc-per-node {fitting} -m raytrain …"
    optional.require("ray", f"Starting {fitting} workers", without)
    return launcher


@contextmanager
def training_launcher(
    configure: Callable[[], AnyTask], workers: Workers | None, default: Workers = 1
) -> Iterator[tuple[AnyTask, Launcher]]:
    """Yield the task and its launcher. The caller's torch is left as it was."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        held = stack.enter_context(ExitStack())  # released when the workers have gone
        if under_torchrun():  # the ranks meet first, so that a mistake in the settings is told once
            launcher: Launcher = stack.enter_context(closing(torchrun_launcher(workers)))
            task = configure()
        else:
            task = configure()
            train = task.config.train
            launcher = choose_launcher(workers or default, train.device, train.auto)
            stack.callback(launcher.close)
        held.callback(launcher.resources.release)
        yield task, launcher
