"""The environment that keeps a local run's traffic on loopback, and away from any other Ray."""

import os
import site
import sys
from collections.abc import MutableMapping
from pathlib import Path

INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def keep_on_loopback(environment: MutableMapping[str, str]) -> None:
    environment["GLOO_SOCKET_IFNAME"] = environment["NCCL_SOCKET_IFNAME"] = INTERFACE


def ray_environment(scratch: Path, closed_port: int) -> dict[str, str]:
    """Return the environment of a private Ray whose files are in `scratch`."""
    # Ray asks cloud metadata services which provider it is on, even with usage statistics off,
    # unless its HOME has this file. That HOME also holds the cluster's own token.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    foreign = ("ADDRESS", "AUTH", "JOB", "NAMESPACE", "REDIS", "RUNTIME_ENV", "TLS")
    environment = {
        key: value
        for key, value in os.environ.items()
        if not (key.startswith("RAY_") and any(word in key for word in foreign))
    }
    direct = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.getenv("NO_PROXY"), "127.0.0.1"])
    )
    environment |= {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what makes Ray bind and advertise 127.0.0.1 on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray Train would otherwise scan the machine for a dashboard, and may find another Ray's.
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{closed_port}",
        # Under `uv run`, Ray would start each worker through uv, which may go to the network.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "no_proxy": direct,
        "NO_PROXY": direct,
    }
    keep_on_loopback(environment)
    return environment
