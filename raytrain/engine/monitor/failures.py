"""Telling kinds of errors apart, and turning one into a message with its remedy."""

import errno
import re
import traceback
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from raytrain.errors import RaytrainError
from raytrain.runs.attempt import Phase, Stage

MEMORY_REMEDY = (
    "Raise train.micro_batches, which keeps the batch and needs less memory, "
    "or lower train.eval_batch_size."
)
NO_GPU_MEMORY = re.compile(
    r"(CUDA|Cuda|HIP)\b.{0,24}out of memory|CU[A-Z]+_STATUS_\w*ALLOC(ATION)?_FAILED"
)
"""The words of torch, Triton, NCCL and CUDA's libraries."""
NO_HOST_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|std::bad_alloc|could not create a primitive$"
)
"""The last is all that oneDNN says when it gets no memory for a kernel."""
STAGE_OF_PHASE: dict[Phase, Stage] = {
    "starting": "model",
    "training": "step",
    "validating": "evaluation",
    "testing": "evaluation",
    "saving": "saving",
}
NETWORK_REMEDY = (
    "Look at the firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. `raytrain doctor` tries the "
    "connection."
)
HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|or a hardware error|fallen off the bus|\bXid\b"
    r"|CUDA error: (unspecified launch failure|unknown error)"
)
"""CUDA's words for what the driver logs as an Xid."""
PEER_GONE = re.compile(
    r"gloo/transport|Gloo connectFullMesh failed"
    r"|ncclRemoteError|remote process exit|NCCL communicator was aborted"
    r"|Connection (closed|reset) by (remote )?peer|Broken pipe"
)
REMEDIES = {
    HARDWARE: "That is a fault of the GPU or its driver: `dmesg` on that machine names the Xid.",
    re.compile(r"Failed to find C compiler|No working C\+\+ compiler"): (
        "Install gcc and g++ there. torch builds kernels with them, on a GPU even without "
        "train.compile."
    ),
    re.compile(r"\bNCCL error"): f"NCCL_DEBUG=INFO logs more. {NETWORK_REMEDY}",
    re.compile(r"device-side assert|illegal memory access"): (
        "The usual cause is an index or a label out of range. CUDA reports it late: "
        "train.device=cpu or CUDA_LAUNCH_BLOCKING=1 shows the line."
    ),
}


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _with_notes(error: BaseException) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def _lacking(error: BaseException | None) -> Literal["gpu", "host"] | None:
    """Return whose memory ran out, in this error or in one that it was raised from."""
    if error is None or isinstance(error, RaytrainError):
        return None
    text = str(error) if isinstance(error, RuntimeError | OSError) else ""
    if isinstance(error, MemoryError) or NO_HOST_MEMORY.search(text):
        return "host"
    if isinstance(error, torch.OutOfMemoryError) or NO_GPU_MEMORY.search(text):
        return "gpu"
    return _lacking(error.__cause__) if error.__cause__ is not error else None


def out_of_memory(error: BaseException) -> bool:
    return _lacking(error) is not None


def stage_of(error: BaseException, phase: Phase, device: torch.device) -> Stage:
    """Tell what ran out of memory. The traceback is finer than the phase, and costs no step."""
    engine = Path(__file__).parents[1]
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [(Path(each.co_filename), each.co_name) for each in codes]
    own = [(file.relative_to(engine), name) for file, name in own if file.is_relative_to(engine)]
    parts, calls = {file.parts[0] for file, _ in own}, {name for _, name in own}
    if parts & {"optim", "ema.py"}:
        return "optimizer"
    if "checkpoint" in parts:  # which also loads weights, and finds that a write has failed
        return "saving" if calls & {"save", "wait"} else "model"
    if (stage := STAGE_OF_PHASE[phase]) == "evaluation":
        return stage if "predict_split" in calls else "scoring"
    if stage == "step" or "_warm_up_compiler" in calls:
        return "host" if device.type == "cuda" and _lacking(error) == "host" else "step"
    return stage


def hardware_fault(error: BaseException) -> bool:
    """Whether the GPU is at fault, and not the code, so that a new process might get further."""
    return isinstance(error, RuntimeError) and bool(HARDWARE.search(_with_notes(error)))


def lost_contact(error: BaseException) -> bool:
    """Whether an error in a collective only says that another rank has gone.

    gloo raises a plain RuntimeError, and NCCL the same type as for its own faults, so the words
    decide.
    """
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    return isinstance(error, RuntimeError) and bool(PEER_GONE.search(str(error)))


def _remedy(error: BaseException) -> str | None:
    said = _with_notes(error)
    found = next((text for words, text in REMEDIES.items() if words.search(said)), None)
    if not found and type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return "torch.compile failed. Resume with train.compile=false to train without it."
    return found


def users_traceback(error: BaseException) -> str:
    """Start at the task's own code: the way there is the same for every error."""
    trace, package = traceback.TracebackException.from_exception(error), Path(__file__).parents[2]
    core = [package / each for each in ("engine", "simple", "selftest")]
    core.append(Path(torch.__file__).parent)
    for number, frame in enumerate(trace.stack):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in core):
            del trace.stack[:number]
            break
    return "".join(trace.format()).rstrip()


def explain(error: BaseException, rank: int, step: int) -> str:
    if isinstance(error, RaytrainError):
        return str(error)
    where = f"Rank {rank} failed after step {step}"
    if out_of_memory(error):  # the driver adds the remedy, which follows from the settings
        return f"{where}: out of memory ({first_line(error)})."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{where}: {error.strerror}. Make room (`raytrain clean` helps) and resume."
    remedy = None if lost_contact(error) else _remedy(error)
    return "\n".join(filter(None, [f"{where}:", users_traceback(error), remedy]))
