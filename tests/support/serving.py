"""MLflow's own model server."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import requests
from harness import BIN, free_port, until


@contextmanager
def served(folder, **more):
    url, environment = f"http://127.0.0.1:{free_port()}", {"PATH": f"{BIN}:{os.environ['PATH']}"}
    line = f"mlflow models serve -m {folder} --env-manager local -h 127.0.0.1 -p {url[17:]}"
    server = subprocess.Popen(line.split(), env=os.environ | environment | more, cwd=folder.parent)

    def ready():
        assert server.poll() is None, "the model server has ended"
        with suppress(requests.ConnectionError):
            return session.get(f"{url}/ping").ok

    try:
        with requests.Session() as session:
            session.trust_env = False
            until(ready)
            yield lambda sent: session.post(f"{url}/invocations", json=sent).json()
    finally:
        alive = server.poll() is None
        children = psutil.Process(server.pid).children(recursive=True) if alive else []
        for process in [*children, server]:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        server.wait()
