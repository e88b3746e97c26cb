"""The commands around clusters: cluster start, join, status, stop and init, and doctor."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from raytrain.cli.commands import deploy
from raytrain.cli.display.output import columns, echo, echo_json, json_option
from raytrain.cli.options import (
    address_option,
    anywhere,
    config_option,
    settings_argument,
    storage_option,
)
from raytrain.cluster import values
from raytrain.errors import RaytrainError, UsageError

if TYPE_CHECKING:
    from raytrain.launch.cluster.nodes import NodeRecord

PORT = click.IntRange(1, 65535)


@click.group(short_help="Run a cluster of your own, or write a deployment.")
def cluster() -> None:
    """Run a cluster on machines of your own, or write the files for another kind.

    \b
    raytrain cluster start --host 10.0.0.1 --storage /shared/raytrain
    raytrain cluster join 10.0.0.1:6379
    raytrain cluster init kuberay --help
    """


def _node_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--cpus", type=click.IntRange(0), help="CPUs to offer.  [default: the cores]"),
        click.option("--gpus", type=click.IntRange(0), help="GPUs to offer.  [default: all]"),
        click.option("--block", is_flag=True, help="Stay, and end the node on a signal."),
        json_option,
    )[::-1]:
        command = option(command)
    return command


def _sizes(cpus: int | None, gpus: int | None) -> list[str]:
    from raytrain.launch.resources import cores

    sizes = {"cpus": cores() if cpus is None else cpus, "gpus": gpus}
    return [f"--num-{name}={number}" for name, number in sizes.items() if number is not None]


def _announce(node: NodeRecord, text: str, block: bool, as_json: bool) -> None:
    echo(text, err=as_json)
    if as_json:
        echo_json({key: getattr(node, key) for key in ("address", "head", "host", "pid")})
    if block:
        try:
            while node.alive:
                time.sleep(0.2)
            raise RaytrainError(f"Ray has ended. The end of its log:\n{node.log_tail()}")
        finally:
            node.stop()


@cluster.command()
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="This machine's address on a private network.  [default: loopback alone]",
)
@click.option("--port", type=PORT, default=6379, show_default=True, help="Where nodes join.")
@click.option("--dashboard-port", type=PORT, default=8265, show_default=True, help="For --address.")
@storage_option
@_node_options
def start(
    host: str,
    port: int,
    dashboard_port: int,
    cpus: int | None,
    gpus: int | None,
    block: bool,
    as_json: bool,
) -> None:
    """Start a cluster's head on this machine. Its --storage is the default of its runs.

    \b
    raytrain cluster start
    raytrain cluster start --host 10.0.0.1 --storage s3://lab/raytrain
    """
    from raytrain.launch.cluster import nodes
    from raytrain.launch.cluster.jobs import token_source

    node = nodes.start_head(host, port, dashboard_port, _sizes(cpus, gpus), block)
    commands = [
        (f"raytrain cluster join {node.head}", "on each other machine, with the same token"),
        (f"raytrain doctor --address {node.address}", "check the cluster"),
        (f"raytrain submit task=vqa --address {node.address}", "train on it"),
        ("raytrain cluster stop", "end this machine's nodes"),
    ]
    alone = node.host.startswith("127.")
    told = " Only this machine can reach it; --host opens it to others." if alone else ""
    text = (
        f"The cluster is at {node.address}.{told}\nIts token is in {token_source()}: whoever has "
        f"that can run any code here.\nNext:\n{columns(commands[alone:], '  ')}"
    )
    _announce(node, text, block, as_json)


@cluster.command()
@click.argument("head", metavar="HOST:PORT")
@click.option("--host", metavar="ADDRESS", help="This machine's own.  [default: towards the head]")
@_node_options
def join(
    head: str, host: str | None, cpus: int | None, gpus: int | None, block: bool, as_json: bool
) -> None:
    """Add this machine to a cluster. It needs a copy of the head's ~/.ray/auth_token.

    \b
    raytrain cluster join 10.0.0.1:6379
    """
    from raytrain.launch.cluster import nodes

    node = nodes.join(head, host, _sizes(cpus, gpus), block)
    text = (
        f"{node.host} has joined the cluster at {node.head}. `raytrain cluster stop` takes it out."
    )
    _announce(node, text, block, as_json)


@cluster.command()
@address_option
@json_option
def status(address: str | None, as_json: bool) -> None:
    """List a cluster's nodes and runs. Without an address, of the head on this machine.

    \b
    raytrain cluster status --address http://10.0.0.1:8265
    """
    from raytrain.launch.cluster import nodes
    from raytrain.launch.cluster.jobs import Jobs

    own = [node for node in nodes.own_nodes() if node.alive]
    if not (address := address or next((node.address for node in own if node.address), None)):
        if not own:
            raise UsageError("No node runs on this machine. For another cluster, give --address.")
        for node in own:
            echo(f"{node.host} is in the cluster at {node.head}. --address shows it.", err=as_json)
        if as_json:
            echo_json({"address": None, "nodes": [{"address": n.host} for n in own], "runs": []})
        return
    jobs = Jobs(address)
    found, going = jobs.nodes(), [job.run for job in jobs.training() if not job.over]
    if as_json:
        echo_json({"address": jobs.address, "ray": jobs.ray_version, "nodes": found, "runs": going})
        return
    rows = [
        [each["address"], "head" * each["head"], f"{each['cpus']:g}", f"{each['gpus']:g}"]
        for each in found
    ]
    echo(f"Ray {jobs.ray_version} at {jobs.address}")
    echo(columns([["NODE", "", "CPUS", "GPUS"], *rows], "  "))
    echo(f"Running: {', '.join(going) or 'nothing'}")


@cluster.command()
def stop() -> None:
    """End the nodes that `start` and `join` began on this machine. Their runs save first.

    \b
    raytrain cluster stop
    """
    from raytrain.launch.cluster import nodes

    for node in (own := nodes.own_nodes()):
        node.stop()
        echo(f"Stopped the {'head' if node.address else 'node'} of the cluster at {node.head}.")
    if not own:
        echo("raytrain has started no node on this machine.")


@cluster.command("watch-spot", short_help="Pass a spot machine's notice on to Ray.")
@click.argument("head", metavar="HOST:PORT")
@click.option(
    "--notice-url",
    type=values.web_url,
    metavar="URL",
    required=True,
    help="Where the machine's notice appears. `cluster init aws` fills it in.",
)
def watch_spot(head: str, notice_url: str) -> None:
    """Wait for this spot machine's notice, then have its runs save and resume elsewhere.

    \b
    raytrain cluster watch-spot 10.0.0.1:6379 --notice-url http://127.0.0.1:8111/notice
    """
    from raytrain.launch.cluster import spot

    spot.watch(head, notice_url, lambda text: echo(text, err=True))


cluster.add_command(deploy.init)


@anywhere
@click.command()
@settings_argument
@config_option
@click.option("--workers", type=click.IntRange(1), help="In the all-reduce.  [default: as fits]")
@json_option
def doctor(
    settings: tuple[str, ...], files: tuple[str, ...], workers: int | None, as_json: bool
) -> int:
    """Check this machine or a cluster, and time a real all-reduce. With a task, check its data.

    \b
    raytrain doctor
    raytrain doctor task=vqa data.path=/shared/questions.csv --address http://head:8265
    """
    from raytrain.driver.doctor import examine
    from raytrain.settings import registry
    from raytrain.settings.files import read_configs
    from raytrain.settings.resolve import parse_overrides

    given, checks = read_configs(files) | parse_overrides(settings), []
    for check in examine(registry.configure(given) if given else None, workers):
        detail = check.detail.replace("\n", "\n" + " " * 20)
        echo(f"{'ok' if check.ok else 'FAILED':8}{check.name:12}{detail}", err=as_json)
        checks.append(asdict(check))
    healthy = all(check["ok"] for check in checks)
    if as_json:
        echo_json({"ok": healthy, "checks": checks})
    return 0 if healthy else 1


COMMANDS = (cluster, doctor)
