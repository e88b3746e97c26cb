"""The helper process that is a command's connection to a running cluster.

It answers each request with one line. Room for workers is found by asking Ray for it: a waiting
placement group takes its turn behind other jobs, and makes an autoscaler add nodes.
"""

import json
import os
import queue
import sys
import time
import traceback
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from raytrain.launch.cluster import probe
from raytrain.launch.ray import host
from raytrain.launch.ray.link import forwarded
from raytrain.storage import s3
from raytrain.storage.s3_folder import folder_at
from raytrain.system.subprocess import attach
from raytrain.tuning import tuner

ANSWER_S = 90.0
"""A node's time to look at itself, which includes fetching the job's code."""
SETTLE_S = 2.0


def _answers(asked: dict[str, Any]) -> dict[str, dict[str, Any]]:
    import ray

    deadline, found = time.monotonic() + ANSWER_S, {}
    for node, answer in asked.items():
        try:
            found[node] = ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
        except Exception as error:  # noqa: BLE001 (whatever it is, the user is told)
            found[node] = {"error": str(error).strip().rpartition("\n")[2]}
    return found


def _try_gpus(advertised: dict[str, int], held: Sequence[str]) -> dict[str, dict[str, Any]]:
    """`held` has a node once for each of its GPUs that this command has reserved."""
    import ray
    from ray._private.state import available_resources_per_node  # a DeveloperAPI

    free = available_resources_per_node()
    probing: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(probe.gpus)
    return _answers(
        {
            node: probing.options(label_selector={"ray.io/node-id": node}).remote(
                gpus, free.get(node, {}).get("GPU", 0) + held.count(node) >= gpus
            )
            for node, gpus in advertised.items()
        }
    )


def _look(ids: list[str], request: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Have each node look at itself, and leave an answer to a file in the storage."""
    import ray

    folder = folder_at(s3.parse(request["storage"]) / f".probe-{uuid.uuid4().hex[:12]}")
    folder.ensure()
    folder.write("question", b"")
    look: Any = ray.remote(num_cpus=0, max_retries=0)(probe.look)
    asked = {
        node: look.options(label_selector={"ray.io/node-id": node}).remote(
            node, str(folder.path), request["paths"], request["task"]
        )
        for node in ids
    }
    found = _answers(asked)
    answered = folder.names()
    folder.remove()
    return {node: each | {"shares": node in answered} for node, each in found.items()}


def _nodes(
    request: dict[str, Any], only: set[str] | None = None, held: Sequence[str] = ()
) -> list[dict[str, Any]]:
    import ray

    alive = [each for each in ray.nodes() if each["Alive"]]
    alive = [each for each in alive if only is None or each["NodeID"] in only]
    found = _look([each["NodeID"] for each in alive], request) if request and alive else {}
    advertised = {
        each["NodeID"]: gpus
        for each in alive
        if (gpus := int(each["Resources"].get("GPU", 0))) and request.get("gpus")
        if "paths" in found[each["NodeID"]]  # or else it lacks packages, or did not answer
    }
    for node, tried in _try_gpus(advertised, held).items():
        found[node] |= tried
    total, free = ray.cluster_resources().get("CPU", 0), ray.available_resources().get("CPU", 0)
    still = {each["NodeID"] for each in ray.nodes() if each["Alive"]}
    return [
        {
            **{"id": each["NodeID"], "address": each["NodeManagerAddress"]},
            "cpus": int(each["Resources"].get("CPU", 0)),
            "gpus": int(each["Resources"].get("GPU", 0)),
            # Ray's public figure is for the whole cluster, so each node counts with its share.
            "free_cpus": int(each["Resources"].get("CPU", 0) * free / (total or 1)),
            "found": found.get(each["NodeID"], {}),
        }
        for each in alive
        if each["NodeID"] in still
    ]


class Reservation:
    """Room for the `least` workers together, and then for up to `more`, one by one."""

    def __init__(self) -> None:
        self.groups: list[Any] = []
        self.wanted: dict[str, Any] | None = None

    def release(self) -> None:
        import ray

        while self.groups:
            ray.util.remove_placement_group(self.groups.pop())
        self.wanted = None

    def _held(self) -> list[str]:
        """Return the node of each worker that has room."""
        import ray

        tables = map(ray.util.placement_group_table, self.groups)
        held = (each for each in tables if each["state"] == "CREATED")
        return [node for each in held for node in each["bundles_to_node_id"].values()]

    def nodes(self, wanted: dict[str, Any]) -> list[str]:
        import ray

        least, more, bundle = wanted["least"], wanted["more"], wanted["bundle"]

        def group(size: int) -> Any:
            selector: Any = [wanted["nodes"]] * size if wanted["nodes"] else None
            return ray.util.placement_group([bundle] * size, bundle_label_selector=selector)

        if wanted != self.wanted:
            self.release()
            self.wanted = wanted
            self.groups = [group(least)] if least else []
        if least and not self.groups[0].wait(0.5):
            return []
        if len(self.groups) < bool(least) + more:
            self.groups += [group(1) for _ in range(more)]
            deadline = time.monotonic() + SETTLE_S
            while len(self._held()) < least + more and time.monotonic() < deadline:
                time.sleep(0.1)
        return self._held()


def main() -> None:
    scratch = Path(sys.argv[1])
    requests: queue.Queue[str] = queue.Queue()
    reply = attach(requests.put, str(scratch))
    import ray

    ray.init(
        address=os.environ["RAY_ADDRESS"],
        runtime_env={
            "worker_process_setup_hook": "raytrain.system.memory.tune_for_imports",
            "env_vars": forwarded(),
        },
    )
    reservation, pool = Reservation(), ThreadPoolExecutor(1)

    def carry_out(order: dict[str, Any]) -> None:
        try:
            ending = (tuner.search if "at_once" in order else host.fit)(order, scratch)
        except BaseException:  # noqa: BLE001 (the command must not wait for ever)
            traceback.print_exc()
            os._exit(1)
        reply(json.dumps(["ending", ending]))

    while True:
        kind, request = json.loads(requests.get())
        if kind == "nodes":
            reply(json.dumps([kind, _nodes(request)]))
        elif kind == "room":
            held = reservation.nodes(request["wanted"])
            new = _nodes(request["look"], set(held) - set(request["known"]), held)
            reply(
                json.dumps([kind, {"wanted": request["wanted"], "workers": len(held), "new": new}])
            )
        else:
            reservation.release()
            pool.submit(carry_out, request)


if __name__ == "__main__":
    main()
