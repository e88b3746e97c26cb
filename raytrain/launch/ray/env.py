"""The environment of a Ray that raytrain starts: on loopback, and away from any other Ray."""

import os
import site
import sys
import tempfile
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
USER_HOME = "RAYTRAIN_USER_HOME"
SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the workers
    # Ray would start an idle worker for each core, which a job with a runtime_env never uses.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # From a network disk, a process may take minutes to import what it needs.
    "RAY_worker_register_timeout_seconds": "600",
    "PYTHONUNBUFFERED": "1",
}


def scratch_folder() -> str:
    """Make a folder for a Ray's files. Its socket paths add about 75 of the 103 characters."""
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp"
    return tempfile.mkdtemp(prefix="rt-", dir=base)


def keep_on_loopback(environment: MutableMapping[str, str]) -> None:
    environment["GLOO_SOCKET_IFNAME"] = environment["NCCL_SOCKET_IFNAME"] = INTERFACE


def use_interface_of(address: str, environment: MutableMapping[str, str]) -> None:
    """Send gloo and NCCL by Ray's own way. They would follow the host's name, often to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            environment.setdefault("GLOO_SOCKET_IFNAME", name)
            environment.setdefault("NCCL_SOCKET_IFNAME", name)


def act_as_user(order: Mapping[str, Any]) -> None:
    """The private HOME is for Ray's own processes; a task expects the user's, and their folder."""
    if home := os.environ.get(USER_HOME) if "cluster" in order else order["home"]:
        os.environ["HOME"] = home
    with suppress(OSError):  # a cluster's node may not have it
        os.chdir(order["cwd"])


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
    environment.setdefault("AWS_SHARED_CREDENTIALS_FILE", str(Path.home() / ".aws/credentials"))
    environment.setdefault("AWS_CONFIG_FILE", str(Path.home() / ".aws/config"))
    keep_on_loopback(environment)
    return environment
