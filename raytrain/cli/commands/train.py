"""The commands that train: submit and resume."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli.commands.runs import correct_record, text_of
from raytrain.cli.display.output import echo, echo_json, json_option, stdout_reserved
from raytrain.cli.options import (
    anywhere,
    config_option,
    detach_option,
    experiment_option,
    read_tags,
    run_argument,
    seconds_in,
    settings_argument,
    tag_option,
    workers_in,
)
from raytrain.errors import UsageError

if TYPE_CHECKING:
    from raytrain import api
    from raytrain.driver.submit import RunPlan
    from raytrain.driver.watchdog import RunResult
    from raytrain.runs.run import RunDir

WORKERS = "Number of workers, or the least and the most, like 2:8."


@anywhere
@click.command()
@settings_argument
@config_option
@click.option("--workers", type=workers_in, metavar="N", help=f"{WORKERS}  [default: 1]")
@click.option("--name", help="Name of the run.  [default: made up]")
@experiment_option
@tag_option
@click.option("--dry-run", is_flag=True, help="Check all, print the config and the plan, and end.")
@detach_option
@json_option
@click.pass_obj
def submit(
    started: float,
    settings: tuple[str, ...],
    files: tuple[str, ...],
    workers: int | tuple[int, int] | None,
    name: str | None,
    experiment: str | None,
    tags: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
) -> int:
    """Train, then test the best checkpoint.

    Settings are the task's defaults, then --config, then KEY=VALUE.
    `raytrain tasks TASK` lists them.

    \b
    raytrain submit task=vqa --workers 8
    raytrain submit task=vqa data.path=questions.csv train.epochs=5 --name first
    raytrain submit task=vqa --workers 2:8 --address http://head:8265 --storage s3://lab/me
    """
    from raytrain import api
    from raytrain.cli.display.progress import Display
    from raytrain.settings.files import read_configs
    from raytrain.settings.resolve import parse_overrides

    given, tagged = read_configs(files) | parse_overrides(settings), read_tags(tags)
    with stdout_reserved(as_json), Display(stderr=as_json) as display:
        if dry_run:
            run_plan = api._plan(given, workers, (name, experiment, tagged), display)
        else:
            labels = {"name": name, "experiment": experiment}
            watch = api._Watch(display, started)
            ended = outcome(
                api.submit, None, given, workers=workers, tags=tagged, **labels, _watch=watch
            )
    return _print_plan(run_plan, as_json) if dry_run else report(*ended, as_json)


@anywhere
@click.command()
@run_argument
@settings_argument
@click.option("--workers", type=workers_in, metavar="N", help=f"{WORKERS}  [default: as before]")
@click.option("--trials", type=click.IntRange(1), help="Of a search: more points, in all.")
@click.option("--time", "seconds", type=seconds_in, metavar="TIME", help="Or more time, in all.")
@detach_option
@json_option
@click.pass_obj
def resume(
    started: float,
    run: str,
    settings: tuple[str, ...],
    workers: int | tuple[int, int] | None,
    trials: int | None,
    seconds: float | None,
    as_json: bool,
) -> int:
    """Go on with a run or a search, or extend one that has finished.

    \b
    raytrain resume vqa-7f3a
    raytrain resume vqa-7f3a train.epochs=40 --workers 2
    """
    from raytrain import api
    from raytrain.cli.display.progress import Display
    from raytrain.runs import home
    from raytrain.settings.resolve import parse_overrides

    found, changes = home.find(run), parse_overrides(settings)
    if found.identity.kind == "search":
        if changes or workers not in (None, found.state().workers):
            raise UsageError(
                f"{found.name} is a search, whose trials must stay comparable: a resume may "
                "change only --trials and --time."
            )
        return report(found, _resume_search(found, trials, seconds, as_json, started), as_json)
    if trials or seconds:
        raise UsageError(f"--trials and --time are for a search, and {found.name} is a run.")
    with stdout_reserved(as_json), Display(stderr=as_json) as display:
        ended = outcome(api._resume, found, changes, workers, api._Watch(display, started))
    return report(*ended, as_json)


def outcome(
    call: Callable[..., api.Run], /, *arguments: Any, **options: Any
) -> tuple[RunDir, RunResult]:
    """Call the API. To a command, a run that fails is an outcome like any other."""
    from raytrain.api import RunFailedError

    try:
        ended = call(*arguments, **options)
    except RunFailedError as error:
        ended = error.run
    assert ended._result
    return ended._stored, ended._result


def _resume_search(
    run: RunDir, trials: int | None, seconds: float | None, as_json: bool, started: float
) -> RunResult:
    from raytrain.cli.display.leaderboard import Leaderboard
    from raytrain.search.record import Search
    from raytrain.tuning.submit import resume_search

    with stdout_reserved(as_json), Leaderboard(stderr=as_json) as board:
        correct_record(spare=run, among=[run])
        return resume_search(Search(run), trials, seconds, board, started)


def _print_plan(run_plan: RunPlan, as_json: bool) -> int:
    from raytrain.settings.resolve import dump

    placement, config = run_plan.placement, run_plan.task.config
    if as_json:
        plan = {
            "examples": run_plan.examples(),
            "steps": run_plan.plan.steps,
            "steps_per_epoch": run_plan.plan.per_epoch,
            "workers": placement.workers,
            "device": placement.device,
            "threads": placement.threads,
            "fingerprint": run_plan.prepared.fingerprint,
            "warnings": run_plan.warnings(),
        }
        echo_json({"task": config.task, "config": config.model_dump(mode="json"), **plan})
        return 0
    echo(dump(config))
    warnings = [f"Warning: {warning}" for warning in run_plan.warnings()]
    for line in "\n".join([*run_plan.describe(), *warnings]).split("\n"):
        echo(f"# {line}")
    return 0


def report(run: RunDir, result: RunResult, as_json: bool) -> int:
    from raytrain.search.ranking import describe

    # On a full disk, the folder may not have got the verdict.
    summary = describe(run) | {"status": result.status, "reason": result.reason}
    failed = result.status == "failed"
    try:
        if failed:
            echo(f"Error: {result.reason}", err=True)
        text = text_of(run, summary | ({"reason": None} if failed else {}))
        echo(f"\n{text}", err=as_json)
        if as_json:
            echo_json(summary)
    except OSError:  # nobody is reading any more, which is no failure of the run
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return result.exit_status


COMMANDS = (submit, resume)
