"""A TorchTrainer that starts only the actors that raytrain has a use for.

Its options cannot leave any out, so this rests on names that test_ray_assumptions.py checks:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/api/data_parallel_trainer.py
"""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy


class _Uncoordinated(FixedScalingPolicy):
    """Does without Ray Data's autoscaling coordinator: the placement group asks for the nodes.

    The controller would wait for that actor, which then stays on a cluster for good.
    """

    def _maybe_send_resource_request(self) -> None:
        pass

    _send_resource_request = _cancel_resource_request = _maybe_send_resource_request


class LeanTrainer(TorchTrainer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, on_cluster: bool, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unused: tuple[type, ...] = (DatasetsCallback,)
        if not on_cluster:  # it learns from a dashboard that a controller has died
            self._unused += (PlacementGroupCleanerCallback,)

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        options["scaling_policy"] = _Uncoordinated(self.scaling_config)
        options["callbacks"] = [c for c in options["callbacks"] if not isinstance(c, self._unused)]
        return super()._initialize_and_run_controller(**options)
