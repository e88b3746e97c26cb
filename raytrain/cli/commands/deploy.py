"""The command that writes deployments: cluster init."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from raytrain.cli.display.output import echo, written
from raytrain.cli.options import seconds_in
from raytrain.cluster import values
from raytrain.errors import UsageError

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _option(
    flag: str, check: Callable[[str], object], about: str, default: str | None = None, **more: Any
) -> Decorator:
    """An option that is required unless it has a default, or says otherwise."""
    more = ({"default": default, "show_default": True} if default else {"required": True}) | more
    return click.option(*flag.split(), type=check, help=about, **{"metavar": "TEXT", **more})


def _count(flag: str, least: int, default: int, about: str, most: int = 100_000) -> Decorator:
    kind = click.IntRange(least, most)
    return click.option(flag, type=kind, default=default, show_default=True, help=about)


def _source(value: str) -> object:
    from raytrain.cluster.source import source

    return source(value)


_force = click.option("--force", is_flag=True, help="Replace the file if it exists.")
_name = _option("--name", values.name, "Name of the deployment.", "raytrain")
_image = _option("--image", values.image, "The image that `init docker` describes.")
_storage = _option("--storage", values.storage, "Where runs go: s3://... or a shared folder.")
_mlflow = _option("--mlflow", values.web_url, "URL of an MLflow server.", required=False)
_gpus = _count("--gpus", 0, 1, "GPUs of each node.")
_cpus = _count("--cpus", 1, 8, "CPUs of each node.")
_memory = _count("--memory", 1, 32, "GiB of each node.")
_min_nodes = _count("--min-nodes", 0, 0, "Worker nodes that stay when idle.")
_max_nodes = _count("--max-nodes", 1, 4, "Worker nodes at most.")


def _write(kind: str, chosen: dict[str, Any], force: bool) -> None:
    from raytrain.cluster import deployments

    file = (deployment := getattr(deployments, kind)(**chosen)).file
    if os.path.lexists(file) and not force:
        raise UsageError(f"{Path(file).absolute()} exists. --force replaces it.")
    with written(file) as output:
        output.write(deployment.text.encode(errors="surrogateescape"))
    echo("\n  ".join([f"Wrote {file}.\nNext:", *deployment.steps]))


@click.group()
def init() -> None:
    """Write a deployment, filled in, to the current folder.

    \b
    raytrain cluster init docker
    raytrain cluster init kuberay --image example.com/raytrain:1 --storage s3://bucket/runs
    raytrain cluster init slurm --storage /scratch/me/runs --nodes 2 --gpus 4
    """


@init.command()
@_option(
    "--source",
    _source,
    "raytrain as a checkout, a wheel or a git+https:// URL.  [default: as installed]",
    required=False,
)
@click.option(
    "--extra",
    "extras",
    type=click.Choice(["postgres", "tensorboard", "torchvision", "transformers"]),
    multiple=True,
    help="An extra to install besides s3.",
)
@_force
def docker(force: bool, **chosen: Any) -> None:
    """A Dockerfile for the nodes, with the versions installed here.

    \b
    raytrain cluster init docker --extra transformers
    """
    _write("docker", chosen, force)


@init.command()
@_image
@_storage
@_option("--claim", values.claim, "The volume claim to mount at --storage.", required=False)
@_mlflow
@_gpus
@_cpus
@_memory
@_count("--head-cpus", 1, 2, "CPUs of the head, which prepares data and does not train.")
@_count("--head-memory", 1, 16, "GiB of the head.")
@_min_nodes
@_max_nodes
@_name
@_force
def kuberay(force: bool, **chosen: Any) -> None:
    """An autoscaling cluster on Kubernetes.

    \b
    raytrain cluster init kuberay --image example.com/raytrain:1 --storage s3://lab/runs
    """
    _write("kuberay", chosen, force)


@init.command()
@_storage
@_mlflow
@_count("--nodes", 1, 2, "Number of nodes.")
@_gpus
@_cpus
@_memory
@_option("--time seconds", seconds_in, "The job's time limit.", "4h", metavar="TIME")
@_option("--save-before notice", seconds_in, "Time left for saving.", "5m", metavar="TIME")
@_option("--partition", values.word, "Slurm's partition.", required=False)
@_option("--account", values.word, "Slurm's account.", required=False)
@_name
@_force
def slurm(force: bool, **chosen: Any) -> None:
    """A batch script that saves before its time limit, and requeues.

    \b
    raytrain cluster init slurm --storage /shared/runs --nodes 2
    """
    _write("slurm", chosen, force)


@init.command()
@_image
@_option("--storage", values.s3_url, "Where runs go: s3://...")
@_option("--region", values.region, "AWS region.")
@_option("--ami", values.ami, "An Ubuntu AMI with Docker and NVIDIA's driver and toolkit.")
@_option("--security-group", values.security_group, "Admits itself, and SSH from you only.")
@_option("--instance-profile", values.word, "Lets nodes use the storage and start workers.")
@_option("--head-type", values.instance, "Instance type of the head.", "m6i.2xlarge")
@_option("--worker-type", values.instance, "Instance type of the workers.", "g6.2xlarge")
@_mlflow
@_min_nodes
@_max_nodes
@_name
@_force
def aws(force: bool, **chosen: Any) -> None:
    """A config for Ray's cloud launcher, with spot workers.

    \b
    raytrain cluster init aws --image example.com/raytrain:1 --storage s3://lab/runs …
    """
    _write("aws", chosen, force)


@init.command()
@_option("--artifacts", values.s3_url, "Where MLflow's files go: s3://...")
@_option("--host", values.private_address, "This machine's private address.", "127.0.0.1")
@_count("--port", 1, 5000, "The port to serve on.", 65535)
@_name
@_force
def mlflow(force: bool, **chosen: Any) -> None:
    """An MLflow server on PostgreSQL and S3, for Docker Compose.

    \b
    raytrain cluster init mlflow --artifacts s3://lab/mlflow
    """
    _write("mlflow", chosen, force)
