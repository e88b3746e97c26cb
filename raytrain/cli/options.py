"""Arguments and options that several commands share."""

import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from raytrain.cli.completion import files, run_names, task_setting
from raytrain.cli.display.output import WHERE
from raytrain.cli.hints import check_settings
from raytrain.errors import UsageError, quote

settings_argument = click.argument(
    "settings",
    nargs=-1,
    metavar="[KEY=VALUE]...",
    shell_complete=task_setting,
    callback=check_settings,
)
run_argument = click.argument("run", shell_complete=run_names)
config_option = click.option(
    "--config",
    "files",
    multiple=True,
    metavar="FILE",
    shell_complete=files,
    help="Settings in YAML, or a TASK/NAME.",
)
experiment_option = click.option("--experiment", help="MLflow experiment.  [default: the task]")
tag_option = click.option("--tag", "tags", multiple=True, metavar="K=V", help="An MLflow tag.")


def _use_storage(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        os.environ["RAYTRAIN_STORAGE"] = value
        WHERE["--storage"] = value


storage_option = click.option(
    "--storage",
    metavar="PATH|URL",
    shell_complete=files,
    callback=_use_storage,
    expose_value=False,
    help="A folder or s3:// URL that holds the runs.  [default: RAYTRAIN_STORAGE, or the home]",
)

address_option = click.option(
    "--address",
    metavar="URL",
    envvar="RAYTRAIN_ADDRESS",
    callback=lambda context, option, value: None if value == "local" else value or None,
    help="A Ray cluster's dashboard, or `local`.  [default: RAYTRAIN_ADDRESS, or local]",
)
detach_option = click.option(
    "--detach", is_flag=True, help="Queue the run, here or on the cluster, and do not wait for it."
)


def anywhere(command: click.Command) -> click.Command:
    """Give a command --storage, and --address, with which it runs on that cluster's head."""
    assert command.callback
    here: Callable[..., Any] = command.callback

    def callback(address: str | None = None, detach: bool = False, **values: Any) -> Any:
        if address:
            from raytrain.cli.remote.client import forward

            return forward(str(command.name), values, address, detach)
        if detach and not values.get("dry_run"):
            from raytrain.cli.queue import submit

            return submit.detach(str(command.name), values, here)
        return here(**values)

    command.callback = callback
    storage_option(address_option(command))
    return command


def workers_in(text: str) -> int | tuple[int, int]:
    """Read a number of workers, or the least and the most, like 2:8."""
    found = re.fullmatch(r"(\d{1,6})(?::(\d{1,6}))?", str(text).strip(), re.ASCII)
    if not found or not 0 < (least := int(found[1])) <= (most := int(found[2] or least)):
        raise ValueError("expected a number from 1 up, or the least and the most, like 2:8")
    return least if least == most else (least, most)


def seconds_in(text: str) -> float:
    """Read a time like 90, 45m or 1h30m."""
    units = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    part = r"(\d+(?:\.\d+)?)\s*(min|[smhd])\s*"
    text = re.sub(r"^[\d.]+$", r"\g<0>s", text.strip().lower())
    seconds = sum(float(number) * units[unit] for number, unit in re.findall(part, text))
    if re.sub(part, "", text) or not 0 < seconds < math.inf:
        raise ValueError("expected a time like 90s, 45m or 1h30m")
    return seconds


def read_tags(tags: Sequence[str]) -> dict[str, str]:
    for tag in tags:
        if "=" not in tag:
            raise UsageError(f"--tag takes KEY=VALUE, and got {quote(tag)}.")
    return dict(tag.split("=", 1) for tag in tags)
