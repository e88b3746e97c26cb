"""Arguments and options that several commands share."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

import click

from raytrain.errors import UsageError, quote

settings_argument = click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
config_option = click.option(
    "--config", "files", multiple=True, metavar="FILE", help="Settings in YAML, or a TASK/NAME."
)
experiment_option = click.option("--experiment", help="MLflow experiment.  [default: the task]")
tag_option = click.option("--tag", "tags", multiple=True, metavar="K=V", help="An MLflow tag.")


def _use_storage(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        os.environ["RAYTRAIN_STORAGE"] = value


storage_option = click.option(
    "--storage",
    metavar="PATH|URL",
    callback=_use_storage,
    expose_value=False,
    help="A folder or s3:// URL that holds the runs.  [default: RAYTRAIN_STORAGE, or the home]",
)


def seconds_in(text: str) -> float:
    """Read a time like 90, 45m or 1h30m."""
    units = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    part = r"(\d+(?:\.\d+)?)\s*(min|[smhd])\s*"
    text = re.sub(r"^[\d.]+$", r"\g<0>s", text.strip().lower())
    seconds = sum(float(number) * units[unit] for number, unit in re.findall(part, text))
    if re.sub(part, "", text) or not 0 < seconds < math.inf:
        raise ValueError("expected a time like 90s, 45m or 1h30m")
    return seconds


def read_configs(files: Sequence[str]) -> dict[str, Any]:
    from raytrain import registry, resolve, s3
    from raytrain.data import fetch
    from raytrain.data.text import read_text
    from raytrain.runs import root

    given: dict[str, Any] = {}
    for file in files:
        path = s3.location(file, "--config") if "://" in file else registry.config_file(file)
        if isinstance(path, s3.S3Path):
            path = fetch.data(path, root.cache(), lambda *progress: None)
        given |= resolve.parse_yaml(read_text(path, resolve.MAX_BYTES), file)
    return given


def read_tags(tags: Sequence[str]) -> dict[str, str]:
    for tag in tags:
        if "=" not in tag:
            raise UsageError(f"--tag takes KEY=VALUE, and got {quote(tag)}.")
    return dict(tag.split("=", 1) for tag in tags)
