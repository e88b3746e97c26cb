"""What `runs`, `show`, `logs`, `stop` and `clean` do with a run that has not begun."""

import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from raytrain.cli.display.output import columns, naming
from raytrain.errors import UsageError
from raytrain.launch import claims
from raytrain.launch.queue import control
from raytrain.launch.resources import count
from raytrain.runs import home, queued
from raytrain.runs.clean import Removal
from raytrain.runs.queued import OUTPUT, Ending, Entry
from raytrain.runs.run import RunDir
from raytrain.runs.summary import outline
from raytrain.search import ranking
from raytrain.storage import paths

STALLED = "The queue is not running: `raytrain queue start` goes on."
Warn = Callable[[str], object]


def entries(warn: Warn) -> dict[str, Entry]:
    """Return those of the storage in use, by name."""
    found, problems = queued.entries()
    for problem in problems:
        warn(problem)
    return {entry.run: entry for entry in found if entry.storage == str(paths.storage())}


def warn_if_stalled(warn: Warn) -> None:
    """After a reboot, say. No command that only looks starts a run."""
    if control.waiting() and not control.running():
        with queued.lock():  # under which a submitter adds its entry and starts the daemon
            left = [] if control.running() else [e for e in control.waiting() if not e.owner()]
        if left:
            log = control.log_file()
            why = f" Its log is {log}." if log.exists() and log.stat().st_size else ""
            warn(f"{count(len(left), 'queued run')} cannot start. {STALLED}{why}")


def find(reference: str) -> tuple[Entry | None, RunDir | None]:
    """Return a run's entry, its folder, or both if it is queued to resume."""
    try:
        run = home.find(reference)
    except home.NotBegunError as error:
        return error.entry, None
    entry = queued.named(run.name)
    return (entry if entry and entry.storage == str(run.folder.path.parent.parent) else None), run


def _reason(entry: Entry) -> str:
    if entry.host != queued.this_host():
        return f"Waiting for {entry.wants} on {entry.host.rpartition('-')[0]}."
    if not (owner := entry.owner()):
        if not control.running():
            return STALLED
        starting = queued.host_folder().exists(control.STARTING)
        return "The queue is starting." if starting else f"Waiting for {entry.wants}."
    own = next((each for each in claims.records().values() if each.process == owner), None)
    return "It is starting." if not own else own.awaits or "It is preparing its data."


def describe(
    entry: Entry | None, run: RunDir | None, warn: Warn = lambda text: None
) -> dict[str, Any]:
    """Return a run's summary, with what the queue knows of it."""
    ending = entry and entry.ending()
    if run is None:
        assert entry
        status, reason = (ending.status, ending.reason) if ending else ("queued", _reason(entry))
        own = {"workers": entry.workers, "experiment": entry.experiment, "tags": entry.tags}
        return outline(entry.run, entry.task, status, reason, entry.created) | own
    summary = ranking.describe(run)
    if entry and (state := run.state()).ended:
        if entry.waiting:
            return summary | {"status": "queued", "reason": _reason(entry)}
        if entry.resumes and ending and state.heartbeat < entry.created:
            warn(f"the queued resume of {run.name} failed: {ending.reason}")
    return summary


def text(summary: dict[str, Any]) -> str:
    name = naming(summary["run"])
    commands = [(f"raytrain clean {name} --yes", "forget it")]
    if summary["status"] == "queued":
        commands = [
            (f"raytrain logs -f {name}", "follow it"),
            (f"raytrain stop {name}", "take it out of the queue"),
        ]
    state = f"{summary['run']} {summary['status']}. {summary['reason']}"
    return f"{state}\nNext:\n{columns(commands, '  ')}"


def follow(entry: Entry, show: Callable[[str], object], *, wait: bool) -> None:
    """Show what its command has said, and with `wait` all that it says until the run begins."""
    offset, told = 0, ""
    while True:
        waiting = entry.waiting
        data = entry.folder.read(OUTPUT, offset)
        data = data[: data.rfind(b"\n") + 1] if entry.present else b""
        offset += len(data)
        for line in data.decode(errors="replace").splitlines():
            show(line)
        if not (wait and waiting):
            return
        if not entry.owner() and told != (reason := _reason(entry)) and entry.waiting:
            show(f"{entry.run} queued. {(told := reason)}")
        time.sleep(0.2)


def has_said(entry: Entry, text: str) -> bool:
    return text.encode() in entry.folder.read(OUTPUT)


def cancel(entry: Entry) -> bool:
    """Take a run out of the queue. Returns False if it had begun or ended."""
    with queued.lock():
        if not entry.waiting:
            return False
        owner = entry.owner()
        entry.end(Ending("stopped", "It was taken out of the queue before it began."))
        if entry.resumes:
            entry.remove()
    if owner:
        owner.signal(signal.SIGTERM)
        owner.wait()
    return True


def _remove(entry: Entry) -> bool:
    with queued.lock():
        entry.remove()
    return True


def removals(names: tuple[str, ...], failed: bool) -> tuple[list[Removal], tuple[str, ...]]:
    """Return what `clean` removes of the queue, and those of the names that have run folders."""
    found = {name: find(name) for name in names}
    chosen = {entry.run: entry for entry, _ in found.values() if entry}
    for entry in chosen.values():
        if entry.waiting:
            raise UsageError(f"{entry.run} is queued. Stop it first: raytrain stop {entry.run}")
    for entry in entries(lambda text: None).values() if failed else ():
        if (ending := entry.ending()) and ending.status == "failed":
            chosen[entry.run] = entry
    return [
        Removal("queued run", entry.folder, entry.folder.size(), partial(_remove, entry))
        for entry in chosen.values()
    ], tuple(name for name, (_, run) in found.items() if run)
