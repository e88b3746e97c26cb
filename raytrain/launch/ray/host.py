"""The Ray host: the subprocess that is Ray's driver. `-m …host SCRATCH ADDRESS [MODULE…]`.

It answers each request with the name of its function and the result.
"""

import importlib
import os
import queue
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain.launch.ray import env, fork_server
from raytrain.launch.ray.trainer import fit
from raytrain.launch.request import Call, LaunchRequest, RayError
from raytrain.system.subprocess import attach

OBJECT_STORE_BYTES = 100 << 20  # nothing large goes through it
ACTORS_IMPORT = ("ray.train.torch", "raytrain.launch.ray.worker", "raytrain.launch.training")


def _connect(scratch: Path, address: str, preload: list[str]) -> None:
    options: dict[str, Any] = {}
    if address == "local":
        options = {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
        runtime: dict[str, Any] = {
            "py_executable": fork_server.start(scratch, [*ACTORS_IMPORT, *preload])
        }
    else:
        hook = "raytrain.system.memory.tune_for_imports"
        runtime = {"worker_process_setup_hook": hook, "env_vars": env.forwarded()}
    import ray

    if options and not preload:  # TorchTrainer needs it, and starting Ray is mostly waiting
        threading.Thread(target=importlib.import_module, args=("torch",), daemon=True).start()
    ray.init(address=address, runtime_env=runtime, **options)


def main() -> None:
    scratch = Path(sys.argv[1])
    requests: queue.SimpleQueue[Call | LaunchRequest] = queue.SimpleQueue()
    reply = attach(requests.put, str(scratch))
    _connect(scratch, sys.argv[2], sys.argv[3:])

    def launch(request: LaunchRequest) -> None:
        try:
            result = request.call(request) if request.on_host else fit(request)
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
