"""The process's memory: how much is free, and settings that each save much of some wait."""

import ctypes
import gc
import platform
import resource
from contextlib import suppress
from pathlib import Path

_USUAL = gc.get_threshold()


def tune_for_imports() -> None:
    """Collect garbage rarely. It is a third of the time that importing torch and Ray takes."""
    gc.set_threshold(200_000, 50, 50)


def tune_for_training() -> None:
    """Collect as usual again, and keep freed memory for the next step.

    glibc would return each step's tensors to the system only to fault them in again, which can
    double the time of a step on a CPU.
    """
    if gc.get_threshold() != _USUAL or not gc.get_freeze_count():  # not again for each trial
        gc.freeze()
    gc.set_threshold(*_USUAL)
    if platform.libc_ver()[0] == "glibc":
        # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD and M_TOP_PAD, which is what keeps a thread's heaps.
        for option, size in ((-3, 64 << 20), (-1, 1 << 30), (-2, 64 << 20)):
            ctypes.CDLL(None).mallopt(option, size)


def free_memory() -> int:
    """Return the bytes that this process can still take, within its own and a container's limit."""
    import psutil

    used, free = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(limit - used.vms)
    with suppress(OSError, ValueError):
        free.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    return int(min(free))
