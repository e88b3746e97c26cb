"""Removing a run's artifacts and logged models from MLflow, except what a registered model uses."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from raytrain.errors import RaytrainError, UsageError
from raytrain.runs import home
from raytrain.runs.clean import Removal
from raytrain.runs.run import RunDir
from raytrain.storage.local import Folder
from raytrain.tracking.client import (
    RetryingClient,
    local_folder,
    pages,
    repository,
    unsupported,
)
from raytrain.tracking.cursor import Cursor, own_uri
from raytrain.tracking.logged_model import models_of
from raytrain.tracking.mirror import known_run
from raytrain.tracking.store import brief, connect, full_uri, label, redact, trusted

Registered = dict[str, str]
"""By each address of a registered model's files: its name and version."""


def _normal(uri: str) -> str:
    folder = local_folder(uri)
    return f"{os.path.realpath(folder) if folder else uri.rstrip('/')}/"


def _registered(uri: str) -> Registered:
    """All versions are read, since one need not name the run whose files it uses."""
    from mlflow import MlflowClient

    found: Registered = {}
    for registry in {uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri}:
        client = RetryingClient(MlflowClient(uri, registry))
        for each in pages(client.search_model_versions):
            places = [each.source, each.model_id and f"models:/{each.model_id}"]
            if each.source.startswith("models:/"):  # perhaps a copy of a version that is gone
                places.append(client.get_model_version_download_uri(each.name, each.version))
            name = f"version {each.version} of {each.name}"
            found |= dict.fromkeys(map(_normal, filter(None, places)), name)
    return found


@dataclass(frozen=True)
class _Files:
    """A run's artifacts, or one of its models."""

    uri: str
    aliases: tuple[str, ...]
    model_id: str | None = None

    def user(self, registered: Registered) -> str | None:
        own = tuple(map(_normal, (self.uri, *self.aliases)))
        for place, name in registered.items():
            if place.startswith(own) or own[0].startswith(place):
                return name
        return None


def _size(artifacts: Any, path: str | None = None) -> int:
    listed = artifacts.list_artifacts(path)
    return sum(_size(artifacts, e.path) if e.is_dir else e.file_size or 0 for e in listed)


class ArtifactCleaner:
    """Lists what `clean --artifacts` removes. A run's metrics, parameters and tags stay."""

    def __init__(self, on_kept: Callable[[str], object]) -> None:
        self.on_kept = on_kept
        self._registered: dict[tuple[str, bool], Registered] = {}
        self._counted: set[tuple[int, int]] = set()

    def _user(self, uri: str, files: _Files, *, removing: bool) -> str | None:
        """The registry is read for the list, and once more after the user has agreed to it."""
        if (uri, removing) not in self._registered:
            self._registered[uri, removing] = _registered(uri)
        return files.user(self._registered[uri, removing])

    def _bytes(self, client: Any, files: _Files) -> int:
        """A file with several hard links counts once."""
        if (folder := local_folder(files.uri)) is None:
            return _size(repository(client, files.uri))
        found = (path.lstat() for path in folder.rglob("*") if path.is_file())
        sizes = {(each.st_dev, each.st_ino): each.st_size for each in found}
        total = sum(size for file, size in sizes.items() if file not in self._counted)
        self._counted |= sizes.keys()
        return total

    @staticmethod
    @contextmanager
    def _explained(run: RunDir, uri: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and requests'
            raise RaytrainError(
                f"MLflow at {redact(uri)} did not give up the artifacts of {run.name}: "
                f"{brief(error)}. The run's folder is kept."
            ) from error

    def of_run(self, run: RunDir) -> list[Removal]:
        """These must be removed before the run's folder, which alone says where they are."""
        if not Cursor.read(run).run_id:
            return []
        if not trusted(store := own_uri(run)):
            raise UsageError(
                f"The folder of {run.name} names a store that you have never set. To remove "
                f"artifacts there, set MLFLOW_TRACKING_URI to {label(store)}."
            )
        with self._explained(run, uri := full_uri(store)):
            client = RetryingClient(connect(uri))
            if (found := known_run(client, run, store)) is None:
                return []
            if original := _original(run, found):
                self.on_kept(f"MLflow's artifacts of {run.name}: they are those of {original}.")
                return []
            return list(self._removals(run, uri, client, found))

    def _removals(self, run: RunDir, uri: str, client: Any, found: Any) -> Iterator[Removal]:
        last, in_run = run.require_ended(), f"runs:/{found.info.run_id}"

        def remove(files: _Files) -> bool:
            with self._explained(run, uri):
                if last.next().folder.exists() or self._user(uri, files, removing=True):
                    return False
                repository(client, files.uri).delete_artifacts()
                if files.model_id:
                    client.delete_logged_model(files.model_id)
            return True

        models = [
            _Files(e.artifact_location, (f"models:/{e.model_id}", f"{in_run}/{e.name}"), e.model_id)
            for e in _models(client, found)
        ]
        whole = _Files(found.info.artifact_uri, (in_run,))
        for files in (*models, whole):
            kind = "model" if files.model_id else "artifacts"
            if user := self._user(uri, files, removing=False):
                self._bytes(client, files)  # so that links to its files count as nothing
                self.on_kept(f"the {kind} of {run.name} at {redact(files.uri)}: {user} uses it.")
            elif (size := self._bytes(client, files)) or files.model_id or _has_files(files):
                place = str(local_folder(files.uri) or redact(files.uri))
                yield Removal(kind, run.folder, size, partial(remove, files), place)


def _has_files(files: _Files) -> bool:
    return bool((folder := local_folder(files.uri)) and Folder(folder).names())


def _models(client: Any, found: Any) -> list[Any]:
    try:
        return models_of(client, found)
    except Exception as error:
        if not unsupported(error):
            raise
    return []


def _original(run: RunDir, found: Any) -> str | None:
    """A copy of a run's folder names the same MLflow run. Return the folder that was sent."""
    path = found.data.tags.get("raytrain.path", "")
    if path == str(run.folder.path):
        return None
    with suppress(RaytrainError, OSError):
        other = home.find(path)
        same = os.path.realpath(other.folder.path) == os.path.realpath(run.folder.path)
        if not same and other.identity.id == run.identity.id:
            return str(other.folder.path)
    return None
