"""The command that says where a step's time and memory go: profile."""

import os
import secrets
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from raytrain.cli.completion import files as file_names
from raytrain.cli.display.output import (
    columns,
    echo,
    echo_json,
    json_option,
    stdout_reserved,
    written,
)
from raytrain.cli.options import address_option, config_option, settings_argument, storage_option
from raytrain.errors import UsageError
from raytrain.launch.cluster import log_stream

STEPS = 30


def _span(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def _table(ranks: list[dict[str, Any]]) -> str:
    from raytrain.driver.bottleneck import milliseconds

    validated = any(each["seconds"]["validation"] for each in ranks)
    phases = [name for name in ranks[0]["seconds"] if name != "validation" or validated]
    kinds = {"gpu": "GPU MB", "gpu_reserved": "reserved MB", "host": "host MB"}
    kinds = {key: title for key, title in kinds.items() if key in ranks[0]["peak_memory_mb"]}
    rows = [["rank", *phases, *kinds.values()]] + [
        [
            str(each["rank"]),
            *(milliseconds(each["seconds"][name]) for name in phases),
            *(f"{each['peak_memory_mb'][key]:,.0f}" for key in kinds),
        ]
        for each in ranks
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [list(map(str.rjust, row, widths)) for row in rows]
    if len(set(nodes := [each["node"] for each in ranks])) > 1:
        rows = [[*row, node] for row, node in zip(rows, ["node", *nodes], strict=True)]
    return columns(rows, "  ")


def _text(summary: Mapping[str, Any], asked: int) -> str:
    from raytrain.driver.bottleneck import milliseconds

    (first, last), saved = summary["steps"]["timed"], summary["checkpoint"]
    told = [
        f"A step takes {milliseconds(summary['step_s'])} ms, at "
        f"{summary['examples_per_s']:,.0f} examples/s. A checkpoint holds training up for "
        f"{milliseconds(saved['pause_s'])} ms, and is written in another "
        f"{milliseconds(saved['write_s'])} ms."
    ]
    if not saved["timed"] and summary["ranks"][0]["seconds"]["saving"]:
        told[0] += f" None fell due, so the table spreads one over its {saved['every']:,} steps."
    if last - first + 1 < asked:
        told[0] += f" The run is too short to time {asked:,} steps after a warm-up."
    for each in summary["advice"]:
        joined = f"{each['setting']}{' ' if each['setting'][0] == '-' else '='}{each['value']}"
        told += ["", each["finding"], f"  Try {joined}. {each['why']}"]
    wrapper = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
    lines = [f"Milliseconds a step over {_span(first, last)}, and peak memory:"]
    lines.append(_table(summary["ranks"]))
    for each in told:
        wrapper.subsequent_indent = "  " * each.startswith(" ")
        lines.append(wrapper.fill(each))
    lines += ["", f"Trace of {_span(*summary['steps']['traced'])}: {summary['trace']}"]
    return "\n".join([*lines, "Open it at https://ui.perfetto.dev"])


def _trace_file(typed: str | None) -> str:
    if typed in ("", "-") or (typed and os.path.isdir(os.path.expanduser(typed))):
        raise UsageError("-o needs the name of a file for the trace, like trace.json.gz.")
    name = typed or f"profile-{secrets.token_hex(3)}.json.gz"
    return name if "://" in name else str(Path(os.path.expanduser(name)).absolute())


@click.command(short_help="Say where a step's time and memory go.")
@settings_argument
@config_option
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Number of workers.  [default: 1]"
)
@click.option(
    "--steps",
    type=click.IntRange(1, 10_000),
    default=STEPS,
    metavar="N",
    help=f"Steps to time, after a warm-up.  [default: {STEPS}]",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    shell_complete=file_names,
    help="The trace, compressed if it ends in .gz.  [default: profile-ID.json.gz]",
)
@address_option
@storage_option
@json_option
@click.pass_obj
def profile(
    started: float,
    settings: tuple[str, ...],
    files: tuple[str, ...],
    workers: int | None,
    steps: int,
    output: str | None,
    as_json: bool,
    address: str | None = None,
    probe: str | None = None,
) -> int:
    """Time the first steps of a run on each rank, and name the setting most likely to help.

    It takes the settings of `submit`, writes a trace for Perfetto, and keeps no run.

    \b
    raytrain profile task=vqa --workers 2
    raytrain profile --config job.yaml train.loaders=8 -o trace.json.gz
    """
    from raytrain.cli.display.progress import Display
    from raytrain.cli.remote.answers import destination
    from raytrain.launch.ray.connection import head_start
    from raytrain.settings.files import read_configs
    from raytrain.settings.resolve import parse_overrides

    output = output if output and log_stream.inside() else _trace_file(output)
    if address:
        from raytrain.cli.remote import inference

        values = click.get_current_context().params | {"address": None, "output": output}
        return inference.profile(values, address)
    given = read_configs(files) | parse_overrides(settings)
    with (
        destination(output, probe) if log_stream.inside() else written(output) as file,
        stdout_reserved(as_json),
        Display(stderr=as_json) as display,
        head_start(workers),
    ):
        from raytrain.driver import profile as driver

        found = driver.profile(
            given, workers, steps, file, output.endswith(".gz"), display, started
        )
    summary = found.summary() | {"trace": output}
    echo(f"\n{_text(summary, steps)}", err=as_json)
    if as_json:
        echo_json(summary)
    return 0


COMMANDS = (profile,)
