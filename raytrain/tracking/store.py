"""Which MLflow store is meant, whether it is trusted, and connecting to it.

A run folder may be anybody's, so a store that only a folder names is never sent to. MLflow's
client gives the user's token to any server:
https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/utils/credentials.py
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import ssl
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from filelock import FileLock

from raytrain.storage.paths import home
from raytrain.tracking.relocation import relocate

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    # With MLflow's retries, one call to a server that is down blocks for four minutes:
    # https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/utils/request_utils.py
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
CERTIFICATES = ("MLFLOW_TRACKING_SERVER_CERT_PATH", "MLFLOW_TRACKING_CLIENT_CERT_PATH")


def _escaped(path: Path) -> str:
    return str(path).replace("%", "%25").replace("?", "%3F")


def sqlite_uri(file: Path) -> str:
    return SQLITE + _escaped(file)


def named_uri() -> str | None:
    """Return MLFLOW_TRACKING_URI, with a relative SQLite path made absolute."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith(SQLITE):
        return SQLITE + str(Path(_escaped(Path.cwd()), uri.removeprefix(SQLITE)))
    return uri


def full_uri(uri: str | None) -> str:
    """None stands for the store in RAYTRAIN_HOME, so that it can move with the folder."""
    return uri or sqlite_uri(home() / "mlflow.db")


def label(uri: str | None) -> str | None:
    """Return what a run's folder says of a store: no credentials, and None for the home's own."""
    file = uri and sqlite_file(uri)
    return None if not uri or (file and _is_own(file)) else redact(uri)


def _is_own(file: Path) -> bool:
    return os.path.realpath(file) == os.path.realpath(home() / "mlflow.db")


def _trust_file(store: str) -> Path:
    digest = hashlib.sha256(ascii(store).encode()).hexdigest()[:32]
    return home() / "stores" / f"{os.getuid()}-{digest}"


def trusted(uri: str | None) -> bool:
    """Whether it is the home's own store, or MLFLOW_TRACKING_URI now or in an earlier command."""
    if (store := label(uri)) is None:
        return True
    file = _trust_file(store)
    if uri == named_uri():
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            if not file.exists():
                file.write_text(f"{store}\n", errors="replace")
        return True
    with suppress(OSError):  # in a colleague's home, their files do not count
        return uri == store and file.lstat().st_uid == os.getuid()
    return False


def refusal(uri: str | None, name: str) -> str:
    """Say why nothing was sent, and how to have it sent."""
    setting = f"MLFLOW_TRACKING_URI={shlex.quote(label(uri) or '')}"
    return (
        f"Nothing of {name} is sent to MLflow: its folder names a store that you have never set. "
        f"If you trust that store: {setting} raytrain sync {shlex.quote(name)}"
    )


def redact(text: str) -> str:
    """Remove user names and passwords from the URLs in a text."""
    text = re.sub(r"\b(?!https?:)([\w+]+://)[^/\s@:]+:\S*@", r"\1", text)  # SQLAlchemy allows a /
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(?i)(password|pwd|token|secret)=[^&\s]*", r"\1=", text)


def brief(error: BaseException) -> str:
    """Return the root cause of an error, on one line and without credentials."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(redact(text or type(error).__name__).split())[:200]


def sqlite_file(uri: str) -> Path | None:
    path = unquote(uri.removeprefix(SQLITE).partition("?")[0])
    return Path(path) if uri.startswith(SQLITE) else None


def _tls() -> ssl.SSLContext:
    """With the settings that MLflow's client takes."""
    authority, client = (os.environ.get(name) for name in CERTIFICATES)
    authority = authority or os.environ.get("REQUESTS_CA_BUNDLE")
    folder = authority if authority and os.path.isdir(authority) else None
    context = ssl.create_default_context(cafile=None if folder else authority, capath=folder)
    if os.environ.get("MLFLOW_TRACKING_INSECURE_TLS", "").lower() in ("true", "1"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if client:
        context.load_cert_chain(client)
    return context


def reachable(uri: str) -> str | None:
    """Return why a tracking server does not answer. A database is not tried."""
    if not uri.startswith(("http://", "https://")):
        return None
    try:
        context = _tls() if uri.startswith("https") else None
        health = f"{redact(uri).rstrip('/')}/health"
        urllib.request.urlopen(health, timeout=5, context=context).close()
    except urllib.error.HTTPError as error:
        return None if error.code in (401, 429) else f"it answers with status {error.code}."
    except (OSError, ValueError, HTTPException) as error:
        return f"it does not answer ({getattr(error, 'reason', error)})."
    return None


def connect(uri: str) -> MlflowClient:
    os.environ.update(QUIET)
    from mlflow import MlflowClient

    if (file := sqlite_file(uri)) and not (file.exists() and file.stat().st_size):
        # Two processes that create the schema together fail, and a killed one leaves half of it:
        # https://github.com/mlflow/mlflow/blob/v3.18.2/mlflow/store/db/utils.py
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not (file.exists() and file.stat().st_size):
                for stale in file.parent.glob(".new-store-*"):
                    stale.unlink()
                new = file.with_name(f".new-store-{os.getpid()}.db")
                MlflowClient(sqlite_uri(new)).search_experiments(max_results=1)
                new.replace(file)
    if file and _is_own(file):
        relocate()
    return MlflowClient(uri)
