"""Forking raytrain's own subprocesses, within a command that the harness has forked."""

import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback

from raytrain.testing.commands import NoWriter as NoWriter

FORKED_SUBPROCESSES = (
    "raytrain.tracking.writer",
    "raytrain.launch.ray.fork_server",
    "raytrain.launch.ray.host",
    "raytrain.launch.process",
)


class Popen(subprocess.Popen):
    """Starts a subprocess as raytrain asks, but runs it in the fork, which has its imports already.

    It has the same session, pipes, folder and environment. `start_installed` covers the exec.
    """

    def __init__(self, args, *more, **options):
        if isinstance(args, list) and args[1:3] == ["-P", "-m"] and args[3] in FORKED_SUBPROCESSES:
            options["preexec_fn"] = lambda: _become(args[3:], options["env"])
        super().__init__(args, *more, **options)


def _become(arguments, environment):
    try:
        # As an exec would. Closing would free numbers that inherited objects still use.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            if descriptor > 2 and descriptor != nothing:
                os.dup2(nothing, descriptor, inheritable=False)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        gc.enable()
        os.environ.clear()
        os.environ.update(environment)
        sys.argv = arguments
        sys.modules.pop(arguments[0], None)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        os._exit(0)
    except BaseException:  # noqa: BLE001 (it must never return into the command's code)
        traceback.print_exc()
    finally:
        os._exit(1)
