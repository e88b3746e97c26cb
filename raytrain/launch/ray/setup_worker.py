"""What raytrain's Rays start for each actor, in place of Ray's own script of this name.

That one imports all of Ray, only to set some variables and to run `py_executable`. This imports
nothing of Ray's, and leaves a runtime environment that asks for more to it. The raylet knows the
script by its name:
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/workers/setup_worker.py
https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/runtime_env/context.py
"""

import json
import os
import sys

CONTEXT, PYTHON = "--serialized-runtime-env-context=", "--language=PYTHON"


def install() -> None:
    """Call before this process starts a node."""
    from ray._private import ray_constants

    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/node.py
    ray_constants.SETUP_WORKER_FILENAME = __file__


def main(given: list[str]) -> None:
    told = next((each for each in given if each.startswith(CONTEXT)), "")
    context = json.loads(told.removeprefix(CONTEXT) or "{}")
    variables, python = context.pop("env_vars", {}), context.pop("py_executable", None)
    prefix = context.pop("command_prefix", [])
    expands = any("$" in value for value in variables.values())
    if python and PYTHON in given and not expands and not any(context.values()):
        line = ["bash", "-c", " ".join([*prefix, "exec", python, '"$@"']), "bash"]
        line += [each for each in given if each not in (told, PYTHON)]
        os.execvpe(line[0], line, os.environ | variables)
    os.execv(sys.executable, [sys.executable, "-m", "ray._private.workers.setup_worker", *given])


if __name__ == "__main__":
    main(sys.argv[1:])
