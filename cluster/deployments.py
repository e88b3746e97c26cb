"""Filling in each deployment's template, and the steps that put it to use.

Each function takes the options of its `raytrain cluster init` command, which its template sees too.
"""

import json
import math
import platform
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from raytrain.errors import UsageError
from raytrain.system.packages import version

from .source import Source, installed_source, pins

TUNNEL = "--address http://127.0.0.1:8265"
SUBMIT = f"raytrain doctor {TUNNEL}", f"raytrain submit task=vqa --workers 2 {TUNNEL}"
NVIDIA_TYPES = r"(?!g4ad)(gr?|p)\d"
"""EC2's families with NVIDIA GPUs. Docker refuses --gpus on any other."""
SAVE_S = 120
"""How long a pod that is taken away has to save. Kubernetes would allow 30 s in all."""


@dataclass(frozen=True)
class Deployment:
    file: str
    text: str
    steps: Sequence[str]
    """Shell commands, and comments on them."""


def _json(value: str) -> str:
    """A string for YAML, or for a Dockerfile's arguments. YAML has no surrogate pairs."""
    return json.dumps(value, ensure_ascii=False)


def _fill(file: str, steps: Sequence[str], /, **values: object) -> Deployment:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # bash has ${#array[@]}
    )
    environment.filters |= {
        "json": _json,
        "shell": shlex.quote,
        # Kubernetes and Compose expand variables in values, and read $$ as a dollar.
        "unexpanded": lambda value: _json(value.replace("$", "$$")),
    }
    template = (files(__package__) / "templates" / f"{file}.j2").read_text(encoding="utf-8")
    return Deployment(file, environment.from_string(template).render(values), steps)


def _node_environment(options: Mapping[str, Any]) -> dict[str, str]:
    named = {"RAYTRAIN_STORAGE": options["storage"], "MLFLOW_TRACKING_URI": options["mlflow"]}
    return {name: value for name, value in named.items() if value}


def _check_range(options: Mapping[str, Any]) -> None:
    if (least := options["min_nodes"]) > (most := options["max_nodes"]):
        raise UsageError(f"--min-nodes is {least}, and --max-nodes only {most}.")


def docker(source: Source | None, extras: Sequence[str]) -> Deployment:
    source = source or installed_source()
    extras = sorted({"s3", *extras})
    path = Path(source.where)
    address, context = {
        "git": (source.where, "- < Dockerfile"),
        "checkout": ("file:///source", f"-f Dockerfile {shlex.quote(str(path))}"),
        "wheel": (f"file:///source/{path.name}", f"-f Dockerfile {shlex.quote(str(path.parent))}"),
    }[source.kind]
    steps = [
        f"docker build -t IMAGE {context}",
        "docker push IMAGE",
        "raytrain cluster init kuberay --image IMAGE ...  # or: init aws",
    ]
    return _fill(
        "Dockerfile",
        steps,
        python=platform.python_version(),
        pins=pins(extras),
        kind=source.kind,
        wheel=path.name,
        requirement=f"raytrain[{','.join(extras)}] @ {address}",
    )


def kuberay(**options: Any) -> Deployment:
    _check_range(options)
    name, most = options["name"], options["max_nodes"]
    if bool(options["claim"]) == options["storage"].startswith("s3://"):
        raise UsageError(
            "--storage is either an s3:// URL, or a folder together with --claim, the "
            "ReadWriteMany volume claim that every pod mounts there."
        )
    steps = [
        "# With the KubeRay operator installed, and kubectl set to your namespace:",
        "ray get-auth-token --generate >/dev/null",
        f'kubectl create secret generic {name}-token --from-file="$HOME/.ray/auth_token"',
        "# Only if the pods need AWS_* or MLFLOW_TRACKING_* credentials, as KEY=VALUE lines:",
        f"kubectl create secret generic {name}-env --from-env-file=/dev/stdin",
        "kubectl apply -f kuberay.yaml",
        f"kubectl port-forward service/{name}-head-svc 8265  # leave it running",
        *SUBMIT,
    ]
    return _fill(
        "kuberay.yaml",
        steps,
        ray=version("ray"),
        environment=_node_environment(options),
        save_seconds=SAVE_S,
        full_size=f"gpus={options['gpus'] * most},cpus={options['cpus'] * most}",
        **options,
    )


def aws(**options: Any) -> Deployment:
    _check_range(options)
    settings = _node_environment(options).items()
    login = ["# Put your MLflow user and password in ~/.mlflow/credentials: the head gets a copy."]
    steps = [
        "# The security group must admit all traffic from itself, and SSH from your address only.",
        *(login if options["mlflow"] else []),
        "ray up aws.yaml",
        "ray dashboard aws.yaml  # an SSH tunnel: leave it running",
        *SUBMIT,
        "ray down aws.yaml  # the machines cost money until then",
    ]
    return _fill(
        "aws.yaml",
        steps,
        ecr=re.match(r"\d+\.dkr\.ecr\.([\w-]+)\.amazonaws\.com(?=/)", options["image"]),
        ray=version("ray"),
        exports=f"export {shlex.join(f'{key}={value}' for key, value in settings)}",
        gpus=re.match(NVIDIA_TYPES, options["worker_type"]),
        **options,
    )


def slurm(*, seconds: float, notice: float, **options: Any) -> Deployment:
    # Slurm counts a limit in minutes, and may send its signal up to a minute early.
    if notice > 65535 or seconds < notice + 120:
        raise UsageError(
            "--time must exceed --save-before by two minutes or more, and Slurm allows "
            "--save-before at most 18h. Times look like 45m or 4h."
        )
    steps = [
        "sbatch raytrain.sbatch task=vqa  # takes the arguments of `raytrain submit`",
        "# The job's output names its run, and the commands that follow or stop it.",
    ]
    return _fill(
        "raytrain.sbatch",
        steps,
        python=sys.executable,
        environment=_node_environment(options),
        limit="{}:{:02d}:00".format(*divmod(math.ceil(seconds / 60), 60)),
        notice=math.ceil(notice),
        **options,
    )


def mlflow(**options: Any) -> Deployment:
    address = f"http://{options['host']}:{options['port']}"
    steps = [
        "# Keep these three in your password manager: every start needs the same values.",
        "read -rs POSTGRES_PASSWORD; read -rs MLFLOW_ADMIN_PASSWORD; read -rs MLFLOW_SECRET_KEY",
        "export POSTGRES_PASSWORD MLFLOW_ADMIN_PASSWORD MLFLOW_SECRET_KEY",
        "docker compose -f mlflow.yaml up --detach  # also takes AWS_* from this shell",
        "# Wherever runs start, with MLFLOW_TRACKING_PASSWORD set too:",
        f"export MLFLOW_TRACKING_URI={address} MLFLOW_TRACKING_USERNAME=admin",
    ]
    versions = {"python": platform.python_version(), "mlflow": version("mlflow")}
    return _fill("mlflow.yaml", steps, **versions, **options)
