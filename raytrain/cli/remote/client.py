"""A command with --address: it runs on the cluster's head as a Ray job, and is shown here."""

import base64
import json
import os
import re
import secrets
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from raytrain.cli.display.output import (
    WHERE,
    columns,
    echo,
    echo_json,
    list_runs,
    naming,
    printable,
)
from raytrain.cli.display.progress import Display
from raytrain.cli.remote import answers
from raytrain.cli.remote.command import FILES
from raytrain.cli.remote.request import RemoteRequest, services
from raytrain.errors import RaytrainError, UsageError
from raytrain.launch.cluster import installing
from raytrain.launch.cluster.jobs import Jobs, RemoteJob
from raytrain.runs import summary
from raytrain.runs.home import check_name
from raytrain.runs.selection import Selection
from raytrain.storage import paths

DERIVING = ("rerun", "fork")
USING = ("evaluate", "predict")
Receive = Callable[[bytes], object]


@dataclass
class _Screen:
    """Shows a job's events, and keeps what they told."""

    display: Display
    receive: Receive | None = None
    """Takes the answers of `predict`."""
    folder: str = ""
    told: dict[str, Any] = field(default_factory=dict)
    other_lines: deque[str] = field(default_factory=lambda: deque(maxlen=15))

    def local(self, text: str) -> str:
        """The job's folder stands for the user's own, where the cluster does not have that."""
        if not self.folder:
            return text
        return text.replace(f"{self.folder}/{FILES}/", "/").replace(self.folder, str(Path.cwd()))

    def show(self, kind: str, *values: Any) -> None:
        if kind in ("out", "err"):
            self.display.clear()
            click.echo(printable(self.local(values[0])), err=kind == "err", nl=False)
        elif kind in ("print", "draw"):
            self.display.replay(kind, self.local(values[0]), *values[1:])
        elif kind == answers.EVENT and self.receive:
            self.display.clear()
            self.receive(base64.b64decode(values[0]))
        elif kind == "other":
            self.other_lines.append(values[0])
        elif kind == "here":
            self.folder = values[0]
        else:
            self.told[kind] = values[0] if values else True


