"""The commands that manage runs: runs, show, logs, stop, sync and clean."""

from __future__ import annotations

import sys
import time
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli.completion import run_names
from raytrain.cli.display.output import (
    columns,
    echo,
    echo_json,
    json_option,
    list_runs,
    naming,
    size,
    summary_text,
)
from raytrain.cli.options import anywhere, run_argument
from raytrain.errors import RaytrainError
from raytrain.runs.selection import Selection

if TYPE_CHECKING:
    from collections.abc import Iterable

    from raytrain.runs.clean import Removal
    from raytrain.runs.queued import Entry
    from raytrain.runs.run import RunDir

STATUSES = click.Choice(["queued", "running", "finished", "stopped", "failed"])


def correct_record(among: list[RunDir] | None = None) -> None:
    """Record the end of runs whose command was killed, in their folders and in MLflow."""
    from raytrain.tracking.sync import correct_killed

    for warning in correct_killed(None, among):
        _warn(warning)


def _warn(text: str) -> None:
    echo(f"Warning: {text}", err=True)


def text_of(run: RunDir, summary: dict[str, Any]) -> str:
    """Describe a run or a search, with the commands that a user may want next."""
    from raytrain.runs.home import reference_to
    from raytrain.search.record import search_of

    if search := search_of(run):
        from raytrain.cli.display.leaderboard import search_text

        return search_text(search, summary, reference_to(run))
    return summary_text(summary, reference_to(run))


def _all() -> list[RunDir]:
    from raytrain.runs import home

    found, problems = home.all_runs()
    correct_record(among=found)
    for problem in problems:
        _warn(problem)
    return found


def _find_or_queued(reference: str) -> tuple[Entry | None, RunDir | None]:
    from raytrain.cli.queue import waiting

    entry, found = waiting.find(reference)
    if found:
        correct_record(among=[found])
    return entry, found


def summaries(with_settings: bool = False) -> list[dict[str, Any]]:
    from raytrain.cli.queue import waiting

    entries = waiting.entries(_warn)  # first, so that a run that begins now is not missed
    pairs = [(entries.pop(run.name, None), run) for run in _all()]
    found = []
    for entry, run in [*pairs, *((entry, None) for entry in entries.values())]:
        try:
            summary = waiting.describe(entry, run, _warn)
            if with_settings:
                summary["settings"] = run.settings() if run else entry and entry.settings
            found.append(summary)
        except RaytrainError as error:
            _warn(str(error))
    waiting.warn_if_stalled(_warn)
    return found


@anywhere
@click.command(short_help="List, filter and sort the runs.")
@click.option("--task", "tasks", multiple=True, metavar="TASK", help="Only those of this task.")
@click.option("--status", "statuses", multiple=True, type=STATUSES, help="Only with this status.")
@click.option("--tag", "tags", multiple=True, metavar="K[=V]", help="Only those with this tag.")
@click.option(
    "--where", multiple=True, metavar="TEST", help="KEY, one of = != < <= > >=, and a value."
)
@click.option("--sort", multiple=True, metavar="[-]KEY,...", help="With -, the highest first.")
@click.option("--columns", multiple=True, metavar="KEY,...", help="What to show beside the name.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N.")
@json_option
def runs(as_json: bool, **chosen: Any) -> None:
    """List the runs, oldest first.

    A KEY is a score like val/accuracy, a setting like optim.lr, a tag like tag.NAME, or one of run,
    task, status, workers, steps, best_step, experiment, reason, started, time and score.

    \b
    raytrain runs
    raytrain runs --task vqa --where 'optim.lr<0.01' --sort -val/accuracy --limit 5
    raytrain runs --status queued --status running --columns status,steps,reason
    raytrain runs --address http://head:8265
    """
    selection = Selection(**chosen)
    list_runs(summaries(selection.needs_settings), as_json, selection)


@anywhere
@click.command()
@run_argument
@json_option
def show(run: str, as_json: bool) -> None:
    """Summarise a run. RUN is its name, the start of its name, or its path.

    \b
    raytrain show vqa-7f3a --json
    """
    from raytrain.cli.queue import waiting
    from raytrain.data import corrections
    from raytrain.runs.checkpoints import checkpoints
    from raytrain.runs.home import derived_from
    from raytrain.runs.run import derivation
    from raytrain.settings import project
    from raytrain.tracking.cursor import behind

    entry, found = _find_or_queued(run)
    summary = waiting.describe(entry, found, _warn)
    if not found:
        if as_json:
            echo_json(summary | {"checkpoints": [], "project": None, "versions": {}})
        else:
            echo(waiting.text(summary))
        return
    code = found.code()
    tags = {key: text for key, text in found.identity.provenance.items() if key != corrections.KEY}
    versions = {k.removeprefix("version."): v for k, v in tags.items() if k.startswith("version.")}
    steps = [each.step for each in reversed(checkpoints(found.folder))]
    derived = {
        each.name: source["step"]
        for each in derived_from(found)
        if (source := each.identity.source)
    }
    if as_json:
        summary["derived"] = [{"run": name, "step": step} for name, step in derived.items()]
        stored = project.contents(code) if code else None
        echo_json(summary | {"checkpoints": steps, "project": stored, "versions": versions})
        return
    splits = ", ".join(f"{count:,} {split}" for split, count in summary["examples"].items())
    mlflow = f"run {summary['mlflow_run_id']}" if summary["mlflow_run_id"] else "no run"
    lag = f" (behind: raytrain sync {naming(found.name)})" if behind(found) else ""
    facts = [
        ("Folder", summary["path"]),
        ("Examples", splits),
        ("Space", ", ".join(f"{key}={each}" for key, each in summary["space"].items()))
        if "space" in summary
        else ("Checkpoints", f"steps {', '.join(map(str, steps))}" if steps else "none"),
        ("MLflow", f"{mlflow} in experiment {summary['experiment']}{lag}"),
        *(("Derived", f"{name}, a {derivation(step)}") for name, step in derived.items()),
        *project.describe(code),
        *([("Versions", ", ".join(map(" ".join, versions.items())))] if code else []),
    ]
    echo(f"{columns(facts)}\n\n{text_of(found, summary)}")


