"""Running a request's ranks as one TorchTrainer. The driver decides about retries."""

import uuid
from collections.abc import Callable
from typing import Any

from raytrain.launch.ray import env, fork_server
from raytrain.launch.request import LaunchRequest, LaunchResult


def fit(request: LaunchRequest) -> LaunchResult:
    from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError

    from raytrain.launch.ray.lean import LeanTrainer
    from raytrain.launch.ray.worker import OwnGroupConfig, RankFailedError, train_loop

    name, cuda = uuid.uuid4().hex, request.device == "cuda"  # Ray would resume a name that it knows
    trainer = LeanTrainer(
        train_loop,
        on_cluster=request.on_cluster,
        train_loop_config={"request": request, "rendezvous": request.scratch / f"{name}.store"},
        torch_config=OwnGroupConfig("nccl" if cuda else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=request.workers,
            use_gpu=cuda,
            resources_per_worker=request.bundle(),
            label_selector=dict(request.nodes) or None,
            placement_strategy="SPREAD" if request.spread else "PACK",
        ),
        run_config=RunConfig(
            name=name,
            storage_path=str(request.scratch / "train"),
            worker_runtime_env={"env_vars": {fork_server.WANTED: " ".join(request.imports)}},
            # Ray would repeat any error, also one that can only come again.
            failure_config=FailureConfig(
                max_failures=0, controller_failure_limit=0, max_preemption_failures=0
            ),
        ),
    )
    try:
        own: LaunchResult = trainer.fit().return_value
        return LaunchResult(own.heartbeats, value=own.value, complete=True)
    except WorkerGroupError as error:
        result = LaunchResult(complete=True)
        for rank, failure in error.worker_failures.items():
            if isinstance(failure, RankFailedError):
                result.heartbeats.append(failure.args[0])
            else:
                result.deaths[rank] = f"{type(failure).__name__}: {failure}"
        return result
    except Exception as error:  # noqa: BLE001 (the process boundary: the driver reports it)
        return _failure(request, error)


def fit_in_task(request: LaunchRequest) -> LaunchResult:
    """For the host, which would spend seconds on importing what a forked task has already."""
    import ray

    try:
        result: LaunchResult = ray.get(_task(fit, request).remote(request))
    except ray.exceptions.RayError as error:
        return _failure(request, error)
    return result


def warm_up(request: LaunchRequest, node: str) -> Any:
    """Have a cluster's node start its fork server. Returns the task for that."""
    return _task(_nothing, request, node).remote()


def _nothing() -> None:
    pass


def _task(function: Callable[..., Any], request: LaunchRequest, node: str | None = None) -> Any:
    """It runs in a fork, on this node unless another is named, as do the actors that it starts."""
    import ray

    where = {"ray.io/node-id": node or ray.get_runtime_context().get_node_id()}
    options: dict[str, Any] = {"num_cpus": 0, "max_retries": 0, "label_selector": where}
    if request.fork_server:
        options["runtime_env"] = fork_server.on_demand(request.fork_server, request.threads)
    return ray.remote(**options)(function)


def _failure(request: LaunchRequest, error: Exception) -> LaunchResult:
    no_room = request.on_cluster and env.STARTUP_TIMED_OUT in str(error)
    told = f"Ray failed: {type(error).__name__}: {error}"
    return LaunchResult(error=told, complete=True, no_room=no_room)
