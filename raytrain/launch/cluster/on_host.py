"""What the Ray host does for a command on a cluster: probing nodes, and reserving resources.

Room for workers is found by asking Ray for it: a waiting placement group takes its turn behind
other jobs, and makes an autoscaler add nodes.
"""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from raytrain.launch.cluster import installing, probe
from raytrain.launch.cluster.capacity import Node
from raytrain.launch.cluster.liveness import Liveness
from raytrain.launch.ray import trainer
from raytrain.launch.ray.env import free_gpus
from raytrain.launch.request import LaunchRequest
from raytrain.storage import s3
from raytrain.storage.s3_folder import folder_at
from raytrain.system import memory

ANSWER_S = 90.0
"""A node's time to look at itself, which includes fetching the job's code."""
SETTLE_S = 2.0
COUNT_S = 10.0
"""A node that is too busy to count its kills holds a restart up for this long."""


class Survey(NamedTuple):
    """What each node is to look for."""

    storage: str
    paths: list[str]
    task: str | None
    gpus: bool
    requirements: Sequence[str] = ()


class Wanted(NamedTuple):
    """Room for the `least` workers together, and then for up to `more`, one by one."""

    least: int
    more: int
    bundle: dict[str, float]
    barred: Sequence[str]


class Room(NamedTuple):
    wanted: Wanted
    workers: int
    new: list[Node]
    """Those of their nodes that the command did not know."""
    gone: Sequence[str]
    """The nodes that Ray still lists, and that do not answer."""


def _answers(asked: dict[str, Any]) -> dict[str, dict[str, Any]]:
    import ray

    patience = ANSWER_S + installing.PATIENCE_S * (installing.INSTALLING in os.environ)
    deadline, found = time.monotonic() + patience, {}
    for node, answer in asked.items():
        try:
            found[node] = ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
        except Exception as error:  # noqa: BLE001 (whatever it is, the user is told)
            found[node] = {"error": str(error).strip().rpartition("\n")[2]}
    return found


def _try_gpus(advertised: dict[str, int], held: Sequence[str]) -> dict[str, dict[str, Any]]:
    """`held` has a node once for each of its GPUs that this command has reserved."""
    import ray

    free = free_gpus()
    probing: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(probe.gpus)
    return _answers(
        {
            node: probing.options(label_selector={"ray.io/node-id": node}).remote(
                gpus, free.get(node, 0) + held.count(node) >= gpus
            )
            for node, gpus in advertised.items()
        }
    )


def _look(ids: list[str], survey: Survey) -> dict[str, dict[str, Any]]:
    """Have each node look at itself, and leave an answer to a file in the storage."""
    import ray

    folder = folder_at(s3.parse(survey.storage) / f".probe-{uuid.uuid4().hex[:12]}")
    folder.ensure()
    folder.write("question", b"")
    look: Any = ray.remote(num_cpus=0, max_retries=0)(probe.look)
    asked = {
        node: look.options(label_selector={"ray.io/node-id": node}).remote(
            node, str(folder.path), survey.paths, survey.task, survey.requirements
        )
        for node in ids
    }
    found = _answers(asked)
    answered = folder.names()
    folder.remove()
    return {node: each | {"shares": node in answered} for node, each in found.items()}


def nodes(
    survey: Survey | None, only: set[str] | None = None, held: Sequence[str] = ()
) -> list[Node]:
    import ray

    alive = [each for each in ray.nodes() if each["Alive"]]
    alive = [each for each in alive if only is None or each["NodeID"] in only]
    found = _look([each["NodeID"] for each in alive], survey) if survey and alive else {}
    advertised = {
        each["NodeID"]: gpus
        for each in alive
        if (gpus := int(each["Resources"].get("GPU", 0))) and survey and survey.gpus
        if "paths" in found[each["NodeID"]]  # or else it lacks packages, or did not answer
    }
    for node, tried in _try_gpus(advertised, held).items():
        found[node] |= tried
    total, free = ray.cluster_resources().get("CPU", 0), ray.available_resources().get("CPU", 0)
    still = {each["NodeID"] for each in ray.nodes() if each["Alive"]}
    return [
        Node(
            each["NodeID"],
            each["NodeManagerAddress"],
            cpus=int(each["Resources"].get("CPU", 0)),
            gpus=int(each["Resources"].get("GPU", 0)),
            # Ray's public figure is the cluster's total, so each node counts with its share.
            free_cpus=int(each["Resources"].get("CPU", 0) * free / (total or 1)),
            found=found.get(each["NodeID"], {}),
        )
        for each in alive
        if each["NodeID"] in still
    ]


