"""Updating the paths in RAYTRAIN_HOME's MLflow database after the folder was moved or copied.

MLflow stores the absolute location of each artifact, and has no call that changes one. So in a
copied home it would write into the original, and in a moved one find nothing. Its tables:
https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/tracking/dbmodels/models.py
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

from raytrain.storage.paths import home

KIND = {"mlflow.experimentKind": "custom_model_development"}
BESIDE = {"raytrain.artifacts": "beside the database"}
"""The tag of an experiment whose artifacts move with the database."""
COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_ELSEWHERE = """
    SELECT DISTINCT artifact_location, key
    FROM experiments JOIN experiment_tags USING (experiment_id)
    WHERE artifact_location LIKE 'file:///%/artifacts' AND artifact_location != ? AND key IN (?, ?)
"""
_RUNS = """
    SELECT run_uuid, value
    FROM runs JOIN tags USING (run_uuid) JOIN experiments USING (experiment_id)
    WHERE artifact_location = ? AND key = 'raytrain.path'
"""
_UNUSED_DEFAULT = """
    SELECT 1 FROM experiments WHERE experiment_id = 0 AND artifact_location != ?
    AND NOT EXISTS (SELECT 1 FROM runs WHERE experiment_id = 0)
"""
_MOVE_DEFAULT = "UPDATE experiments SET artifact_location = ? WHERE experiment_id = 0"
_TAG_DEFAULT = "INSERT OR IGNORE INTO experiment_tags (key, value, experiment_id) VALUES (?, ?, 0)"


def _home_of(location: str) -> str:
    return unquote(urlsplit(location).path).removesuffix("artifacts")


def _was_a_home(database: sqlite3.Connection, location: str, artifacts: Path) -> bool:
    """Format 1 has no tag, and a user may have given an experiment a place of their own."""
    return any(
        path.startswith(f"{_home_of(location)}runs/") or (artifacts / run).exists()
        for run, path in database.execute(_RUNS, (location,))
    )


def _move(
    database: sqlite3.Connection, table: str, column: str, old: str, new: str, only: str = ""
) -> None:
    database.execute(
        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/' {only}",
        {"old": old, "new": new},
    )


def relocate(timeout_s: float = 30.0) -> None:
    """It only reads, unless something has moved. Raises sqlite3's errors."""
    if not ((file := home() / "mlflow.db").exists() and file.stat().st_size):
        return
    artifacts = file.parent / "artifacts"
    here = artifacts.as_uri()
    with closing(sqlite3.connect(file, timeout=timeout_s)) as database, database:
        for old, tag in database.execute(_ELSEWHERE, (here, *BESIDE, *KIND)).fetchall():
            if tag in BESIDE or _was_a_home(database, old, artifacts):
                for table, column in COLUMNS:
                    _move(database, table, column, old, here)
                runs = f"{_home_of(old)}runs", str(file.parent / "runs")
                _move(database, "tags", "value", *runs, "AND key = 'raytrain.path'")
        # MLflow's own experiment would have its artifacts in the folder where the store was made.
        if database.execute(_UNUSED_DEFAULT, (here,)).fetchall():
            database.execute(_MOVE_DEFAULT, (here,))
            database.executemany(_TAG_DEFAULT, BESIDE.items())
