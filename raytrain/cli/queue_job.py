"""A queued command, when its turn has come: `-m …queue_job NAME`, as its submitter would run it."""

import json
import os
import signal
import sys
import time
from contextlib import suppress

import click

from raytrain.cli import main
from raytrain.cli.display.output import WHERE
from raytrain.cli.remote.command import COMMAND, RemoteCommand
from raytrain.launch import openmp
from raytrain.launch.machine import MachineResources, QueueJob
from raytrain.runs import queued
from raytrain.runs.attempt import BY_COMMAND
from raytrain.runs.logs import LOG, Log
from raytrain.runs.queued import OUTPUT, PRIVATE, Ending, Entry
from raytrain.runs.run import RunDir


class _Job:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._log: Log | None = None

    def run(self) -> int | None:
        started, folder = time.time(), self.entry.folder / PRIVATE
        stored = RemoteCommand(**json.loads(folder.read(COMMAND)))
        WHERE.update(stored.where)
        MachineResources.job = QueueJob(self.entry.run, self._begin)
        openmp.shorten_if_busy()
        command = main.cli.commands[stored.name]
        assert command.callback
        with click.Context(command, info_name=f"raytrain {command.name}", obj=started):
            status: int | None = command.callback(**stored.unpack(folder.path))
        return status

    def _begin(self, run: RunDir) -> None:
        """The run's folder is the record from here on, and takes this command's output."""
        self._log = Log(LOG, run.folder)
        self._log.path.parent.mkdir(exist_ok=True)
        with queued.lock(), self._log.path.open("ab") as log:
            if self.entry.waiting:
                log.write(self.entry.folder.read(OUTPUT))
            else:
                run.attempts()[-1].request_stop(BY_COMMAND)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            self.entry.remove()

    def end(self, status: int) -> None:
        if self._log:
            self._log.close()
            return
        said = self.entry.folder.read(OUTPUT).decode(errors="replace")
        with suppress(OSError), queued.lock():
            if status == 0:  # a resume that has nothing left to do
                self.entry.remove()
            elif status != 128 + signal.SIGTERM:
                reason = f"\n{said}".rpartition("\nError: ")[2].strip()
                self.entry.end(Ending("failed", reason[-4000:] or f"It exited with {status}."))


if __name__ == "__main__":
    with queued.lock():  # after which the entry names this process as its owner
        _entry = queued.named(sys.argv[1])
    if _entry and _entry.waiting:
        _job = _Job(_entry)
        main.main(_job.run, _job.end)
