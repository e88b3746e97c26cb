"""Writing a run's model as a self-contained MLflow model, and registering it."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytrain import __version__, optional
from raytrain.data.records import fields_of
from raytrain.data.writing import NOTES
from raytrain.engine import served
from raytrain.engine.inference import Trained
from raytrain.engine.saved import IN_EXPORT, Changes, Saved, is_export
from raytrain.errors import RaytrainError, UsageError, quote
from raytrain.runs.run import Run
from raytrain.search.ranking import standing_for
from raytrain.task import Field
from raytrain.tracking import bundle, sync
from raytrain.tracking.store import QUIET, connect, full_uri, redact
from raytrain.tracking.writer import brief

ENTRIES = "entries.json"
"""Lists what the export wrote, since its folder may hold a user's own files too."""
TYPES = {
    "text": "string",
    "number": "double",
    "integer": "long",
    "boolean": "boolean",
    "bytes": "binary",
}


def _enforceable(field: Field) -> bool:
    """MLflow would refuse sound requests for the others: one that leaves an optional value out of
    some records, or has whole numbers in a list of numbers. The model checks those itself."""
    if field.many:
        return field.required and field.kind not in ("number", "bytes")
    return field.required or field.kind in ("text", "number")


def _schema(fields: Sequence[Field], *, enforced: bool) -> Any:
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

    def kind(field: Field) -> Any:
        if enforced and not _enforceable(field):
            return AnyType()
        one = DataType[TYPES[field.kind]]
        return Array(one) if field.many else one

    return Schema([ColSpec(kind(each), each.name, each.required) for each in fields])


def _trial(folder: Path) -> tuple[Trained, dict[str, Any], list[Field]]:
    """Answer the task's example. Returns the model, that request and the fields of an answer."""
    try:
        trained = Trained(Saved.read(folder))
    except Exception as error:
        error.add_note("An export has only the assets, and none of the files that settings name.")
        raise
    if not trained.predictor.takes:
        raise UsageError("The task cannot be exported: its predictor does not say what it `takes`.")
    example = dict(trained.predictor.example())
    [answer] = trained.answer([trained.request(example)])
    if "error" in answer:
        raise RaytrainError(
            f"The model does not answer its task's example: {answer['error']}\n"
            "Give the task an `example` that returns one real input."
        )
    fields = {each.name: each for each in (*trained.predictor.gives, *NOTES)}
    found = [each for each in fields_of([answer]) if each.name not in fields]
    return trained, example, [each._replace(required=False) for each in (*found, *fields.values())]


def _move_in(new: Path, target: Path, scratch: Path) -> None:
    """Entry by entry, which spares a user's own files, a mount point and the current folder."""
    entries = [*new.glob("code/*"), *new.glob("data/*"), *filter(Path.is_file, new.iterdir())]
    names = [entry.relative_to(new).as_posix() for entry in entries]
    (new / IN_EXPORT / ENTRIES).write_text(json.dumps(sorted(names)))
    for number, entry in enumerate(sorted(entries, key=lambda each: each.name == "MLmodel")):
        (place := target / entry.relative_to(new)).parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(place):
            place.rename(scratch / f"old-{number}")
        entry.rename(place)


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose `export` then takes the target's place."""
    empty = os.path.isdir(target) and not any(target.iterdir())
    if os.path.exists(target) and not (empty or is_export(str(target))):
        raise UsageError(f"{target} exists, and is not an export. Choose another folder with -o.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(
            tempfile.mkdtemp(prefix=".export-", dir=target if target.exists() else target.parent)
        )
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}.") from None
    try:
        yield scratch
        _move_in(scratch / "export", target, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def export(run: Run, target: Path, changes: Changes = None, checkpoint: str | int = "best") -> None:
    """Write the model into a new or empty folder, or over an earlier export."""
    optional.require("mlflow", "An export")
    run = standing_for(run)
    saved = Saved.of(run, changes, checkpoint)
    with _replacing(target) as scratch:
        saved.write(folder := scratch / Path(IN_EXPORT).name)
        trained, example, gives = _trial(folder)
        pins = bundle.requirements(trained.task, trained.predictor.requires)
        # Or MLflow would copy the pyproject.toml and uv.lock of the current folder.
        os.environ.update(QUIET, MLFLOW_UV_AUTO_DETECT="false")
        import mlflow.pyfunc
        import pandas as pd
        from mlflow.models import ModelSignature

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        mlflow.pyfunc.save_model(
            scratch / "export",
            loader_module=served.__name__,
            data_path=str(folder),
            code_paths=[str(each) for each in bundle.stage(saved.task, scratch / "code")],
            signature=ModelSignature(
                _schema(trained.predictor.takes, enforced=True), _schema(gives, enforced=False)
            ),
            input_example=pd.DataFrame([example]),
            pip_requirements=pins,
            metadata={
                **{"raytrain": __version__, "run": run.name, "task": run.identity.task},
                **{"steps": saved.steps, "synthetic_data": run.identity.synthetic},
            },
        )


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w([\w .+=-]{0,248}\w)?", name):
        raise UsageError(
            f"--register {quote(name)}: use at most 250 letters, digits, spaces and . _ + = -, "
            "with a letter or digit at each end."
        )


def register(run: Run, folder: Path, name: str) -> str:
    """Log an export under the run, in the run's store, as the next version. Returns its URI."""
    run = standing_for(run)
    uri = full_uri(sync.target(run))
    try:
        run_id = sync.sync(run, again=False).run_id
        return f"models:/{name}/{_new_version(connect(uri), run_id, folder, name)}"
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of requests
        raise RaytrainError(
            f"MLflow at {redact(uri)} did not register {name}: {brief(error)}. "
            f"The export is in {folder}."
        ) from error


@contextmanager
def _own_entries(folder: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as copy:
        for name in json.loads((folder / IN_EXPORT / ENTRIES).read_bytes()):
            (target := Path(copy, name)).parent.mkdir(exist_ok=True)
            if (folder / name).is_dir():
                shutil.copytree(folder / name, target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(folder / name, target)
        yield copy


def _new_version(client: Any, run_id: str | None, folder: Path, name: str) -> str:
    from mlflow.exceptions import MlflowException

    experiment = client.get_run(run_id).info.experiment_id
    logged = client.create_logged_model(experiment, re.sub(r"\W", "_", name), run_id)
    model = logged.model_id
    try:
        with _own_entries(folder) as copy:
            client.log_model_artifacts(model, copy)
    except BaseException:
        client.finalize_logged_model(model, "FAILED")
        raise
    client.finalize_logged_model(model, "READY")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # A models:/ source would be looked up in MLflow's global store, and not in this client's.
    version = client.create_model_version(name, logged.artifact_location, run_id, model_id=model)
    return str(version.version)
