"""What the shell's Tab key offers. It must be quick, so it loads no task and asks no cluster."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem

Offers = list[str] | list[CompletionItem]


def files(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Leave it to the shell, which otherwise offers no paths to a command that completes."""
    return [CompletionItem(typed, type="file")]


def run_names(context: click.Context, parameter: click.Parameter, typed: str) -> Offers:
    """A run, or an export, may also be named by its path."""
    from raytrain.errors import UsageError
    from raytrain.storage import paths
    from raytrain.storage.local import Folder
    from raytrain.storage.s3 import S3Path

    try:
        storage = paths.storage()
        names = [] if isinstance(storage, S3Path) else Folder(storage / "runs").names()
        names = sorted({*names, *Folder(paths.home() / "queue/runs").names()})
    except (UsageError, OSError):
        names = []
    return [name for name in names if name.startswith(typed)] or files(context, parameter, typed)


def task_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from importlib.metadata import entry_points

    own = [path.name for path in Path().glob("*.py")]
    names = [*sorted(entry_points(group="raytrain.tasks").names), *sorted(own)]
    return [name for name in names if name.startswith(typed)]


def task_setting(context: click.Context, parameter: click.Parameter, typed: str) -> Offers:
    """Bash takes `task=v` for three words, and other shells for one."""
    before = tuple(context.params.get(str(parameter.name)) or ())
    if before[-1:] == ("task",) or before[-2:] == ("task", "="):
        return task_names(context, parameter, typed)
    whole = [f"task={name}" for name in task_names(context, parameter, "")]
    found = [each for each in whole if typed and each.startswith(typed) and before[-1:] != ("=",)]
    return found or files(context, parameter, typed)
