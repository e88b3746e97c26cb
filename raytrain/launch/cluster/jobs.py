"""A cluster as its user's machine sees it: Ray's Jobs API, at the dashboard's address."""

import asyncio
import json
import os
import queue
import re
import secrets
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from typing import Any

from raytrain.errors import RaytrainError, UsageError, listing, quote
from raytrain.launch.cluster import log_stream, probe
from raytrain.launch.cluster.staging import staged
from raytrain.launch.ray.env import JOB_SETTINGS
from raytrain.system import optional

PORT = 8265
ANSWER_S = 10.0
AWAY_S = 120.0
"""How long a terminal that follows a job waits for a cluster that has stopped answering."""
QUIET_S = 20.0
AHEAD = 256
"""Lines of a log that wait to be shown. They may be answers, which a pipe takes slowly."""
OVER = ("STOPPED", "SUCCEEDED", "FAILED")
ENTRY = "raytrain.cli.relay"
# https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/modules/job/job_manager.py
SETUP_FAILED = "runtime_env setup failed"


def token_file() -> Path:
    return (
        Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser().absolute()
    )


def token_source() -> str:
    return "RAY_AUTH_TOKEN" if os.environ.get("RAY_AUTH_TOKEN") else str(token_file())


def _token() -> str | None:
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    try:
        return token_file().read_text("utf-8-sig", "replace").strip() or None
    except OSError:
        return None


def full_address(text: str) -> str:
    """Return a dashboard's URL, which may be given as HOST or HOST:PORT."""
    if "@" in text or "?" in text:
        raise UsageError("--address cannot hold a password or a token. Set RAY_AUTH_TOKEN_PATH.")
    if "://" not in text:
        text = f"http://{text}" + ("" if re.search(r":\d+/*$", text) else f":{PORT}")
    if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./~%-]*)?", text, re.ASCII):
        raise UsageError(
            f"--address {quote(text)}: expected the URL of Ray's dashboard, like "
            f"http://10.0.0.1:{PORT}."
        )
    return text.rstrip("/")


class _Stay(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *anything: Any, **more: Any) -> None:
        """The token is for this address alone."""


@dataclass(frozen=True)
class RemoteJob:
    """A job that trains, or was to."""

    id: str
    run: str
    task: str
    storage: str
    started: float
    over: bool
    message: str
    services: Mapping[str, str] = field(default_factory=dict)
    """Where its S3 server is, for a machine that has not been told."""
    tags: Mapping[str, str] = field(default_factory=dict)


