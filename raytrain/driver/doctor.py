"""The checks that come before a run, each with its result, and a real all-reduce."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from raytrain.config import TrainConfig
from raytrain.driver.launchers import ray_launcher
from raytrain.driver.watchdog import classify_exit
from raytrain.engine.job import STARTUP_S
from raytrain.engine.prepare import prepare
from raytrain.errors import RaytrainError
from raytrain.launch.base import Launcher
from raytrain.launch.cluster import probe
from raytrain.launch.cluster.resources import ClusterResources
from raytrain.launch.request import Call, LaunchRequest
from raytrain.launch.resources import Placement, Resources, count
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


def _this_machine(resources: Resources, task: AnyTask | None) -> Iterator[Check]:
    yield Check(
        "machine", True, f"{count(resources.cores(), 'core')} and {count(resources.gpus(), 'GPU')}"
    )
    gpus = resources.find_gpus()
    if (gpus.usable or gpus.problem) and not (task and task.config.train.device == "cpu"):
        told = f"{gpus.name}, {'with' if gpus.bf16 else 'without'} bf16"
        yield Check("GPUs", not gpus.problem, gpus.problem or told)
    unmet = probe.unmet()
    told = f"raytrain needs {', '.join(unmet)}" if unmet else _versions(probe.versions())
    yield Check("versions", not unmet, told)
    home.ensure_writable()
    yield Check("storage", True, f"{paths.storage()} can be written")
    if task:
        resources.check(task)
        sizes = prepare(task, lambda *progress: None).examples
        yield Check("data", True, ", ".join(f"{n:,} {split}" for split, n in sizes.items()))


def _nodes(resources: ClusterResources, task: AnyTask | None) -> Iterator[Check]:
    found = resources.survey(task)
    yield Check("cluster", True, resources.capacity.describe())
    yield from (Check(kind, False, text) for kind, text in found)
    nodes, failed = resources.capacity.nodes, {kind for kind, _ in found}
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
    call = Call("raytrain.driver.bandwidth:measure", (where.workers, BYTES))
    request, since = (
        LaunchRequest(call, where.workers, 1, where.device, spread=True),
        time.monotonic(),
    )
    with closing(launcher):
        while launcher.reserve(request) is None:
            if time.monotonic() - since > ROOM_S:
                return Check("all-reduce", False, "Other jobs have the room that it needs.")
            time.sleep(0.1)
        launcher.start(request)
        while (ended := launcher.poll()) is None:
            if time.monotonic() - since > STARTUP_S:
                return Check("all-reduce", False, f"It did not end in {STARTUP_S:g} s.")
            time.sleep(0.1)
    if not (figures := ended.value):
        result = classify_exit({}, ended, where.workers)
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
    resources = (launcher := ray_launcher(1, "cpu")).resources
    with closing(launcher):
        checks = (
            _nodes(resources, task)
            if isinstance(resources, ClusterResources)
            else _this_machine(resources, task)
        )
        healthy = True
        try:
            for check in checks:
                healthy &= check.ok
                yield check
            yield _tracking()
            resources.resize(workers or _usual(resources, train), train.device)
            where = resources.place(train)
        except RaytrainError as error:
            yield Check("run", False, str(error))
            return
        if healthy:
            yield _all_reduce(launcher, where)


def _usual(resources: Resources, train: TrainConfig) -> int:
    if not isinstance(resources, ClusterResources):
        return (resources.gpus() if train.device != "cpu" else 0) or 2
    capacity = resources.capacity
    if capacity.now("gpus") and train.device != "cpu":
        return capacity.now("gpus")
    return max(sum(node.cpus > 0 for node in capacity.nodes), min(2, capacity.now("cpus")), 1)
