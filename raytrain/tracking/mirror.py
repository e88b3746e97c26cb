"""Mirroring a run folder into MLflow.

Every call may be repeated after a crash. The run is found again by a tag, and a point carries the
journal's timestamp, so MLflow drops a second copy of it. That, and what MLflow refuses here (a
changed parameter, a deleted run's status, a deleted experiment's name), is in
https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/tracking/sqlalchemy_store.py
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from filelock import FileLock

from raytrain.errors import RaytrainError
from raytrain.runs.attempt import AttemptStatus
from raytrain.runs.exports import ModelInfo
from raytrain.runs.run import RunDir, derivation
from raytrain.search.ranking import best_run_of
from raytrain.search.record import parent_of, trials_of
from raytrain.storage.paths import home
from raytrain.tracking import description
from raytrain.tracking.artifacts import ArtifactUploader
from raytrain.tracking.client import (
    REFUSED,
    TRANSIENT,
    RetryingClient,
    RunLogger,
    legal_name,
    legal_text,
    unsupported,
)
from raytrain.tracking.cursor import Cursor
from raytrain.tracking.curves import MetricSender, milliseconds
from raytrain.tracking.dataset import log_dataset
from raytrain.tracking.labels import params_and_tags
from raytrain.tracking.logged_model import DIGEST_TAG, link_output, models_of
from raytrain.tracking.relocation import BESIDE, KIND
from raytrain.tracking.store import brief, connect, full_uri, sqlite_file

ID_TAG = "raytrain.id"
STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
TRIAL_BYTES = 2_000_000
"""The requests for one trial are given as long as an upload of this size."""


def experiment_name(name: str, uri: str | None) -> str:
    """Databricks takes only a path in its workspace, as `set_experiment` documents:
    https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/tracking/fluent.py"""
    databricks = (uri or "").partition(":")[0] == "databricks"
    return f"/Shared/{name.replace('/', '-')}" if databricks and name[0] != "/" else name


def known_run(client: Any, run: RunDir, uri: str | None) -> Any:
    """Return the MLflow run that the folder names, if the store has it as this run's."""
    from mlflow.exceptions import MlflowException

    if not (run_id := Cursor.for_store(run, uri).run_id):
        return None
    try:
        found = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return found if found.data.tags.get(ID_TAG) == run.identity.id else None


