"""Queueing a command. It runs here as far as its claim, which checks it and tells what it needs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raytrain.cli.display.output import WHERE, columns, echo, echo_json, naming
from raytrain.cli.queue import waiting
from raytrain.cli.remote.request import RemoteRequest
from raytrain.config import locations, values
from raytrain.errors import UsageError
from raytrain.launch.machine import DetachedError, MachineResources
from raytrain.launch.queue import control
from raytrain.launch.queue.entrypoint import SUBMITTER, Submitter
from raytrain.launch.resources import count, under_torchrun
from raytrain.runs import home, queued
from raytrain.runs.queued import Entry
from raytrain.settings import registry
from raytrain.storage import paths, patterns, s3
from raytrain.system import optional

JOB = "raytrain.cli.queue_job"


def _ask(here: Callable[..., Any], given: dict[str, Any]) -> DetachedError | int | None:
    """Return what the command needs, or its exit status if it has nothing to do."""
    MachineResources.only_asking = True
    try:
        status: int | None = here(**given)
    except DetachedError as detached:
        return detached
    finally:
        MachineResources.only_asking = False
    return status


def _warn(asked: DetachedError, configs: Sequence[str]) -> None:
    from raytrain.driver.submit import stale_configs

    for warning in stale_configs(asked.task, configs):  # later, it reads only their copies
        echo(f"Warning: {warning}", err=True)
    # Only the task knows whether it needs these, and an earlier run may yet write them.
    for key, path in locations(asked.task.config).items():
        local = not isinstance(path, s3.S3Path)
        if local and not (patterns.matches(path) or patterns.matches(Path(f"{path}*"))):
            echo(f"Warning: {key}={path} does not exist now.", err=True)


def _entry(command: str, given: dict[str, Any], asked: DetachedError) -> Entry:
    """Call with the lock, under which a name that is free stays so."""
    from raytrain.driver.plan import Labels
    from raytrain.driver.rerun import inherited

    task, need = registry.short_name(asked.task.config.task), asked.need
    labels = Labels(
        None, given.get("experiment"), dict(tag.split("=", 1) for tag in given.get("tags", ()))
    )
    if run := home.find(given["run"]) if "run" in given else None:
        labels = inherited(run, labels)
    if resumed := None if "name" in given else run:
        name, storage = resumed.name, resumed.folder.path.parent.parent
    else:
        name = home.new_path(given["name"], f"{'tune-' * (command == 'tune')}{task}").name
        given["name"], storage = name, paths.storage()
    size = len(need.gpus) or need.cores
    return Entry(
        run=name,
        task=task,
        storage=str(storage),
        resumes=bool(resumed),
        workers=asked.workers,
        wants=count(round(asked.share * size), "GPU" if need.gpus else "core"),
        pool=",".join(sorted(need.gpus)) or "cores",
        share=asked.share,
        experiment=labels.experiment or task,
        tags=labels.tags,
        settings=values(asked.task.config),
    )


def detach(command: str, given: dict[str, Any], here: Callable[..., Any]) -> int | None:
    """Queue any command that trains. One with --name makes a new run, and any other resumes RUN."""
    if under_torchrun():
        raise UsageError("--detach starts the workers itself, later. Run it without torchrun.")
    optional.require("ray", "--detach")
    control.idle_seconds()
    submitter = Submitter(JOB)  # before a task's file can change the environment
    request = RemoteRequest(command, given)  # which reads the configs and the task's code now
    if not isinstance(asked := _ask(here, given), DetachedError):
        return asked
    _warn(asked, given.get("files", ()))
    home.ensure_writable()
    if "run" in given:  # the start of a name may have come to fit other runs by then
        given["run"] = home.reference_to(home.find(given["run"]))
    as_json, given["as_json"] = given["as_json"], False
    with queued.lock():
        entry, before = _entry(command, given, asked), control.waiting()
        files = request.packed(where=WHERE) | {SUBMITTER: json.dumps(asdict(submitter)).encode()}
        entry.add(files)
        stalled = not control.running() and before
        control.start()
    if stalled:
        echo(f"The queue had stopped with {count(len(before), 'run')}, and goes on.", err=True)
    name = naming(given["run"] if entry.resumes else entry.run)
    commands = [
        (f"raytrain logs -f {name}", "follow it"),
        (f"raytrain show {name}", "its status"),
        (f"raytrain stop {name}", "take it out of the queue, or save and stop"),
    ]
    echo(
        f"{entry.run} is queued, for {entry.wants}.\nNext:\n{columns(commands, '  ')}", err=as_json
    )
    if as_json:
        echo_json(waiting.describe(entry, home.find(given["run"]) if entry.resumes else None))
    return 0
