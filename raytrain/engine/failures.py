"""Turning a rank's exception into a message, with a remedy where there is one."""

import errno
import traceback
from pathlib import Path

import torch

from raytrain.errors import RaytrainError

MEMORY_REMEDY = (
    "Raise train.micro_batches, which keeps the batch and needs less memory, "
    "or lower train.eval_batch_size."
)


def out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def explain(error: BaseException, rank: int, step: int) -> str:
    if isinstance(error, RaytrainError):
        return str(error)
    where = f"Rank {rank} failed after step {step}"
    if out_of_memory(error):
        detail = str(error).partition("\n")[0] or type(error).__name__
        return f"{where}: out of memory ({detail}).\n{MEMORY_REMEDY}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{where}: {error.strerror}. Make room (`raytrain clean` helps) and resume."
    trace = traceback.TracebackException.from_exception(error)
    # Start at the task's own code: the way there is the same for every error.
    core = (Path(__file__).parent, Path(torch.__file__).parent)
    for number, frame in enumerate(trace.stack):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in core):
            del trace.stack[:number]
            break
    return f"{where}:\n{''.join(trace.format()).rstrip()}"
