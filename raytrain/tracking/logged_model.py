"""Logging a finished run's best weights as an MLflow model, with its scores.

The model has the weights and assets at its root, and the run's `best_checkpoint/` must have them
too, without a second copy. On a disk, those are hard links. Elsewhere the model is named after that
folder, since MLflow looks for `runs:/RUN/NAME/FILE` in the run's newest model of that name too. It
does so only in its global store, and else fails, which is why the name is avoided where it can be:
https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/artifact/runs_artifact_repo.py
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.runs.checkpoints import WEIGHTS, Checkpoint
from raytrain.runs.exports import IN_EXPORT, ModelInfo, model_files
from raytrain.runs.journal import FINAL
from raytrain.runs.run import RunDir
from raytrain.runs.summary import summarise
from raytrain.settings import project
from raytrain.storage import paths
from raytrain.storage.local import TEMPORARY, write_files
from raytrain.tracking import bundle, description, pyfunc, zipped_loader
from raytrain.tracking.client import RunLogger, local_folder, pages, repository
from raytrain.tracking.dataset import dataset_of

BEST = "best_checkpoint"
DIGEST_TAG = "raytrain.digest"
GIT = "mlflow.source.git."
LOADER = "raytrain_zipped"
OWN_NAMES = {
    *("MLmodel", "code", "data", "conda.yaml", "python_env.yaml", "requirements.txt", WEIGHTS),
    *("constraints.txt", "input_example.json", "serving_input_example.json"),
}
"""An asset of such a name cannot lie at the model's root."""
IMPORT_BYTES = 10_000_000
"""Importing MLflow's code for models is given as long as an upload of this size."""


def models_of(client: Any, found: Any) -> list[Any]:
    """Return the logged models of an MLflow run, newest first."""
    query = f"source_run_id = '{found.info.run_id}'"
    models = pages(client.search_logged_models, [found.info.experiment_id], query)
    own = (each for each in models if each.source_run_id == found.info.run_id)
    return sorted(own, key=lambda each: -each.creation_timestamp)


def link_output(client: Any, run_id: str, model_id: str, step: int) -> None:
    """Show the model on a run's page. MLflow would list it again for each call."""
    from mlflow.entities import LoggedModelOutput

    outputs = client.get_run(run_id).outputs
    if model_id not in [each.model_id for each in (outputs and outputs.model_outputs) or ()]:
        client.log_outputs(run_id, [LoggedModelOutput(model_id, step)])


def _hard_link(source: Path, target: Path) -> bool:
    with suppress(OSError):  # some file systems have none
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        target.hardlink_to(source)
        return True
    return False