class Jobs:
    """Making one checks that the cluster answers and takes the token, before Ray is imported.

    Reads are plain HTTP: Ray's client has no timeout, and a dead head closes no connection.
    """

    def __init__(self, address: str) -> None:
        self.address = full_address(address)
        self._token, self._token_source = _token(), token_source()
        if self._token and not re.fullmatch(r"[!-~]+", self._token):
            raise UsageError(f"The token in {self._token_source} is not one line of plain text.")
        self._headers = {"Authorization": f"Bearer {self._token or 'none'}"}
        version = self.get("/api/version")
        if not isinstance(version, dict) or "ray_version" not in version:
            raise self._absent("what answers is not Ray's dashboard")
        self.ray_version: str = version["ray_version"]

    def _absent(self, why: object) -> UsageError:
        return UsageError(
            f"No Ray cluster answers at {self.address}: {why}. The address is that of the "
            f"dashboard, usually port {PORT}; `raytrain cluster start` starts one."
        )

    def get(self, path: str) -> Any:
        request = urllib.request.Request(self.address + path, headers=self._headers)
        try:
            with urllib.request.build_opener(_Stay).open(request, timeout=ANSWER_S) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code not in (401, 403):
                raise self._absent(f"it answers with status {error.code}") from None
            told = "does not take the token in" if self._token else "needs a token, and none is in"
            raise UsageError(
                f"The cluster at {self.address} {told} {self._token_source}. Copy the head's "
                "~/.ray/auth_token to this machine, or name a copy in RAY_AUTH_TOKEN_PATH."
            ) from None
        except OSError as error:
            reason = getattr(error, "reason", error)
            raise self._absent(getattr(reason, "strerror", None) or reason) from None
        except (ValueError, HTTPException):
            raise self._absent("what answers is not Ray's dashboard") from None

    def check_version(self) -> None:
        optional.require("ray", "A command with --address")
        own = probe.version("ray") or ""
        if own.split(".")[:2] != self.ray_version.split(".")[:2]:
            raise UsageError(
                f"The cluster runs Ray {self.ray_version}, and this machine has {own}. Install "
                f"the same on both, here with: pip install 'ray[default]=={self.ray_version}'"
            )

    def nodes(self) -> list[dict[str, Any]]:
        """List the live nodes, the head first."""
        listed = self.get("/api/v0/nodes?limit=10000")["data"]["result"]["result"]
        return [
            {
                **{"address": each["node_ip"], "head": each["is_head_node"]},
                **{f"{u.lower()}s": each["resources_total"].get(u, 0) for u in ("CPU", "GPU")},
            }
            for each in sorted(listed, key=lambda each: (not each["is_head_node"], each["node_ip"]))
            if each["state"] == "ALIVE"
        ]

    def training(self) -> list[RemoteJob]:
        """List raytrain's jobs that have a run, newest first."""
        found = [
            RemoteJob(
                each["submission_id"],
                each["metadata"]["raytrain.run"],
                each["metadata"]["raytrain.task"],
                each["metadata"]["raytrain.storage"],
                (each.get("start_time") or 0) / 1000,
                each["status"] in OVER,
                each.get("message") or "",
                json.loads(each["metadata"].get("raytrain.services", "{}")),
                json.loads(each["metadata"].get("raytrain.tags", "{}")),
            )
            for each in self.get("/api/jobs/")
            if each.get("submission_id") and "raytrain.run" in (each.get("metadata") or {})
        ]
        return sorted(found, key=lambda job: -job.started)

    @cached_property
    def _client(self) -> Any:
        # Either would take the place of the address that is given:
        # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/dashboard/utils.py
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        optional.require("ray", "A command with --address")
        import logging

        from ray.job_submission import JobSubmissionClient

        for name in ("ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        logging.getLogger("ray").setLevel(logging.ERROR)
        return JobSubmissionClient(self.address, headers=dict(self._headers))

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        try:
            yield self._client
        except (RuntimeError, OSError) as error:
            raise RaytrainError(f"The cluster at {self.address} failed: {error}") from None

    def submit(
        self,
        label: str,
        files: Mapping[str, bytes],
        about: Mapping[str, str],
        runtime_env: Mapping[str, Any] = {},
    ) -> str:
        """Start a command on the head, with raytrain and these files. Returns the job's id."""
        variables = JOB_SETTINGS | runtime_env.get("env_vars", {})
        with staged(files) as folder, self._asking() as client:
            job: str = client.submit_job(
                entrypoint=f"exec python -m {ENTRY}",
                submission_id=f"{re.sub(r'[^A-Za-z0-9_.-]', '_', label)}-{secrets.token_hex(4)}",
                runtime_env={**runtime_env, "working_dir": str(folder), "env_vars": variables},
                metadata={f"raytrain.{key}": value for key, value in about.items()},
            )
        return job

    def start(self, job: str, entrypoint: str, resources: Mapping[str, float]) -> None:
        """Submit a job that uploads nothing, and is pending until these resources are free."""
        with self._asking() as client:
            client.submit_job(
                entrypoint=entrypoint, submission_id=job, entrypoint_resources=dict(resources)
            )

    def statuses(self) -> dict[str, str]:
        return {job["submission_id"]: job["status"] for job in self.get("/api/jobs/")}

    def events(self, job: str) -> list[list[Any]]:
        """Return a job's events so far."""
        with self._asking() as client:
            return [log_stream.parse(line) for line in client.get_job_logs(job).split("\n")[:-1]]

    def _tail(self, job: str, lines: "queue.Queue[str | Exception | None]") -> None:
        async def read() -> None:
            rest = ""
            async for text in self._client.tail_job_logs(job):
                *whole, rest = (rest + text).split("\n")
                for line in whole:
                    lines.put(line)

        try:
            asyncio.run(read())
        except Exception as error:  # noqa: BLE001 (aiohttp's own, which the follower judges)
            lines.put(error)
        else:
            lines.put(None)

    def follow(self, job: str) -> Iterator[list[Any]]:
        """Yield a job's events from its first until it ends, through breaks of the connection."""
        seen, heard = 0, time.monotonic()
        lines: queue.Queue[str | Exception | None] | None = None
        while True:
            if lines is None:
                lines, number = queue.Queue(AHEAD), 0
                threading.Thread(target=self._tail, args=(job, lines), daemon=True).start()
            with suppress(queue.Empty):  # a head that loses its power closes no connection
                while isinstance(line := lines.get(timeout=QUIET_S), str):
                    number, heard = number + 1, time.monotonic()
                    if number > seen:
                        seen = number
                        yield log_stream.parse(line)
                lines = None
            try:
                if self.status(job) in OVER:
                    yield from self.events(job)[seen:]
                    return
                heard = time.monotonic()
            except RaytrainError:
                lines = None
                if time.monotonic() - heard > AWAY_S:
                    raise RaytrainError(
                        f"The cluster at {self.address} has fallen silent."
                    ) from None
            time.sleep(1.0)

    def status(self, job: str) -> str:
        status: str = self.get(f"/api/jobs/{job}")["status"]
        return status

    def message(self, job: str) -> str:
        """Return why a job has ended. Where pip has failed, that is pip's own words."""
        text = str(self.get(f"/api/jobs/{job}").get("message") or "")
        if not text.startswith(SETUP_FAILED):
            return text.partition("\n")[0]
        lines = [line.strip() for line in text.strip().splitlines()]
        errors = [line for line in lines if line.startswith("ERROR") or "No module named" in line]
        told = listing([*dict.fromkeys(errors)] or lines[-5:])
        return f"Ray could not set up its files and requirements.{told}"

    def end(self, job: str) -> None:
        """Stop a job, and wait until it has ended."""
        with self._asking() as client:
            client.stop_job(job)
        while self.status(job) not in OVER:
            time.sleep(0.1)

    def forget(self, job: str) -> None:
        """End a job that only looked or was refused, and take it off the dashboard."""
        with suppress(RaytrainError), self._asking() as client:
            self.end(job)
            client.delete_job(job)
