"""Uploading an ended run's config, code, reports and best model to MLflow."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from raytrain.runs.checkpoints import WEIGHTS, Checkpoint
from raytrain.runs.exports import ModelInfo
from raytrain.runs.run import RunDir
from raytrain.search.ranking import best_run_of
from raytrain.search.record import parent_of
from raytrain.storage import paths
from raytrain.storage.local import TEMPORARY, OutsideError
from raytrain.tracking.client import RunLogger, unsupported
from raytrain.tracking.logged_model import BEST, ModelLogger

TABLES_TAG = "mlflow.loggedArtifacts"
ASSEMBLY_BYTES = 20_000_000
"""Importing torch, to assemble weights, is given as long as an upload of this size."""


def _weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(each.manifest()["files"][WEIGHTS]["bytes"] for each in checkpoint.linked())


@dataclass
class ArtifactUploader:
    run: RunDir
    logger: RunLogger
    renamed: Mapping[str, str]
    on_upload: Callable[[int], object]
    warn: Callable[[str], object]
    _errors: list[Exception] = field(default_factory=list)

    def upload(self, finished: bool) -> None:
        """Every file is tried. Raises the store's first error, so that `sync` tries again."""
        if self.run.identity.kind == "search":
            self._reports()
        else:
            self._file("config.yaml")
            with self._isolated():
                for name in (self.run.folder / "code").files():
                    if name.endswith(".py"):
                        self._file(f"code/{name}", str(Path("code", name).parent))
            if finished and self._wanted():
                self._reports()
                self._model()
        if self._errors:
            raise self._errors[0]

    def _wanted(self) -> bool:
        """Of a search's many weights, the store gets those that were tested or have won."""
        progress, parent = self.run.run_progress(), parent_of(self.run)
        if not progress or progress.best_step is None:
            return False
        tested = self.run.folder.exists("reports")
        return not parent or tested or best_run_of(parent).name == self.run.name

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        try:
            yield
        except OutsideError as error:
            self.warn(str(error))
        except Exception as error:  # noqa: BLE001 (raised after the other files have gone)
            self._errors.append(error)

    def _reports(self) -> None:
        with self._isolated():
            reports = (self.run.folder / "reports").names()
            for name in reports:
                self._file(f"reports/{name}")
            # The tag that log_table sets. log_table itself appends, so it cannot be repeated:
            # https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/tracking/client.py
            tables = [{"path": name, "type": "table"} for name in reports if ".table." in name]
            self.logger.client.set_tag(self.logger.run_id, TABLES_TAG, json.dumps(tables))

    def _model(self) -> None:
        """Weights that cannot be a logged model, such as an earlier release's, are plain files."""
        best = None
        with self._isolated():
            if (found := self.run.best()) and found.folder.exists(WEIGHTS) and self._fits(found):
                best = found
        if best:
            errors = len(self._errors)
            with self._isolated():
                if self._log_model(best):
                    return
            if len(self._errors) > errors:
                return
            with self._isolated(), self._weights(best) as file:
                self._send(file, BEST)
        with self._isolated():
            for name in (self.run.folder / "assets").names():
                self._file(f"assets/{name}", BEST)

    def _log_model(self, best: Checkpoint) -> bool:
        if (info := ModelInfo.read(self.run.attempts()[-1])) is None:
            return False
        try:
            logger = ModelLogger(self.run, best, info, self.logger, self.renamed, self.on_upload)
            logger.log(partial(self._weights, best))
        except Exception as error:
            if not unsupported(error):
                raise
            self.warn(f"This MLflow has no logged models, so {BEST}/ holds only the weights.")
            return False
        return True

    def _fits(self, best: Checkpoint) -> bool:
        best.folder.place(WEIGHTS)  # which refuses a link before a model is begun
        if best.shards() and _weight_bytes(best) > psutil.virtual_memory().available / 2:
            self.warn("MLflow gets no weights: the whole model does not fit this machine's memory.")
            return False
        return True

    @contextmanager
    def _weights(self, best: Checkpoint) -> Iterator[Path]:
        """MLflow gets one plain file, whatever the run's checkpoints share."""
        if best.self_contained():
            yield best.weights
            return
        self.on_upload(ASSEMBLY_BYTES + sum(e.folder.size() for e in (best, *best.linked())))
        paths.cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=paths.cache()) as scratch:
            yield best.assemble(Path(scratch))

    def _file(self, name: str, folder: str | None = None) -> None:
        with self._isolated():
            self._send(self.run.folder.local(name), folder)

    def _send(self, file: Path, folder: str | None) -> None:
        self.on_upload(file.stat().st_size)
        self.logger.client.log_artifact(self.logger.run_id, str(file), folder)
