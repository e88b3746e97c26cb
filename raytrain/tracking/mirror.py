"""Copying a run folder into MLflow.

Every call may be repeated after a crash. The run is found again by a tag, and a point carries the
journal's timestamp, so MLflow drops a second copy of it.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from raytrain.runs.attempt import State
from raytrain.runs.checkpoints import WEIGHTS
from raytrain.runs.home import home
from raytrain.runs.journal import METRICS, Tail, metrics_of
from raytrain.runs.run import Run
from raytrain.search.ranking import standing_for
from raytrain.search.record import Search, parent_of, search_of, trials_of
from raytrain.tracking.cursor import Cursor
from raytrain.tracking.store import connect, full_uri, sqlite_file

ID_TAG = "raytrain.id"
STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
BATCH_BYTES = 32_000  # about 1,000 points, MLflow's limit for one request
TRIAL_BYTES = 2_000_000
"""The requests for one trial are given as long as an upload of this size."""


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return "none" if value is None else str(value)


def _search_tags(search: Search) -> dict[str, str]:
    spec, winner = search.spec, standing_for(search.run)
    facts = {
        **{"method": spec.method, "scheduler": spec.scheduler, "objective": spec.objective},
        **{"points": spec.points, "seconds": spec.seconds, "seeds": list(spec.seeds)},
        "winner": None if winner is search.run else winner.name,
    }
    return {f"search.{name}": _text(value) for name, value in facts.items()}


class Mirror:
    """Mirrors one run into one store. Errors are MLflow's own, and left to the caller."""

    def __init__(
        self, run: Run, uri: str | None, on_upload: Callable[[int], object] = lambda size: None
    ) -> None:
        self.run = run
        self.uri = uri
        self.on_upload = on_upload
        self.client = connect(full_uri(uri))
        self._run_id: str | None = None
        self._parent_id: str | None = None
        self._experiment_id = ""
        self._described: tuple[int, str] | None = None
        self._trials: dict[str, Mirror] = {}

    def push(self, *, again: bool = False) -> Cursor:
        """Send all that is new, or `again` everything."""
        with self._lock():
            # The status is read first, so an ended run has no more points to come.
            attempt, state = self.run.latest()
            cursor = Cursor.for_store(self.run, self.uri)
            run_id = self._run_id = self._run_id or self._find_or_create()
            if again or cursor.run_id != run_id:
                cursor = Cursor(cursor.store, run_id)
                cursor.write(self.run)
            if self._described != (attempt.number, state.status):
                self._describe(run_id, state)
                self._described = attempt.number, state.status
            self._send_points(run_id, cursor, state.ended)
            self._push_trials(run_id, again)
            if state.ended and cursor.settled != attempt.number:
                self._conclude(run_id, state)
                cursor.settled = attempt.number
            if cursor.error or state.ended:
                cursor.error = None
                cursor.write(self.run)
            return cursor

    def _lock(self) -> FileLock:
        key = hashlib.sha256(self.run.identity.id.encode()).hexdigest()[:24]
        return FileLock(home() / "locks" / key)

    def _push_trials(self, run_id: str, again: bool) -> None:
        """They come before a search's own end, so a search that is settled lacks none."""
        for run in trials_of(self.run):
            cursor = Cursor.for_store(run, self.uri)
            if again or not (cursor.run_id and cursor.settled == run.attempts()[-1].number):
                if run.name not in self._trials:
                    self._trials[run.name] = Mirror(run, self.uri, self.on_upload)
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

        name = self.run.identity.experiment + (f" ({number})" if number > 1 else "")
        if (found := self.client.get_experiment_by_name(name)) is None:
            file = sqlite_file(full_uri(self.uri))
            location = (file.parent / "artifacts").as_uri() if file else None
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                return self.client.create_experiment(name, location, tags)
            except MlflowException:
                if (found := self.client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":  # it keeps its name, and takes no runs
            return self._experiment(number + 1)
        return str(found.experiment_id)

    def _own_runs(self, experiment: str) -> list[str]:
        query = f"tags.`{ID_TAG}` = '{self.run.identity.id}'"
        return [each.info.run_id for each in self.client.search_runs([experiment], query)]

    def _find_or_create(self) -> str:
        identity = self.run.identity
        self._experiment_id = self._experiment()
        if found := self._own_runs(self._experiment_id):
            known = Cursor.read(self.run).run_id
            return known if known in found else found[0]
        tags = {ID_TAG: identity.id}
        if parent := self._find_parent():
            tags["mlflow.parentRunId"] = parent
        created = self.client.create_run(
            self._experiment_id, _ms(identity.created), tags, self.run.name
        )
        return str(created.info.run_id)

    def _describe(self, run_id: str, state: State) -> None:
        from mlflow.entities import Param, RunTag

        identity = self.run.identity
        settings = {key: _text(value) for key, value in self.run.settings().items()}
        standing = self.run.standing()
        changing = [*identity.resumable, "train.compile"]  # which older runs do not list
        tags = {
            **identity.provenance,
            **{key: settings.pop(key) for key in changing if key in settings},
            **{f"examples.{split}": str(size) for split, size in identity.examples.items()},
            **{f"protocol.{name}": text for name, text in identity.protocol.items()},
            "data.fingerprint": identity.fingerprint,
            "data.synthetic": str(identity.synthetic).lower(),
            "workers": str(state.workers),
            "device": state.device,
            "threads": str(state.threads),
            "best_step": _text(standing and standing.best_step),
            "raytrain.status": state.status,
            "raytrain.reason": _text(state.reason)[:4000],
            "raytrain.path": str(self.run.folder.path),
            **identity.tags,
        }
        if search := search_of(self.run):
            tags |= _search_tags(search)
            searched = {key: str(each) for key, each in search.spec.space.items()}
            settings = {key: _text(value) for key, value in search.spec.fixed.items()} | searched
            tags = {key: value for key, value in tags.items() if key not in settings}
        if identity.synthetic:
            tags["mlflow.note.content"] = "The scores are on synthetic data: the built-in sample."
        self.client.log_batch(
            run_id,
            params=[Param(key, value[:6000]) for key, value in settings.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        if not state.ended:
            self.client.update_run(run_id, status="RUNNING")

    def _send_points(self, run_id: str, cursor: Cursor, ended: bool) -> None:
        from mlflow.entities import Metric

        tail = Tail(self.run.folder, METRICS, cursor.offset)
        while (records := tail.read(BATCH_BYTES)) or tail.offset > cursor.offset:
            points = [
                Metric(key, value, _ms(record["time"]), record["step"])
                for record in records
                for key, value in metrics_of(record).items()
            ]
            self.client.log_batch(run_id, metrics=points)
            sent, cursor.offset = tail.offset - cursor.offset, tail.offset
            cursor.write(self.run)
            if not ended and sent < BATCH_BYTES // 2:
                return  # a store that is slower than a step would always find one more line

    def _conclude(self, run_id: str, state: State) -> None:
        folder = self.run.folder
        self.client.set_terminated(run_id, STATUS[state.status], _ms(state.heartbeat))
        for other in self._own_runs(self._experiment_id):
            if other != run_id:  # from a request that timed out here and went through there
                self.client.delete_run(other)
        if self.run.identity.kind == "search":
            self._upload_reports(run_id)
            return
        self._upload(run_id, folder.local("config.yaml"))
        for name in self.run.code():
            self._upload(run_id, folder.local(f"code/{name}"), str(Path("code", name).parent))
        standing = self.run.standing()
        if state.status != "finished" or not standing or standing.best_step is None:
            return
        if (parent := parent_of(self.run)) and not self._wanted(parent):
            return
        self._upload_reports(run_id)
        for name in (folder / "assets").names():
            self._upload(run_id, folder.local(f"assets/{name}"), "best_checkpoint")
        if (best := self.run.best()) and best.folder.exists(WEIGHTS):
            self._upload(run_id, best.weights, "best_checkpoint")

    def _wanted(self, parent: Run) -> bool:
        """Of a search's many weights, the store gets those that were tested or have won."""
        return (self.run.folder / "reports").exists() or standing_for(parent).name == self.run.name

    def _upload_reports(self, run_id: str) -> None:
        folder = self.run.folder
        reports = (folder / "reports").names()
        for name in reports:
            self._upload(run_id, folder.local(f"reports/{name}"))
        # The tag that log_table sets. log_table itself appends, so it cannot be repeated.
        tables = [{"path": name, "type": "table"} for name in reports if ".table." in name]
        self.client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(tables))

    def _upload(self, run_id: str, file: Path, folder: str | None = None) -> None:
        self.on_upload(file.stat().st_size)
        self.client.log_artifact(run_id, str(file), folder)


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
