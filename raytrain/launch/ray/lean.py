"""A TorchTrainer that starts only the actors that raytrain has a use for, and ends them promptly.

It has no options for that, so this rests on names that test_ray_assumptions.py checks:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/api/data_parallel_trainer.py
"""

from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy


class _Uncoordinated(FixedScalingPolicy):
    """Does without Ray Data's autoscaling coordinator: the placement group asks for the nodes.

    The controller would wait for that actor, which then stays on a cluster for good.
    """

    def _maybe_send_resource_request(self) -> None:
        pass

    _send_resource_request = _cancel_resource_request = _maybe_send_resource_request


class _KillAfterFailure(WorkerGroupCallback):
    """The controller would first wait five seconds for a goodbye from a dead node's workers."""

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        if (status := worker_group.get_latest_poll_status()) and status.errors:
            for worker in worker_group.get_workers():
                ray.kill(worker.actor)


class _Cleaner(PlacementGroupCleanerCallback):
    """Its actor has no work left once the workers are gone, so nobody waits for its last poll."""

    def _stop_cleaner(self) -> None:
        cleaner: Any = self._cleaner
        if cleaner:
            ray.kill(cleaner)


class LeanTrainer(TorchTrainer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, on_cluster: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._on_cluster = on_cluster

    def _initialize_and_run_controller(self, callbacks: list[Any], **options: Any) -> Any:
        replaced = (DatasetsCallback, PlacementGroupCleanerCallback)
        callbacks = [each for each in callbacks if not isinstance(each, replaced)]
        callbacks.append(_KillAfterFailure())
        if self._on_cluster:  # it learns from the dashboard that a controller has died
            callbacks.append(_Cleaner())
        options["scaling_policy"] = _Uncoordinated(self.scaling_config)
        return super()._initialize_and_run_controller(callbacks=callbacks, **options)
