"""Writing a run's model as a self-contained MLflow model, and registering it."""

import gc
import json
import math
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from raytrain.data.records import fields_of
from raytrain.data.writing import NOTES
from raytrain.errors import RaytrainError, UsageError, listing, quote
from raytrain.inference.model import Changes, SavedModel
from raytrain.inference.predict import InferenceModel
from raytrain.inference.replacing import replacing, scratch_in
from raytrain.runs.exports import IN_EXPORT, is_export
from raytrain.runs.run import RunDir
from raytrain.search.ranking import best_run_of
from raytrain.storage.local import Folder
from raytrain.system import optional
from raytrain.task import Field
from raytrain.tracking import bundle, clean_room, pyfunc, sync
from raytrain.tracking.client import RetryingClient
from raytrain.tracking.logged_model import BEST
from raytrain.tracking.pyfunc import TYPES as TYPES  # a released name
from raytrain.tracking.store import brief, connect, full_uri, redact

ENTRIES = "entries.json"
"""Lists what the export wrote, since its folder may hold a user's own files too."""


class _Probe(NamedTuple):
    example: dict[str, Any]
    answer: Any
    """None if it differs from call to call."""
    takes: Sequence[Field]
    gives: Sequence[Field]
    pins: list[str]


def _probe(saved: SavedModel) -> _Probe:
    """Answer the task's example here, which shows what the model takes, gives and imports."""
    model = InferenceModel(saved)
    if not model.predictor.takes:
        raise UsageError("The task cannot be exported: its predictor does not say what it `takes`.")
    example = dict(model.predictor.example())
    [answer] = model.answer([model.request(example)])
    if "error" in answer:
        raise RaytrainError(
            f"The model does not answer its task's example: {answer['error']}\n"
            "Give the task an `example` that returns one real input."
        )
    fields = {each.name: each for each in (*model.predictor.gives, *NOTES)}
    found = [each for each in fields_of([answer]) if each.name not in fields]
    gives = [each._replace(required=False) for each in (*found, *fields.values())]
    pins = bundle.requirements(model.task, model.predictor.requires)
    deterministic = list(model.answer([model.request(example)])) == [answer]
    expected = json.loads(json.dumps(answer, default=str)) if deterministic else None
    return _Probe(example, expected, model.predictor.takes, gives, pins)


def _alike(one: Any, other: Any) -> bool:
    """Up to the rounding of half precision."""
    if isinstance(one, dict) and isinstance(other, dict):
        return _alike(sorted(one.items()), sorted(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_alike, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return repr(one) == repr(other) or math.isclose(one, other, rel_tol=0.01, abs_tol=1e-4)
    return bool(one == other)


def _verify(export: Path, probe: _Probe, workdir: Path) -> None:
    gc.collect()
    torch.cuda.empty_cache()  # the GPU may have no room for a second copy of the model
    answer, error, lacking = clean_room.ask(export, IN_EXPORT, probe.example, workdir)
    if not error and probe.answer and not _alike(answer, probe.answer):
        error = f"It answers {quote(answer)} there, and {quote(probe.answer)} here."
    if error:
        asked = f"\nIt asked for:{listing(list(dict.fromkeys(lacking)), 5)}" if lacking else ""
        raise UsageError(
            f"The export would not work on another machine, and is not written.\n{error}{asked}\n"
            "An export has the task with the modules that it imports, its assets and facts, and "
            "installed packages. It has no hub, no network, and only the files that the task's "
            'class declares, as in files = ["labels.json"]. A run takes a new declaration when '
            "it trains on with `raytrain resume RUN task=FILE`."
        )


def _move_in(new: Path, target: Path, scratch: Path) -> None:
    """Entry by entry, which spares a user's own files, a mount point and the current folder."""
    entries = [*new.glob("code/*"), *new.glob("data/*"), *filter(Path.is_file, new.iterdir())]
    names = [entry.relative_to(new).as_posix() for entry in entries]
    (new / IN_EXPORT / ENTRIES).write_text(json.dumps(sorted(names)))
    for number, entry in enumerate(sorted(entries, key=lambda each: each.name == "MLmodel")):
        name = entry.relative_to(new)
        place = Folder(target).place(str(name.parent)) / name.name
        place.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(place):
            place.rename(scratch / f"old-{number}")
        entry.rename(place)


def export(
    run: RunDir, target: Path, changes: Changes = None, checkpoint: str | int = "best"
) -> None:
    """Write the model into a new or empty folder, or over an earlier export."""
    optional.require("mlflow", "An export")
    run = best_run_of(run)
    saved = SavedModel.of(run, changes, checkpoint)
    with replacing(target, is_export, _move_in) as scratch:
        saved.write(folder := scratch / Path(IN_EXPORT).name)
        probe = _probe(saved)
        loader = "raytrain.engine.served"  # the same in every release: see moved.py
        code = bundle.stage(saved.task, scratch / "code")
        interface = pyfunc.Interface(probe.takes, probe.gives, probe.example)
        pyfunc.save(
            scratch / "export", run, saved.steps, folder, loader, code, interface, probe.pins
        )
        _verify(scratch / "export", probe, scratch / "room")


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w([\w .+=-]{0,248}\w)?", name):
        raise UsageError(
            f"--register {quote(name)}: use at most 250 letters, digits, spaces and . _ + = -, "
            "with a letter or digit at each end."
        )


def register(run: RunDir, folder: Path, name: str) -> str:
    """Log an export under the run, in the run's store, as the next version. Returns its URI."""
    run = best_run_of(run)
    uri = full_uri(sync.trusted_target(run))
    try:
        run_id = sync.sync(run, again=False).run_id
        return _new_version(RetryingClient(connect(uri)), run_id, folder, name)
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of requests
        raise RaytrainError(
            f"MLflow at {redact(uri)} did not register {name}: {brief(error)}. "
            f"The export is in {folder}."
        ) from error


def _copy_own_entries(export: Folder, target: Path) -> None:
    for entry in export.read_json(f"{IN_EXPORT}/{ENTRIES}"):
        inner = [f"{entry}/{name}" for name in (export / entry).files()]
        for name in (each for each in inner or [entry] if "__pycache__" not in each):
            source = export.local(name)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target / name)


def _new_version(client: Any, run_id: str | None, folder: Path, name: str) -> str:
    from mlflow.exceptions import MlflowException

    experiment = client.get_run(run_id).info.experiment_id
    own_name = re.sub(r"\W", "_", name)
    own_name += "_export" * (own_name == BEST)  # or it would answer for the run's artifact path
    logged = client.create_logged_model(experiment, own_name, run_id)
    model = logged.model_id
    try:
        with scratch_in(folder) as scratch:
            _copy_own_entries(Folder(folder), copy := scratch / "export")
            client.log_model_artifacts(model, str(copy))
    except BaseException:
        client.finalize_logged_model(model, "FAILED")
        raise
    client.finalize_logged_model(model, "READY")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # A models:/ source would be looked up in MLflow's global store, and not in this client's:
    # https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/model_registry/sqlalchemy_store.py
    version = client.create_model_version(name, logged.artifact_location, run_id, model_id=model)
    return f"models:/{name}/{version.version}"