class _Remote:
    def __init__(self, command: str, values: dict[str, Any], address: str) -> None:
        context = click.get_current_context()
        self.command, self.values, self.started = command, values, context.obj
        self.as_json = bool(values.get("as_json"))
        self.receive: Receive | None = None
        self.request = RemoteRequest(command, values)
        self.storage = str(paths.storage()) if os.environ.get(paths.STORAGE) else ""
        if "--storage" in WHERE:
            WHERE["--storage"] = self.storage
        self.jobs = Jobs(address)
        if address != os.environ.get("RAYTRAIN_ADDRESS"):
            WHERE["--address"] = self.jobs.address
        self.known = self.jobs.training()
        self.services = services(warn=command in ("submit", "tune", "resume", *DERIVING, *USING))

    def job_of(self, reference: str) -> RemoteJob | None:
        """Return the newest job of a run, or of the search that it is a trial of.

        The start of a name does not count: it may be the whole name of a run that has no job.
        """
        search = re.sub(r"-\d{3,}(-s\d+)?$", "", reference)
        known = [job for job in self.known if self.storage in ("", job.storage)]
        named = (job for name in (reference, search) for job in known if job.run == name)
        return next(named, None)

    def submit(self, label: str, about: dict[str, str], *, live: bool) -> str:
        environment = self.services | ({paths.STORAGE: self.storage} if self.storage else {})
        storages = [] if self.storage else [job.storage for job in self.known if job.storage]
        files = self.request.packed(
            environment=environment,
            storages=storages,
            where=WHERE,
            live=live,
            elapsed=time.time() - self.started,
        )
        return self.jobs.submit(f"raytrain-{label}", files, about, self.request.runtime_env)

    def must_install(self, screen: _Screen) -> bool:
        return installing.EVENT in screen.told and not self.request.runtime_env

    def install(self, screen: _Screen) -> None:
        """After a job that lacked requirements: have the next one install them."""
        self.request.install(told := screen.told[installing.EVENT])
        lacking = ", ".join(dict.fromkeys(each.partition(" (")[0] for each in told["lacking"]))
        echo(
            f"The cluster lacks {lacking}, so Ray installs the task's requirements. The first "
            "time, that may take minutes.",
            err=True,
        )

    def watch(self, job: str, screen: _Screen, until: str = "exit") -> int | None:
        """Show a job until it ends, and return its status, or until this event, and return None."""
        for event in self.jobs.follow(job):
            screen.show(*event)
            if event[0] == "exit":
                return int(event[1])
            if event[0] == until or self.must_install(screen):
                return None
        last = "".join(f"\n  {line}" for line in screen.other_lines)
        raise RaytrainError(
            f"The Ray job {job} ended without a result: {self.jobs.message(job)}"
            + (f"\nThe end of its output:{last}" if last else "")
        )

    def look(self) -> tuple[int, Any]:
        """Run a command that starts no training. It leaves no job behind."""
        with Display(stderr=self.as_json or self.command in USING) as display:
            screen = _Screen(display, self.receive)
            job = self.submit(self.command, {}, live=display.live)
            try:
                status = self.watch(job, screen)
            finally:
                self.jobs.forget(job)
        if not self.must_install(screen):
            return status or 0, screen.told.get("value")
        self.install(screen)
        return self.look()

    def train(self, name: str, task: str, *, detach: bool) -> int:
        """Detaching waits for the cluster's checks, but not for the data or the workers."""
        self.jobs.check_version()
        with Display(stderr=self.as_json) as display:
            s3 = {key: value for key, value in self.services.items() if key.startswith("AWS_")}
            about = {"run": name, "task": task, "storage": self.storage, "services": json.dumps(s3)}
            tags = (tag.partition("=") for tag in self.values.get("tags", ()))
            about["tags"] = json.dumps({key: text for key, _, text in tags})
            job = self.submit(name, about, live=display.live and not detach)
            screen, status = _Screen(display), 0
            display.progress(f"Checking the cluster at {self.jobs.address}", 0, 0)
            try:
                if (ended := self.watch(job, screen, "checked" if detach else "exit")) is not None:
                    if "begun" not in screen.told:
                        self.jobs.forget(job)
                    return ended
            except KeyboardInterrupt:
                status = 130
            except SystemExit:  # the command's own answer to SIGTERM
                status = 128 + signal.SIGTERM
        if self.must_install(screen):
            self.jobs.forget(job)
            self.install(screen)
            return status or self.train(name, task, detach=detach)
        commands = [
            (f"raytrain logs -f {naming(name)}", "follow it"),
            (f"raytrain show {naming(name)}", "its status"),
            (f"raytrain stop {naming(name)}", "save and stop"),
        ]
        state = "keeps running" if status else "has been submitted"
        echo(
            f"{name} {state}, as the Ray job {job}.\nNext:\n{columns(commands, '  ')}",
            err=self.as_json,
        )
        if self.as_json:
            begun = "running" if "begun" in screen.told else "queued"
            echo_json(self.outline(RemoteJob(job, name, task, "", time.time(), False, ""), begun))
        return status

    def outline(self, job: RemoteJob, status: str, reason: str | None = None) -> dict[str, Any]:
        """Return the summary of a run that has no folder yet."""
        own = {"tags": dict(job.tags), "address": self.jobs.address, "job": job.id}
        return summary.outline(job.run, job.task, status, reason, job.started) | own

    def not_begun(self, job: RemoteJob) -> dict[str, Any] | None:
        """Outline a job that is still preparing its run, or that ended before there was one."""
        said = self.jobs.events(job.id)
        if ["begun"] in said:
            return None
        if not job.over:
            return self.outline(job, "queued", "It is preparing its data.")
        errors = "".join(event[1] for event in said if event[0] == "err")
        status = "stopped" if self.jobs.status(job.id) == "STOPPED" else "failed"
        reason = errors.removeprefix("Error: ").strip() or job.message
        if job.task:
            return self.outline(job, status, reason)
        if status == "failed" and self.command != "resume":  # a resume, whose run is as it was
            echo(f"Warning: the last resume of {job.run} was refused: {reason}", err=True)
        return None