def oom_kills() -> dict[str, int]:
    """Return the counters of the nodes that answer in time."""
    import ray

    counting: Any = ray.remote(num_cpus=0, max_retries=0)(memory.oom_kills)
    alive = {each["NodeID"] for each in ray.nodes() if each["Alive"]}
    alive.difference_update(_liveness.gone(everywhere=True))
    asked = [counting.options(label_selector={"ray.io/node-id": each}).remote() for each in alive]
    counts: dict[str, int] = {}
    for answer in ray.wait(asked, num_returns=len(asked), timeout=COUNT_S)[0]:
        with suppress(ray.exceptions.RayError):
            counts |= ray.get(answer)
    return counts


def avoiding(nodes: Sequence[str]) -> dict[str, str]:
    """Return Ray's label selector of all other nodes."""
    return {"ray.io/node-id": f"!in({','.join(nodes)})"} if nodes else {}


def _fitting(wanted: Wanted) -> int:
    """Return how many workers the cluster would hold if it were empty."""
    import ray

    usable = [each for each in ray.nodes() if each["Alive"] and each["NodeID"] not in wanted.barred]
    needs = wanted.bundle.items()
    return sum(int(min(each["Resources"].get(k, 0) / n for k, n in needs)) for each in usable)


class _Reservation:
    def __init__(self) -> None:
        self.groups: list[Any] = []
        self.wanted: Wanted | None = None
        self.warming: dict[str, Any] = {}

    def release(self) -> None:
        import ray

        while self.groups:
            ray.util.remove_placement_group(self.groups.pop())
        self.wanted, self.warming = None, {}

    def held(self) -> list[str]:
        """Return the node of each worker that has room."""
        import ray

        tables = map(ray.util.placement_group_table, self.groups)
        held = (each for each in tables if each["state"] == "CREATED")
        return [node for each in held for node in each["bundles_to_node_id"].values()]

    def nodes(self, wanted: Wanted) -> list[str]:
        import ray

        least, more, bundle, barred = wanted
        selector = avoiding(barred)

        def group(size: int) -> Any:
            selectors: Any = [selector] * size if selector else None
            return ray.util.placement_group([bundle] * size, bundle_label_selector=selectors)

        if wanted != self.wanted:
            self.release()
            self.wanted = wanted
            self.groups = [group(least)] if least else []
        if least and not self.groups[0].wait(0.5):
            return []
        if len(self.groups) < bool(least) + more:
            self.groups += [group(1) for _ in range(more)]
            deadline, most = time.monotonic() + SETTLE_S, min(least + more, _fitting(wanted))
            while len(self.held()) < most and time.monotonic() < deadline:
                time.sleep(0.1)
        return self.held()


_reservation, _liveness = _Reservation(), Liveness()
release = _reservation.release


def warm_up(request: LaunchRequest) -> bool:
    """Have the other reserved nodes start their fork servers, and say whether all have."""
    import ray

    warming = _reservation.warming
    needed = set(_reservation.held()) - {ray.get_runtime_context().get_node_id()}
    if not (request.fork_server and needed):
        return True
    for node in needed - warming.keys():
        warming[node] = trainer.warm_up(request, node)
    return not ray.wait([warming[node] for node in needed], num_returns=len(needed), timeout=0)[1]


def room(wanted: Wanted, survey: Survey | None, known: set[str]) -> Room:
    gone = _liveness.gone()
    held = _reservation.nodes(wanted._replace(barred=[*wanted.barred, *gone]))
    return Room(wanted, len(held), nodes(survey, set(held) - known, held), gone)
