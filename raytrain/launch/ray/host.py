"""The helper process that holds a private Ray and runs one TorchTrainer for each attempt."""

import importlib
import json
import queue
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from raytrain.launch.ray import fork_server
from raytrain.system.subprocess import attach

OBJECT_STORE_BYTES = 100 << 20  # nothing large goes through it
ACTORS_IMPORT = ("ray.train.torch", "raytrain.launch.ray.worker", "raytrain.engine.worker")


def worker_resources(device: str, cpus: float) -> dict[str, float]:
    return {**({"CPU": cpus} if cpus else {}), **({"GPU": 1} if device == "cuda" else {})}


def fit(order: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Run the workers once. The driver decides about retries: Ray would repeat any error."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from raytrain.launch.ray.worker import OwnGroupConfig, measure_rank, train_rank

    job, measuring = order["job"], "measure" in order
    name = uuid.uuid4().hex  # Ray would resume a name that it knows
    cuda = job["device"] == "cuda"
    rendezvous = None if "cluster" in order else str(scratch / f"{name}.store")
    trainer = TorchTrainer(
        measure_rank if measuring else train_rank,
        train_loop_config=order | {"rendezvous": rendezvous},
        torch_config=OwnGroupConfig("nccl" if cuda else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=job["workers"],
            use_gpu=cuda,
            # On this machine alone, threads are set apart from this, which only has to fit.
            resources_per_worker=worker_resources(job["device"], order.get("cpus", 0.001)),
            label_selector=order.get("nodes") or None,
            placement_strategy="SPREAD" if measuring else "PACK",
        ),
        run_config=RunConfig(
            name=name,
            storage_path=str(scratch / "train"),
            failure_config=FailureConfig(
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )
    return _ending(trainer, order)


def _ending(trainer: Any, order: dict[str, Any]) -> dict[str, Any]:
    from ray.train import WorkerGroupError

    from raytrain.launch.ray.worker import RankFailedError

    ending: dict[str, Any] = {"pulses": [], "deaths": {}, "error": None}
    try:
        value = trainer.fit().return_value
        ending |= {"value": value} if "measure" in order else {"pulses": [value]}
    except WorkerGroupError as error:
        for rank, failure in error.worker_failures.items():
            if isinstance(failure, RankFailedError):
                ending["pulses"].append(failure.args[0])
            else:
                ending["deaths"][rank] = f"{type(failure).__name__}: {failure}"
    except Exception as error:  # noqa: BLE001 (the process boundary: the driver reports it)
        if "cluster" in order and "worker group startup timed out" in str(error):
            ending["no_room"] = True
        ending["error"] = f"Ray failed: {type(error).__name__}: {error}"
    return ending


def main(
    carry_out: Callable[[dict[str, Any], Path], dict[str, Any]] = fit,
    more_imports: Sequence[str] = (),
) -> None:
    scratch = Path(sys.argv[1])
    orders: queue.Queue[str] = queue.Queue()
    reply = attach(orders.put, str(scratch))
    python = fork_server.start(scratch, [*ACTORS_IMPORT, *more_imports])
    import ray

    if carry_out is fit:  # TorchTrainer needs it, and starting Ray is mostly waiting
        threading.Thread(target=importlib.import_module, args=("torch",), daemon=True).start()
    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
        runtime_env={"py_executable": python},
    )
    while True:
        reply(json.dumps(carry_out(json.loads(orders.get()), scratch)))


if __name__ == "__main__":
    main()