@anywhere
@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Follow until the run ends.")
@click.option("--raw", is_flag=True, help="Print the output of Ray and its workers instead.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array, when complete.")
def logs(run: str, follow: bool, raw: bool, as_json: bool) -> None:
    """Print a run's messages and metrics.

    \b
    raytrain logs vqa-7f3a -f
    """
    from raytrain.cli.queue import waiting
    from raytrain.runs.journal import Feed, record_text
    from raytrain.runs.logs import LOG

    if raw and as_json:
        raise click.UsageError("--raw output is text, so it does not go with --json.")
    entry, found = _find_or_queued(run)
    if entry and (entry.waiting or not found):
        waiting.follow(entry, partial(echo, err=as_json), wait=follow)
        entry, found = _find_or_queued(run if found else entry.run)
    if not found:
        summary = waiting.describe(entry, None)
        told = "" if entry and waiting.has_said(entry, summary["reason"]) else summary["reason"]
        echo(f"{summary['run']} {summary['status']}. {told}".rstrip(), err=as_json)
        if as_json:
            echo_json([])
        return
    feed, offset, records = Feed(found.folder), 0, []
    monitor = found.settings()["train.monitor"]
    while True:
        state = found.state()  # first, so that an ended run's last lines are not missed
        if raw:
            data = found.folder.read(LOG, offset)
            data = data if state.ended else data[: data.rfind(b"\n") + 1]
            offset += len(data)
            lines = data.decode(errors="replace").splitlines()
        elif as_json:
            records += feed.read()
            lines = []
        else:
            lines = [
                f"{time.strftime('%H:%M:%S', time.localtime(record['time']))}  {text}"
                for record in feed.read()
                if (text := record_text(record, found.identity.synthetic, monitor))
            ]
        for line in lines:
            echo(line)
        if state.ended or not follow:
            break
        time.sleep(3 * found.folder.poll_interval_s)
    if as_json:
        echo_json(records)
    elif state.ended and not raw:
        summary = waiting.describe(entry, found, _warn) if entry else asdict(state)
        echo(f"{found.name} {summary['status']}. {summary['reason'] or ''}".rstrip())


@anywhere
@click.command(short_help="Make a run save and end, or leave the queue.")
@run_argument
@json_option
def stop(run: str, as_json: bool) -> None:
    """Make a run save its last finished step and end, or leave the queue. Waits until it has.

    \b
    raytrain stop vqa-7f3a
    """
    from raytrain.cli.queue import waiting
    from raytrain.runs.attempt import BY_COMMAND
    from raytrain.search.ranking import describe
    from raytrain.tracking.cursor import unattempted

    entry, found = _find_or_queued(run)
    if cancelled := entry and waiting.cancel(entry):
        echo(f"{entry.run} is out of the queue.", err=as_json)
    if entry and not found:  # it may have begun meanwhile
        entry, found = _find_or_queued(entry.run)
    if not found or (cancelled and found.state().ended):
        summary = waiting.describe(entry, None) if not found else describe(found)
        if not cancelled:
            echo(f"{summary['run']} is not running: it has {summary['status']}.", err=as_json)
        if as_json:
            echo_json(summary)
        return
    if (state := found.state()).ended:
        echo(f"{found.name} is not running: it has {state.status}.", err=as_json)
    else:
        echo(f"Asking {found.name} to save and stop.", err=as_json)
    told = False
    while not (latest := found.latest())[1].ended:
        latest[0].request_stop(BY_COMMAND)
        if not told and (why := latest[0].suspension()):
            told = True
            echo(f"{found.name} {why} The request stays if you leave with Ctrl-C.", err=as_json)
        time.sleep(found.folder.poll_interval_s)
    alone = not found.identity.parent  # a trial's end is sent by its search, in its own time
    while alone and unattempted(found) and found.state().owner_alive():  # MLflow is getting it
        time.sleep(found.folder.poll_interval_s)
    if as_json:
        echo_json(describe(found))
    elif not state.ended:
        echo(text_of(found, describe(found)))


