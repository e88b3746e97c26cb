"""Describing this machine for a bug report, without its name or its user's."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from raytrain import __version__
from raytrain.engine.devices import Gpus
from raytrain.launch import resources
from raytrain.launch.cluster import probe

PACKAGES = ("numpy", "transformers", "triton", "ray", "mlflow")


def _found_in(file: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(file).read_text()):
            return found[1]
    return None


def _gpu_facts(gpus: Gpus) -> dict[str, str]:
    card = torch.cuda.get_device_properties(0)
    versions = {
        "driver": _found_in("/proc/driver/nvidia/version", r"  (\d+\.[\d.]+)  "),
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "cuDNN": torch.backends.cudnn.version(),
    }
    if torch.distributed.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    size = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return {"GPUs": f"{gpus.usable} × {gpus.name}, {size}", "CUDA": found or "no versions found"}


def describe(gpus: Gpus) -> dict[str, str]:
    processor = _found_in("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    compiler = resources.compiler("cuda" if gpus.usable else "cpu")
    return {
        "raytrain": __version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": torch.__version__,
        "packages": ", ".join(f"{name} {probe.version(name) or 'absent'}" for name in PACKAGES),
        "compiler": Path(compiler).name if compiler else "none",
        "CPU": f"{processor}, {resources.count(resources.cores(), 'core')}, {memory:.0f} GiB",
        **(_gpu_facts(gpus) if gpus.usable else {"GPUs": "none"}),
    }
