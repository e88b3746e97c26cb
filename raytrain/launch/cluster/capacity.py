"""Whether a cluster can take a run, from what its nodes have and what they found."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from raytrain.config import TrainConfig
from raytrain.errors import UsageError, listing, quote
from raytrain.launch.resources import Placement, count, no_compiler

AUTOSCALE = "RAYTRAIN_AUTOSCALE_TO"
GPU_THREADS = 8
GPU_REMEDY = (
    "Look at its driver, its build of torch and its container's access to the GPUs, or set "
    "train.device=cpu."
)


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: int
    gpus: int
    free_cpus: int
    found: Mapping[str, Any] = field(default_factory=dict)
    """What `probe.look` returned there, with `shares`: whether the driver saw its answer."""

    def __str__(self) -> str:
        return f"{self.found['host']} ({self.address})" if "host" in self.found else self.address


def autoscaling_limits() -> dict[str, int]:
    """Return the `cpus` and `gpus` of the cluster at its full size, if it autoscales.

    Ray has no public way to ask, so this reads what its cloud launcher leaves, or is told:
    https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/autoscaler/_private/commands.py
    """
    if text := os.environ.get(AUTOSCALE):
        if not re.fullmatch(r"([cg]pus=\d+,?\s*)+", text):
            raise UsageError(f"{AUTOSCALE}={quote(text)}: expected totals, like gpus=16,cpus=128.")
        return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", text)}
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        config = yaml.safe_load((Path.home() / "ray_bootstrap_config.yaml").read_bytes())
        kinds = config["available_node_types"]
        sizes = {
            name: kind.get("max_workers", config.get("max_workers", 0))
            + (name == config.get("head_node_type"))
            for name, kind in kinds.items()
        }
        return {
            f"{unit.lower()}s": sum(
                int(kinds[name].get("resources", {}).get(unit, 0)) * size
                for name, size in sizes.items()
            )
            for unit in ("CPU", "GPU")
        }
    return {}


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Node]
    limits: Mapping[str, int] = field(default_factory=dict)

    def now(self, unit: str) -> int:
        return sum(getattr(node, unit) for node in self.nodes)

    def most(self, unit: str) -> int:
        return max(self.now(unit), self.limits.get(unit, 0))

    def threads_each(self, workers: int) -> int:
        """The most with which the workers fit into what is free."""
        free = [node.free_cpus for node in self.nodes]
        fitting = (t for t in range(max(free), 0, -1) if sum(f // t for f in free) >= workers)
        return next(fitting, 1)

    def cpus_beside_gpu(self) -> int:
        shares = [node.cpus // node.gpus for node in self.nodes if node.gpus]
        return min(shares, default=self.most("cpus") // max(1, self.most("gpus")))

    def room(self, device: str, threads: int) -> tuple[int, int]:
        """Return how many workers fit now, and after autoscaling."""
        if device == "cuda":
            return self.now("gpus"), self.most("gpus")
        now = sum(node.cpus // threads for node in self.nodes)
        return now, max(now, self.limits.get("cpus", 0) // threads)

    def describe(self) -> str:
        now = f"{count(self.now('cpus'), 'CPU')} and {count(self.now('gpus'), 'GPU')}"
        most = f"{count(self.most('cpus'), 'CPU')} and {count(self.most('gpus'), 'GPU')}"
        grown = f", and can grow to {most}" if most != now else ""
        return f"{now} on {count(len(self.nodes), 'node')}{grown}"

    def device(self, train: TrainConfig) -> str:
        return train.device if train.device != "auto" else "cuda" if self.most("gpus") else "cpu"

    def place(self, train: TrainConfig, least: int, most: int) -> Placement:
        cuda = self.device(train) == "cuda"
        usual = min(GPU_THREADS, self.cpus_beside_gpu()) if cuda else self.threads_each(most)
        device, threads = "cuda" if cuda else "cpu", train.threads or max(1, usual)
        now, ever = self.room(device, threads)
        if ever < least:
            each = "a GPU" if cuda else f"{count(threads, 'CPU')}"
            remedies = [f"use --workers {ever}, or {ever}:{most} to grow"] if ever else []
            remedies += ["set train.device=cpu"] if cuda and self.most("cpus") >= least else []
            remedies += ["lower train.threads"] if threads > 1 and not cuda else []
            told = "" if self.limits else f" If it autoscales, set {AUTOSCALE}=gpus=N,cpus=N."
            raise UsageError(
                f"The cluster has no room for {count(least, 'worker')} with {each} each: it has "
                f"{self.describe()}. {', or '.join(['Add nodes', *remedies])}.{told}"
            )
        known = [node.found["bf16"] for node in self.nodes if cuda and "bf16" in node.found]
        bf16 = all(known) if known else None
        return Placement(max(least, min(most, now)), threads, device, bf16=bf16)


def _disagreements(what: str, seen: Mapping[str, object]) -> str:
    return f"{what}{listing([f'{node}: {value}' for node, value in seen.items()])}"


def problems(
    nodes: Sequence[Node], paths: Mapping[str, str], storage: str, compiled_on: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yield what stands in a run's way, each after its kind.

    `paths` are the settings' files, and `compiled_on` is the device of a run with train.compile.
    """
    for node in nodes:
        if "error" in node.found:
            yield "nodes", f"{node} could not be checked: {node.found['error']}"
        elif node.found["unmet"]:
            yield "nodes", f"{node} lacks what raytrain needs:{listing(node.found['unmet'])}"
        elif lacks := node.found.get("lacks"):
            yield "nodes", f"{node} lacks what the task requires:{listing(lacks)}"
        elif node.found["trouble"]:
            yield "storage", f"{node} {node.found['trouble']}"
        if problem := node.found.get("gpu_problem"):
            told = f"{node} advertises {count(node.gpus, 'GPU')}, and {problem}."
            yield "GPUs", f"{told} {GPU_REMEDY}"
        trains = node.gpus if compiled_on == "cuda" else node.cpus
        if compiled_on and trains and compiled_on not in node.found.get("compilers", [compiled_on]):
            yield "compiler", no_compiler(str(node), compiled_on)
    found = {f"{node}, node {node.id[:6]}": node.found for node in nodes if "paths" in node.found}
    for package in ("Python", "Ray", "torch"):
        if len({each["versions"][package] for each in found.values()}) > 1:
            seen = {node: each["versions"][package] for node, each in found.items()}
            yield (
                "versions",
                _disagreements(f"The nodes must have the same version of {package}:", seen),
            )
    if apart := [node for node, each in found.items() if not (each["shares"] or each["trouble"])]:
        yield (
            "storage",
            (
                f"The storage, {storage}, is not shared. Give --storage a folder that all nodes "
                f"have mounted, or an s3:// URL. These do not see the head's files:{listing(apart)}"
            ),
        )
    for key, path in paths.items():
        sights = {node: each["paths"][path] for node, each in found.items()}
        kinds = set(sights.values())
        if len(kinds) > 1 or (
            key == "data.path" and any(not kind.startswith("a ") for kind in kinds)
        ):
            yield (
                "data",
                _disagreements(
                    f"Every node must be able to read {key}={path}, since data does not travel "
                    "with a job. Put it on a shared disk or in S3. The nodes find:",
                    sights,
                ),
            )
