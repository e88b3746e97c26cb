"""What runs in a process that the harness has forked."""

import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback

FORKED_SUBPROCESSES = (
    "raytrain.tracking.writer",
    "raytrain.launch.ray.fork_server",
    "raytrain.launch.ray.host",
)


class NoWriter:
    """Stands in for the MLflow writer, where a test ignores it."""

    busy = False

    def __init__(self, *args, **kwargs):
        pass

    warning = finish = close = __init__


class Popen(subprocess.Popen):
    """Starts a helper as raytrain asks, but runs it in the fork, which has its imports already.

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


def _enter(environment, cwd, output):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{output}/{name}", os.O_WRONLY | os.O_APPEND), descriptor)


def mlflow(arguments, environment, cwd, output):
    _enter(environment, cwd, output)
    from mlflow.cli import cli

    cli(arguments)


def command(arguments, environment, cwd, output, tracked):
    _enter(environment, cwd, output)
    from raytrain.cli.main import main
    from raytrain.driver import supervisor
    from raytrain.tracking import sync

    if not tracked:
        supervisor.Writer = sync.Writer = NoWriter
    sys.argv = ["raytrain", *arguments]
    main()
