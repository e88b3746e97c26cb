"""Which of a task's libraries the fork server imports, so that no worker or restart has to.

Never the user's own code, which may count on running in each worker.
"""

import os
import re
import sys
from pathlib import Path

from raytrain.launch.ray.env import USER_HOME

SLOW = {
    "torchvision": ("torchvision",),
    "transformers": ("transformers.modeling_utils", "transformers.models.auto.modeling_auto"),
    "peft": ("peft",),
    "lightning": ("lightning",),
    "pytorch_lightning": ("pytorch_lightning",),
}
"""What takes seconds to import, under the package whose presence shows that a task needs it."""
OWN = re.compile(r"raytrain\.(simple|tasks\.\w+\.task)")
PATCHERS = ("unsloth",)
"""These must be imported before the others."""
READ_ON_IMPORT = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_", "PL_", "LIGHTNING_")
TELEMETRY = "HF_HUB_DISABLE_TELEMETRY"


def _settings() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(READ_ON_IMPORT) and k != TELEMETRY}


_AT_START = _settings()


def _installed(package: str) -> bool:
    """Whether it is loaded, and not from a copy of the user's."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def in_use() -> list[str]:
    """For the process that has loaded the task: return the modules that its workers will import.

    A task that sets HF_HOME or the like before its imports keeps them to itself.
    """
    own = sorted(filter(OWN.fullmatch, list(sys.modules)))
    if _settings() != _AT_START or any(name in sys.modules for name in PATCHERS):
        return own
    return [*own, *(name for package in filter(_installed, SLOW) for name in SLOW[package])]


def prepare_to_import() -> None:
    """For the server: set what a worker would have by the time of its own import."""
    os.environ["HOME"] = os.environ.get(USER_HOME) or str(Path.home())
    os.environ.setdefault(TELEMETRY, "1")  # as `data/hub.py` does
