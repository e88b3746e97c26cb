"""Loading a trained model from a run or an export, saving it, and sending it to other ranks."""

import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from raytrain.config import SPLIT_FILES, FileData, flatten, locations, resumable, values
from raytrain.engine.buffers import load_weights
from raytrain.engine.checkpoint.files import read_weights, write_weights
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.group import Group
from raytrain.errors import RaytrainError, UsageError, quote
from raytrain.runs import home
from raytrain.runs.checkpoints import WEIGHTS, Checkpoint, checkpoints
from raytrain.runs.exports import ABOUT, AT_ROOT, FORMAT, IN_EXPORT, is_export, model_files
from raytrain.runs.run import RunDir
from raytrain.search.ranking import best_run_of
from raytrain.settings import project, registry
from raytrain.settings.project import Code
from raytrain.settings.resolve import parse_yaml
from raytrain.storage.local import Folder, write_files
from raytrain.task import AnyTask, Assets, Weights

Changes = Mapping[str, Any] | None


def adjusted(task: AnyTask, changes: Changes) -> AnyTask:
    """Return the task with these changes, which must leave its model as it was trained."""
    changes, name = flatten(changes or {}), registry.short_name(task.config.task)
    if registry.short_name(str(changes.pop("task", name))) != name:
        raise UsageError(f"task cannot change: this is a {name} model.")
    elsewhere = {"train.device": "auto"} if task.config.train.device == "cuda" else {}
    after = registry.amend(task, elsewhere | changes)
    free = {*resumable(task.settings), *task.adjustable, "train.precision"} - {"checkpoint.average"}
    old, new = values(task.config), values(after.config)
    if fixed := [key for key, value in new.items() if key not in free and value != old.get(key)]:
        raise UsageError(f"{', '.join(fixed)} cannot change: the model was trained with it.")
    return after


def _chosen(run: RunDir, wanted: str | int) -> Checkpoint:
    kept = checkpoints(run.folder)
    if not kept or (best := run.best()) is None:
        raise UsageError(f"{run.name} has no checkpoint yet.")
    named = {"best": best, "last": kept[0], **{str(each.step): each for each in kept[::-1]}}
    text = str(wanted).lower().removeprefix("step-")
    if (found := named.get(text.lstrip("0") or text[:1])) is None:
        raise UsageError(
            f"{run.name} has no checkpoint {quote(wanted)}. It has: {', '.join(named)}."
        )
    return found


def _configured(kind: str, settings: Mapping[str, Any], code: Code) -> AnyTask:
    """An installed task is named by its class, since an export brings code and no entry point."""
    if code:
        return registry.as_recorded(registry.load(settings["task"], code), settings)
    try:
        task: type[AnyTask] = pkgutil.resolve_name(kind)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"The model's task, {kind}, cannot be imported: {error}.") from None
    return registry.as_recorded(task, settings)


def _cut(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cut, value))
    is_path = isinstance(value, str) and re.match(r"(s3:/)?/[^/]+/[^/]", value)
    return f"./{Path(value).name}" if is_path else value


def class_name(task: AnyTask) -> str:
    return f"{type(task).__module__}:{type(task).__qualname__}"


def portable_settings(task: AnyTask) -> dict[str, Any]:
    """Return the settings with each path cleared, or else cut to its last part."""
    settings = {key: _cut(value) for key, value in values(task.config).items()}
    if isinstance(task.config.data, FileData):
        cleared = {f"data.{key}": list[str]() for key in SPLIT_FILES}
        task, settings = registry.amend(task, cleared), settings | cleared
    for key in (*locations(task.config), "train.threads", "train.init_from"):
        with suppress(UsageError):
            registry.amend(task, {key: None})
            settings[key] = None
    return settings


