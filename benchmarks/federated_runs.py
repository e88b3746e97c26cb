"""Many short federated runs from one process, which imports torch once and leaves MLflow out."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from raytrain.driver import submit, supervisor
from raytrain.launch.base import InProcess
from raytrain.runs.summary import summarise
from raytrain.settings import registry


class Silent:
    """A display that shows nothing, and a writer that tracks nothing."""

    busy = False

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    say = progress = follow = refresh = warning = finish = close = __init__


@contextmanager
def trained(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Do what `raytrain submit` does, and yield its JSON. The run is removed afterwards."""
    task = registry.configure({"task": "federated", "train.threads": 1, **settings})
    labels, launcher, view = submit.Labels(), InProcess(), Silent()
    with mock.patch.object(supervisor, "Writer", Silent):
        run_plan = submit.check_new(task, labels, launcher, view)
        run, _ = submit.submit(run_plan, labels, launcher, view, time.time())
    try:
        yield summarise(run)
    finally:
        shutil.rmtree(run.folder.path)
