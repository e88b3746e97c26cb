"""The launcher interface: start the ranks of a function, and learn how they ended.

They are `local`, `process`, `torchrun` and `ray.launcher`. `driver/launchers.py` picks one.
"""

import time
from abc import ABC, abstractmethod

from raytrain.launch.request import LaunchRequest, LaunchResult
from raytrain.launch.resources import Resources


class Launcher(ABC):
    restartable = False
    """Whether all ranks are processes that can be ended and replaced."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    def reserve(self, request: LaunchRequest) -> int | None:
        """Return how many workers can start now, or None while there is no room for them."""
        return self.resources.reserve(request)

    @abstractmethod
    def start(self, request: LaunchRequest) -> None:
        """Start the ranks, without waiting for them."""

    @abstractmethod
    def poll(self) -> LaunchResult | None:
        """Return None while they run."""

    def recover(self) -> bool:
        """After a `repeatable` request has run out of memory: say whether another can start."""
        return self.restartable

    def wait(self, seconds: float) -> None:
        """Pass the time until the next poll."""
        time.sleep(seconds)

    @abstractmethod
    def close(self) -> None:
        """End the ranks that can be ended. It may be called twice."""