class Mirror:
    """Mirrors one run into one store. Errors are MLflow's own, and left to the caller."""

    def __init__(
        self,
        run: RunDir,
        uri: str | None,
        on_upload: Callable[[int], object] = lambda size: None,
        on_warning: Callable[[str], object] = lambda text: None,
    ) -> None:
        self.run = run
        self.uri = uri
        self.on_upload, self.on_warning = on_upload, on_warning
        self.client = RetryingClient(connect(full_uri(uri)))
        self._parent_id: str | None = None
        self._experiment_id = ""
        self._created = False
        self._sender: MetricSender | None = None
        self._described: tuple[int, str] | None = None
        self._trials: dict[str, Mirror] = {}
        self._warned: set[str] = set()

    def push(self, *, again: bool = False, status_first: bool = False) -> Cursor:
        """Send all that is new, or `again` all that the store lacks.

        `status_first` is for a caller that may not stay until the end.
        """
        from mlflow.exceptions import MlflowException

        key = hashlib.sha256(self.run.identity.id.encode()).hexdigest()[:24]
        with FileLock(home() / "locks" / key):
            try:
                return self._push(again, status_first)
            except MlflowException:
                if not self._was_deleted():
                    raise
            self._sender = self._described = None
            return self._push(again, status_first)

    def _was_deleted(self) -> bool:
        with suppress(Exception):  # the first error is the one to report
            return self._sender is not None and self._sender.logger.deleted()
        return False

    def _push(self, again: bool, status_first: bool) -> Cursor:
        # The status is read first, so an ended run has no more points to come.
        attempt, state = self.run.latest()
        cursor = Cursor.for_store(self.run, self.uri)
        if not self._sender:
            logger = RunLogger(self.client, self._find_or_create(), self._refused)
            self._sender = MetricSender(self.run, logger)
        sender, run_id = self._sender, self._sender.logger.run_id
        # Interrupted while sending again, the store has no less than the stored cursor says.
        repeating = again and cursor.run_id == run_id
        if again or cursor.run_id != run_id:
            cursor = Cursor(cursor.store, run_id, compare=not self._created, renamed=cursor.renamed)
        self._created = False

        def save() -> None:
            if not repeating:
                cursor.write(self.run)

        if not cursor.offset:
            save()
        if status_first and state.ended:
            self._end(run_id, state)
        if self._described != (attempt.number, state.status):
            self._describe(sender.logger, state)
            self._described = attempt.number, state.status
        known = set(cursor.renamed)
        sender.send(cursor, state.ended, save)
        for name in cursor.renamed.keys() - known if not self.run.identity.parent else ():
            legal = cursor.renamed[name]
            self._warn(name, f"MLflow refuses the name {name}, and has it as {legal}.")
        self._push_trials(run_id, again)
        if state.ended and cursor.settled != attempt.number:
            self._conclude(sender, state, cursor)
            cursor.settled = attempt.number
        if cursor.error or state.ended:
            cursor.error = None
            cursor.write(self.run)
        return cursor

    def _warn(self, about: str, text: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            self.on_warning(text)

    def _refused(self, key: str, error: Exception) -> None:
        text = f"MLflow refused {key} of {self.run.name} ({brief(error)}). It has the rest."
        self._warn(key, text)

    def _push_trials(self, run_id: str, again: bool) -> None:
        """They come before a search's own end, so a search that is fully sent lacks none."""
        for run in trials_of(self.run):
            cursor = Cursor.for_store(run, self.uri)
            if again or not (cursor.run_id and cursor.settled == run.attempts()[-1].number):
                if run.name not in self._trials:
                    self._trials[run.name] = Mirror(run, self.uri, self.on_upload, self.on_warning)
                self._trials[run.name]._parent_id = run_id
                self.on_upload(TRIAL_BYTES)
                self._trials[run.name].push(again=again)

    def _find_parent(self) -> str | None:
        """A trial that is sent by itself needs its search in the store too."""
        if not self._parent_id and (parent := parent_of(self.run)):
            self._parent_id = Mirror(parent, self.uri)._find_or_create()
        return self._parent_id

    def _experiment(self, number: int = 1) -> str:
        from mlflow.exceptions import MlflowException

        name = experiment_name(self.run.identity.experiment, self.uri)
        name += f" ({number})" if number > 1 else ""
        if (found := self.client.get_experiment_by_name(name)) is None:
            file = sqlite_file(full_uri(self.uri))
            location = (file.parent / "artifacts").as_uri() if file else None
            tags = KIND | (BESIDE if file else {})
            try:
                return str(self.client.create_experiment(name, location, tags))
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":  # it keeps its name, and takes no runs
            return self._experiment(number + 1)
        return str(found.experiment_id)

    def _own_runs(self, experiment: str) -> list[str]:
        query = f"tags.`{ID_TAG}` = '{self.run.identity.id}'"
        return [each.info.run_id for each in self.client.search_runs([experiment], query)]

    def _end_deleted(self, deleted: Any) -> None:
        """A deleted run takes no status, and would come back from the bin as running."""
        from mlflow.exceptions import MlflowException

        if deleted.info.status == "RUNNING":
            run_id = deleted.info.run_id
            with suppress(MlflowException):  # some stores restore none of a deleted experiment
                self.client.restore_run(run_id)
                self.client.set_terminated(run_id, "KILLED")
                self.client.delete_run(run_id)
            text = "was deleted in MLflow while it ran. Its record continues in a new MLflow run."
            self._warn(run_id, f"{self.run.name} {text}")

    def _find_or_create(self) -> str:
        identity = self.run.identity
        if known := known_run(self.client, self.run, self.uri):
            if known.info.lifecycle_stage == "active":
                self._experiment_id = known.info.experiment_id
                return str(known.info.run_id)
            self._end_deleted(known)
        self._experiment_id = self._experiment()
        if found := self._own_runs(self._experiment_id):
            return found[0]
        tags = {ID_TAG: identity.id}
        if parent := self._find_parent():
            tags["mlflow.parentRunId"] = parent
        created = self.client.create_run(
            self._experiment_id, milliseconds(identity.created), tags, self.run.name
        )
        self._created = True
        return str(created.info.run_id)

    def _describe(self, logger: RunLogger, state: AttemptStatus) -> None:
        from mlflow.entities import Param, RunTag
        from mlflow.exceptions import MlflowException

        found = self.client.get_run(logger.run_id)
        params, tags = params_and_tags(self.run, state, found.data)
        stored = found.data.tags.get(description.TAG) or tags.pop(description.TAG, "")
        text = description.description(self.run, state, stored)
        if text == legal_text(text):  # a user's long text must not be cut
            tags[description.TAG] = text
        for kind, entry, values in (("params", Param, params), ("tags", RunTag, tags)):
            renamed: dict[str, str] = {}
            legal = {legal_name(k, renamed, values): legal_text(v) for k, v in values.items()}
            logger.log(kind, [entry(*pair) for pair in legal.items()])
        try:
            log_dataset(self.client, found, self.run)
        except MlflowException as error:
            refused = error.error_code in REFUSED and not TRANSIENT.search(str(error))
            if not (refused or unsupported(error)) or logger.deleted():
                raise
            self._refused("the data set", error)
        if not state.ended:
            self.client.update_run(logger.run_id, status="RUNNING")
        self._tag_source()

    def _tag_source(self) -> None:
        """The run that this is a rerun or a fork of names it too, if this store has that run."""
        from mlflow.exceptions import MlflowException

        if not (source := self.run.identity.source):
            return
        with suppress(MlflowException, RaytrainError, OSError, ValueError):  # it may be gone
            parent = RunDir(self.run.folder.path.with_name(source["run"]))
            found = parent.identity.id == source["id"] and known_run(self.client, parent, self.uri)
            if found:
                key = legal_name(f"raytrain.derived.{self.run.name}", {}, ())
                self.client.set_tag(found.info.run_id, key, derivation(source["step"]))

    def _end(self, run_id: str, state: AttemptStatus) -> None:
        """MLflow has no status for a pruned trial, and shows KILLED with a failure's red sign."""
        status = "finished" if description.pruned(self.run, state) else state.status
        self.client.set_terminated(run_id, STATUS[status], milliseconds(state.heartbeat))

    def _conclude(self, sender: MetricSender, state: AttemptStatus, cursor: Cursor) -> None:
        run_id, progress = sender.logger.run_id, self.run.run_progress()
        if state.status == "finished" and progress:
            sender.conclude(cursor, progress.step)
        self._end(run_id, state)
        for other in self._own_runs(self._experiment_id):
            if other != run_id:  # from a request that timed out here and went through there
                self.client.delete_run(other)
        uploader = ArtifactUploader(
            self.run, sender.logger, cursor.renamed, self.on_upload, self.on_warning
        )
        uploader.upload(state.status == "finished")
        if (winner := best_run_of(self.run)) is not self.run:
            self._link_model(run_id, winner)

    def _link_model(self, run_id: str, winner: RunDir) -> None:
        """A search's model is its winner's."""
        from mlflow.exceptions import MlflowException

        def models() -> list[Any]:
            found = known_run(self.client, winner, self.uri)
            logged = models_of(self.client, found) if found else []
            return [each for each in logged if DIGEST_TAG in each.tags and each.status == "READY"]

        progress = winner.run_progress()
        if not progress or not ModelInfo.read(winner.attempts()[-1]):
            return
        try:
            if not (logged := models()):  # without a test split, it ended before it had won
                Mirror(winner, self.uri, self.on_upload, self.on_warning).push(again=True)
                logged = models()
            for model in logged[:1]:
                link_output(self.client, run_id, model.model_id, progress.best_step or 0)
        except MlflowException as error:
            if not unsupported(error):
                raise
