"""The commands that train: submit, resume, rerun and fork."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli.commands.runs import text_of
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
    from raytrain.driver.plan import RunPlan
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
    from raytrain.cli.display.progress import Display
    from raytrain.launch.ray.connection import head_start
    from raytrain.settings.files import read_configs
    from raytrain.settings.resolve import parse_overrides
    from raytrain.tracking.writer import writer_started

    given, tagged = read_configs(files) | parse_overrides(settings), read_tags(tags)
    with (
        stdout_reserved(as_json),
        Display(stderr=as_json) as display,
        head_start(None if dry_run else workers),
        writer_started(not dry_run),
    ):
        from raytrain.driver import submit as driver
        from raytrain.driver.plan import Labels

        labels = Labels(name, experiment, tagged)
        if dry_run:
            plan = driver.dry_run(given, workers, labels, display, files)
        else:
            ended = driver.submit(given, workers, labels, display, started, files)
    return _print_plan(plan, as_json) if dry_run else report(*ended, as_json)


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
    """Resume a run or a search, or extend one that has finished.

    \b
    raytrain resume vqa-7f3a
    raytrain resume vqa-7f3a train.epochs=40 --workers 2
    """
    from raytrain.cli.display.progress import Display
    from raytrain.launch.ray.connection import head_start
    from raytrain.runs import home
    from raytrain.settings.resolve import parse_overrides
    from raytrain.tracking.writer import writer_started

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
    likely = workers or (last := found.state()).elastic or last.workers
    with (
        stdout_reserved(as_json),
        Display(stderr=as_json) as display,
        head_start(likely),
        writer_started(),
    ):
        from raytrain.driver import resume as driver

        result = driver.resume(found, changes, workers, display, started)
    return report(found, result, as_json)


def _from_run(command: Callable[..., int]) -> click.Command:
    """Make a command that starts a new run from a stored one."""
    for add in (
        click.pass_obj,
        json_option,
        detach_option,
        tag_option,
        click.option("--experiment", help="MLflow experiment.  [default: RUN's]"),
        click.option("--name", help="Name of the new run.  [default: made up]"),
        click.option(
            "--workers", type=workers_in, metavar="N", help=f"{WORKERS}  [default: RUN's]"
        ),
        settings_argument,
        run_argument,
    ):
        command = add(command)
    return anywhere(click.command()(command))


@_from_run
def rerun(started: float, **options: Any) -> int:
    """Train a run again, with its settings and stored code.

    KEY=VALUE changes a setting. Of a search it takes the winner, with all of PBT's changes.

    \b
    raytrain rerun vqa-7f3a
    raytrain rerun vqa-7f3a optim.lr=3e-4 --name slower
    """

    def start(*arguments: Any) -> tuple[RunDir, RunResult]:
        from raytrain.driver.rerun import rerun

        return rerun(*arguments)

    return _derive(started, start, **options)


@_from_run
@click.option("--step", type=click.IntRange(0), help="The checkpoint.  [default: the last]")
def fork(started: float, step: int | None, **options: Any) -> int:
    """Go on from a run's checkpoint, as a new run.

    It has the optimizer's state and the position in the data, and may change the rate, the
    schedule or the length. A linear or cosine schedule decays from there on, as a cooldown.

    \b
    raytrain fork vqa-7f3a --step 290 optim.lr=1e-4
    raytrain fork vqa-7f3a train.steps=400 optim.schedule=linear --name cooled
    """

    def start(*arguments: Any) -> tuple[RunDir, RunResult]:
        from raytrain.driver.fork import fork

        return fork(step, *arguments)

    return _derive(started, start, **options)


def _derive(
    started: float,
    start: Callable[..., tuple[RunDir, RunResult]],
    run: str,
    settings: tuple[str, ...],
    workers: int | tuple[int, int] | None,
    name: str | None,
    experiment: str | None,
    tags: tuple[str, ...],
    as_json: bool,
) -> int:
    """`start` imports torch, beside Ray's start."""
    from raytrain.cli.display.progress import Display
    from raytrain.launch.ray.connection import head_start
    from raytrain.runs import home
    from raytrain.settings.resolve import parse_overrides
    from raytrain.tracking.writer import writer_started

    found, changes, tagged = home.find(run), parse_overrides(settings), read_tags(tags)
    likely = workers or (last := found.state()).elastic or last.workers
    with (
        stdout_reserved(as_json),
        Display(stderr=as_json) as display,
        head_start(likely),
        writer_started(),
    ):
        from raytrain.driver.plan import Labels

        ended = start(found, changes, workers, Labels(name, experiment, tagged), display, started)
    return report(*ended, as_json)


def _resume_search(
    run: RunDir, trials: int | None, seconds: float | None, as_json: bool, started: float
) -> RunResult:
    from raytrain.cli.display.leaderboard import Leaderboard
    from raytrain.tuning.submit import resume_search

    with stdout_reserved(as_json), Leaderboard(stderr=as_json) as board:
        return resume_search(run, trials, seconds, board, started)


def _print_plan(plan: RunPlan, as_json: bool) -> int:
    from raytrain.settings.resolve import dump

    placement, config = plan.placement, plan.task.config
    if as_json:
        facts = {
            "examples": plan.examples(),
            "steps": plan.batches.steps,
            "steps_per_epoch": plan.batches.per_epoch,
            "workers": placement.workers,
            "device": placement.device,
            "threads": placement.threads,
            "fingerprint": plan.prepared.fingerprint,
            "warnings": plan.warnings(),
        }
        echo_json({"task": config.task, "config": config.model_dump(mode="json"), **facts})
        return 0
    echo(dump(config))
    warnings = [f"Warning: {warning}" for warning in plan.warnings()]
    for line in "\n".join([*plan.describe(), *warnings]).split("\n"):
        echo(f"# {line}")
    return 0


def report(run: RunDir, result: RunResult, as_json: bool) -> int:
    from raytrain.search.ranking import describe

    # On a full disk, the folder may not have got the result.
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


COMMANDS = (submit, resume, rerun, fork)
