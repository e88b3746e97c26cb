"""Passing EC2's spot notice on to Ray, which then tells this node's workers and gives it no more.

The notice is JSON at an address that answers 404 until then. That address has no default here.
"""

import json
import logging
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from datetime import datetime
from http.client import HTTPException
from urllib.parse import urljoin

from raytrain.errors import RaytrainError, UsageError
from raytrain.system import optional

EVERY_S = 5.0
"""As AWS advises."""
TOKEN_PATH, TOKEN_HEADER = "/latest/api/token", "X-aws-ec2-metadata-token"
USUAL_S = 120


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object, **options: object) -> None:
        """The token is for the named address alone."""


def _ask(url: str, method: str, headers: dict[str, str]) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)
    with opener.open(urllib.request.Request(url, None, headers, method=method), timeout=2) as reply:
        return bytes(reply.read(1 << 16))


def seconds_left(url: str) -> int | None:
    """Return the time until the machine is taken away, or None if there is no notice."""
    token = _ask(urljoin(url, TOKEN_PATH), "PUT", {f"{TOKEN_HEADER}-ttl-seconds": "60"})
    try:
        notice = json.loads(_ask(url, "GET", {TOKEN_HEADER: token.decode()}))
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return None
        raise
    left = datetime.fromisoformat(notice["time"]).timestamp() - time.time()
    return round(left) if left >= 1 else USUAL_S  # a time gone by says only that clocks differ


def _own_node(head: str) -> str:
    """Return Ray's id of this machine's node. A driver joins the cluster through that node."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        with ray.init(address=head, logging_level=logging.ERROR, log_to_driver=False):
            node: str = ray.get_runtime_context().get_node_id()
            return node
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(f"This machine has no node in a cluster at {head}: {error}") from None


def _drain(head: str, node: str, seconds: int) -> None:
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/scripts/scripts.py
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "drain-node", f"--address={head}"]
    command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot notice"]
    command += [f"--deadline-remaining-seconds={seconds}", f"--node-id={node}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RaytrainError(
            f"Ray at {head} did not take the notice:\n{done.stderr[-1500:].strip()}"
        )


def watch(head: str, url: str, say: Callable[[str], object]) -> None:
    """Return once a notice has been passed on. A fault of the address is told once, and retried."""
    optional.require("ray", "watch-spot")
    node, trouble = _own_node(head), None
    say(f"Watching {url} for node {node[:6]}.")
    while True:
        try:
            if (seconds := seconds_left(url)) is not None:
                break
            trouble = None
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            if trouble != (trouble := f"{type(error).__name__}: {error}"):
                say(f"Warning: no notice can be read at {url} ({trouble}). Trying on.")
        time.sleep(EVERY_S)
    _drain(head, node, seconds)
    say(f"This machine will be taken away in {seconds} s. Ray is draining it.")
