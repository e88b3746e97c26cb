"""This machine's GPUs: which of them torch can use, whether one still works, and block sizes."""

import ctypes
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from raytrain.engine.monitor.failures import first_line, out_of_memory

CPU = torch.device("cpu")
DRIVER = Path("/proc/driver/nvidia/gpus")
AMPERE = (8, 0)
"""The first compute capability with bf16 and TF32."""
_IN_CUDA = re.compile(r"(CUDA|HIP) error|\[CUDA\]|CU[A-Z]+_STATUS_", re.IGNORECASE)
"""The words of torch, Triton, NCCL and CUDA's libraries."""
BYTES_PER_NUMBER = 256
"""Of a GPU's memory, for each number in a block. In float32, a block is a 64th of the memory."""


class Gpus(NamedTuple):
    """The first `usable` GPUs are those that workers may take."""

    usable: int = 0
    name: str = ""
    bf16: bool | None = None
    """Whether all of them have bf16 and TF32. None where that is not known."""
    problem: str | None = None
    """Why the next GPU cannot be used, if there is one."""
    ids: tuple[str, ...] = ()
    """The UUIDs of the usable ones, which are the same in every process and container."""


def _configure() -> None:
    """torch reads these once, so they come before its first use of CUDA."""
    # Without it, cuBLAS is refused under train.deterministic, perhaps in a later trial.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Or NCCL's watchdog thread aborts the process at a CUDA error, before the rank can report it.
    os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Machine code runs on later GPUs of its major version, and PTX on all later ones."""
    for each in architectures:
        if found := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", each):
            built = int(found[2]), int(found[3])
            if found[4] == "a":
                fits = built == capability
            else:
                portable = found[1] == "compute" and not found[4]
                fits = built <= capability and (portable or built[0] == capability[0])
            if fits:
                return True
    return False


def _why_none(said: list[warnings.WarningMessage]) -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.version.cuda or torch.version.hip:
        reason = first_line(said[0].message) if said else "the driver does not start"
        found = said or torch.cuda.device_count()
        return f"torch {torch.__version__} cannot use CUDA: {reason}" if found else None
    if DRIVER.is_dir() and any(DRIVER.iterdir()):
        return f"torch {torch.__version__} is a CPU build"
    return None


def find_gpus() -> Gpus:
    """Ask the driver. This makes no CUDA context, so it takes no memory from a GPU's owner."""
    _configure()
    with warnings.catch_warnings(record=True) as said:  # torch's own words on what follows
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return Gpus(problem=_why_none(said))
        try:
            cards = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
        except RuntimeError as error:
            return Gpus(problem=f"CUDA does not start: {first_line(error)}")
    built, problem = torch.cuda.get_arch_list(), None
    for index, card in enumerate(cards):
        if built and not torch.version.hip and not has_kernels((card.major, card.minor), built):
            problem = (
                f"GPU {index}, {card.name}, is sm_{card.major}{card.minor}, and torch "
                f"{torch.__version__} is built for {' '.join(built)}"
            )
            cards = cards[:index]
            break
    if not cards:
        return Gpus(problem=problem)
    bf16 = all((card.major, card.minor) >= AMPERE for card in cards)
    # The slices of one card may all report the card's UUID.
    slices = re.findall(r"MIG-[^,\s]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    ids = slices[: len(cards)] if slices[len(cards) - 1 :] else [str(card.uuid) for card in cards]
    return Gpus(len(cards), cards[0].name, bf16, problem, tuple(ids))


def choose(wanted: str) -> torch.device:
    """Return where one process computes, for a value of `train.device`."""
    if wanted != "cpu" and find_gpus().usable:
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


def try_out(device: torch.device) -> None:
    """Run kernels on a GPU, cuBLAS's among them, and raise CUDA's error if that fails."""
    _configure()
    ones = torch.ones(8, 8, device=device)
    if (total := (ones @ ones).sum().item()) != 8**3:
        raise RuntimeError(f"{device} computed {total} for {8**3}")


def fault_of(device: torch.device) -> str | None:
    """Return the error of a GPU that this process can no longer use.

    A device-side assert or an illegal access lasts as long as the process. The call that met it
    may have raised anything, a cuBLAS status for one, so the GPU itself is asked.
    """
    if device.type == "cuda":
        try:
            try_out(device)
        except RuntimeError as error:
            return None if out_of_memory(error) else first_line(error)
    return None


def note_fault(error: BaseException) -> None:
    """If the GPU has a fault, add that to the error's notes, and never free the error.

    Its frames hold batches in pinned memory. Freeing that records an event, and CUDA's refusal
    within a destructor aborts the process:
    https://github.com/pytorch/pytorch/blob/v2.13.0/aten/src/ATen/core/CachingHostAllocator.h#L387
    """
    suspect = _IN_CUDA.search(str(error)) and not out_of_memory(error)
    if suspect and torch.cuda.is_available() and (fault := fault_of(torch.device("cuda"))):
        if fault not in str(error):
            error.add_note(f"The GPU itself reports: {fault}")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))  # a global would be freed at the exit


def block_size(device: torch.device, on_cpu: int) -> int:
    """Return how many numbers to work on at once: `on_cpu` fit a CPU's cache.

    A GPU wants few, large launches. Its total memory decides, and never its free memory, because
    the size of a block shows in the last bits.
    """
    if device.type != "cuda":
        return on_cpu
    return max(on_cpu, torch.cuda.get_device_properties(device).total_memory // BYTES_PER_NUMBER)
