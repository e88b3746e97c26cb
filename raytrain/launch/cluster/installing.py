"""Having Ray install a project's requirements, if a cluster lacks any.

Ray copies a node's whole virtual environment for that, so a command first starts without. If the
head or a node lacks something, the job says so and ends, and the user's side starts it again.
"""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

from raytrain.launch.cluster import log_stream
from raytrain.settings.project import MANIFEST, Code, layout_of
from raytrain.system import requirements

EVENT = "lacks"
PATIENCE_S = 900
"""A node's time to install them. Ray gives a job no longer than this to start."""
INSTALLING = "RAYTRAIN_INSTALLING"
"""Is set in the processes of a job that has requirements installed."""
WORKING_DIR = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
"""https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/ray_constants.py"""


def lacking_here(code: Code) -> list[str]:
    """A bare URL does not tell what it installs, and so is always lacking."""
    lines = layout_of(code).requirements
    bare = [line for line in lines if not (line.startswith("-") or requirements.name_of(line))]
    return [*requirements.unmet(lines), *bare]


def ask(code: Code, lacking: list[str], *, user_has_code: bool) -> None:
    """On the head. The user who resumes a run has not got its requirements, nor their wheels."""
    names = () if user_has_code else (MANIFEST, *layout_of(code).wheels)
    files = {name: base64.b64encode(code[name]).decode() for name in names}
    log_stream.send(EVENT, {"lacking": lacking, "files": files})


def received(told: Mapping[str, Any]) -> Code:
    """On the user's machine: return the part of a project that `ask` has sent."""
    plain = (name for name in told["files"] if not {"..", ""} & set(name.split("/")))
    return {name: base64.b64decode(told["files"][name]) for name in plain}


def runtime_env(code: Code, folder: str) -> dict[str, Any]:
    """Return what to add to a job's, whose working directory has the project in `folder`.

    Ray keeps an environment by the hash of its lines, so a comment tells one wheel from another:
    https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/runtime_env/pip.py
    """
    layout, start = layout_of(code), f"//${{{WORKING_DIR}}}/{folder}/"
    lines = [requirements.relocated(line, str, start) for line in layout.requirements]
    wheels = hashlib.sha256(b"".join(code[name] for name in layout.wheels)).hexdigest()
    return {
        "pip": [*lines, f"# {wheels}"],
        "env_vars": {INSTALLING: "1"},
        "config": {"setup_timeout_seconds": PATIENCE_S},
    }