@anywhere
@click.command(short_help="Send MLflow what it missed.")
@click.argument("run", required=False, shell_complete=run_names)
@json_option
def sync(run: str | None, as_json: bool) -> int:
    """Send MLflow what it missed, of one run or of all that have ended.

    It goes to MLFLOW_TRACKING_URI if that is set, and else to the store that the run used, if you
    have set that one before.

    \b
    raytrain sync vqa-7f3a
    """
    from raytrain.runs import home
    from raytrain.system import optional
    from raytrain.tracking import sync as tracking

    optional.require("mlflow", "sync")
    chosen = [home.find(run)] if run else list(filter(tracking.lacking, home.all_runs()[0]))
    sent, status = [], 0
    for each in chosen:
        try:
            cursor = tracking.sync(each, again=bool(run), warn=_warn)
        except RaytrainError as error:
            echo(f"Error: {error}", err=True)
            status = error.exit_status
        else:
            sent.append({"run": each.name, "mlflow_run_id": cursor.run_id})
            echo(f"{each.name} is in MLflow as {cursor.run_id}.", err=as_json)
    if as_json:
        echo_json(sent)
    elif not chosen:
        echo("No run is waiting to be sent. `raytrain sync RUN` sends all of one again.")
    return status


def _artifacts(runs: Iterable[RunDir]) -> list[Removal]:
    from raytrain.system import optional
    from raytrain.tracking.removal import ArtifactCleaner

    optional.require("mlflow", "--artifacts")
    cleaner = ArtifactCleaner(lambda text: echo(f"Keeping {text}", err=True))
    return [each for run in runs for each in cleaner.of_run(run)]


def _removals(
    names: tuple[str, ...], failed: bool, checkpoints: bool, artifacts: bool
) -> list[Removal]:
    from raytrain.runs import clean, home
    from raytrain.search import removal
    from raytrain.search.record import parent_of

    ended = [run for run in _all() if (parent_of(run) or run).state().ended and run.state().ended]
    chosen = list(map(home.find, names))
    if checkpoints and chosen:
        named = removal.with_trials(chosen)
        return [each for run in named.values() for each in clean.spare_checkpoints(run)]
    if failed:  # a trial goes with its search
        chosen += [run for run in ended if run.state().status == "failed" and not parent_of(run)]
    named = removal.with_trials(chosen)
    removals = [removal.of_run(run, named) for run in named.values()]
    if artifacts:
        removals = [*_artifacts(named.values()), *removals]
    rest = [run for run in ended if run.folder not in named]
    if checkpoints:
        removals += [each for run in rest for each in clean.spare_checkpoints(run)]
    if not (names or failed or checkpoints):
        removals += [each for run in rest for each in clean.leftovers(run)]
        removals += [*clean.stray_leftovers(), *clean.idle_caches()]
    return removals


@anywhere
@click.command()
@click.argument("names", nargs=-1, metavar="[RUN]...", shell_complete=run_names)
@click.option("--failed", is_flag=True, help="The runs that have failed.")
@click.option("--checkpoints", is_flag=True, help="Of finished runs, all but the best and last.")
@click.option("--artifacts", is_flag=True, help="Also those runs' artifacts and models in MLflow.")
@click.option("-y", "--yes", is_flag=True, help="Remove without asking.")
@json_option
def clean(
    names: tuple[str, ...],
    failed: bool,
    checkpoints: bool,
    artifacts: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Show what can be removed, and with --yes remove it.

    Alone: cached data that is not in use, and what crashes left. With RUN: that run's folder.
    Running runs, MLflow's metrics and its registered models are never touched.

    \b
    raytrain clean
    raytrain clean --failed --yes
    """
    from raytrain.cli.queue import waiting

    if artifacts and not ((names and not checkpoints) or (failed and not names)):
        raise click.UsageError("--artifacts goes with runs that are removed: RUN or --failed.")
    removals, begun = waiting.removals(names, failed)
    if begun or failed or not names:
        removals += _removals(begun, failed, checkpoints, artifacts)
    total = size(sum(each.size for each in removals))
    if removals and not as_json:
        echo(columns([(each.kind, size(each.size), each.place) for each in removals]))
        yes = yes or (sys.stdin.isatty() and click.confirm(f"Remove these ({total})?"))
    removed = [yes and each.remove() for each in removals]
    if as_json:
        echo_json(
            [
                {
                    "kind": each.kind,
                    "path": each.place,
                    "bytes": each.size,
                    "removed": gone,
                }
                for each, gone in zip(removals, removed, strict=True)
            ]
        )
    elif not removals:
        echo("There is nothing to remove.")
    elif not yes:
        echo(f"Nothing was removed. With --yes, this frees {total}.")
    else:
        freed = sum(each.size for each, gone in zip(removals, removed, strict=True) if gone)
        kept = "" if all(removed) else f" Kept {removed.count(False)} that came into use."
        echo(f"Removed {size(freed)}.{kept}")


COMMANDS = (runs, show, logs, stop, sync, clean)
