"""The resources of the cluster that this command runs on, as a Ray job."""

import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch

from raytrain.config import TrainConfig, locations
from raytrain.errors import UsageError
from raytrain.launch.cluster import installing, log_stream, on_host
from raytrain.launch.cluster.capacity import Capacity, Node, autoscaling_limits, problems
from raytrain.launch.ray.connection import Connection
from raytrain.launch.request import Call, LaunchRequest, RayError
from raytrain.launch.resources import Placement, Resources
from raytrain.runs import home
from raytrain.settings import registry
from raytrain.settings.project import layout_of
from raytrain.storage.paths import storage
from raytrain.task import AnyTask

LOOK_EVERY_S = 2.0


class ClusterResources(Resources):
    on_cluster = True

    def __init__(
        self, host: Connection, least: int, most: int, search: LaunchRequest | None = None
    ) -> None:
        """A trial gives its `search`, which has checked the nodes and named the fork servers."""
        super().__init__(most, 0)
        self.least, self.elastic = least, (least, most) if least < most else ()
        self._checked, self._host = search is not None, host
        self._fork_server = search.fork_server if search else f"raytrain-{secrets.token_hex(8)}"
        self._paths: dict[str, str] = {}
        self._compiled_on: str | None = None
        self._survey: on_host.Survey | None = None
        self._known: set[str] = set()
        self._gone: Sequence[str] = ()
        self._asking: on_host.Wanted | None = None
        self._asked_at, self._spare, self._barred = 0.0, 0, list[str]()

    def resize(self, workers: int, device: str) -> None:
        self.workers = self.least = self.asked = workers

    @cached_property
    def capacity(self) -> Capacity:
        nodes = self._host.ask(Call(f"{on_host.__name__}:nodes", (self._survey,)))
        self._meet(nodes)
        return Capacity(nodes, autoscaling_limits())

    def _meet(self, nodes: Sequence[Node]) -> None:
        self._known |= {node.id for node in nodes}
        if not all(node.found.get("can_fork", True) for node in nodes):
            self._fork_server = ""

    def survey(
        self,
        task: AnyTask | None,
        needed: Mapping[str, str] | None = None,
        also: Sequence[str] = (),
    ) -> list[tuple[str, str]]:
        """Have every node look at itself, and return the kind and the text of each problem.

        `needed` takes the place of the paths that training reads. Those in `also` are for `sights`.
        """
        home.ensure_writable()
        name = None
        if task:
            self._paths = {key: str(path) for key, path in locations(task.config).items()}
            if first := task.config.train.init_from:
                self._paths["train.init_from"] = first
            name = None if registry.is_file(task.config.task) else task.config.task
        self._paths = self._paths if needed is None else dict(needed)
        train, paths = task.config.train if task else TrainConfig(), [*self._paths.values(), *also]
        code = registry.code_of(task) if task else {}
        required = layout_of(code).requirements
        self._survey = on_host.Survey(str(storage()), paths, name, train.device != "cpu", required)
        if lacking := [
            each for node in self.capacity.nodes for each in node.found.get("lacks", ())
        ]:
            installing.ask(code, lacking, user_has_code=bool(registry.CARRIED))
        self._compiled_on = self.capacity.device(train) if train.compile else None
        return self._problems(self.capacity.nodes)

    def _problems(self, nodes: Sequence[Node]) -> list[tuple[str, str]]:
        return list(problems(nodes, self._paths, str(storage()), self._compiled_on))

    def sights(self, path: str) -> dict[str, str]:
        """Return what each node has found at a path of the survey."""
        return {str(node): node.found["paths"][path] for node in self.capacity.nodes}

    def check(
        self, task: AnyTask, needed: Mapping[str, str] | None = None, also: Sequence[str] = ()
    ) -> None:
        if self._checked:
            return
        if found := self.survey(task, needed, also):
            raise UsageError("\n".join(text for _, text in found))
        self.place(task.config.train)
        self._checked = True
        log_stream.send("checked")

    def place(self, train: TrainConfig) -> Placement:
        return self.capacity.place(train, self.least, self.workers)

    def devices(self, kind: str) -> list[torch.device]:
        return []

    def gpus(self) -> int:
        return self.capacity.most("gpus")

    def cores(self) -> int:
        return self.capacity.most("cpus")

    def threads_each(self, workers: int) -> int:
        return self.capacity.threads_each(workers)

    def oom_kills(self) -> dict[str, int]:
        with suppress(RayError):
            counts: dict[str, int] = self._host.ask(Call(f"{on_host.__name__}:oom_kills"))
            return counts
        return {}

    def _placed(self, request: LaunchRequest) -> LaunchRequest:
        """A resumed run keeps its threads, even where they no longer have a CPU each."""
        if request.device == "cuda":
            cpus = min(request.threads, self.capacity.cpus_beside_gpu())
        else:
            counts = range(request.threads, 1, -1)
            cpus = next((n for n in counts if self.capacity.room("cpu", n)[1] >= self.least), 1)
        usable, server = on_host.avoiding([*self._barred, *self._gone]), self._fork_server
        return replace(request, on_cluster=True, cpus=cpus, nodes=usable, fork_server=server)

    def _admit(self, node: Node) -> bool:
        """Check a node that has come since the run's checks."""
        nodes = [self.capacity.nodes[0], node] if self._survey else []
        if found := [text for _, text in self._problems(nodes)]:
            self._barred.append(node.id)
            self.warnings.append("\n".join([f"The run will not use {node}.", *found]))
        return not found

    def _room(self, request: LaunchRequest, least: int, more: int) -> int | None:
        """Ask for room without waiting, and return the answer once it has come."""
        placed = self._placed(request)
        wanted = on_host.Wanted(least, more, placed.bundle(), tuple(self._barred))
        call = Call(f"{on_host.__name__}:room", (wanted, self._survey, self._known))
        if wanted != self._asking:
            self._asking = wanted
            self._host.send(call)
        room: on_host.Room | None = self._host.take(call)
        if not room or room.wanted != wanted:  # none has come, or one to an earlier question
            return None
        self._asking, self._asked_at = None, time.monotonic()
        self._gone = room.gone
        self._meet(room.new)
        return None if [node for node in room.new if not self._admit(node)] else room.workers

    def _warm_up(self, request: LaunchRequest) -> Call:
        """Have the reserved nodes import torch side by side, and not each when its turn comes."""
        self._host.send(call := Call(f"{on_host.__name__}:warm_up", (self._placed(request),)))
        return call

    def reserve(self, request: LaunchRequest) -> int | None:
        if not self._host.alive and self._asking and self._asking.least:
            raise self._host.lost()
        self._host.connect()
        if request.attempt:
            self._host.log.send_to(request.attempt.run)
        return self._room(request, self.least, self.workers - self.least) or None

    def claim(self, request: LaunchRequest) -> LaunchRequest:
        placed, self._asking, self._spare = self._placed(request), None, 0
        self._warm_up(request)
        self._host.send(Call(f"{on_host.__name__}:release"))
        return placed

    def spare(self, request: LaunchRequest) -> int:
        """Nodes often come several at a time, so this waits until two answers agree.

        The run also trains on while the new nodes import torch.
        """
        if request.workers == self.workers:
            return 0
        if not self._asking and time.monotonic() - self._asked_at < LOOK_EVERY_S:
            return 0
        try:
            room = self._room(request, 0, self.workers - request.workers)
            ready = room and self._host.take(self._warm_up(request))
        except RayError:  # it is in the log, and the run trains on until the next look
            room, self._asking, self._asked_at = None, None, time.monotonic()
        if room is None:
            return 0
        before, self._spare = self._spare, room
        return room if room == before and ready else 0