@dataclass(frozen=True)
class SavedModel:
    task: AnyTask
    assets: Assets
    weights: Weights
    steps: list[int]
    """The checkpoint's step, or those of which the weights are the mean."""
    changing: Sequence[str] = ()
    """The buffers that training writes, and so an evaluation might."""

    @classmethod
    def of(
        cls,
        run: RunDir,
        changes: Changes = None,
        checkpoint: str | int = "best",
        *,
        weights: bool = True,
    ) -> Self:
        """`checkpoint` is best, last or a step. A search stands for its winner.

        Without `weights` it has none, which is enough to check a cluster or to prepare data.
        """
        run = best_run_of(run)
        task, found = adjusted(run.task(), changes), _chosen(run, checkpoint)
        if weights and (damage := found.damage(WEIGHTS)):
            raise RaytrainError(damage)
        manifest = found.manifest()
        steps = sorted(manifest.get("steps") or [found.step])
        changing = manifest.get("progress", manifest).get("changing", ())
        return cls(task, run.assets(), found.load() if weights else {}, steps, changing)

    @classmethod
    def find(
        cls,
        reference: str,
        changes: Changes = None,
        checkpoint: str | int = "best",
        *,
        weights: bool = True,
    ) -> Self:
        """Open a run, by name or path, or the folder of an export."""
        if not is_export(reference):
            return cls.of(home.find(reference), changes, checkpoint, weights=weights)
        if checkpoint != "best":
            raise UsageError(f"{reference} is an export, which holds one checkpoint.")
        return cls.read(Path(os.path.expanduser(reference), IN_EXPORT), changes, weights=weights)

    @classmethod
    def read(cls, path: Path, changes: Changes = None, *, weights: bool = True) -> Self:
        in_export = path.parts[-2:] == Path(IN_EXPORT).parts
        folder = Folder(path.parents[1]) / IN_EXPORT if in_export else Folder(path)
        if (about := folder.read_json(ABOUT))["format"] > FORMAT:
            raise UsageError(f"{path} is from a later raytrain. Upgrade, or load it with MLflow.")
        assets = {name: (folder / "assets").read(name) for name in (folder / "assets").files()}
        root = Folder(path.parents[1]) if AT_ROOT in about else folder
        assets |= {name: root.read(name) for name in about.get(AT_ROOT, ())}
        code = project.stored(folder / "task")
        settings = parse_yaml(folder.read("config.yaml").decode(), str(path / "config.yaml"))
        task = adjusted(_configured(about["class"], settings, code), changes)
        try:
            tensors = read_weights(root.local(WEIGHTS)) if weights else {}
        except ValueError as error:
            raise RaytrainError(f"{root.path / WEIGHTS} is damaged: {error}.") from None
        return cls(task, assets, tensors, about["steps"])

    def write(self, path: Path) -> None:
        """Write what `read` takes, with settings that tell nothing of this machine."""
        task, code = self.task, project.portable(registry.code_of(self.task))
        files = model_files(
            class_name(task), portable_settings(task), self.steps, self.assets, code
        )
        with Folder(path).staged() as folder:
            write_files(folder, files)
            write_weights(self.weights, folder, "The model")

    def send(self, group: Group) -> None:
        """Rank 0 sends, while the others `receive`. So they need no access to the run."""
        task = self.task
        described = class_name(task), values(task.config), dict(registry.code_of(task))
        group.broadcast(
            (described, dict(self.assets), list(self.weights), self.steps, self.changing)
        )
        for tensor in self.weights.values():
            group.broadcast(tensor)

    @classmethod
    def receive(cls, group: Group) -> Self:
        nothing: Any = None
        described, assets, names, steps, changing = group.broadcast(nothing)
        weights = {name: group.broadcast(nothing) for name in names}
        return cls(_configured(*described), assets, weights, steps, changing)

    def model(self, device: torch.device) -> nn.Module:
        with torch.random.fork_rng(devices=[]):  # a notebook's own random numbers stay as they were
            model = new_model(self.task, self.assets)
        load_weights(model, self.weights)
        return model.to(device).eval()
