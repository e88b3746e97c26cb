"""Running a request's ranks as one TorchTrainer. The driver decides about retries."""

import uuid

from raytrain.launch.ray import env
from raytrain.launch.request import LaunchRequest, LaunchResult


def fit(request: LaunchRequest) -> LaunchResult:
    from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError
    from ray.train.torch import TorchTrainer

    from raytrain.launch.ray.worker import OwnGroupConfig, RankFailedError, train_loop

    name, cuda = uuid.uuid4().hex, request.device == "cuda"  # Ray would resume a name that it knows
    trainer = TorchTrainer(
        train_loop,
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
        no_room = request.on_cluster and env.STARTUP_TIMED_OUT in str(error)
        told = f"Ray failed: {type(error).__name__}: {error}"
        return LaunchResult(error=told, complete=True, no_room=no_room)
