"""Starting a private Ray, without the processes that only a cluster needs.

`ray.init` has no options for this, so it rests on names that test_ray_assumptions.py checks.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from raytrain.launch.ray import fork_server, setup_worker

OBJECT_STORE_BYTES = 100 << 20  # nothing large goes through it
IDLE = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]


def _without_dashboard(node: Any, **options: Any) -> None:
    """Say for the dashboard's agent that it has no ports, as it does without `ray[default]`.

    https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/agent.py
    """
    raylet: Any = import_module("ray._raylet")
    for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        port = getattr(raylet, f"{name}_PORT_NAME")
        raylet.persist_port(node._session_dir, node._node_id, port, -1)
    node._webui_url = ""


def _trim() -> None:
    """Even with no dashboard, Ray would start its server and its agent, and wait for each."""
    ray: Any = import_module("ray._private")
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/node.py
    ray.node.Node.start_monitor = lambda node: None  # the autoscaler
    ray.node.Node.start_api_server = _without_dashboard

    # The raylet insists on a process as that agent.
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/services.py
    agent = ray.ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
    python = ray.services._build_python_executable_command_memory_profileable
    ray.services._build_python_executable_command_memory_profileable = lambda kind, *more: (
        IDLE if kind == agent else python(kind, *more)
    )
    ray.utils.get_dashboard_dependency_error = ImportError  # or it would import them, to see


def start(scratch: Path, modules: list[str]) -> None:
    """Start Ray, with this process as its driver. Its actors have these modules imported."""
    python = fork_server.start(scratch, modules)
    import ray

    _trim()
    setup_worker.install()
    ray.init(
        address="local",
        runtime_env={"py_executable": python},
        include_dashboard=False,
        object_store_memory=OBJECT_STORE_BYTES,
    )
