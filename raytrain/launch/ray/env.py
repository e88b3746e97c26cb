"""The environment of a Ray that raytrain starts: on loopback, and away from any other Ray.

What rests on Ray's undocumented behaviour is here and in `cluster/nodes.py`. Each link is to the
source that reads the names below it, which tests/launch/test_ray_assumptions.py checks.
"""

import json
import os
import site
import sys
import tempfile
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

import psutil

from raytrain.launch.request import LaunchRequest
from raytrain.launch.resources import showing
from raytrain.storage.paths import home

INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
USER_HOME = "RAYTRAIN_USER_HOME"
FORWARDED = "RAYTRAIN_FORWARDED"
"""Names the variables that a job's processes on all nodes get. None of them holds a secret."""
TRAIN_SETTINGS = {
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/_internal/constants.py
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",  # Ray's 5 come off the time to save
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
    "RAY_TRAIN_V2_ENABLED": "1",
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/constants.py
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
NODE_SETTINGS = TRAIN_SETTINGS | {
    "PYTHONUNBUFFERED": "1",
    # https://github.com/ray-project/ray/blob/ray-2.61.0/src/ray/common/ray_config_def.h
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the workers
    # Ray would start an idle worker for each core, which a job with a runtime_env never uses.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "64",  # and not one for each CPU: forks are cheap
    # From a network disk, a process may take minutes to import what it needs.
    "RAY_worker_register_timeout_seconds": "600",
}
UNWATCHED = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}
"""No dashboard reads a private Ray's reports, and making them takes CPU time from the workers."""
JOB_SETTINGS = TRAIN_SETTINGS | {
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/_internal/constants.py
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "180",  # the room was there a moment before
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/modules/job/job_supervisor.py
    "RAY_JOB_STOP_WAIT_TIME_S": "600",  # so that `ray job stop` also leaves time to save
}
QUEUE_SETTINGS = {
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/consts.py
    "RAY_JOB_START_TIMEOUT_SECONDS": "inf",  # or a job fails once it has been pending for 900 s
    # https://github.com/ray-project/ray/blob/ray-2.61.0/src/ray/common/ray_config_def.h
    "RAY_memory_monitor_refresh_ms": "0",  # it could only kill the small jobs that hold a place
    "RAY_worker_oom_score_adjustment": "0",  # which a run would inherit
}
TUNE_SETTINGS = {
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/tune/constants.py
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only results at a rung have a cost
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_WARN_THRESHOLD_S": "60",
}
# https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/runtime_env/constants.py
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""With it, a subprocess of an actor connects as part of the same job."""
# https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/_internal/exceptions.py
STARTUP_TIMED_OUT = "worker group startup timed out"


def forwarded() -> dict[str, str]:
    names = [FORWARDED, *os.environ.get(FORWARDED, "").split()]
    return {name: os.environ[name] for name in names if name in os.environ}


def free_gpus() -> dict[str, float]:
    """Return each node's, by its id. Ray's public figure is for the whole cluster."""
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/state.py
    from ray._private.state import available_resources_per_node

    return {node: free.get("GPU", 0) for node, free in available_resources_per_node().items()}


def scratch_folder() -> str:
    """Make a folder for a Ray's files. Its socket paths add about 75 of the 103 characters."""
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp"
    return tempfile.mkdtemp(prefix="rt-", dir=base)


def keep_on_loopback(environment: MutableMapping[str, str]) -> None:
    environment["GLOO_SOCKET_IFNAME"] = environment["NCCL_SOCKET_IFNAME"] = INTERFACE


def direct_to_loopback(environment: MutableMapping[str, str]) -> None:
    others = environment.get("no_proxy") or environment.get("NO_PROXY")
    direct = ",".join(filter(None, [others, "127.0.0.1"]))
    environment["no_proxy"] = environment["NO_PROXY"] = direct


def limit_gpus(environment: MutableMapping[str, str], gpus: list[str] | None) -> None:
    """Give a private Ray only these GPUs. It refuses to start with more than it can see."""
    environment.update(showing(gpus))
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/ray_constants.py
    if gpus is not None and "GPU" in (stated := environment.get("RAY_OVERRIDE_RESOURCES", "")):
        sizes = json.loads(stated)
        sizes["GPU"] = min(sizes.get("GPU", 0), len(gpus))
        environment["RAY_OVERRIDE_RESOURCES"] = json.dumps(sizes)


def use_interface_of(address: str, environment: MutableMapping[str, str]) -> None:
    """Send gloo and NCCL by Ray's own way. They would follow the host's name, often to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            environment.setdefault("GLOO_SOCKET_IFNAME", name)
            environment.setdefault("NCCL_SOCKET_IFNAME", name)


def act_as_user(request: LaunchRequest) -> None:
    """The private HOME is for Ray's own processes; a task expects the user's, and their folder."""
    if folder := os.environ.get(USER_HOME) if request.on_cluster else request.home:
        os.environ["HOME"] = folder
    with suppress(OSError):  # a cluster's node may not have it
        os.chdir(request.cwd)


def ray_environment(scratch: Path, closed_port: int) -> dict[str, str]:
    """Return the environment of a Ray node whose files are in `scratch`."""
    # Ray asks cloud metadata services which provider it is on, even with usage statistics off,
    # unless its HOME has this file. That HOME also holds the cluster's own token.
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/modules/usage_stats/usage_stats_head.py
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    foreign = ("ADDRESS", "AUTH", "JOB", "NAMESPACE", "REDIS", "RUNTIME_ENV", "TLS")
    environment = {
        key: value
        for key, value in os.environ.items()
        if not (key.startswith("RAY_") and any(word in key for word in foreign))
    }
    environment |= {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_common/utils.py
        "RAY_TMPDIR": str(scratch),
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_common/usage/usage_constants.py
        "RAY_USAGE_STATS_ENABLED": "0",
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/ray_constants.py
        # Despite its name, this is what makes Ray bind and advertise 127.0.0.1 on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Ray Train would otherwise scan the machine for a dashboard, and may find another Ray's.
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{closed_port}",
        # Under `uv run`, Ray would start each worker through uv, which may go to the network.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    direct_to_loopback(environment)
    environment.setdefault("AWS_SHARED_CREDENTIALS_FILE", str(Path.home() / ".aws/credentials"))
    environment.setdefault("AWS_CONFIG_FILE", str(Path.home() / ".aws/config"))
    keep_on_loopback(environment)
    return environment


def private_environment(scratch: Path, port: int, threads: int, training: bool) -> dict[str, str]:
    """Return that of a command's own Ray, for `training` or else for a search."""
    environment = ray_environment(scratch, port) | NODE_SETTINGS | UNWATCHED
    environment |= {"OMP_NUM_THREADS": str(threads), "RAYTRAIN_HOME": str(home())}
    environment[USER_HOME] = str(Path.home())
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/train/v2/_internal/constants.py
    if training:  # the command sees a run end by itself; this only finds the dead
        environment["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "1"
    # No cloud or scheduler knows this Ray, and the watcher takes seconds to start.
    environment.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
    return environment
