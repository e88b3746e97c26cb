"""What raytrain assumes of Ray beyond its docs, checked against the installed Ray.

test_ray.py and cluster/test_cluster.py check what follows from these in a running Ray.
"""

import re
from importlib import metadata
from pathlib import Path

import pytest

import raytrain
from raytrain.launch.cluster import installing, jobs, nodes
from raytrain.launch.ray import env, fork_client, setup_worker

RAY = Path(metadata.distribution("ray").locate_file("ray"))
LINK = re.compile(r"https://github.com/ray-project/ray/blob/ray-([\d.]+)/(\S+)")
SOURCES = sorted(Path(raytrain.__file__).parent.rglob("*.py"))


def upstream(path):
    """The wheel has Ray's C++ only as programs, in which a setting's name stands as text."""
    file = (
        path.removeprefix("python/ray/") if path.endswith(".py") else "core/src/ray/raylet/raylet"
    )
    return (RAY / file).read_bytes()


def test_each_link_is_to_a_file_of_the_installed_release():
    links = [each for file in SOURCES for each in LINK.findall(file.read_text())]
    assert len(links) > 10
    for version, path in links:
        assert version.split(".")[:2] == metadata.version("ray").split(".")[:2]
        assert upstream(path)


@pytest.mark.parametrize("module", [env, nodes])
def test_ray_reads_each_variable_in_the_file_that_is_linked_above_it(module):
    """Those of token authentication are documented."""
    source, found = b"", []
    for line in Path(module.__file__).read_text().splitlines():
        if link := LINK.search(line):
            source = upstream(link[2])
        for name in re.findall(r'"((?:RAY(?!_AUTH)|TUNE)_\w+)"(?::|\] =|$|, "\d")', line):
            in_cpp = name.removeprefix("RAY_").islower()
            found.append((name, name.removeprefix("RAY_" * in_cpp).encode() in source))
    assert found
    assert [name for name, read in found if not read] == []


@pytest.mark.parametrize(
    ("words", "path"),
    [
        (env.STARTUP_TIMED_OUT, "train/v2/_internal/exceptions.py"),
        (installing.WORKING_DIR, "_private/ray_constants.py"),
        ("DASHBOARD_CLIENT_MAX_SIZE = 100 * 1024**2", "_private/ray_constants.py"),
        (jobs.SETUP_FAILED, "dashboard/modules/job/job_manager.py"),
        (nodes.READY, "scripts/scripts.py"),
        ("--deadline-remaining-seconds", "scripts/scripts.py"),
        ("def available_resources_per_node", "_private/state.py"),
        ("~/ray_bootstrap_config.yaml", "dashboard/modules/usage_stats/usage_stats_head.py"),
        ("~/ray_bootstrap_config.yaml", "autoscaler/_private/commands.py"),
        ("context.py_executable", "_private/runtime_env/py_executable.py"),
        ("RAY_API_SERVER_ADDRESS_ENVIRONMENT_VARIABLE", "dashboard/utils.py"),
        ('url = "env://"', "train/torch/config.py"),
        ("self.start_monitor()", "_private/node.py"),
        ("self.start_api_server(", "_private/node.py"),
        ("ray_constants.SETUP_WORKER_FILENAME", "_private/node.py"),
        ("ray._private.utils.get_dashboard_dependency_error()", "_private/services.py"),
        ("def _build_python_executable_command_memory_profileable(", "_private/services.py"),
        ("DASHBOARD_AGENT_LISTEN_PORT_NAME", "dashboard/agent.py"),
        ("self._stop_cleaner()", "train/v2/_internal/callbacks/placement_group_callback.py"),
        ("def before_worker_group_shutdown(", "train/v2/_internal/execution/callback.py"),
        (setup_worker.CONTEXT, "raylet"),
        (fork_client.NODE, "raylet"),
        ("= self._initialize_and_run_controller(", "train/v2/api/data_parallel_trainer.py"),
        *(
            (f"def {name}(self)", "train/v2/_internal/execution/scaling_policy/scaling_policy.py")
            for name in (
                "_maybe_send_resource_request",
                "_send_resource_request",
                "_cancel_resource_request",
            )
        ),
    ],
)
def test_ray_still_has_the_words_that_raytrain_relies_on(words, path):
    assert words.encode() in upstream(path)
