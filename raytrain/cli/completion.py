"""What the shell's Tab key offers. It must be quick, so it loads no task and asks no cluster."""

from importlib.metadata import entry_points
from pathlib import Path

import click


def run_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from raytrain.errors import UsageError
    from raytrain.runs import root
    from raytrain.runs.folder import Folder
    from raytrain.s3 import S3Path

    try:
        storage = root.storage()
        names = [] if isinstance(storage, S3Path) else Folder(storage / "runs").names()
    except (UsageError, OSError):
        return []
    return [name for name in names if name.startswith(typed)]


def task_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    files = [path.name for path in Path().glob("*.py")]
    names = [*sorted(entry_points(group="raytrain.tasks").names), *sorted(files)]
    return [name for name in names if name.startswith(typed)]


def task_setting(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """Bash takes `task=v` for three words, and other shells for one."""
    before = tuple(context.params.get(str(parameter.name)) or ())
    if before[-1:] == ("task",) or before[-2:] == ("task", "="):
        return task_names(context, parameter, typed)
    whole = [f"task={name}" for name in task_names(context, parameter, "")]
    return [each for each in whole if typed and each.startswith(typed)]
