"""The Ray host: the subprocess that is Ray's driver. `-m …host SCRATCH ADDRESS [MODULE…]`.

It answers each request with the name of its function and the result.
"""

import os
import queue
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from raytrain.launch.ray import env, fork_server, private
from raytrain.launch.ray.trainer import fit_in_task
from raytrain.launch.request import Call, LaunchRequest, RayError
from raytrain.system.subprocess import attach


def _connect(scratch: Path, address: str, preload: list[str]) -> None:
    if address == "local":
        private.start(scratch, [*fork_server.ACTORS_IMPORT, *preload])
        return
    import ray

    hook = "raytrain.system.memory.tune_for_imports"
    runtime = {"worker_process_setup_hook": hook, "env_vars": env.forwarded()}
    ray.init(address=address, runtime_env=runtime)


def main() -> None:
    scratch = Path(sys.argv[1])
    requests: queue.SimpleQueue[Call | LaunchRequest] = queue.SimpleQueue()
    reply = attach(requests.put, str(scratch))
    _connect(scratch, sys.argv[2], sys.argv[3:])

    def launch(request: LaunchRequest) -> None:
        try:
            result = request.call(request) if request.on_host else fit_in_task(request)
        except BaseException:  # noqa: BLE001 (the command must not wait for ever)
            traceback.print_exc()
            os._exit(1)
        reply((request.call.function, result))

    pool = ThreadPoolExecutor(1)  # so that calls are answered while workers run
    while True:
        if isinstance(request := requests.get(), LaunchRequest):
            pool.submit(launch, replace(request, scratch=scratch))
            continue
        try:
            reply((request.function, request()))
        except Exception as error:  # noqa: BLE001 (the process boundary: the command reports it)
            traceback.print_exc()
            reply((request.function, RayError(f"Ray failed: {type(error).__name__}: {error}")))


if __name__ == "__main__":
    main()
