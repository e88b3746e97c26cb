"""What the tests of a run's record share."""

import json
import os
import re
import signal
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import folder, raytrain, reach, start

JOB = "submit task=toy train.steps=30"
SMALL = "train.steps=12 train.log_every=1 train.eval_every=4 train.threads=1"
NETWORK = "return nn.Sequential(nn.Linear(2, width), nn.ReLU(), Dropout(dropout), head)"
SCORES = '{"accuracy": (answers["label"] == truth["label"]).mean()}'


def mine(*changes, more="", name="mine"):
    """Write the task of `raytrain new`, with each (old, new) replaced and `more` at its end."""
    from raytrain.cli.commands.new import TEMPLATE

    text = TEMPLATE.format(kind="Mine", file="mine.py")
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    Path(f"{name}.py").write_text(f"{text}\n\n{more}")
    return f"submit task={name}.py {SMALL}"


def own_network(source, *changes):
    """The same, with a `Net(head, width)` of the test's."""
    return mine((NETWORK, "return Net(head, width)"), *changes, more=source)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def kill_after(line, step, name="run", **options):
    """Kill a toy run when it has made this step, and no later one."""
    command = start(line, TOY_FAULT=f"hang:0:{step + 1}", **options)
    reach(command, name, step)
    return command


def kill(command):
    for process in command.processes:
        os.kill(process.pid, signal.SIGKILL)
    command.wait()


def in_mlflow(client, name="run"):
    return client.get_run(json.loads((folder(name) / "tracking.json").read_text())["run_id"])


def latest_points(client, run, key):
    history = sorted(client.get_metric_history(run.info.run_id, key), key=lambda p: p.timestamp)
    return {point.step: point.value for point in history}


def system_curves(name="run"):
    """Return each system metric's points, as sorted pairs of step and value."""
    found, file = {}, folder(name) / "system.jsonl"
    for record in map(json.loads, file.read_text().splitlines() if file.exists() else ()):
        for key in filter(lambda key: "/" in key, record):
            found.setdefault(key, []).append((record["step"], record[key]))
    return found


def as_released(scores):
    """Leave out the scores that format 1's release did not compute."""
    later = r"/(popular|rare|token_f1|macro_f1|balanced_accuracy|chrfpp|ter)(\b|_)"
    later += "|/auc$" * any(key.endswith("/macro_f1") for key in scores)
    return {key: scores[key] for key in scores if not re.search(later, key)}


def evaluated(name, split):
    return raytrain(f"evaluate {name} --split {split} --json").json["metrics"]


@contextmanager
def listener(answer=lambda request: 500, tls=None):
    """Yield a server on loopback. `answer` gives a status, or the URL of a server to ask."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            server.requests.append(self)
            status, body = answer(self), b""
            if isinstance(status, str):
                kind = {"Content-Type": self.headers.get("Content-Type", "application/json")}
                passed = urllib.request.Request(status + self.path, self.body or None, kind)
                passed.method = self.command
                try:
                    reply = urllib.request.urlopen(passed)
                except urllib.error.HTTPError as error:
                    reply = error
                status, body = reply.status, reply.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests = []
        server.uri = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
