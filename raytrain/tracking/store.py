"""Which MLflow store is meant, and opening it safely."""

from __future__ import annotations

import os
import re
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from raytrain.runs.home import home

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    # With MLflow's retries, one call to a server that is down blocks for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def named_uri() -> str | None:
    """Return MLFLOW_TRACKING_URI, with a relative SQLite path made absolute."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith(SQLITE):
        return SQLITE + str(Path(uri.removeprefix(SQLITE)).absolute())
    return uri


def full_uri(uri: str | None) -> str:
    """None stands for the store in RAYTRAIN_HOME, so that it can move with the folder."""
    return uri or f"{SQLITE}{home() / 'mlflow.db'}"


def redact(text: str) -> str:
    """Remove user names and passwords from the URLs in a text."""
    text = re.sub(r"\b(?!https?:)([\w+]+://)[^/\s@:]+:\S*@", r"\1", text)  # SQLAlchemy allows a /
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(?i)(password|pwd|token|secret)=[^&\s]*", r"\1=", text)


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE).partition("?")[0]) if uri.startswith(SQLITE) else None


def reachable(uri: str) -> str | None:
    """Return why a tracking server does not answer. A database is not tried."""
    if not uri.startswith(("http://", "https://")):
        return None
    try:
        urllib.request.urlopen(f"{redact(uri).rstrip('/')}/health", timeout=5).close()
    except urllib.error.HTTPError as error:
        return None if error.code == 401 else f"it answers with status {error.code}."
    except (OSError, ValueError, HTTPException) as error:
        return f"it does not answer ({getattr(error, 'reason', error)})."
    return None


def connect(uri: str) -> MlflowClient:
    os.environ.update(QUIET)
    from mlflow import MlflowClient

    if (file := sqlite_file(uri)) and not (file.exists() and file.stat().st_size):
        # Two processes that create the schema together fail, and a killed one leaves half of it.
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not (file.exists() and file.stat().st_size):
                for stale in file.parent.glob(".new-store-*"):
                    stale.unlink()
                draft = file.with_name(f".new-store-{os.getpid()}.db")
                MlflowClient(f"{SQLITE}{draft}").search_experiments(max_results=1)
                draft.replace(file)
    return MlflowClient(uri)
