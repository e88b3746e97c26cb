"""The command that holds any task to the promises: check."""

from __future__ import annotations

import os
import tempfile
import textwrap
import time
from contextlib import chdir, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli.commands.selftest import fit_to_paste
from raytrain.cli.display.output import duration, echo, echo_json, json_option
from raytrain.cli.options import config_option, settings_argument
from raytrain.errors import RaytrainError

if TYPE_CHECKING:
    from raytrain.selftest.check import Verdict

TITLES = {
    "workers": "1. The worker count does not change the training",
    "crash": "2. A crash changes nothing",
    "scoring": "3. Each example is scored once",
    "record": "4. The record is true",
}


def _paragraph(text: str) -> str:
    """Lines after the first are a traceback's or a command's, and stay as they are."""
    first, *rest = text.split("\n")
    lines = textwrap.wrap(first, 98, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join([*lines, *rest]), "  ")


def _text(verdict: Verdict) -> str:
    marks = {"ok": "ok", "failed": "FAILED", "not run": "not run"}
    statuses = verdict.check.promises.items()
    parts = ["\n".join(f"  {marks[status]:9}{TITLES[name]}" for name, status in statuses)]
    for each in verdict.findings:
        numbers = " and ".join(TITLES[name][0] for name in each.promises)
        heading = f"Why promise {numbers} fails:"
        heading = heading if len(each.promises) == 1 else f"Why promises {numbers} fail:"
        parts.append(f"{heading}\n{_paragraph(each.why)}\n{_paragraph(f'Remedy: {each.remedy}')}")
    if seen := dict.fromkeys(verdict.runs.values()):
        parts.append("\n".join(["In the runs:", *map(_paragraph, seen)]))
    if verdict.notes:
        parts.append("\n".join(["Notes:", *map(_paragraph, verdict.notes)]))
    return "\n\n".join(parts)


def _with_found_weights(given: dict[str, Any]) -> dict[str, Any]:
    """The runs have a home of their own, which lacks the user's."""
    if not given.get("train.init_from"):
        return given
    from raytrain.engine.checkpoint.init import locate_weights
    from raytrain.runs import home
    from raytrain.search.ranking import best_run_of

    weights = locate_weights(given["train.init_from"], lambda name: best_run_of(home.find(name)))
    return given | {"train.init_from": str(weights)}


@click.command(short_help="Hold a task to the four promises, in a short run.")
@settings_argument
@config_option
@json_option
@click.pass_obj
def check(started: float, settings: tuple[str, ...], files: tuple[str, ...], as_json: bool) -> int:
    """Hold a task to the four promises in a short run, and explain what breaks one.

    It uses a few of the task's examples, needs no Ray or MLflow, and leaves nothing behind.

    \b
    raytrain check task=mine.py
    raytrain check task=mine.py data.path=pictures model.dropout=0.2
    """
    from raytrain.settings.files import read_configs
    from raytrain.settings.resolve import parse_overrides
    from raytrain.testing.commands import Commands, start_server

    typed, cwd = parse_overrides(settings), Path.cwd()
    given = _with_found_weights(read_configs(files) | typed)
    with tempfile.TemporaryDirectory(prefix="raytrain-check-") as folder, chdir(folder):
        os.environ["TMPDIR"] = folder  # for what a killed run leaves
        start_server()
        from raytrain.selftest.check import hold
        from raytrain.selftest.findings import Diagnosis

        with closing(Commands(Path(folder, "home"), cwd)) as commands:
            try:
                found = Diagnosis(given, list(typed))
                verdict = hold(found, commands, lambda text: echo(text, err=as_json))
            except AssertionError as error:
                raise RaytrainError(fit_to_paste(str(error), folder)) from None
    verdict.runs = {name: fit_to_paste(text, folder) for name, text in verdict.runs.items()}
    result, seconds = verdict.check, time.time() - started
    echo(f"\n{_text(verdict)}\n", err=as_json)
    echo(f"{'Passed' if result.ok else 'FAILED'}, in {duration(seconds)}.", err=as_json)
    if as_json:
        echo_json(
            {
                **{"ok": result.ok, "task": result.task, "promises": result.promises},
                "findings": list(map(asdict, verdict.findings)),
                **{"runs": verdict.runs, "notes": verdict.notes, "device": verdict.device},
                **{"precision": result.precision, "difference": result.difference},
                **{"tolerance": result.tolerance, "seconds": round(seconds, 1)},
            }
        )
    return 0 if result.ok else 1


COMMANDS = (check,)
