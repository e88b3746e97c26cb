"""The `raytrain` command, and how it ends."""

import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import click

from raytrain import __version__
from raytrain.cli import hints
from raytrain.cli.commands import (
    check,
    cluster,
    model,
    new,
    profile,
    queue,
    runs,
    search,
    selftest,
    tasks,
    train,
)
from raytrain.cli.display.output import printable
from raytrain.errors import RaytrainError
from raytrain.system import memory


@click.group(
    cls=hints.Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="raytrain")
@click.pass_context
def cli(context: click.Context) -> None:
    """Distributed training that neither the worker count nor a crash can change.

    \b
    raytrain submit task=vqa --workers 8
    raytrain tune
    raytrain ui

    \b
    For Tab completion, in ~/.bashrc:
    eval "$(_RAYTRAIN_COMPLETE=bash_source raytrain)"
    """
    computing = "submit", "resume", "rerun", "fork", "profile", "evaluate", "predict"
    if context.invoked_subcommand in computing:
        from raytrain.launch import openmp

        openmp.shorten_if_busy()


for _module in (train, search, model, new, check, profile, runs, queue, cluster, selftest, tasks):
    for _command in _module.COMMANDS:
        cli.add_command(_command)


def _terminate(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def run(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status."""
    return _status(lambda: cli.main(arguments, "raytrain", standalone_mode=False, obj=time.time()))


def _status(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except click.NoSuchOption as error:
        hints.for_option(error).show()
        return error.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 130
    except RaytrainError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        return error.exit_status
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        click.echo(f"Error: {error.strerror or error}{where}.", err=True)
        return 1


def main(
    command: Callable[[], int | None] | None = None,
    on_end: Callable[[int], object] = lambda status: None,
) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` starts it ignored
    # Or every rank would advise against DDP settings that the engine needs.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a user's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    memory.tune_for_imports()
    status = _status(command) if command else run()
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    on_end(status)
    busy = ("worker", "loader", "checkpointer")
    if status and any(thread.name.startswith(busy) for thread in threading.enumerate()):
        # A hung or abandoned worker would block the interpreter's exit, or crash in it.
        os._exit(status)
    sys.exit(status)
