"""The checks that come before a run, each with its result, and a real all-reduce."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from raytrain.config import TrainConfig
from raytrain.driver.watchdog import classify_exit
from raytrain.engine.job import STARTUP_S, Job
from raytrain.engine.prepare import prepare
from raytrain.errors import RaytrainError
from raytrain.launch.base import Launcher, fit_to_gpus
from raytrain.launch.cluster import log_stream, probe
from raytrain.launch.ray.launcher import LocalRay
from raytrain.launch.ray.on_cluster import Cluster
from raytrain.launch.resources import Placement, count
from raytrain.runs import home
from raytrain.storage import paths
from raytrain.task import AnyTask
from raytrain.tracking.store import full_uri, named_uri, reachable, redact

BYTES = 32 << 20
ROOM_S = 30.0


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def _versions(found: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _this_machine(launcher: Launcher, task: AnyTask | None) -> Iterator[Check]:
    yield Check(
        "machine", True, f"{count(launcher.cores(), 'core')} and {count(launcher.gpus(), 'GPU')}"
    )
    gpus = launcher.find_gpus()
    if (gpus.usable or gpus.problem) and not (task and task.config.train.device == "cpu"):
        told = f"{gpus.name}, {'with' if gpus.bf16 else 'without'} bf16"
        yield Check("GPUs", not gpus.problem, gpus.problem or told)
    unmet = probe.unmet()
    told = f"raytrain needs {', '.join(unmet)}" if unmet else _versions(probe.versions())
    yield Check("versions", not unmet, told)
    home.ensure_writable()
    yield Check("storage", True, f"{paths.storage()} can be written")
    if task:
        launcher.check(task)
        sizes = prepare(task, lambda *progress: None).examples
        yield Check("data", True, ", ".join(f"{n:,} {split}" for split, n in sizes.items()))


def _nodes(launcher: Cluster, task: AnyTask | None) -> Iterator[Check]:
    found = launcher.survey(task)
    yield Check("cluster", True, launcher.capacity.describe())
    yield from (Check(kind, False, text) for kind, text in found)
    nodes, failed = launcher.capacity.nodes, {kind for kind, _ in found}
    if "nodes" in failed:
        return
    every = "on every node"
    names = sorted({node.found["gpu_name"] for node in nodes if "gpu_name" in node.found})
    passed = {
        "GPUs": names and f"{', '.join(names)}: every node can use those that it advertises",
        "versions": f"{_versions(nodes[0].found['versions'])} {every}",
        "storage": f"{paths.storage()} can be written {every}",
        "data": task and task.config.data.path and f"{task.config.data.path} can be read {every}",
    }
    yield from (
        Check(kind, True, told) for kind, told in passed.items() if told and kind not in failed
    )


def _tracking() -> Check:
    store = redact(full_uri(named_uri()))
    trouble = reachable(full_uri(named_uri()))
    return Check("MLflow", not trouble, f"{store}: {trouble}" if trouble else store)


def _all_reduce(launcher: Launcher, where: Placement) -> Check:
    launcher.extras = {"measure": BYTES}
    with tempfile.TemporaryDirectory() as folder, closing(launcher):
        job, since = Job(folder, 1, "", where.workers, 1, where.device), time.monotonic()
        while launcher.reserve(job) is None:
            if time.monotonic() - since > ROOM_S:
                return Check("all-reduce", False, "Other jobs have the room that it needs.")
            time.sleep(0.1)
        launcher.start(job)
        while (ending := launcher.poll()) is None:
            if time.monotonic() - since > STARTUP_S:
                return Check("all-reduce", False, f"It did not end in {STARTUP_S:g} s.")
            time.sleep(0.1)
    if not (figures := ending.value):
        result = classify_exit({}, ending, where.workers)
        return Check("all-reduce", False, (result and result.reason) or "")
    told = (
        f"{figures['bytes_per_s'] / 1e9:.2f} GB/s for {BYTES >> 20} MiB, and "
        f"{figures['latency_s'] * 1000:.2f} ms for one number: {figures['backend']}, "
        f"{count(where.workers, 'worker')} on {count(figures['nodes'], 'node')}"
    )
    return Check("all-reduce", True, told, figures)


def examine(task: AnyTask | None, workers: int | None) -> Iterator[Check]:
    """Without a number of workers, it takes one for each GPU, or else for each node, or two."""
    train = (task.config.train if task else TrainConfig()).model_copy(update={"threads": 1})
    launcher = Cluster(1, 1) if log_stream.inside() else LocalRay(1)
    with closing(launcher):
        checks = (
            _nodes(launcher, task)
            if isinstance(launcher, Cluster)
            else _this_machine(launcher, task)
        )
        healthy = True
        try:
            for check in checks:
                healthy &= check.ok
                yield check
            yield _tracking()
            wanted = workers or _usual(launcher, train)
            launcher.resize(wanted if launcher.on_cluster else fit_to_gpus(wanted, train.device))
            where = launcher.place(train)
        except RaytrainError as error:
            yield Check("run", False, str(error))
            return
        if healthy:
            yield _all_reduce(launcher, where)


def _usual(launcher: Launcher, train: TrainConfig) -> int:
    if not isinstance(launcher, Cluster):
        return (launcher.gpus() if train.device != "cpu" else 0) or 2
    capacity = launcher.capacity
    if capacity.now("gpus") and train.device != "cpu":
        return capacity.now("gpus")
    return max(sum(node.cpus > 0 for node in capacity.nodes), min(2, capacity.now("cpus")), 1)