def _runs(remote: _Remote) -> int:
    """The head lists all, and they are filtered here, together with the jobs that have no run."""
    selection = Selection(**{k: v for k, v in remote.values.items() if k != "as_json"})
    remote.values["with_settings"] = selection.needs_settings
    for job in remote.known:
        remote.services = {**job.services, **remote.services}
    status, found = remote.look()
    if status:
        return status
    by_name = {each["run"]: each for each in found}
    for job in {job.run: job for job in reversed(remote.known)}.values():
        stored = by_name.get(job.run)
        waiting = not stored or (not job.over and stored["status"] not in ("running", "queued"))
        if waiting and remote.storage in ("", job.storage) and (outline := remote.not_begun(job)):
            if stored:
                stored["status"] = outline["status"]
            else:
                found.append(outline)
    list_runs(found, remote.as_json, selection)
    return 0


def _new_run(remote: _Remote, task: str, detach: bool) -> int:
    values = remote.values
    if values.get("dry_run"):
        remote.jobs.check_version()
        return remote.look()[0]
    if values["name"] is None:
        values["name"] = f"{'tune-' * (remote.command == 'tune')}{task}-{secrets.token_hex(3)}"
    check_name(name := values["name"])
    if any(job.run == name and not job.over for job in remote.known):
        raise UsageError(f"A run named {name} is on this cluster. Choose another --name.")
    return remote.train(name, task, detach=detach)


def _before_it_begins(remote: _Remote, job: RemoteJob, outline: dict[str, Any]) -> int | None:
    """Answer for a run whose job is all that there is of it. None: it has begun meanwhile."""
    if remote.command == "resume":
        raise UsageError(f"{job.run} has not begun: it is {outline['status']}. {outline['reason']}")
    if remote.command == "logs" and remote.values["follow"] and not job.over:
        with Display(stderr=remote.as_json) as display:
            return remote.watch(job.id, _Screen(display), "begun")
    if remote.command == "stop" and not job.over:
        remote.jobs.end(job.id)
        if ["begun"] in remote.jobs.events(job.id):
            return None
        outline |= {"status": "stopped", "reason": "It had not begun."}
    if remote.as_json:
        echo_json([] if remote.command == "logs" else outline)
    else:
        echo(f"{job.run} {outline['status']}. {outline['reason']}")
    return 0


def forward(
    command: str,
    values: dict[str, Any],
    address: str,
    detach: bool,
    uploads: Mapping[str, bytes] = {},
    receive: Receive | None = None,
) -> int:
    """Run a command there. `uploads` go into the job's folder, and `receive` gets any answers."""
    if command == "compare" and (values["plot"] or values["output"]):
        raise UsageError(
            "With --address, compare prints its table. For a file, redirect that, or open the "
            "runs from here with --storage and --address local."
        )
    remote = _Remote(command, values, address)
    remote.request.files |= uploads
    remote.receive = receive
    if command == "runs":
        return _runs(remote)
    if command in ("submit", "tune"):
        return _new_run(remote, remote.request.task, detach)
    reference = values.get("run") or next(iter(values.get("names", ())), "")
    if job := remote.job_of(reference):
        remote.storage, remote.services = job.storage, {**job.services, **remote.services}
        own = command in ("show", "logs", "stop", "resume") and job.run == reference
        outline = remote.not_begun(job) if own else None
        if outline and (status := _before_it_begins(remote, job, outline)) is not None:
            return status
    if command in DERIVING:  # only the head can read the task of a run that had no job
        return _new_run(remote, (job and job.task) or command, detach)
    if command in ("doctor", "profile", *USING):
        remote.jobs.check_version()
    return remote.train(reference, "", detach=detach) if command == "resume" else remote.look()[0]
