"""Packing a command for a cluster: its values, the files that it names, and no secret."""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raytrain.cli.display.output import echo
from raytrain.cli.remote.command import CODE, COMMAND, FILES, RemoteCommand
from raytrain.data.text import read_text
from raytrain.launch.cluster import installing
from raytrain.launch.cluster.capacity import AUTOSCALE
from raytrain.search.request import FIRST
from raytrain.search.space import separate
from raytrain.settings import registry
from raytrain.settings.project import Code
from raytrain.settings.resolve import MAX_BYTES, parse_overrides, parse_yaml
from raytrain.storage import s3
from raytrain.tracking.store import named_uri, redact, trusted

SERVICES = (
    *("MLFLOW_TRACKING_URI", "MLFLOW_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", AUTOSCALE),
)
"""Ray shows a job's environment on its dashboard and in command lines, so keys stay behind."""
GPU_SETTINGS = re.compile(
    r"(TORCH_)?NCCL_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|CUDA_LAUNCH_BLOCKING|CUBLAS_WORKSPACE_CONFIG"
)


def services(*, warn: bool) -> dict[str, str]:
    trusted(named_uri())  # which this home remembers, for when it resumes the run itself
    named = {name: os.environ.get(name) for name in SERVICES} | {SERVICES[0]: named_uri()}
    named |= {name: value for name, value in os.environ.items() if GPU_SETTINGS.fullmatch(name)}
    for name, value in named.items():
        if warn and value and redact(value) != value:
            told = f"The credentials in {name} stay on this machine: the cluster needs its own."
            echo(f"Warning: {told}", err=True)
    return {name: redact(value) for name, value in named.items() if value}


class RemoteRequest:
    def __init__(self, command: str, values: dict[str, Any]) -> None:
        self.command = RemoteCommand(command, values)
        self.files: dict[str, bytes] = {}
        self.code: Code = {}
        self.runtime_env: dict[str, Any] = {}
        typed = parse_overrides(values.get("settings", ()))
        given: dict[str, Any] = {}
        for name in (*values.get("files", ()), values.get("space")):
            given |= self._take(name)
        given |= typed
        for key, value in given.items():
            if isinstance(value, str) and re.match(r"(?i)s3://", value):
                s3.location(value, key)  # refuses one that holds a key
        shipped = [name.partition("/")[0] for name in values.get("files", ()) if "/" in name]
        known = [name for name in shipped if name in registry.names()]
        task = str(given.get("task") or (known[-1] if known else FIRST))
        self.task = registry.short_name(task)
        if registry.is_file(task):
            own = Path(os.path.expanduser(task)).absolute().parent.resolve() / "space.yaml"
            if command == "tune" and not (values["space"] or separate(given)[1]) and own.is_file():
                values["space"] = str(own)
                given |= self._take(str(own))
            with redirect_stdout(sys.stderr):  # the head runs the task's file too, and shows that
                path, self.code = registry.read_for_cluster(task, given.values())
            self.command = replace(self.command, task=(task, path, list(self.code)))

    def install(self, told: Mapping[str, Any]) -> None:
        """Have the next job install the project's requirements, which a job has found lacking."""
        self.code = self.code or installing.received(told)
        self.runtime_env = installing.runtime_env(self.code, CODE)

    def _take(self, name: str | None) -> dict[str, Any]:
        """A name that is no file here may be one that raytrain ships, or one on the cluster."""
        if not name or not os.path.exists(path := Path(os.path.expanduser(name)).absolute()):
            return {}
        if path.is_dir():
            return {}
        text, path = read_text(path, MAX_BYTES), Path(os.path.normpath(path))
        self.command.files[name] = str(path)
        self.files[f"{FILES}{path}"] = text.encode()
        return parse_yaml(text, name)

    def packed(self, **more: Any) -> dict[str, bytes]:
        command = json.dumps(asdict(replace(self.command, **more))).encode()
        code = {f"{CODE}/{name}": data for name, data in self.code.items()}
        return {**self.files, **code, COMMAND: command}
