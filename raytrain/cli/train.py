"""The commands that train: submit and resume."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import click

from raytrain.cli.manage import correct_record, text_of
from raytrain.cli.options import (
    config_option,
    experiment_option,
    read_configs,
    read_tags,
    seconds_in,
    settings_argument,
    tag_option,
)
from raytrain.cli.output import echo, echo_json, json_option, stdout_reserved
from raytrain.errors import UsageError

if TYPE_CHECKING:
    from raytrain.cli.display import Display
    from raytrain.launch.crew import Crew
    from raytrain.launch.diagnosis import Verdict
    from raytrain.launch.driver import Blueprint
    from raytrain.runs.run import Run


@click.command()
@settings_argument
@config_option
@click.option("--workers", type=click.IntRange(1), help="Number of workers.  [default: 1]")
@click.option("--name", help="Name of the run.  [default: made up]")
@experiment_option
@tag_option
@click.option("--dry-run", is_flag=True, help="Check all, print the config and the plan, and end.")
@json_option
@click.pass_obj
def submit(
    started: float,
    settings: tuple[str, ...],
    files: tuple[str, ...],
    workers: int | None,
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
    """
    from raytrain import registry, resolve

    given, tagged = read_configs(files) | resolve.parse_overrides(settings), read_tags(tags)
    with stdout_reserved(as_json), _stage(workers, 1, as_json) as (crew, display):
        from raytrain.launch import driver

        correct_record()
        labels = driver.Labels(name, experiment, tagged)
        blueprint = driver.check_new(registry.configure(given), labels, crew, display)
        if not dry_run:
            run, verdict = driver.submit(blueprint, labels, crew, display, started)
    return _print_plan(blueprint, as_json) if dry_run else report(run, verdict, as_json)


@click.command()
@click.argument("run")
@settings_argument
@click.option("--workers", type=click.IntRange(1), help="Number of workers.  [default: as before]")
@click.option("--trials", type=click.IntRange(1), help="Of a search: more points, in all.")
@click.option("--time", "seconds", type=seconds_in, metavar="TIME", help="Or more time, in all.")
@json_option
@click.pass_obj
def resume(
    started: float,
    run: str,
    settings: tuple[str, ...],
    workers: int | None,
    trials: int | None,
    seconds: float | None,
    as_json: bool,
) -> int:
    """Go on with a run or a search, or extend one that has finished.

    \b
    raytrain resume vqa-7f3a
    raytrain resume vqa-7f3a train.epochs=40 --workers 2
    """
    from raytrain.resolve import parse_overrides
    from raytrain.runs import home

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
    with (
        stdout_reserved(as_json),
        _stage(workers, found.state().workers, as_json) as (crew, display),
    ):
        from raytrain.launch.resume import resume

        correct_record(spare=found)
        verdict = resume(found, changes, crew, display, started)
    return report(found, verdict, as_json)


def _resume_search(
    run: Run, trials: int | None, seconds: float | None, as_json: bool, started: float
) -> Verdict:
    from raytrain.cli.leaderboard import Leaderboard
    from raytrain.launch.tuning import resume_search
    from raytrain.search.record import Search

    with stdout_reserved(as_json), Leaderboard(stderr=as_json) as board:
        correct_record(spare=run)
        return resume_search(Search(run), trials, seconds, board, started)


@contextmanager
def _stage(workers: int | None, default: int, as_json: bool) -> Iterator[tuple[Crew, Display]]:
    """Yield the workers and the display. Under torchrun, only rank 0 comes back from here."""
    from raytrain.cli.display import Display
    from raytrain.launch.driver import choose_crew
    from raytrain.launch.torchrun import Torchrun

    crew = choose_crew(workers, default)
    if isinstance(crew, Torchrun) and crew.rank:
        raise click.exceptions.Exit(crew.follow())
    with closing(crew), Display(stderr=as_json) as display:
        if workers and workers != crew.workers:
            raise UsageError(f"--workers is {workers}, and torchrun started {crew.workers}.")
        yield crew, display


def _print_plan(blueprint: Blueprint, as_json: bool) -> int:
    from raytrain.resolve import dump

    placement, config = blueprint.placement, blueprint.task.config
    if as_json:
        plan = {
            "examples": blueprint.examples(),
            "steps": blueprint.plan.steps,
            "steps_per_epoch": blueprint.plan.per_epoch,
            "workers": placement.workers,
            "device": placement.device,
            "threads": placement.threads,
            "fingerprint": blueprint.prepared.fingerprint,
            "warnings": blueprint.warnings(),
        }
        echo_json({"task": config.task, "config": config.model_dump(mode="json"), **plan})
        return 0
    echo(dump(config))
    warnings = [f"Warning: {warning}" for warning in blueprint.warnings()]
    for line in "\n".join([*blueprint.describe(), *warnings]).split("\n"):
        echo(f"# {line}")
    return 0


def report(run: Run, verdict: Verdict, as_json: bool) -> int:
    from raytrain.search.ranking import describe

    # On a full disk, the folder may not have got the verdict.
    summary = describe(run) | {"status": verdict.status, "reason": verdict.reason}
    failed = verdict.status == "failed"
    try:
        if failed:
            echo(f"Error: {verdict.reason}", err=True)
        text = text_of(run, summary | ({"reason": None} if failed else {}))
        echo(f"\n{text}", err=as_json)
        if as_json:
            echo_json(summary)
    except OSError:  # nobody is reading any more, which is no failure of the run
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return verdict.exit_status


COMMANDS = (submit, resume)
