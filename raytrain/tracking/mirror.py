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
from raytrain.runs.home import home
from raytrain.runs.journal import METRICS, Tail, metrics_of
from raytrain.runs.run import Run
from raytrain.tracking.cursor import Cursor
from raytrain.tracking.store import connect, full_uri, sqlite_file

ID_TAG = "raytrain.id"
STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
BATCH_BYTES = 32_000  # about 1,000 points, MLflow's limit for one request


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return "none" if value is None else str(value)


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
        self._experiment_id = ""
        self._described: tuple[int, str] | None = None

    def push(self, *, again: bool = False) -> Cursor:
        """Send all that is new, or `again` everything."""
        key = hashlib.sha256(self.run.identity.id.encode()).hexdigest()[:24]
        with FileLock(home() / "locks" / key):
            # The status is read first, so an ended run has no more points to come.
            attempt = self.run.attempts()[-1]
            state = attempt.state()
            cursor = Cursor.for_store(self.run, self.uri)
            run_id = self._run_id = self._run_id or self._find_or_create()
            if again or cursor.run_id != run_id:
                cursor = Cursor(cursor.store, run_id)
                cursor.write(self.run)
            if self._described != (attempt.number, state.status):
                self._describe(run_id, state)
                self._described = attempt.number, state.status
            self._send_points(run_id, cursor)
            if state.ended and cursor.settled != attempt.number:
                self._conclude(run_id, state)
                cursor.settled = attempt.number
            if cursor.error or state.ended:
                cursor.error = None
                cursor.write(self.run)
            return cursor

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
        created = self.client.create_run(
            self._experiment_id, _ms(identity.created), {ID_TAG: identity.id}, self.run.name
        )
        return str(created.info.run_id)

    def _describe(self, run_id: str, state: State) -> None:
        from mlflow.entities import Param, RunTag

        identity = self.run.identity
        settings = {key: _text(value) for key, value in self.run.settings().items()}
        standing = self.run.standing()
        tags = {
            **identity.provenance,
            **{key: settings.pop(key) for key in identity.resumable if key in settings},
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
        if identity.synthetic:
            tags["mlflow.note.content"] = "The scores are on synthetic data: the built-in sample."
        self.client.log_batch(
            run_id,
            params=[Param(key, value[:6000]) for key, value in settings.items()],
            tags=[RunTag(key, value) for key, value in tags.items()],
        )
        if not state.ended:
            self.client.update_run(run_id, status="RUNNING")

    def _send_points(self, run_id: str, cursor: Cursor) -> None:
        from mlflow.entities import Metric

        tail = Tail(self.run.folder, METRICS, cursor.offset)
        while (records := tail.read(BATCH_BYTES)) or tail.offset > cursor.offset:
            points = [
                Metric(key, value, _ms(record["time"]), record["step"])
                for record in records
                for key, value in metrics_of(record).items()
            ]
            self.client.log_batch(run_id, metrics=points)
            cursor.offset = tail.offset
            cursor.write(self.run)

    def _conclude(self, run_id: str, state: State) -> None:
        folder = self.run.folder
        self.client.set_terminated(run_id, STATUS[state.status], _ms(state.heartbeat))
        for other in self._own_runs(self._experiment_id):
            if other != run_id:  # from a request that timed out here and went through there
                self.client.delete_run(other)
        self._upload(run_id, folder.path / "config.yaml")
        standing = self.run.standing()
        if state.status != "finished" or not standing or standing.best_step is None:
            return
        reports = (folder / "reports").names()
        for name in reports:
            self._upload(run_id, folder.path / "reports" / name)
        # The tag that log_table sets. log_table itself appends, so it cannot be repeated.
        tables = [{"path": name, "type": "table"} for name in reports if ".table." in name]
        self.client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(tables))
        for name in (folder / "assets").names():
            self._upload(run_id, folder.path / "assets" / name, "best_checkpoint")
        if (best := self.run.best()) and best.weights.exists():
            self._upload(run_id, best.weights, "best_checkpoint")

    def _upload(self, run_id: str, file: Path, folder: str | None = None) -> None:
        self.on_upload(file.stat().st_size)
        self.client.log_artifact(run_id, str(file), folder)


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
