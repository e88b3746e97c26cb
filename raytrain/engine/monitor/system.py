"""Sampling a rank's node and GPU for the system metrics, which have the names of MLflow's own."""

import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from raytrain.runs.attempt import Heartbeat
from raytrain.runs.system_metrics import GPU
from raytrain.system import optional

READ_S = 2.0
LONGEST_S = 60.0
"""A sample is the mean over a tenth of the attempt's time so far, from READ_S up to this."""
MB = 1e6


def _memory() -> dict[str, float]:
    memory = psutil.virtual_memory()
    used = memory.total - memory.available
    return {
        "system_memory_usage_megabytes": used / MB,
        "system_memory_usage_percentage": 100 * used / memory.total,
    }


def _disk(folder: Path) -> dict[str, float]:
    disk = psutil.disk_usage(str(next(filter(Path.exists, (folder, *folder.parents)))))
    return {"disk_usage_percentage": disk.percent, "disk_available_megabytes": disk.free / MB}


def _network() -> dict[str, float]:
    if (counted := psutil.net_io_counters()) is None:
        return {}
    return {
        "network_receive_megabytes": counted.bytes_recv / MB,
        "network_transmit_megabytes": counted.bytes_sent / MB,
    }


def _gpu_memory(device: torch.device) -> dict[str, float]:
    try:
        used = torch.cuda.device_memory_used(device)
    except Exception:  # noqa: BLE001 (without NVML, torch still knows its own part)
        used = torch.cuda.memory_reserved(device)
    total = torch.cuda.get_device_properties(device).total_memory
    return {
        f"{GPU}memory_usage_megabytes": used / MB,
        f"{GPU}memory_usage_percentage": 100 * used / total,
    }


def _gpu_readers(device: torch.device) -> list[Callable[[], dict[str, float]]]:
    """These ask the driver's management library, and so never wait for the GPU's work."""
    per_watt = 1 if torch.version.hip else 1000
    return [
        partial(_gpu_memory, device),
        lambda: {f"{GPU}utilization_percentage": torch.cuda.utilization(device)},
        lambda: {f"{GPU}power_usage_watts": torch.cuda.power_draw(device) / per_watt},
        lambda: {f"{GPU}temperature_celsius": torch.cuda.temperature(device)},
    ]


def lacking(device: torch.device) -> str | None:
    """Say what cannot be sampled of this device, if anything."""
    library, package = ("amdsmi", "amdsmi") if torch.version.hip else ("pynvml", "nvidia-ml-py")
    if device.type != "cuda" or optional.installed(library):
        return None
    return f"Without {package} installed, a GPU's only system metric is torch's own memory."


class SystemSampler(threading.Thread):
    """Puts samples into the heartbeat. It is not that thread, since a broken GPU's driver hangs."""

    def __init__(self, heartbeat: Heartbeat, device: torch.device, folder: Path) -> None:
        """`folder` is on the disk that is watched."""
        super().__init__(name="system metrics", daemon=True)
        self.heartbeat = heartbeat
        self._readers: list[Callable[[], dict[str, float]]] = [
            lambda: {"cpu_utilization_percentage": psutil.cpu_percent()},
            _memory,
            partial(_disk, folder),
            *(_gpu_readers(device) if device.type == "cuda" else ()),
        ]
        self._over = threading.Event()

    @staticmethod
    def _read(*readers: Callable[[], dict[str, float]]) -> dict[str, float]:
        found: dict[str, float] = {}
        for reader in readers:
            with suppress(Exception):  # a sandbox or a GPU may lack any one, each in its own way
                found |= reader()
        return found

    def run(self) -> None:
        self._read(self._readers[0])  # the CPU's share counts from the thread's last call
        traffic, readings = self._read(_network), defaultdict[str, list[float]](list)
        started = last = time.monotonic()
        over = False
        while not over:
            over = self._over.wait(READ_S)
            with suppress(MemoryError):  # that is for the loop to report
                for name, value in self._read(*self._readers).items():
                    readings[name].append(value)
                now = time.monotonic()
                if over or now - last >= min(LONGEST_S, (now - started) / 10):
                    sample = {name: statistics.fmean(each) for name, each in readings.items()}
                    sample |= {k: x - traffic.get(k, x) for k, x in self._read(_network).items()}
                    rounded = {name: round(value, 1) for name, value in sample.items()}
                    self.heartbeat.system, last = {**rounded, "time": time.time()}, now
                    readings.clear()

    def close(self) -> None:
        """Take a last sample, so that even the shortest run has one."""
        self._over.set()
        if self.is_alive():
            self.join(5.0)  # a busy machine may need seconds, and a hung driver never answers
