"""What is run of each built-in task, which says so in `selftest.yaml` beside its module."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from raytrain.settings import registry


@dataclass(frozen=True)
class Timed:
    """A model whose step is timed, with its settings on each kind of device."""

    name: str
    cpu: str = ""
    cuda: str = ""


@dataclass(frozen=True)
class TaskCases:
    task: str
    settings: str
    """A small job, with dropout on."""
    timed: Sequence[Timed]
    mixed_precision: bool
    compile_on_cpu: bool = False
    shards: bool = False
    """Whether it takes train.strategy=fsdp."""
    refuses: Sequence[str] = ()
    """Precisions that the task does not have."""


def built_in() -> Mapping[str, TaskCases]:
    found = {}
    for name in registry.built_in():
        task = registry.load(name)
        file = Path(inspect.getfile(task)).with_name("selftest.yaml")
        stated = yaml.safe_load(file.read_text(encoding="utf-8"))
        stated["timed"] = [Timed(**each) for each in stated["timed"]]
        found[name] = TaskCases(name, mixed_precision=task.mixed_precision, **stated)
    return found