@dataclass
class ModelLogger:
    run: RunDir
    best: Checkpoint
    info: ModelInfo
    logger: RunLogger
    renamed: Mapping[str, str]
    on_upload: Callable[[int], object]

    def __post_init__(self) -> None:
        self.client, self.summary = self.logger.client, summarise(self.run)
        self.assets, self.code = self.run.assets(), project.portable(self.run.code())
        self.at_root = sorted(self.assets.keys() - OWN_NAMES)
        self.steps = self.summary["averaged_steps"] or [self.summary["best_step"]]

    def log(self, weights: Callable[[], AbstractContextManager[Path]]) -> None:
        """`weights` gives the file, if it is needed. A repeated call completes what is missing."""
        found = self.client.get_run(self.logger.run_id)
        models = [each for each in models_of(self.client, found) if DIGEST_TAG in each.tags]
        digest = self._digest()
        if not models or models[0].tags[DIGEST_TAG] != digest:
            models.insert(0, self._create(found, digest))
        model, *earlier = models
        if not self._complete(model):
            self._send_files(model)
            if not self._share_weights(model, earlier):
                with weights() as file:
                    self.on_upload(file.stat().st_size)
                    self.client.log_model_artifact(model.model_id, str(file))
            if description.TAG not in model.tags:
                text = description.of_model(model.model_id, self.info.unservable)
                self.client.set_logged_model_tags(model.model_id, {description.TAG: text})
            self.client.finalize_logged_model(model.model_id, "READY")
        self._send_scores(model)
        link_output(self.client, self.logger.run_id, model.model_id, self.steps[-1])
        self._replace_folder(found, model, weights)
        for each in earlier:
            if each.status == "PENDING":  # an upload that was cut short, of weights that are gone
                self.client.finalize_logged_model(each.model_id, "FAILED")

    def _scores(self) -> dict[str, int]:
        """Return the step at which the run has each score of these weights."""
        validated = ("val/",) if len(self.steps) == 1 else ()
        return {
            name: self.summary["steps" if name.startswith(FINAL) else "best_step"]
            for name in self.summary["metrics"]
            if name.startswith((*validated, *FINAL))
        }

    def _digest(self) -> str:
        """Of the weights, and after a dash of all else that makes another model."""
        weights = [e.manifest()["files"][WEIGHTS] for e in (self.best, *self.best.linked())]
        scores = {name: self.summary["metrics"][name] for name in self._scores()}
        rest = [self.summary["steps"], scores, self.run.code_digests()]
        texts = (json.dumps(each, sort_keys=True).encode() for each in (weights, rest))
        return "-".join(hashlib.sha256(text).hexdigest()[:16] for text in texts)

    def _create(self, found: Any, digest: str) -> Any:
        tags = {DIGEST_TAG: digest, "mlflow.source.name": "raytrain"}
        tags |= {k: x for k, x in found.data.tags.items() if k.startswith(("mlflow.user", GIT))}
        params = {
            **found.data.params,
            **{key: found.data.tags[key] for key in found.data.params if key in found.data.tags},
            "checkpoint.steps": ",".join(map(str, self.steps)),
        }
        experiment, task = found.info.experiment_id, self.run.identity.task
        name = "model" if local_folder(found.info.artifact_uri) else BEST
        return self.client.create_logged_model(
            experiment, name, found.info.run_id, tags, params, task
        )

    def _complete(self, model: Any) -> bool:
        if model.status != "READY":
            return False
        listed = self.client.list_logged_model_artifacts(model.model_id)
        return {WEIGHTS, "data"} <= {each.path for each in listed}

    def _send_files(self, model: Any) -> None:
        """Send all but the weights, which need no copy in a scratch folder."""
        self.on_upload(IMPORT_BYTES)
        paths.cache().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY, dir=paths.cache()) as scratch:
            info, root = self.info, Path(scratch, "root")
            files = model_files(
                info.task_class, info.settings, self.steps, self.assets, self.code, self.at_root
            )
            if info.unservable:
                write_files(root / IN_EXPORT, files)
            else:
                write_files(data := Path(scratch, Path(IN_EXPORT).name), files)
                self._save_pyfunc(model, root, data)
            write_files(root, {name: self.assets[name] for name in self.at_root})
            for file in filter(Path.is_file, root.rglob("*")):  # singly, for a rate limit's sake
                self.on_upload(file.stat().st_size)
                inner = "/".join(file.parent.relative_to(root).parts) or None
                self.client.log_model_artifact(model.model_id, str(file), inner)

    def _save_pyfunc(self, model: Any, root: Path, data: Path) -> None:
        from mlflow.models import Model

        info, place = self.info, model.artifact_location
        loader = shutil.copyfile(zipped_loader.__file__, data.with_name(f"{LOADER}.py"))
        pins = bundle.recorded_requirements(self.run.identity.provenance, self.code, info.requires)
        interface = pyfunc.Interface(info.takes, info.gives, info.example)
        named = Model(artifact_path=place, run_id=self.logger.run_id, model_id=model.model_id)
        pyfunc.save(root, self.run, self.steps, data, LOADER, [loader], interface, pins, named)
        bundle.archive(info.task_class, root / zipped_loader.ARCHIVE)
        saved = Model.load(root)
        saved.model_size_bytes = None  # it was counted without the weights
        saved.save(root / "MLmodel")

    def _share_weights(self, model: Any, earlier: list[Any]) -> bool:
        """A longer run may have found no better weights. On a disk they are then not copied."""
        weights = model.tags[DIGEST_TAG].partition("-")[0]
        for each in earlier:
            source, target = (local_folder(one.artifact_location) for one in (each, model))
            same = each.status == "READY" and each.tags[DIGEST_TAG].startswith(weights)
            if same and source and target and _hard_link(source / WEIGHTS, target / WEIGHTS):
                return True
        return False

    def _send_scores(self, model: Any) -> None:
        """A model's metric is a point of its run too. As a copy of one, it adds none there."""
        known = {each.key for each in model.metrics or ()}
        self.logger.log("metrics", list(self._points(model.model_id, known)))

    def _points(self, model_id: str, known: set[str]) -> Iterator[Any]:
        from mlflow.entities import Metric

        dataset = dataset_of(self.run)
        for name, step in self._scores().items():
            if (key := self.renamed.get(name, name)) not in known:
                history = self.client.get_metric_history(self.logger.run_id, key)
                if points := [each for each in history if each.step == step]:
                    point = max(points, key=lambda each: each.timestamp)
                    yield Metric(
                        *(key, point.value, point.timestamp, step, model_id),
                        *(dataset.name, dataset.digest),
                    )

    def _replace_folder(
        self, found: Any, model: Any, weights: Callable[[], AbstractContextManager[Path]]
    ) -> None:
        """Link the run's own files to the model's, or remove earlier ones that would hide them."""
        own, root = local_folder(found.info.artifact_uri), local_folder(model.artifact_location)
        if own and root:
            for name in (WEIGHTS, *self.assets):
                inner = name if name in (WEIGHTS, *self.at_root) else f"{IN_EXPORT}/assets/{name}"
                if not _hard_link(root / inner, own / BEST / name):
                    shutil.copyfile(root / inner, own / BEST / name)
            return
        artifacts = repository(self.client, found.info.artifact_uri)
        if artifacts.list_artifacts(BEST):
            try:
                artifacts.delete_artifacts(BEST)
            except Exception:  # noqa: BLE001 (a store may let its users write and not delete)
                with weights() as file:
                    self.on_upload(file.stat().st_size)
                    artifacts.log_artifact(str(file), BEST)
