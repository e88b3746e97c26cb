"""Workers on the cluster that this command runs on, as a Ray job."""

import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from raytrain.config import TrainConfig, locations
from raytrain.engine.job import Job
from raytrain.errors import UsageError
from raytrain.launch.base import Launcher, LaunchResult
from raytrain.launch.cluster import log_stream
from raytrain.launch.cluster.capacity import Capacity, Node, autoscaling_limits, problems
from raytrain.launch.ray.host import worker_resources
from raytrain.launch.ray.launcher import ending_from, order_for
from raytrain.launch.ray.link import Link
from raytrain.launch.resources import Placement
from raytrain.runs import home
from raytrain.settings import registry
from raytrain.storage.paths import storage
from raytrain.task import AnyTask

LOOK_EVERY_S = 2.0


class Cluster(Launcher):
    separate = on_cluster = True

    def __init__(self, least: int, most: int, *, checked: bool = False) -> None:
        """A search's trial is `checked`: the search has looked at the nodes."""
        super().__init__(most, 0)
        self.least, self.elastic = least, (least, most) if least < most else ()
        self._checked, self._link = checked, Link.open()
        self._paths: dict[str, str] = {}
        self._compiled_on: str | None = None
        self._look: dict[str, Any] = {}
        self._known: dict[str, Node] = {}
        self._job: Job | None = None
        """The job that the host is running."""
        self._asking: dict[str, Any] | None = None
        self._asked_at, self._spare, self._barred = 0.0, 0, list[str]()

    def resize(self, workers: int) -> None:
        self.workers = self.least = self.asked = workers

    @cached_property
    def capacity(self) -> Capacity:
        nodes = [Node(**each) for each in self._link.ask("nodes", self._look)]
        self._known |= {node.id: node for node in nodes}
        return Capacity(nodes, autoscaling_limits())

    def survey(self, task: AnyTask | None) -> list[tuple[str, str]]:
        """Have every node look at itself, and return the kind and the text of each problem."""
        home.ensure_writable()
        name = None
        if task:
            self._paths = {key: str(path) for key, path in locations(task.config).items()}
            if first := task.config.train.init_from:
                self._paths["train.init_from"] = first
            name = None if registry.is_file(task.config.task) else task.config.task
        train = task.config.train if task else TrainConfig()
        self._look = {"storage": str(storage()), "paths": [*self._paths.values()], "task": name}
        self._look["gpus"] = train.device != "cpu"
        self._compiled_on = self.capacity.device(train) if train.compile else None
        return self._problems(self.capacity.nodes)

    def _problems(self, nodes: Sequence[Node]) -> list[tuple[str, str]]:
        return list(problems(nodes, self._paths, str(storage()), self._compiled_on))

    def check(self, task: AnyTask) -> None:
        if self._checked:
            return
        if found := self.survey(task):
            raise UsageError("\n".join(text for _, text in found))
        self.place(task.config.train)
        self._checked = True
        log_stream.send("checked")

    def place(self, train: TrainConfig) -> Placement:
        return self.capacity.place(train, self.least, self.workers)

    def devices(self, placement: Placement) -> list[torch.device]:
        return []

    def gpus(self) -> int:
        return self.capacity.most("gpus")

    def cores(self) -> int:
        return self.capacity.most("cpus")

    def threads_each(self, workers: int) -> int:
        return self.capacity.threads_each(workers)

    def _cpus(self, job: Job) -> int:
        """A resumed run keeps its threads, even where they no longer have a CPU each."""
        if job.device == "cuda":
            return min(job.threads, self.capacity.cpus_beside_gpu())
        fitting = (
            n for n in range(job.threads, 1, -1) if self.capacity.room("cpu", n)[1] >= self.least
        )
        return next(fitting, 1)

    def _usable(self) -> dict[str, str]:
        """Return Ray's selector of the nodes that have not failed a check."""
        return {"ray.io/node-id": f"!in({','.join(self._barred)})"} if self._barred else {}

    def _admit(self, node: Node) -> bool:
        """Judge a node that has come since the run's checks."""
        nodes = [self.capacity.nodes[0], node] if self._look else []
        if found := [text for _, text in self._problems(nodes)]:
            self._barred.append(node.id)
            self.warnings.append("\n".join([f"The run will not use {node}.", *found]))
        return not found

    def _room(self, job: Job, least: int, more: int) -> int | None:
        """Ask for room without waiting, and return the answer once it has come."""
        if not self._asking:
            bundle = worker_resources(job.device, self._cpus(job))
            self._asking = {"least": least, "more": more, "bundle": bundle, "nodes": self._usable()}
            request = {"wanted": self._asking, "look": self._look, "known": [*self._known]}
            self._link.send("room", request)
        answer = self._link.take("room")
        if answer is None or answer["wanted"] != self._asking:  # or one to an earlier question
            return None
        self._asking, self._asked_at = None, time.monotonic()
        new = [Node(**each) for each in answer["new"]]
        self._known |= {node.id: node for node in new}
        if [node for node in new if not self._admit(node)]:
            return None
        workers: int = answer["workers"]
        return workers

    def reserve(self, job: Job) -> int | None:
        if self._job:  # workers that have saved and are leaving
            self.poll()
            return None
        if not self._link.alive:
            if self._asking:
                raise self._link.lost()
            self._link.close()
            self._link = Link()
        self._link.log.send_to(job.attempt.run)
        return self._room(job, self.least, self.workers - self.least) or None

    def start(self, job: Job) -> None:
        self._link.log.send_to(job.attempt.run)
        where = {"cluster": True, "cpus": self._cpus(job), "nodes": self._usable()}
        self._link.send("start", order_for(job) | where | self.extras)
        self._job, self._spare = job, 0

    def spare(self) -> int:
        """Nodes often come several at a time, so this waits until two answers agree."""
        job = self._job
        if not job or job.workers == self.workers:
            return 0
        if not self._asking and time.monotonic() - self._asked_at < LOOK_EVERY_S:
            return 0
        if (room := self._room(job, 0, self.workers - job.workers)) is None:
            return 0
        before, self._spare = self._spare, room
        return room if room == before else 0

    def poll(self) -> LaunchResult | None:
        alive = self._link.alive
        if (stored := self._link.take("ending")) is None and alive:
            return None
        self._job, self._asking = None, None
        return ending_from(stored) if stored else LaunchResult(error="The connection to Ray ended")

    def close(self) -> None:
        self._link.close()
