"""Plain text and JSON for the terminal."""

import json
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, Any

import click

from raytrain.errors import UsageError
from raytrain.launch.cluster import log_stream
from raytrain.runs.selection import FIELDS, Selection, headline, text_of, value_of
from raytrain.runs.selection import scores_of as scores_of
from raytrain.storage.disk import size as size

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
COLUMNS = ("task", "status", "workers", "steps", "started", "time", "score")
WHERE: dict[str, str] = {}
"""The options that said where the runs are. The commands that are suggested repeat them."""


def naming(reference: str) -> str:
    """Return the arguments with which another command finds this run."""
    return shlex.join([reference, *(word for pair in WHERE.items() for word in pair)])


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


def echo(text: str = "", *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


@contextmanager
def stdout_reserved(active: bool) -> Iterator[None]:
    """Send all that anything prints to stderr, so that stdout holds only the JSON."""
    if not active:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def written(name: str | None) -> Iterator[IO[bytes]]:
    """Yield the output. A file takes its name only when it is complete."""
    if name is None or name == "-":
        yield sys.stdout.buffer
        return
    if "://" in name:
        from raytrain.storage import s3_folder

        with s3_folder.written(name) as upload:
            yield upload
        return
    path = Path(os.path.expanduser(name)).resolve()
    special = os.path.exists(path) and not os.path.isfile(path)
    draft = path if special else path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
    try:
        file = draft.open("wb")
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}.") from None
    try:
        with file:
            yield file
        if not special:
            draft.replace(path)
    finally:
        if not special:
            draft.unlink(missing_ok=True)


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02d}m"
    return f"{minutes}m{whole:02d}s" if minutes else f"{seconds:.{1 if seconds < 10 else 0}f}s"


def columns(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(indent + line.rstrip() for line in lines)


def summary_text(summary: Mapping[str, Any], reference: str) -> str:
    """Describe a run, and the commands that a user may want next."""
    seconds, best = summary["seconds"], summary["best_step"]
    workers = f"{summary['workers']} worker{'s' if summary['workers'] > 1 else ''}"
    taken = f"{summary['steps']:,} step{'s' * (summary['steps'] != 1)}"
    lines = [f"{summary['run']} {summary['status']}: {taken} on {workers}"]
    if best is not None:
        lines[0] += f", best at step {best:,}"
    if steps := summary["averaged_steps"]:
        lines[0] += f", tested as the mean of the best {len(steps)}"
    if source := summary.get("source"):
        from raytrain.runs.run import derivation

        lines.append(f"A {derivation(source['step'])} of {source['run']}.")
    if summary["reason"]:
        lines.append(summary["reason"])
    if scores := scores_of(summary):
        if summary["synthetic"]:
            lines.append("Scores on synthetic data (the built-in sample):")
        lines.append(metrics_table(scores))
        lines += [f"  {name}: {text}" for name, text in summary["protocol"].items()]
    times = [f"{duration(seconds['total'])} in all"]
    if seconds["first_step"] is not None:
        times.append(f"first step after {duration(seconds['first_step'])}")
    name, rate = list(summary["throughput"].items())[-1]
    if rate:
        unit = name.removesuffix("_per_s")
        times.append(f"training {duration(seconds['train'])} at {rate:,.0f} {unit}/s")
    lines.append(f"Time: {', '.join(times)}.")
    name = naming(reference)
    uses = [
        ("raytrain ui", "curves, settings and predictions"),
        (f"raytrain predict {name} INPUT", "answer new inputs"),
    ]
    commands = {
        "finished": uses[1:] if log_stream.inside() else uses,
        "stopped": [(f"raytrain resume {name}", "resume from the last checkpoint")],
        "failed": [(f"raytrain resume {name}", "resume from the last checkpoint")],
    }.get(summary["status"], [(f"raytrain stop {name}", "save and stop")])
    commands.append((f"raytrain logs {name}", "all that the run has reported"))
    return "\n".join([*lines, "Next:", columns(commands, "  ")])


def metrics_table(metrics: Mapping[str, float]) -> str:
    splits = list(dict.fromkeys(key.partition("/")[0] for key in metrics))
    scored = [key for key in metrics if not key.startswith("train/")]
    names = dict.fromkeys(key.partition("/")[2] for key in [*scored, *metrics])
    cells = {key: f"{value:.4f}" for key, value in metrics.items()}
    rows = [[name, *(cells.get(f"{split}/{name}", "") for split in splits)] for name in names]
    return columns([["", *splits], *rows], "  ")


def _cell(summary: Mapping[str, Any], key: str) -> str:
    if (value := value_of(summary, key)) is None:
        return ""
    if key == "started":
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(value))
    if key == "time":
        return duration(value)
    if key == "score" and (first := headline(summary)):
        return f"{first[0]} {value:.4f}{' (synthetic)' if summary['synthetic'] else ''}"
    if key in scores_of(summary):
        return f"{value:.4f}"
    return printable(" ".join(text_of(value).split()))


def list_runs(
    summaries: list[dict[str, Any]], as_json: bool, selection: Selection | None = None
) -> None:
    selection = selection or Selection()
    chosen = selection.apply(summaries)
    keys = list(dict.fromkeys(["run", *(selection.columns or [*COLUMNS, *selection.named()])]))
    if as_json and selection.columns:
        echo_json([{key: _finite(value_of(each, key)) for key in keys} for each in chosen])
    elif as_json:
        echo_json([{k: v for k, v in each.items() if k != "settings"} for each in chosen])
    elif not summaries:
        echo("There are no runs yet. Try: raytrain submit task=vqa")
    elif not chosen:
        echo(f"No run matches, of {len(summaries):,}.")
    else:
        header = [key.upper() if key in FIELDS else key for key in keys]
        echo(columns([header, *([_cell(each, key) for key in keys] for each in chosen)]))


def _finite(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
