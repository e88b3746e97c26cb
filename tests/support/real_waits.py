"""Logging the host's waits for a real GPU, in the form in which the simulation logs its own."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch

SYNCHRONIZED = "called a synchronizing CUDA operation"


def _note(what):
    if not (log := os.environ.get("WAITS_LOG")):
        return
    frame, calls = sys._getframe(), []
    while frame:
        file = frame.f_code.co_filename
        if file not in (__file__, warnings.__file__) and "/torch/" not in file:
            calls.append(f"{frame.f_code.co_qualname} {Path(file).name}:{frame.f_lineno}")
        frame = frame.f_back
    with Path(log).open("a") as file:
        file.write(json.dumps({"kind": "wait", "what": what, "calls": calls}) + "\n")


def _watch_operations():
    """torch warns of each operation that synchronizes, but for events and the whole device."""
    if os.environ.get("WAITS_LOG"):
        torch._C._cuda_set_sync_debug_mode(1)


def _divert_warnings():
    show = warnings.showwarning

    def note_or_show(message, *rest):
        if SYNCHRONIZED in str(message):
            _note("operation")
        elif "Synchronization debug mode" not in str(message):
            show(message, *rest)

    warnings.showwarning = note_or_show
    warnings.filterwarnings("always", SYNCHRONIZED)


def _noting(owner, what):
    synchronize = owner.synchronize

    def noted(*arguments, **options):
        _note(what)
        return synchronize(*arguments, **options)

    owner.synchronize = noted


def install():
    """Before the fork. The watch begins in each process when that first uses CUDA."""
    torch.cuda._lazy_call(_watch_operations)
    _divert_warnings()
    _noting(torch.cuda.Event, "event")
    _noting(torch.cuda, "device")
