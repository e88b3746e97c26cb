"""`train.loaders`: forked processes that load ahead. Tensors come back in shared memory.

torch's DataLoader is not used, since its workers die of the SIGTERM that asks a run to save, and
it waits for ever for a batch that does not pickle, or for a worker that was killed while sending:
https://github.com/pytorch/pytorch/blob/v2.13.0/torch/utils/data/_utils/worker.py
"""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import psutil
import torch
import torch.multiprocessing  # teaches pickle to share tensors

from raytrain.engine.monitor.failures import first_line, users_traceback
from raytrain.errors import RaytrainError

K = TypeVar("K")
V = TypeVar("V")
IN_OWN_THREAD = "train.loaders=0 loads without processes."


class LoaderProcesses(Generic[K, V]):
    """Loads the keys in turn, each process one at a time. Close it when done."""

    def __init__(self, load: Callable[[K], V], keys: Sequence[K], count: int) -> None:
        self._keys, context = keys, multiprocessing.get_context("fork")
        self._loaders: list[tuple[BaseProcess, Connection]] = []
        for position in range(min(count, len(keys))):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(load, theirs), daemon=True)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()  # which warns of this process's threads, as a DataLoader's does
            theirs.close()
            self._loaders.append((process, ours))
            ours.send(keys[position])

    def take(self, position: int) -> V:
        """Return what the key at this position loads. Positions must come in order."""
        process, pipe = self._loaders[position % len(self._loaders)]
        try:
            loaded: V | RaytrainError = pipe.recv()
            if (later := position + len(self._loaders)) < len(self._keys):
                pipe.send(self._keys[later])
        except (EOFError, ConnectionError, FileNotFoundError):
            raise _death(process) from None
        if isinstance(loaded, RaytrainError):
            raise loaded
        return loaded

    def close(self) -> None:
        for process, _ in self._loaders:
            process.kill()
        for process, _ in self._loaders:
            process.join()


def _death(process: BaseProcess) -> RaytrainError:
    process.join(5)
    code = process.exitcode or 0
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    memory = "It may have run out of memory, and fewer train.loaders need less. "
    return RaytrainError(
        f"A loader process {how}. {memory * (code == -signal.SIGKILL)}{IN_OWN_THREAD}"
    )


def _serve(load: Callable[[Any], object], pipe: Connection) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA memory or a process group
    signal.set_wakeup_fd(-1)
    for each in (signal.SIGINT, signal.SIGTERM):  # the run goes on until it has saved
        signal.signal(each, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _reopen_files()
    torch.set_num_threads(1)
    while True:
        key = pipe.recv()
        try:
            loaded = load(key)
        except RaytrainError as error:
            loaded = error
        except Exception as error:  # noqa: BLE001 (the process boundary: the rank reports it)
            loaded = RaytrainError(f"A loader process failed:\n{users_traceback(error)}")
        try:
            pipe.send(loaded)
        except Exception as error:  # noqa: BLE001 (pickle and shared memory raise many kinds)
            told = f"A batch cannot leave its loader process: {first_line(error)}."
            pipe.send(RaytrainError(f"{told} It must pickle, and fit /dev/shm. {IN_OWN_THREAD}"))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _reopen_files() -> None:
    """Forks share an open file's position, so loaders of one zip file would misread it."""
    for file in psutil.Process().open_files():
        if getattr(file, "mode", None) == "r":
            with suppress(OSError):
                own = os.open(file.path, os.O_RDONLY)
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.fd, inheritable=False)
                os.close(own)
