"""Distributed training that neither the worker count nor a crash can change.

The names in `__all__` are the Python API. A task of your own also uses `raytrain.task`, `.simple`,
`.config`, `.errors` and `.testing`. Every other module is private.
"""

from typing import TYPE_CHECKING, Any

from raytrain import moved as moved
from raytrain.errors import RaytrainError, UsageError

if TYPE_CHECKING:
    from raytrain.api import Model, Run, RunFailedError, open_run, submit, tune

__version__ = "0.1.0"
__all__ = [
    "Model",
    "RaytrainError",
    "Run",
    "RunFailedError",
    "UsageError",
    "open_run",
    "submit",
    "tune",
]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, since every command and worker imports this file."""
    if name not in __all__:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    from raytrain import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
