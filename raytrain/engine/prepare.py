"""Preparing a task's data on this machine, wherever the data lies."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from raytrain.config import locations
from raytrain.engine.streaming import StreamingTask
from raytrain.errors import RaytrainError, UsageError
from raytrain.runs.checkpoints import checkpoints
from raytrain.runs.run import RunDir
from raytrain.settings import registry
from raytrain.storage import cache, download, paths, patterns
from raytrain.storage.s3 import S3Path
from raytrain.task import AnyTask, OnProgress, Prepared


def local_copies(
    task: AnyTask, urls: Mapping[str, S3Path], progress: OnProgress, split: str = "train"
) -> dict[str, Path]:
    """Fetch what these settings name, except for Parquet files that the task streams."""
    root, streamed = paths.cache(), {}
    if isinstance(task, StreamingTask):
        tried = {
            k: download.data(url, root, progress, "all but Parquet") for k, url in urls.items()
        }
        if not any(map(download.has_pointers, tried.values())):
            return tried
        streamed = {key: tried[key] for key in task.streamed_settings(tried, split)}
    return {k: streamed.get(k) or download.data(url, root, progress) for k, url in urls.items()}


def prepare(
    task: AnyTask,
    progress: OnProgress,
    devices: Sequence[torch.device] | None = None,
    run: RunDir | None = None,
) -> Prepared:
    """Call `Task.prepare`, on local copies of any data in S3. What it tells names the URLs.

    `devices` becomes `Task.worker_devices`. `run` is the one that it is prepared for again.
    """
    task.worker_devices = devices
    task.trained_assets = run.assets() if run and checkpoints(run.folder) else None
    urls = {key: url for key, url in locations(task.config).items() if isinstance(url, S3Path)}
    if not urls:
        return task.prepare(paths.cache(), progress)
    copies = local_copies(task, urls, progress)

    def named(value: Any) -> Any:
        if isinstance(value, str | Path):
            for key, copy in copies.items():
                local, url = patterns.root(copy), patterns.root(urls[key])
                above = str(url).removesuffix(local.name).removesuffix("/")
                value = str(value).replace(str(local.parent), above)
        return value

    try:
        local = registry.amend(task, copies)
        local.worker_devices, local.trained_assets = devices, task.trained_assets
        prepared = local.prepare(paths.cache(), progress)
    except UsageError as error:
        alone = any(copy.is_file() and not download.has_pointers(copy) for copy in copies.values())
        hint = "\nOf a file's URL only that file is fetched: name its folder if it needs others."
        raise UsageError(named(str(error)) + (hint if alone else "")) from None
    return replace(
        prepared,
        notes=list(map(named, prepared.notes)),
        warnings=list(map(named, prepared.warnings)),
        settings={key: named(value) for key, value in prepared.settings.items()},
    )


def on_this_node(
    task: AnyTask,
    run: RunDir,
    attempt: int,
    progress: OnProgress,
    devices: Sequence[torch.device] | None = None,
) -> Path:
    """Return the run's prepared data. Of a node's workers, the first prepares it for them all."""
    note = paths.cache() / ".runs" / cache.digest(run.identity.id)
    note.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(note.with_suffix(".lock")):
        known = json.loads(note.read_bytes() or "{}") if note.exists() else {}
        if known.get("attempt") == attempt:
            return Path(known["folder"])
        prepared = prepare(task, progress, devices, run)
        if prepared.fingerprint != run.identity.fingerprint:
            raise UsageError(
                f"data.path={task.config.data.path} holds other data than the run began with: its "
                f"fingerprint is {prepared.fingerprint}, and was {run.identity.fingerprint}."
            )
        if dict(prepared.assets) != run.assets():
            raise RaytrainError(
                "The same data gave another vocabulary or other assets than the run has. "
                "Task.prepare must give the same result on every machine."
            )
        note.write_text(json.dumps({"attempt": attempt, "folder": str(prepared.folder)}))
    return prepared.folder
