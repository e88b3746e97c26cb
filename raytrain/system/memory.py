"""The process's memory: how much is free, and settings that each save much of some wait."""

import ctypes
import gc
import platform
import re
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

_USUAL = gc.get_threshold()


def tune_for_imports() -> None:
    """Collect garbage rarely. It is a third of the time that importing torch and Ray takes."""
    gc.set_threshold(200_000, 50, 50)


def tune_for_training(keep: bool = True) -> None:
    """Collect as usual again, and keep freed memory for the next step.

    glibc would return each step's tensors to the system only to fault them in again, which can
    double the time of a step on a CPU. Without `keep` it does: a thread's heaps count against
    `ulimit` for good, and those of a pass that has reached it would leave no room for anything.
    """
    if gc.get_threshold() != _USUAL or not gc.get_freeze_count():  # not again for each trial
        gc.freeze()
    gc.set_threshold(*_USUAL)
    if platform.libc_ver()[0] == "glibc":
        # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD and M_TOP_PAD, which is what keeps a thread's heaps.
        sizes = (64 << 20, 1 << 30, 64 << 20) if keep else (128 << 10,) * 3
        for option, size in zip((-3, -1, -2), sizes, strict=True):
            ctypes.CDLL(None).mallopt(option, size)


def collect() -> None:
    """Free all garbage, also what `tune_for_training` has frozen, and return it to the system."""
    gc.unfreeze()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def capped() -> bool:
    """Whether `ulimit` makes an allocation fail, where the kernel would else kill the process."""
    limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(soft != resource.RLIM_INFINITY for soft, _ in limits)


@cache
def _kill_counter() -> Path:
    """Return the file of this process's cgroup, of either version, or else the machine's.

    https://docs.kernel.org/admin-guide/cgroup-v2.html#memory-interface-files
    """
    root, files = Path("/sys/fs/cgroup"), []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.oom_control" if controllers else "memory.events"
            # A container may have its own cgroup mounted as the root.
            files += [root / controllers / each / name for each in (group.lstrip("/"), "")]
    return next(filter(Path.exists, files), Path("/proc/vmstat"))


def oom_kills() -> dict[str, int]:
    """Count the processes here that Linux has killed for memory, under a name for the counter."""
    with suppress(OSError):
        file, boot = _kill_counter(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        if found := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
            # A cgroup's files get new inodes when they are looked up anew, and its folder does not.
            return {f"{boot} {file.parent.stat().st_ino}": int(found[1])}
    return {}


def free_memory() -> int:
    """Return the bytes that this process can still take, within its own and a container's limit."""
    import psutil

    used, free = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(limit - used.vms)
    with suppress(OSError, ValueError):
        free.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    return int(min(free))
