"""Serving MLflow's UI on loopback."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import metadata

from raytrain.errors import RaytrainError, UsageError
from raytrain.runs.home import all_runs, ensure_writable
from raytrain.storage.paths import home
from raytrain.system import optional
from raytrain.system.subprocess import ManagedProcess, attach
from raytrain.tracking import ui_app
from raytrain.tracking.store import QUIET, connect, full_uri, named_uri, redact

HOST = "127.0.0.1"


def _answers(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=2)) as web:
        web.request("GET", "/health")
        return web.getresponse().status == 200
    return False


def serve(port: int, say: Callable[[str], object]) -> None:
    """Serve the store until interrupted."""
    uri = full_uri(named_uri())
    if uri.startswith(("http://", "https://")):
        say(f"MLFLOW_TRACKING_URI names a server, whose UI is at {redact(uri)}")
        return
    optional.require("mlflow", "The UI")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(f"Cannot use port {port}: {reason}. Choose another with --port.") from None
    ensure_writable()
    environment = {
        **os.environ,
        **QUIET,
        "MLFLOW_BACKEND_STORE_URI": uri,  # not an argument, because it may hold a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    log = home() / "ui.log"
    say(f"Starting MLflow on {redact(uri)}")
    with closing(ManagedProcess(__name__, [str(port)], environment, log, cwd=home())) as process:
        while process.alive and not _answers(port):
            time.sleep(0.2)
        if process.alive:
            # Without this query, the UI opens on its pages for LLM traces.
            page = f"#/{process.reply()}?workflowType=machine_learning"
            say(f"Open http://{HOST}:{port}/{page}  (Ctrl-C ends it)")
        while process.alive:
            time.sleep(0.2)
    raise RaytrainError(f"MLflow's server has ended. Its output is in {log}.")


if __name__ == "__main__":
    reply = attach(lambda line: None)
    client = connect(os.environ["MLFLOW_BACKEND_STORE_URI"])
    runs = all_runs()[0]
    latest = client.get_experiment_by_name(runs[-1].identity.experiment) if runs else None
    active = latest and latest.lifecycle_stage == "active"
    reply(f"experiments/{latest.experiment_id}/runs" if latest and active else "experiments")
    options = ["--host", HOST, "--port", sys.argv[1], "--workers", "1"]
    if metadata.entry_points(group="mlflow.app", name=ui_app.NAME):  # an older install has none
        options += ["--app-name", ui_app.NAME]
    subprocess.run([sys.executable, "-P", "-m", "mlflow", "server", *options], check=False)
